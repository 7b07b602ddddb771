"""Notices the calls of a layer that may have written to a gathered weight unseen.

Note [Writes through data]
A write through `.data`, or through a pointer, leaves the version as it was, so only the values show
it. Comparing them costs time, so two kinds of call are let off. One is a single compiled graph,
where every write changes the version unless a Triton kernel makes it. The other is an uncompiled
call that asked for no such alias. To see that, it is given its weights as `Watched` tensors.
Their 16-bit casts are watched too, because backward may only rebuild a cast that is unchanged.

A GPU compares without making the host wait (params/comparisons.py). The error then comes at the end
of the backward, or of a forward that has none, and so before any optimizer's step.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.weight import Weight

# These give an alias of a tensor's memory that does not share its version.
_UNTRACKED = {
    *(vars(Tensor.__base__)["data"].__get__, Tensor.data_ptr, Tensor.numpy, Tensor.__array__),
    *(Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__),
}
# The weights of the running calls, by their storage, each with its call's suspects and thread.
_watching: dict[int | None, tuple[Weight, set[Weight], int]] = {}


class Watched(Tensor):
    """A gathered weight, its 16-bit cast, or a view of either. Other results of ops are plain."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(each in (Watched, Tensor) for each in types):
            return NotImplemented
        with compat.no_torch_function():
            result = func(*args, **kwargs or {})
            if not torch.compiler.is_compiling():
                _follow(func, args, result)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


compat.count_as_dense(Watched)


@compat.untraced
def _follow(func: Callable[..., Any], args: Any, result: Any) -> None:
    if func in _UNTRACKED and (found := _watching.get(compat.storage_id(args[0]))):
        found[1].add(found[0])
    elif func in _UNTRACKED and func is not Tensor.data_ptr:  # which a kernel needs to read it
        vars(compat.view_base(args[0]))["is_exposed"] = True
    for each in result if type(result) is tuple else (result,):
        if type(each) is Tensor and (compat.storage_id(each) in _watching or _is_cast(each, args)):
            each.__class__ = Watched


def _is_cast(tensor: Tensor, args: Any) -> bool:
    is_narrow = tensor.itemsize == 2 and args and type(args[0]) is Watched
    node = compat.view_base(tensor).grad_fn if is_narrow else None
    return node is not None and node.name() == "ToCopyBackward0"


@contextlib.contextmanager
def watching(shown: Mapping[Weight, Tensor]) -> Iterator[set[Weight]]:
    """Yields a set, which gets the weights that may be written to unseen during the block."""
    suspects, own = set[Weight](), dict[int | None, Tensor]()
    for weight, tensor in shown.items():
        if (earlier := _watching.get(storage := compat.storage_id(tensor))) is not None:
            if earlier[2] != threading.get_ident():  # another microbatch's call may end first
                suspects.add(weight)
        elif type(tensor) is Tensor:
            _watching[storage], own[storage] = (weight, suspects, threading.get_ident()), tensor
            tensor.__class__ = Watched
    try:
        yield suspects
    finally:
        for storage, tensor in own.items():
            del _watching[storage]
            tensor.__class__ = Tensor
