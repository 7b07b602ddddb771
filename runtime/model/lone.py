"""Lets one rank alone read, copy over and save the weights, as a script written for DDP does.

Note [Lone ranks]
Under DDP every rank has the whole model, so scripts validate and save on the first rank alone. For
a model that was given to `fsdpc.prepare`, the other ranks serve such a rank while they wait at
their next agreement. A forward under `no_grad` goes on alone and requests each gather. Anything
else is a service: a function that all ranks call, on the request of some.

An average of the weights is swapped in with `copy_`, and out again. If not all ranks make such a
copy, the others take their parts of it too, and remember their old shards until the next step.
No other write can be followed, so the ranks count those, and a read fails if their counts differ.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.channel import each_field, optional
from fsdpc.runtime.comm.memory.bits import as_bytes
from fsdpc.runtime.execution.coordinator import SERVICES, Coordinator
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors import exchange, reads
from fsdpc.runtime.tensors.owners import meet
from fsdpc.runtime.tensors.pieces import part_of

K = TypeVar("K")
WAITING = {"what": "waiting for every rank", "may_precede_step": True}


class _Local(threading.local):
    serving = 0
    offer: Any = None  # what this rank brings to the service that it has asked for


_local = _Local()
_before_copy: weakref.WeakKeyDictionary[Weight, Tensor] = weakref.WeakKeyDictionary()
forget_copies = _before_copy.clear


def is_serving() -> bool:
    """True inside a service, which all ranks run together."""
    return _local.serving > 0


def service(function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers `function(coordinator, *args)`. Returns `ask(coordinator, what, *args)`."""

    def serve(*args: Any) -> Any:
        _local.serving += 1
        try:
            # A rank that serves may be at the start of a call, in any mode.
            with torch.inference_mode(False), torch.no_grad():
                return function(*args)
        finally:
            _local.serving -= 1

    SERVICES[name := function.__name__] = serve

    def ask(coordinator: Coordinator[Any], what: str, *args: Any, in_turn: bool = False) -> Any:
        if is_serving():
            return serve(coordinator, *args)
        return coordinator.ask(what, name, *args, in_turn=in_turn)

    return ask


@contextlib.contextmanager
def _offering(key: object, value: Any) -> Iterator[None]:
    _local.offer = key, value
    try:
        yield
    finally:
        _local.offer = None


def _offered(key: object) -> Any:
    return _local.offer[1] if _local.offer and _local.offer[0] == key else None


@service
def _whole(coordinator: Coordinator[Any], number: int, dtype: str) -> Tensor:
    """`dtype` is the asker's, which may have cast the model alone before it saves."""
    with compat.no_torch_function():
        param = coordinator.weights[number].param
        shard = compat.local(param).detach().to(coordinator.peers.device, getattr(torch, dtype))
        sent = compat.make_dtensor(shard, param.device_mesh, param.placements, param.shape)
        vars(sent)["origin"] = vars(param)["origin"]
        return compat.arrived(exchange.whole_of(sent))


def read_exact(coordinator: Coordinator[Any], weight: Weight) -> Tensor:
    dtype = str(compat.local(weight.param).dtype).removeprefix("torch.")
    return _whole(coordinator, f"a read of {weight.name}", weight.id, dtype)


def on_host(tensors: Mapping[K, Any]) -> dict[K, Any]:
    """Sharded tensors whole, one at a time, and all else as it is."""

    def whole(tensor: DTensor) -> Tensor:
        with compat.no_torch_function():
            if not reads.can_request(tensor):  # such as a clone, which only all ranks can gather
                meet(tensor, "the values")
        # A copy, since a gathered tensor may be a view of a padded one.
        return tensor.full_tensor().to("cpu", copy=True)

    with torch.no_grad():
        return {k: whole(v) if isinstance(v, DTensor) else v for k, v in tensors.items()}


@service
def _count_askers(coordinator: Coordinator[Any], what: str) -> int:
    return coordinator.peers.channel.reduce(int(bool(_offered(what))), operator.add)


def have_all_come(coordinator: Coordinator[Any], what: str) -> bool:
    """Waits for a lower rank that is still working alone, since it may come here next."""
    with _offering(what, True):
        return _count_askers(coordinator, what, what, in_turn=True) == len(coordinator.peers.ranks)


@contextlib.contextmanager
def first_of_all(coordinator: Coordinator[Any], what: str) -> Iterator[bool]:
    """Yields whether to do `what`. If all ranks come here, the first does it and the rest serve."""
    are_all = have_all_come(coordinator, what)
    try:
        yield not are_all or coordinator.peers.channel.rank == 0
    finally:
        if are_all:
            coordinator.share(what)


_WHOLE, _UNDONE, _OTHER = range(3)  # what a rank has copied over its shard


@service
def _follow_copy(coordinator: Coordinator[Any], number: int) -> int | None:
    """Returns the kind of a copy that only some ranks made, or None if all did."""
    weight, peers, offer = coordinator.weights[number], coordinator.peers, _offered(number)
    shard = compat.local(weight.param).detach()
    new, whole = offer or (shard, None)
    old = _before_copy.get(weight)
    kind = _WHOLE if whole is not None else _OTHER
    own = [dist.get_rank(), kind] if offer else None
    count, first = peers.channel.reduce([int(bool(offer)), own], _MERGE)
    if count == len(peers.ranks):
        shard.copy_(new)
        return None
    coordinator.copies.drop([weight])
    if first[1] == _WHOLE:
        _before_copy.setdefault(weight, shard.to("cpu", copy=True))
        sent = torch.empty(weight.param.shape, dtype=shard.dtype, device=peers.device)
        if whole is not None:
            sent.copy_(whole)
        dist.broadcast(as_bytes(sent), first[0], peers.group)
        shard.copy_(part_of(sent, weight.param.device_mesh, weight.param.placements))
        return _WHOLE
    is_old = old is not None and (not offer or torch.equal(new.cpu(), old))
    if peers.channel.reduce(is_old, min):
        shard.copy_(_before_copy.pop(weight))
        return _UNDONE
    return _OTHER


_MERGE = each_field(operator.add, optional(min))


def after_copy(
    coordinator: Coordinator[Any], weight: Weight, before: Tensor, whole: Tensor | None
) -> bool:
    """Takes the copy back until its turn, since another rank may still be reading the weight."""
    with compat.no_torch_function():
        new = (shard := compat.local(weight.param).detach()).clone()
        shard.copy_(before)
        with _offering(weight.id, (new, whole)):
            kind = _follow_copy(coordinator, f"a copy over {weight.name}", weight.id, in_turn=True)
    if kind == _OTHER:
        raise RuntimeError(
            f"Only some ranks copied a sharded tensor over the parameter {weight.name}, so it "
            "would be a mix of old and new shards. It is unchanged. Run that line on every rank."
        )
    return kind is not None
