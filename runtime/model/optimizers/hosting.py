"""Keeps some weights' optimizer state on the host, and brings it to the device for each update.

Note [Hosted state]
The plan gives a number of bytes, and the smallest weights make it up. Their state stays where torch
keeps it, as DTensors whose shards are pinned host memory, so state dicts and checkpoints are the
same. The update runs on the device with the optimizer's own kernels, a piece at a time. The next
piece arrives, and the last one leaves, meanwhile. The host waits for the last copy, because the
script may read the state as soon as `step` returns.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.comm.streams import Event
from fsdpc.runtime.model.optimizers import elementwise
from fsdpc.runtime.model.optimizers.shards import Entry, Place, places_of
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.sharded import follow
from fsdpc.runtime.tensors.stored import check_own

_MOST_STAGED = 1 << 30  # bytes, unless one weight's state is more
_PIECES = 3  # that are on the device at once: one arrives, one is updated and one leaves
_ON_HOST: weakref.WeakSet[Any] = weakref.WeakSet()  # storages


def is_hosted(value: Any) -> bool:
    return isinstance(value, DTensor) and compat.local(value).untyped_storage() in _ON_HOST


def is_in_use(optimizer: Optimizer) -> bool:
    states = optimizer.state.values() if _ON_HOST else ()
    return any(is_hosted(value) for state in states for value in state.values())


def movable(optimizer: Optimizer, weights: Collection[Weight]) -> dict[Weight, int]:
    """The bytes of state of each of these weights that may go to the host, the smallest first."""
    if not elementwise.is_elementwise(optimizer):
        return {}
    copies = elementwise.state_copies(optimizer).items()
    sizes = {w: n * w.shard_bytes for w, n in copies if w in weights and w.trainable}
    return {w: sizes[w] for w in sorted(sizes, key=lambda w: (sizes[w], -w.id)) if sizes[w]}


def staging_bytes(sizes: Collection[int]) -> int:
    """The most state that an update brings to the device at once."""
    return max(min(sum(sizes) // 4, _MOST_STAGED), *sizes, 0)


def chosen(sizes: Mapping[Weight, int], wanted: int) -> set[Weight]:
    found = set()
    for weight, size in sizes.items():
        if wanted > 0:
            found.add(weight)
            wanted -= size
    return found


def _sharded(optimizer: Optimizer, weight: Weight) -> dict[str, DTensor]:
    state = optimizer.state.get(weight.param, {})
    return {name: each for name, each in state.items() if isinstance(each, DTensor)}


def _new_on_host(weight: Weight, like: Any) -> DTensor:
    shard = compat.local(like)
    made = weight.comm.platform.empty_on_host(shard.shape, shard.dtype, True)
    _ON_HOST.add(made.untyped_storage())
    return follow(compat.dtensor_like(made, like), weight.param)


class _Piece:
    """Some weights' state, on its way through the device."""

    def __init__(self, optimizer: Optimizer, weights: Sequence[Weight], size: int) -> None:
        self.optimizer, self.weights, self.size = optimizer, weights, size
        self.homes: dict[tuple[Weight, str], DTensor] = {}
        self.arriving: dict[tuple[Weight, str], DTensor] = {}
        self.event: Event | None = None

    def _copy(self, stream: str, pairs: Iterable[tuple[DTensor, DTensor]]) -> None:
        shards = [(compat.local(target), compat.local(source)) for target, source in pairs]

        def job(_: Any) -> None:
            for target, source in shards:
                target.copy_(source, non_blocking=True)

        self.event = self.weights[0].comm.streams.submit(stream, job, on_link=False)

    def wait(self) -> None:
        event, self.event = self.event, None
        if event is not None:
            event.wait()

    def fetch(self) -> None:
        for weight in self.weights:
            for name, each in _sharded(self.optimizer, weight).items():
                if is_hosted(each):
                    shard = torch.empty(
                        compat.local(each).shape, dtype=each.dtype, device=weight.comm.device
                    )
                    self.homes[weight, name] = each
                    self.arriving[weight, name] = compat.dtensor_like(shard, each)
        self._copy("state-in", zip(self.arriving.values(), self.homes.values(), strict=True))

    def arrive(self) -> None:
        self.wait()
        while self.arriving:
            (weight, name), each = self.arriving.popitem()
            self.optimizer.state[weight.param][name] = each

    def send(self, hosted: Collection[Weight]) -> None:
        pairs = []
        for weight in (each for each in self.weights if each in hosted):
            for name, each in _sharded(self.optimizer, weight).items():
                if not is_hosted(each):
                    home = self.homes.get((weight, name))
                    home = _new_on_host(weight, each) if home is None else home
                    self.optimizer.state[weight.param][name] = home
                    pairs.append((home, each))
        self._copy("state-out", pairs)


def _pieces(optimizer: Optimizer, sizes: Mapping[Weight, int], limit: int) -> Iterator[_Piece]:
    weights, total = list[Weight](), 0
    for weight, size in sizes.items():
        if weights and total + size > limit // _PIECES:
            yield _Piece(optimizer, weights, total)
            weights, total = [], 0
        weights.append(weight)
        total += size
    if weights:
        yield _Piece(optimizer, weights, total)


def step(
    optimizer: Optimizer,
    places: dict[Weight, Place],
    sizes: Mapping[Weight, int],
    hosted: Collection[Weight],
) -> None:
    """Updates these weights, and leaves the state of the `hosted` ones on the host.

    `sizes` is from `movable`. The caller has turned `__torch_function__` off, and calls `finish`.
    """
    moving = {
        weight: sizes.get(weight, 0)
        for weight in places
        if weight in hosted or any(map(is_hosted, _sharded(optimizer, weight).values()))
    }
    limit, leaving = staging_bytes(sizes.values()), deque[_Piece]()
    waiting, arriving = deque(_pieces(optimizer, moving, limit)), deque[_Piece]()
    elementwise.step(optimizer, {w: at for w, at in places.items() if w not in moving})
    while waiting or arriving:
        staged = sum(each.size for each in (*arriving, *leaving))
        if waiting and len(arriving) < 2 and (not staged or staged + waiting[0].size <= limit):
            arriving.append(waiting.popleft())
            arriving[-1].fetch()
        elif arriving:
            leaving.append(piece := arriving.popleft())
            piece.arrive()
            try:
                elementwise.step(optimizer, {weight: places[weight] for weight in piece.weights})
            finally:
                piece.send(hosted)
        else:
            leaving.popleft().wait()
    while leaving:
        leaving.popleft().wait()


def finish(weight: Weight) -> None:
    weight.comm.streams.synchronize("state-out")


def evict(optimizer: Optimizer, weights: Collection[Weight]) -> None:
    """Moves the state that these weights have to the host, before a call that needs the room."""
    with torch.no_grad(), compat.no_torch_function():
        due = [w for w in weights if not all(map(is_hosted, _sharded(optimizer, w).values()))]
        if due:
            (piece := _Piece(optimizer, due, 0)).send(due)
            finish(due[0])
            piece.wait()


_TAKEN = weakref.WeakKeyDictionary[Optimizer, dict[Weight, dict[str, DTensor]]]()


def load_around(optimizer: Optimizer, saved: dict[str, Any], hosted: Collection[Weight]) -> None:
    """Takes the `hosted` weights' tensors out of a state dict that is about to be loaded, since
    torch would move them all to the device. `put_back` adds them after the load.
    """
    states, taken = dict(saved["state"]), dict[Weight, dict[str, DTensor]]()
    sizes = [[len(g["params"]) for g in e] for e in (saved["param_groups"], optimizer.param_groups)]
    with torch.no_grad(), compat.no_torch_function():
        for weight, place in places_of(optimizer).items() if sizes[0] == sizes[1] else ():
            index = saved["param_groups"][place[0]]["params"][place[1]]
            if weight not in hosted or index not in states:
                continue
            entry, state = Entry(optimizer, weight, place), dict(states[index])
            for name, value in list(state.items()):
                if isinstance(value, Tensor) and value.dim() and value.shape == entry.shape:
                    if isinstance(value, DTensor):
                        check_own(value, f"The optimizer's {name} of {weight.name}")
                    value = entry.conformed(state.pop(name), entry.dims).to(weight.dtype)
                    if not is_hosted(value):
                        value, source = _new_on_host(weight, value), value
                        compat.local(value).copy_(compat.local(source))
                    taken.setdefault(weight, {})[name] = value
            states[index] = state
    saved["state"] = states
    _TAKEN[optimizer] = taken


def put_back(optimizer: Optimizer) -> None:
    for weight, tensors in _TAKEN.pop(optimizer, {}).items():
        optimizer.state[weight.param].update(tensors)
