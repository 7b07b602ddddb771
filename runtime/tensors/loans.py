"""Counts the plain aliases of a shard that the script takes. See Note [Stamps]."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterator

from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import owner_of, weight_of
from fsdpc.runtime.tensors.recipes import root_of

_is_lending = contextvars.ContextVar("is_lending", default=True)
_UNMAPPED = 1 << 62  # no memory has such an address


def lend(weight: Weight, alias: Tensor) -> Tensor:
    """Counts a loan of the weight's shard, until `alias` and its own aliases are gone.

    See Note [Stamps]. Nothing tells when the loan of a tensor subclass ends.
    """
    _begin_loan(weight)
    if type(alias) is Tensor and not alias.is_meta:
        alias = alias.detach() if alias.grad_fn is None else alias
        weakref.finalize(compat.give_own_storage(alias), weight.loans.end).atexit = False
    return alias


def _begin_loan(weight: Weight) -> None:
    if (owner := owner_of(weight)) is not None:
        owner.before_loan(weight)
    weight.count_loan()


@contextlib.contextmanager
def without_loans() -> Iterator[None]:
    """For torch's code that takes a shard and keeps nothing of it.

    A loan that never ended would make the host wait at every later layer, and rule out jamming.
    """
    token = _is_lending.set(False)
    try:
        yield
    finally:
        _is_lending.reset(token)


def shard_taken(tensor: Tensor) -> None:
    """The script has the shard itself, so that loan never ends."""
    with compat.no_torch_function():
        if (weight := weight_of(root_of(tensor))) is not None and _is_lending.get():
            _begin_loan(weight)


def shard_replaced(tensor: Tensor) -> None:
    if (weight := weight_of(tensor)) is not None:
        weight.count_replacement()


def pointer(tensor: Tensor) -> int:
    """Equal for tied weights alone, since scripts find ties that way.

    torch's own code gets DTensor's 0. By that a checkpoint knows a subclass, and an RNN that it
    cannot flatten its weights.
    """
    weight = weight_of(root := root_of(tensor))
    if not _is_lending.get() or (weight is not None and weight.is_recurrent):
        return 0
    return _UNMAPPED + (id(root) << 12) + int(tensor.storage_offset())
