"""Runs a trainer's microbatches as one planned loop, as `forward_backward` does.

A trainer draws a step's microbatches together, and then calls `training_step` on each. The first
call runs them all, and the others return their losses. So no scope stays open between calls.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from fsdpc.integrations import internals
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.model.loop.accumulate import run_microbatches
from fsdpc.runtime.model.loop.balance import balance
from fsdpc.runtime.model.state import ModelState

# Their `training_step` reads no gradient, and runs one forward pass with its backward.
_KNOWN_STEPS = ("transformers", "trl")
# The collectives in their `compute_loss` only gather metrics.
_LOGGING_LOSSES = ("SFTTrainer.", "DPOTrainer.", "RewardTrainer.")
_NAME = "a trainer's step"


class StepLoop:
    """Stands in for one trainer's `get_batch_samples` and `training_step`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.draw: Callable[..., Any] = trainer.get_batch_samples
        self.step: Callable[..., Tensor] = trainer.training_step
        self.batches: list[Any] = []
        self.losses: deque[Tensor] = deque()
        trainer.get_batch_samples, trainer.training_step = (
            self.get_batch_samples,
            self.training_step,
        )

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        drawn = self.draw(*args, **kwargs)
        self.batches, self.losses = list(drawn[0]), deque()
        return drawn

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.losses:
            return self.losses.popleft()
        batches, self.batches = self.batches, []
        state, accelerator = model_state_for(model), self.trainer.accelerator
        if state is None or not (batches and inputs is batches[0] and self._nobody_can_tell()):
            return self.step(model, inputs, *args, **kwargs)
        losses: dict[int, Tensor] = {}
        batches = self._dealt(state, batches)

        def run(index: int) -> None:
            internals.set_sync_gradients(accelerator, index == len(batches) - 1)
            losses[index] = self.step(model, batches[index], *args, **kwargs)

        model.train()
        accelerator.looping = state
        code = [self.trainer.compute_loss, self.trainer.compute_loss_func]
        flags = [(accelerator.gradient_state, "sync_gradients")]
        try:
            with state.params.syncing(True):
                run_microbatches(state, _NAME, batches, run, may_hold=True, code=code, flags=flags)
        finally:
            accelerator.looping = None
        self.losses = deque(loss for _, loss in sorted(losses.items()))
        return self.losses.popleft()

    def _dealt(self, state: ModelState, batches: list[Any]) -> list[Any]:
        """Evens out the ranks' work, unless that would change more than the rounding."""
        order, obstacle = state.scheduler.orders[_NAME].allowed, ""
        if not order.is_pure:
            obstacle = order.reason or "the step draws random numbers"
        elif not (order.is_silent or _only_logs(self.trainer.compute_loss)):
            obstacle = "the loss has collectives, so it may depend on which microbatches meet"
        elif not self.trainer.args.average_tokens_across_devices:
            obstacle = "with average_tokens_across_devices=False each rank scales its own loss"
        dealt = balance(state, batches, [1.0] * len(batches), obstacle)
        state.scheduler.unbalanced = dealt if isinstance(dealt, str) else ""
        return batches if isinstance(dealt, str) else dealt.microbatches

    def _nobody_can_tell(self) -> bool:
        """Whether no code of the script's runs between microbatches, and none generates in one."""
        trainer, kind = self.trainer, type(self.trainer)
        steps = [self.step, *(vars(each).get("training_step") for each in kind.__mro__)]
        libraries = {
            str(getattr(step, "__module__", "")).partition(".")[0] for step in steps if step
        }
        name = internals.PREPARE_INPUTS
        return (
            trainer.args.gradient_accumulation_steps > 1
            and libraries.issubset(_KNOWN_STEPS)
            and trainer.training_step == self.training_step
            and getattr(kind, name) is getattr(Trainer, name)
            and not hasattr(trainer, "generation_config")
            and all(map(_ignores_substeps, trainer.callback_handler.callbacks))
        )


def _ignores_substeps(callback: Any) -> bool:
    hook = getattr(type(callback), "on_substep_end", None)
    is_stock = str(getattr(hook, "__module__", "")).startswith("transformers.")
    return is_stock or hook is TrainerCallback.on_substep_end


def _only_logs(compute_loss: Any) -> bool:
    is_stock = str(getattr(compute_loss, "__module__", "")).startswith("trl.")
    return is_stock and compute_loss.__qualname__.startswith(_LOGGING_LOSSES)
