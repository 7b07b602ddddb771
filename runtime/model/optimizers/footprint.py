"""Sizes the optimizers' state and their steps' temporaries, before either exists."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.algorithms import algorithm_of
from fsdpc.runtime.model.optimizers.elementwise import largest_group, takes_small_groups
from fsdpc.runtime.model.optimizers.shards import entries_of
from fsdpc.runtime.model.optimizers.steps import find_live, watch_steps, weights_of
from fsdpc.runtime.params.weight import Weight


def footprint(weights: Sequence[Weight], assume_one: bool = True) -> tuple[int, int, int]:
    """Bytes of the optimizers' state once it exists, of their step, and of the state so far."""
    trainable = {weight for weight in weights if weight.trainable}
    if not trainable:
        return 0, 0, 0
    optimizers = [
        each for each in watch_steps().known if not trainable.isdisjoint(weights_of(each))
    ]
    if not optimizers:
        optimizers = [each for each in find_live() if not trainable.isdisjoint(weights_of(each))]
        if not optimizers and assume_one:  # not built yet, so allow for AdamW
            total = sum(weight.shard_bytes for weight in trainable)
            return 2 * total, total, 0
    state = step = existing = 0
    for optimizer in optimizers:
        mine = [weight for weight in weights_of(optimizer) if weight in trainable]
        if (algorithm := algorithm_of(optimizer)) is not None:
            entries = [entry for entry in entries_of(optimizer) if entry.weight in trainable]
            with compat.no_torch_function():
                lasting, passing = algorithm.footprint(entries)
        else:
            copies = _state_copies(optimizer)
            lasting = int(copies * sum(weight.shard_bytes for weight in mine))
            passing = _step_bytes(optimizer, mine, copies)
        state, step = state + lasting, max(step, passing)
        owned = {id(weight.param) for weight in mine}
        existing += _bytes([each for key, each in optimizer.state.items() if id(key) in owned])
    return max(state, existing), step, existing


def _state_copies(optimizer: Optimizer) -> float:
    """The state's size over the parameters', from one step of a twin on a small CPU tensor."""
    with contextlib.suppress(Exception), torch.inference_mode(False):
        probe = nn.Parameter(torch.ones(64, 64, device="cpu"))
        probe.grad = torch.ones_like(probe)
        group = {**optimizer.param_groups[0], "params": [probe], "fused": None, "capturable": False}
        group.pop("param_names", None)
        twin = type(optimizer)([group])  # type: ignore[call-arg]
        twin.step()
        return round(_bytes(list(twin.state.values())) / probe.nbytes, 2)
    return 2.0


def _step_bytes(optimizer: Optimizer, weights: Sequence[Weight], copies: float) -> int:
    """A foreach step makes a temporary for each parameter of a group, and a loop a few in all."""
    settings = optimizer.param_groups[0]
    foreach = settings.get("foreach")
    if foreach is None:
        foreach = compat.local(weights[0].param).is_cuda
    if settings.get("fused") or not (copies or settings.get("weight_decay")):
        return 0
    sizes = [weight.shard_bytes for weight in weights]
    # Adam's and SGD's weight decay is added to a copy of the gradients.
    coupled = bool(settings.get("weight_decay")) and not settings.get("decoupled_weight_decay")
    temporaries = coupled + (copies >= 2 or not coupled)
    is_cpu = compat.local(weights[0].param).is_cpu
    group = largest_group(sizes, is_cpu) if takes_small_groups(optimizer) else sum(sizes)
    return temporaries * group if foreach else 3 * max(sizes)


def _bytes(states: Any) -> int:
    """Weights may share a tensor, and a subclass, as for 8 bits, holds other tensors."""
    tensors = {id(leaf): leaf for leaf in compat.tree_leaves(states) if isinstance(leaf, Tensor)}
    return sum(part.nbytes for each in tensors.values() for part in compat.plain_parts(each))
