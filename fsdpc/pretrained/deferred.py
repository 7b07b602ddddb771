"""Parameters that stay in their checkpoint until they are used or sharded.

Note [Deferred parameters]
`from_pretrained` must return a model that a script can treat as any other, though no rank can hold
it. So each parameter is a tensor on `meta` that says it is on its device. Moving or casting it
changes only what it says. Any other use reads that one parameter whole, and from then on it is a
plain one. Sharding reads only this rank's rows of those that are left.

`torch.tensor`, `torch.as_tensor` and a plain tensor's `.data =` ask no subclass. The first two give
a tensor on `meta`, whose values raise when they are read, and the third raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from fsdpc.runtime import compat
from fsdpc.runtime.compat.nested import tensors_in
from fsdpc.runtime.tensors.unread import READER, Unread

# Fills a tensor, with values that have been cast to each of some dtypes in turn.
Fill = Callable[[Tensor, Sequence[torch.dtype]], None]

_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "stride", "storage_offset"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "layout"),
    *("is_contiguous", "is_sparse", "is_quantized", "is_nested", "is_mkldnn", "is_inference"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn", "retains_grad", "names"),
    *("__hash__", "_has_compatible_shallow_copy_type", "_version", "grad_dtype"),
}
_CASTS = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16")


@dataclass(eq=False)
class _Source:
    """A tensor and its aliases share one."""

    fill: Fill
    dtypes: tuple[torch.dtype, ...]
    device: torch.device
    value: Tensor | None = None


def deferred(fill: Fill, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    device = torch.empty(0, device=device).device  # with its index
    made = _made(_Source(fill, (dtype,), device), like.shape)
    return compat.pose_as_parameter(made).requires_grad_(like.requires_grad)


def _made(source: _Source, shape: Sequence[int]) -> Tensor:
    made = torch.empty(shape, dtype=source.dtypes[-1], device="meta")
    made.__class__, vars(made)["source"] = Deferred, source
    return made


class Deferred(Unread):
    source: _Source

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _apply(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_unread():
            self.read_whole()
            return self.__deepcopy__(memo)
        source = self.source
        twin = _made(_Source(source.fill, source.dtypes, source.device), self.shape)
        vars(twin).update(item for item in vars(self).items() if item[0] != "source")
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.read_whole()
        return self.__reduce_ex__(protocol)

    def is_unread(self) -> bool:
        return self.source.value is None

    def read_once(self) -> Tensor:
        if (source := self.source).value is not None:
            return source.value
        with torch.inference_mode(False), torch.no_grad(), compat.no_torch_function():
            value = torch.empty(self.shape, dtype=self.dtype, device=source.device)
            source.fill(value, source.dtypes)
        return value

    def read_whole(self) -> None:
        self.source.value = self.read_once()
        with torch.inference_mode(False):
            self.become(self.source.value)

    def leave_reader(self) -> None:
        fill, dtypes = self.source.fill, self.source.dtypes
        self.become(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        vars(self)[READER] = lambda tensor: fill(tensor, dtypes)

    def become(self, value: Tensor) -> None:
        """It stays the same object, for its ties and its optimizer."""
        with compat.no_torch_function():
            attributes = {name: each for name, each in vars(self).items() if name != "source"}
            if isinstance(value, Deferred):
                fresh = _made(value.source, value.shape).requires_grad_(self.requires_grad)
            elif isinstance(self, nn.Parameter):
                fresh = nn.Parameter(value.detach(), self.requires_grad)
            else:
                fresh = value.detach()
            vars(fresh).update(attributes)
            torch.utils.swap_tensors(self, fresh)


@torch.compiler.disable
def _apply(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    is_property = func.__name__ in ("__get__", "__set__")
    name = cast(Any, func).__self__.__name__ if is_property else func.__name__
    if isinstance(first, Deferred) and first.is_unread():
        with compat.no_torch_function():
            if (found := _without_reading(name, func, first, args, kwargs)) is not NotImplemented:
                return found
    for each in tensors_in((args, kwargs)):
        if isinstance(each, Deferred):
            each.read_whole()
    return func(*args, **kwargs)


def _without_reading(
    name: str, func: Callable[..., Any], tensor: Deferred, args: Any, kwargs: dict[str, Any]
) -> Any:
    source = tensor.source
    if name in _METADATA:
        return func(*args, **kwargs)
    if name in ("device", "is_cpu", "is_cuda", "is_meta", "is_xpu", "is_mps", "get_device"):
        return func(torch.empty(0, device=source.device))
    if name == "data" and len(args) > 1:
        return tensor.become(args[1])
    if name in ("data", "detach"):
        return _made(source, tensor.shape)
    needs_graph = torch.is_grad_enabled() and tensor.requires_grad
    if name in _CASTS and not needs_graph and not kwargs.get("copy"):
        example = torch.empty([0] * tensor.dim(), dtype=tensor.dtype, device=source.device)
        if (cast_to := func(example, *args[1:], **kwargs)) is example:
            return tensor
        if kwargs.get("memory_format") in (None, torch.preserve_format) and not cast_to.is_meta:
            dtypes = (*source.dtypes, cast_to.dtype)
            return _made(_Source(source.fill, dtypes, cast_to.device), tensor.shape)
    return NotImplemented
