"""Finds the weight and the model behind a tensor."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from fsdpc.runtime.comm.deadlocks import script_line
from fsdpc.runtime.comm.errors import RanksDisagree
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.weight import Weight

# Keyed by id(), because `Module.to` refuses a parameter that has weak references.
_weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


class Owner(Protocol):
    """The model that a parameter belongs to."""

    model: nn.Module

    def computing(self) -> bool:
        """Whether the caller is the model's forward, or a checkpoint's recomputation of it."""

    def in_step(self) -> bool:
        """Whether the ranks are in a scope, where any of them may request a gather."""

    def meet(self, what: str) -> None:
        """Waits for all ranks to come to `what`, and raises if some do anything else."""

    def read(self, weight: Weight) -> Tensor:
        """The unsharded weight, gathered if need be."""

    def read_exact(self, weight: Weight) -> Tensor:
        """The whole weight in its shards' dtype, between steps. One rank alone may ask."""

    def serves_lone_ranks(self) -> bool:
        """True between the steps of a model that was prepared. See Note [Lone ranks]."""

    def count_edit(self) -> None:
        """This rank changes a shard between steps, in a way that the others cannot follow."""

    def after_copy(self, weight: Weight, before: Tensor, whole: Tensor | None) -> bool:
        """This rank has copied `whole`, or else a sharded tensor, over the shard `before`.

        Returns True if not all ranks did, and so the others have now been brought along.
        """

    def wrap(self, func: Callable[..., Any], weight: Weight) -> Callable[..., Any]:
        """What to call in place of `func` on the unsharded weight, which may be a head's."""

    def before_write(self, weight: Weight) -> None:
        """The values of a plain tensor are about to go into this weight's shard."""

    def after_write(self, weight: Weight) -> None:
        """This weight's shard has changed."""

    def after_set(self, weight: Weight, is_gradient: bool, value: Tensor, shard: Tensor) -> None:
        """The script has set `.grad` or `.data` to a plain `value`, whose copy is `shard`."""

    def before_early_read(self) -> None:
        """The script is about to read a gradient that is not reduced yet."""

    def before_loan(self, weight: Weight) -> None:
        """The script is about to get a plain alias of this weight's shard."""

    def reshard(self, *groups: Group) -> None: ...


def register(param: Tensor, weight: Weight, owner: Owner) -> None:
    """Records the weight and the model behind `param`. Call it before `weight.bind(param)`."""
    if _weights.get(id(getattr(weight, "param", None))) is weight:
        del _weights[id(weight.param)]
    _weights[id(param)], weight.owner = weight, weakref.ref(owner)
    vars(param)["origin"] = weakref.ref(weight)


def weight_of(param: Any) -> Weight | None:
    return _weights.get(id(param))


def owner_of(weight: Weight | None) -> Owner | None:
    return None if weight is None else weight.owner()


def origin_of(tensor: Tensor) -> Weight | None:
    """The weight that `tensor` is, is the gradient of, or was computed from."""
    origin = vars(tensor).get("origin")
    return origin and origin()


def waiting(tensor: Tensor) -> AbstractContextManager[None]:
    """Returns a context for a collective on the tensor's mesh, which reports a long wait."""
    if (weight := origin_of(tensor)) is None:
        return contextlib.nullcontext()
    return weight.comm.waiting_for(f"the other shards of {weight.name}")


def meet(tensor: Tensor, what: str) -> None:
    """Makes sure that all ranks have come to `what`, which needs all of the tensor's shards.

    Inside a step an agreement would end the program, so the ranks do not meet there.
    """
    if (weight := origin_of(tensor)) is None or (owner := owner_of(weight)) is None:
        return
    try:
        if not owner.in_step():
            owner.meet(f"{what} over the shards of {weight.name}")
    except RanksDisagree as error:
        raise RanksDisagree(
            f"{script_line()} takes {what} of {describe(tensor)}, which needs every rank's shard. "
            f"Run that line on every rank, and then let one rank use the result.\n{error}"
        ) from None


def describe(tensor: Tensor) -> str:
    if (weight := origin_of(tensor)) is None:
        return "a sharded tensor"
    if weight.param is tensor:
        return f"the parameter {weight.name}"
    if weight.param.grad is tensor:
        return f"the gradient of {weight.name}"
    return f"a sharded tensor made from {weight.name}"
