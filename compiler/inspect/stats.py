"""What the latest training steps took, as measured. See Note [Usage]."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import cast

import torch
from torch import nn

from fsdpc.compiler.schedule.planning import StepCompiler
from fsdpc.passes.ir.formulas import aligned, show_bytes, show_seconds
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.model.interceptor import require_model_state
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.profiling.calibrate import measure_device
from fsdpc.runtime.profiling.peaks import peak_flops_of
from fsdpc.runtime.profiling.trace import FORWARD
from fsdpc.runtime.tensors.owners import weight_of

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class Stats:
    """Means over the latest steps. A figure that has not been measured is NaN, or None."""

    steps: int = 0  # that the means cover
    step_seconds: float = math.nan
    tokens_per_second: float = math.nan  # of all ranks, with padding
    mfu: float = math.nan
    peak_bytes: int | None = None  # of the fullest rank
    budget_bytes: int | None = None
    exposed_seconds: float = math.nan  # of a step, in which compute waits for communication
    slowest_rank: int | None = None
    slowest_rank_lag_seconds: float = math.nan  # that the others wait for it in a step
    plan_is_final: bool = False

    def as_dict(self) -> dict[str, float]:
        """The measured figures, as numbers for a logger."""
        known = {k: v for k, v in asdict(self).items() if v is not None and not math.isnan(v)}
        del known["steps"]
        return {f"fsdpc/{name}": value + 0 for name, value in known.items()}

    def __str__(self) -> str:
        if not self.steps:
            return "No step is measured yet. The ranks share a step's figures during the next."
        lag = show_seconds(self.slowest_rank_lag_seconds)
        peak, budget = (show_bytes(each or 0) for each in (self.peak_bytes, self.budget_bytes))
        rows = [
            ("step time", f"{show_seconds(self.step_seconds)}, over {self.steps} step(s)"),
            ("tokens/s", f"{self.tokens_per_second:,.0f}"),
            ("MFU", "not known" if math.isnan(self.mfu) else f"{self.mfu:.1%}"),
            ("peak memory", f"{peak}, with a budget of {budget}"),
            ("exposed communication", show_seconds(self.exposed_seconds)),
            ("slowest rank", f"{self.slowest_rank}, by {lag} a step"),
            ("plan", "final" if self.plan_is_final else "not final yet"),
        ]
        return "\n".join(aligned(rows, "<<"))


def stats(model: nn.Module) -> Stats:
    """What `model`'s latest training steps took. It neither communicates nor waits for a GPU."""
    state = require_model_state(model, "fsdpc.stats")
    is_final, ranks = state.scheduler.is_final(), state.peers.ranks
    if not (steps := state.measurements.usage.window()):
        return Stats(plan_is_final=is_final)
    seconds, tallies = sum(each.seconds or 0 for each in steps), [s.tally for s in steps if s.tally]
    # The ranks of one tensor-parallel group have the same tokens.
    distinct = max(weight.comms.divisor for weight in state.weights) / len(ranks)
    tokens, pairs = (distinct * sum(getattr(t, name) for t in tallies) for name in _COUNTS)
    lags = Counter[int]()
    for tally in tallies:
        least, rank = tally.least_wait
        lags[rank] += (tally.waits - least * len(ranks)) // max(len(ranks) - 1, 1)
    [(slowest, lag)] = lags.most_common(1)
    per_token, per_pair = _flops(state)
    cache, compiler = state.scheduler.latest, state.compiler
    assert isinstance(compiler, StepCompiler)
    return Stats(
        len(steps),
        seconds / len(steps),
        tokens / seconds,
        (per_token * tokens + per_pair * pairs) / seconds / len(ranks) / _peak_flops(state),
        tallies[0].peak,
        min(compiler.limit(cache.memory), cache.memory_cap.bytes) if cache else None,
        sum(each.exposed for each in tallies) / 1e6 / len(steps),
        ranks[slowest],
        lag / 1e6 / len(steps),
        is_final,
    )


_COUNTS = ("tokens", "pairs")


def _flops(state: ModelState) -> tuple[float, float]:
    """Model FLOPs for each token and for each pair of tokens, by the usual estimate.

    It does not hold where layers see different numbers of tokens, so there it is NaN.
    """
    per_token, config = 0.0, getattr(state.model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return math.nan, math.nan
    names = ("hidden_size", "num_attention_heads", "num_hidden_layers", "head_dim")
    width, heads, layers, head, experts = (
        found if isinstance(found := getattr(config, name, 0), int) else 0
        for name in (*names, "num_experts_per_tok")
    )
    per_pair, has_stacks = 12.0 * layers * (heads * head or width), False
    for module in (each for each in state.model.modules() if not isinstance(each, _LOOKUPS)):
        if isinstance(module, _CONVOLUTIONS):
            return math.nan, math.nan
        if isinstance(module, nn.MultiheadAttention):
            per_pair += 12 * module.embed_dim
        for weight in filter(None, map(weight_of, module.parameters(recurse=False))):
            *stack, rows, columns = (0, 0, *weight.param.shape)[-max(weight.param.dim(), 2) :]
            used = (experts or math.prod(stack)) if stack else 1
            per_token += (6 if weight.trainable else 4) * used * rows * columns
            has_stacks |= bool(stack)
    if experts and not has_stacks:  # nothing says which modules are the experts
        return math.nan, math.nan
    return per_token, per_pair or 12.0 * _captured_attention_width(state)


def _captured_attention_width(state: ModelState) -> int:
    cache, compiler = state.scheduler.latest, cast(StepCompiler, state.compiler)
    sites = cache.trace.sites if cache and cache.trace else []
    names = (name for site in sites if site.kind == FORWARD for name in site.regions)
    return sum(compiler.capture.regions.attention_widths.get(name, 0) for name in names)


def _peak_flops(state: ModelState) -> float:
    weight = max(state.weights, key=lambda each: each.unsharded_bytes)
    if state.peers.device.type == "cpu" and not state.peers.platform.is_accelerator:
        return _product_rate(weight.comm, weight.compute_dtype)
    return peak_flops_of(state.peers.platform.name()) or math.nan


@functools.cache
def _product_rate(comm: Communicator, dtype: torch.dtype) -> float:
    """A CPU has no stated peak, so the rate of a matrix product of 1 MiB stands for it."""
    return measure_device(comm, dtype, 1 << 20).flops_per_second
