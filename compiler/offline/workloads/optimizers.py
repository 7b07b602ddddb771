"""What each optimizer keeps on one rank, and what its step moves and computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fsdpc.runtime.model.optimizers.adafactor import TorchAdafactor
from fsdpc.runtime.model.optimizers.blockwise import BLOCK
from fsdpc.runtime.model.optimizers.elementwise import largest_group
from fsdpc.runtime.model.optimizers.muon import Muon
from fsdpc.runtime.model.optimizers.shards import Entry
from fsdpc.runtime.params.layouts.plain import PlainLayout
from fsdpc.runtime.params.weight import Weight

_LEAST_8_BIT = 4096  # bitsandbytes' default
_ITERATIONS = 5  # Muon's default


class Update(NamedTuple):
    """Bytes, but for `flops`."""

    state: int
    temporaries: int
    moved: int  # read or written, where the shards are
    flops: float = 0.0  # of products in bfloat16, on the busiest rank
    swapped: int = 0  # by an all-to-all, each way


def update_of(
    optimizer: str, weights: Sequence[Weight], layers: Sequence[str], on_cpu: bool = False
) -> Update:
    """`weights` are not offloaded."""
    trained = [weight for weight in weights if weight.trainable]
    if optimizer in ("adamw", "sgd"):
        return (_adamw if optimizer == "adamw" else _sgd)(trained, on_cpu)
    if optimizer != "muon":
        return _UPDATES[optimizer](trained)
    matrices = dict.fromkeys(w for w in trained if len(w.shape) == 2 and w.layer in layers)
    own, rest = _muon(list(matrices)), _adamw([w for w in trained if w not in matrices], on_cpu)
    temporaries = max(own.temporaries, rest.temporaries)
    return own._replace(
        state=own.state + rest.state, temporaries=temporaries, moved=own.moved + rest.moved
    )


def state_sizes(optimizer: str, weights: Sequence[Weight]) -> list[int]:
    """Of each weight's state that may go to the host. See Note [Hosted state]."""
    if optimizer not in ("adamw", "adamw-fused", "sgd"):
        return []
    return [update_of(optimizer, [each], ()).state for each in weights if each.trainable]


def _size(weights: Sequence[Weight]) -> int:
    return sum(weight.shard_bytes for weight in weights)


def _group(weights: Sequence[Weight], on_cpu: bool) -> int:
    return largest_group([weight.shard_bytes for weight in weights], on_cpu)


def _dim(weight: Weight) -> int | None:
    assert isinstance(weight.layout, PlainLayout)
    return weight.layout.dim if weight.shape else None


def _adamw(weights: Sequence[Weight], on_cpu: bool) -> Update:
    """With `foreach` it runs eight ops, which read or write a parameter's size 20 times in all."""
    return Update(2 * (size := _size(weights)), _group(weights, on_cpu), 20 * size)


def _fused(weights: Sequence[Weight]) -> Update:
    """One kernel reads the gradient, and reads and writes the weight and both moments."""
    return Update(2 * (size := _size(weights)), 0, 7 * size)


def _eight_bit(weights: Sequence[Weight]) -> Update:
    """Fused too. A shard that is cut along a later dimension is stepped in copies."""
    state = sum(
        2 * (BLOCK + 4) * w.width // BLOCK if w.shape.numel() >= _LEAST_8_BIT else 8 * w.width
        for w in weights
    )
    copies = max((2 * w.shard_bytes for w in weights if _dim(w)), default=0)
    return Update(state, copies, 3 * _size(weights) + 2 * state)


def _sgd(weights: Sequence[Weight], on_cpu: bool) -> Update:
    """With momentum, in three ops."""
    return Update(size := _size(weights), _group(weights, on_cpu), 8 * size)


def _adafactor(weights: Sequence[Weight]) -> Update:
    """Three norms, the direction twice at six passes each, its norm, and the update's five."""
    return Update(*TorchAdafactor().footprint(list(map(_Planned, weights))), 21 * _size(weights))


def _muon(matrices: Sequence[Weight]) -> Update:
    """Each matrix is orthogonalised on one rank. Two blends, two casts and the update move 12."""
    sides = [sorted(weight.shape) for weight in matrices]
    flops = [2 * _ITERATIONS * short**2 * (2 * long + short) for short, long in sides]
    busiest = max(sum(flops) / matrices[0].comm.size, *flops) if matrices else 0
    footprint = Muon().footprint(list(map(_Planned, matrices)))
    return Update(*footprint, 12 * _size(matrices), busiest, 2 * sum(w.width for w in matrices))


class _Planned(Entry):
    """As much of an entry as a footprint reads, with no optimizer behind it."""

    def __init__(self, weight: Weight) -> None:
        shard = weight.layout.cut(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        self._locate(weight, {"ns_steps": _ITERATIONS}, [_dim(weight)], shard)


_UPDATES: dict[str, Callable[[Sequence[Weight]], Update]] = {
    "adamw-fused": _fused,
    "adamw-8bit": _eight_bit,
    "adafactor": _adafactor,
}
