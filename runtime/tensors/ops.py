"""Sorts torch's functions by what they do to a sharded tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdpc.runtime import compat

_VIEWING_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    *("__set__", "__delete__", "__hash__", "__len__", "__repr__", "__format__", "__dir__"),
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset"),
    *("element_size", "data_ptr", "untyped_storage", "get_device", "retain_grad"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_pinned"),
    *("register_hook", "register_post_accumulate_grad_hook", "backward", "grad"),
    *("_has_compatible_shallow_copy_type", "_is_view"),
    *("requires_grad_", "detach_"),
}
_OPERATORS = {f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul", "div", "pow")} | {
    "__itruediv__": "div_",
    "__ifloordiv__": "floor_divide_",
    "__imod__": "remainder_",
    "__iand__": "bitwise_and_",
    "__ior__": "bitwise_or_",
    "__ixor__": "bitwise_xor_",
    "__setitem__": "index_put_",
}
_FILLS = {"zero", "fill", "copy", "masked_fill"}
# These write by position, so an element's new value depends on no other element of the target.
_POSITIONAL = {
    *("index_put", "index_fill", "index_add", "index_copy", "masked_scatter", "put"),
    *("scatter", "scatter_add", "tril", "triu", "fill_diagonal", "eye", "constant"),
}
_SENDERS = {"send", "isend", "gather"}
_CASTS = {"float", "half", "bfloat16", "double"}


class Op(NamedTuple):
    name: str  # with no "_foreach_", and as a method where it is an operator
    is_metadata: bool  # it touches no element
    is_foreach: bool
    writes: bool  # to its first argument
    is_pointwise: bool
    is_random: bool
    is_positional: bool
    may_view: bool
    is_factory: bool  # its result takes only the shape and dtype
    initialises: bool = False  # it is one of `torch.nn.init`
    is_collective: bool = False  # of `torch.distributed`, and it fills its first argument


def op_of(func: Callable[..., Any]) -> Op:
    name = getattr(func, "__name__", "")
    attribute = getattr(getattr(func, "__self__", None), "__name__", "")
    if name == "__get__" or attribute == "data":
        return _property(attribute)
    module = getattr(func, "__module__", None)
    if module == "torch.distributed.distributed_c10d" and name not in _SENDERS:
        return Op(name, False, False, True, False, False, False, False, False, is_collective=True)
    return _function(name, module == "torch.nn.init")


@functools.cache
def _property(name: str) -> Op:
    views = name in _VIEWING_PROPERTIES
    return Op(name, not views, False, False, False, False, False, views, False)


@functools.cache
def _function(given: str, initialises: bool) -> Op:
    name = _OPERATORS.get(given, given).removeprefix("_foreach_")
    writes = name.endswith("_") and not name.endswith("__")
    stem = name.removesuffix("_") if writes else name
    tags = compat.op_tags(stem) | compat.op_tags(name)
    # torch's fused kernels for optimizers and scalers are pointwise, and DTensor knows them.
    is_pointwise = torch.Tag.pointwise in tags or stem in _FILLS or compat.is_fused_step(name)
    is_random = (initialises and stem != "constant") or (
        torch.Tag.nondeterministic_seeded in tags and "attention" not in name
    )
    return Op(
        name,
        given in _METADATA or torch.Tag.inplace_view in compat.op_tags(name),
        given.startswith("_foreach_"),
        writes,
        is_pointwise and not is_random,
        is_random,
        stem in _POSITIONAL,
        name in ("__getitem__", *_CASTS) or (not writes and compat.may_view(name)),
        name.endswith("_like") or name.startswith("new_"),
        initialises,
    )


def tensors_among(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """torch's functions take tensors singly, or in one list or tuple."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, (list, tuple)):
            found += [each for each in value if isinstance(each, Tensor)]
        elif isinstance(value, Tensor):
            found.append(value)
    return found
