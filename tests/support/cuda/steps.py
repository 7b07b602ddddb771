"""Counts, step by step, what a job asks of the stand-in."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fsdpc.runtime.compat import untraced
from tests.support.cuda.card import OnWait, card
from tests.support.places import here, is_fsdpc

# These only pass on a call of the script's, so a wait below them is the script's.
_FORWARDING = ("__torch_function__", "_as_number.<locals>.convert")


@dataclass
class Step:
    waits: Counter = field(default_factory=Counter)  # of the host for the device, by their place
    compiles: int = 0  # runs of Dynamo or Inductor, and kernels that were loaded
    mallocs: int = 0
    gathered_bytes: int = 0
    reduced_bytes: int = 0
    peak: int = 0  # of the allocator's live tensors

    def our_waits(self):
        """By the function of fsdpc's that waited, and its callers."""
        found = Counter()
        for place, count in self.waits.items():
            lines = [line for line in place if not line.function.endswith(_FORWARDING)]
            if lines and is_fsdpc(lines[0].file):
                found[" < ".join(line.function for line in lines[:3])] += count
        return dict(found)


class Steps(list):
    """The steps that have ended. One ends with the step of an optimizer of sharded parameters."""

    def begin(self):
        self.running, self.before = Step(), type(card).from_buffer_copy(card)
        torch.cuda.reset_peak_memory_stats()

    def end(self):
        step = self.running
        step.compiles += card.modules - self.before.modules
        for name in ("mallocs", "gathered_bytes", "reduced_bytes"):
            setattr(step, name, getattr(card, name) - getattr(self.before, name))
        step.peak = torch.cuda.max_memory_allocated()
        self.append(step)
        self.begin()
        return step


@contextlib.contextmanager
def counting(after_step=lambda: None):
    steps = Steps()

    @untraced
    def on_wait():
        steps.running.waits[here()] += 1

    def on_compile(_):
        steps.running.compiles += 1

    @untraced
    def on_step(optimizer, *_):
        if isinstance(optimizer.param_groups[0]["params"][0], DTensor):
            steps.end()
            after_step()

    steps.begin()
    card.on_wait = OnWait(on_wait)
    torch._dynamo.callback_handler.register_start_callback(on_compile)
    try:
        with register_optimizer_step_post_hook(on_step):
            yield steps
    finally:
        card.on_wait = OnWait()
        torch._dynamo.callback_handler.remove_start_callback(on_compile)
