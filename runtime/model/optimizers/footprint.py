"""Sizes the optimizers' state and their steps' temporaries, before either exists."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.algorithms import algorithm_of
from fsdpc.runtime.model.optimizers.elementwise import is_elementwise, largest_group, state_copies
from fsdpc.runtime.model.optimizers.hosting import is_hosted, movable
from fsdpc.runtime.model.optimizers.shards import entries_of, places_of
from fsdpc.runtime.model.optimizers.steps import find_live, watch_steps
from fsdpc.runtime.params.weight import Weight

_COUNTER_BYTES = 16  # for each weight, such as its step count


def optimizers_of(weights: Collection[Weight]) -> list[Optimizer]:
    def is_theirs(optimizer: Optimizer) -> bool:
        return any(weight in weights for weight in places_of(optimizer))

    return list(filter(is_theirs, watch_steps().known)) or list(filter(is_theirs, find_live()))


def movable_state(weights: Sequence[Weight]) -> dict[Optimizer, dict[Weight, int]]:
    """See Note [Hosted state]."""
    trainable = {weight for weight in weights if weight.trainable}
    found = optimizers_of(trainable) if trainable else []
    return {optimizer: movable(optimizer, trainable) for optimizer in found}


def footprint(weights: Sequence[Weight], assume_one: bool = True) -> tuple[int, int, int]:
    """Bytes of the optimizers' state once it exists, of their step, and of the state so far."""
    trainable = {weight for weight in weights if weight.trainable}
    if not trainable:
        return 0, 0, 0
    if not (optimizers := optimizers_of(trainable)) and assume_one:  # so allow for AdamW
        total = sum(weight.shard_bytes for weight in trainable)
        return 2 * total, total, 0
    state = step = existing = 0
    for optimizer in optimizers:
        mine = [weight for weight in places_of(optimizer) if weight in trainable]
        if (algorithm := algorithm_of(optimizer)) is not None:
            entries = [entry for entry in entries_of(optimizer) if entry.weight in trainable]
            with compat.no_torch_function():
                lasting, passing = algorithm.footprint(entries)
        else:
            copies = state_copies(optimizer)
            lasting = sum(copies.get(weight, 0) * weight.shard_bytes for weight in mine)
            passing = _step_bytes(optimizer, mine, max(copies.values(), default=1))
        state, step = state + lasting, max(step, passing)
        # An offloaded weight has its state on the host, where the budget does not count it.
        owned = {id(weight.param) for weight in mine if weight.home == weight.comm.device}
        existing += _bytes([each for key, each in optimizer.state.items() if id(key) in owned])
    return max(state, existing), step, existing


def outgrew(weights: Sequence[Weight], planned: int) -> bool:
    """Whether the optimizers' state is larger than a plan assumed, by more than step counts."""
    shards = sum(weight.shard_bytes for weight in weights if weight.trainable)
    return footprint(weights)[0] > planned + shards // 16 + _COUNTER_BYTES * len(weights)


def _step_bytes(optimizer: Optimizer, weights: Sequence[Weight], copies: int) -> int:
    """Estimates the bytes of a step's temporaries.

    A foreach step makes one for each parameter of a group, and a looping step makes a few in all.
    """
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
    group = largest_group(sizes, is_cpu) if is_elementwise(optimizer) else sum(sizes)
    return temporaries * group if foreach else 3 * max(sizes)


def _bytes(states: Any) -> int:
    """Counts the bytes in `states`: a shared tensor once, and a subclass by its inner tensors."""
    leaves = (leaf for leaf in compat.tree_leaves(states) if not is_hosted(leaf))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    return sum(part.nbytes for each in tensors.values() for part in compat.plain_parts(each))
