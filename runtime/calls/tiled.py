"""The autograd node of a region that runs in tiles. See Note [Tiles] in capture/tiles.py."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.inputs import protect
from fsdpc.runtime.calls.recompute import RandomState
from fsdpc.runtime.comm.platform import Platform
from fsdpc.runtime.execution.iteration import Iteration

# Gives the context in which a node that may draw random numbers runs.
Drawing = Callable[[object], AbstractContextManager[None]]


class Half(Protocol):
    peak_bytes: int

    def __call__(self, inputs: list[Any], drawing: Drawing, platform: Platform) -> list[Any]: ...


def _drawing(states: dict[object, RandomState], device: torch.device, node: object) -> Any:
    """A node that runs again draws what it drew in the forward."""
    if node in states:
        return states[node].restored()
    states[node] = RandomState(device)
    return contextlib.nullcontext()


class Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        iteration: Iteration,
        halves: tuple[Half, Half],
        differentiable: Sequence[bool],
        exposed: Sequence[int],
        *args: Any,
    ) -> tuple[Any, ...]:
        """`exposed` are the inputs that uncompiled code would not save."""
        protect(iteration, inputs := list(args), exposed)
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in inputs]
        ctx.half, ctx.differentiable = halves[1], differentiable
        platform = iteration.coordinator.peers.platform
        ctx.rest = functools.partial(_drawing, {}, platform.device), platform
        ctx.profiler = profiler = iteration.meter.profiler
        if profiler is not None:
            profiler.reach(profiler.live + halves[0].peak_bytes)
        with compat.no_autocast():
            results = [compat.without_base(each) for each in halves[0](inputs, *ctx.rest)]
        flags = zip(results, differentiable, strict=True)
        ctx.mark_non_differentiable(*(each for each, needs in flags if not needs))
        return tuple(results)

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True reached a layer that runs in tiles, because its activations do "
                "not fit. Use a smaller microbatch, or raise options['memory_budget']."
            )
        pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        inputs = [number if tensor is None else tensor for tensor, number in pairs]
        inputs += [each for each, needs in zip(grads, ctx.differentiable, strict=True) if needs]
        if (profiler := ctx.profiler) is not None:
            profiler.reach(profiler.live + sum(each.nbytes for each in grads) + ctx.half.peak_bytes)
        with compat.no_autocast():
            return None, None, None, None, *ctx.half(inputs, *ctx.rest)
