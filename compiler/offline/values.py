"""Gives meta tensors values on demand, as when a model asks whether its batch is padded.

Each storage remembers the op that wrote it. Only the ops behind a value that Python asks for are
ever computed, so masks and activations are not allocated.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdpc.runtime import compat
from fsdpc.runtime.compat.nested import tensors_in
from fsdpc.runtime.model.boundary import Boundary

WEIGHTS, OTHER = "its weights", "a buffer or a constant"


class UnknownValue(Exception):
    """Python asked for a value that depends on `WEIGHTS` or on `OTHER`, which is the message."""


class Values:
    def __init__(self) -> None:
        # How to compute a storage's bytes, or why that cannot be done. It keeps no meta tensor
        # alive, because the profiler takes their lifetimes for the activations'.
        self.contents: weakref.WeakKeyDictionary[Any, Callable[[], Tensor] | str] = (
            weakref.WeakKeyDictionary()
        )

    def hide(self, tensor: Tensor, cause: str) -> Tensor:
        self.contents[tensor.untyped_storage()] = cause
        return tensor

    def why_unknown(self, nested: Any) -> str | None:
        on_meta = (tensor for tensor in tensors_in(nested) if tensor.is_meta)
        found = [self.contents.get(tensor.untyped_storage(), OTHER) for tensor in on_meta]
        return next((cause for cause in (WEIGHTS, OTHER) if cause in found), None)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.index.Tensor and args[0].is_meta:
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
        to_host = op is compat.to_copy and str(kwargs.get("device")) == "cpu"
        if to_host or torch.Tag.data_dependent_output in op.tags:
            return self._compute(op, args, kwargs)
        try:
            result = op(*args, **kwargs)
        except (NotImplementedError, RuntimeError):
            if torch.Tag.dynamic_output_shape not in op.tags:
                raise
            return compat.tree_map_only(Tensor, self._to_meta, self._compute(op, args, kwargs))
        if not op.is_view and op not in compat.hidden_views:
            self._remember(op, args, kwargs, result)
        return result

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        """A mask decides the result's shape, but the values that it picks from are not needed."""
        if index is None or index.dtype != torch.bool:
            return [index]
        return list(self.run(torch.ops.aten.nonzero.default, (index,), {}).unbind(1))

    def _to_meta(self, tensor: Tensor) -> Tensor:
        return self.run(compat.to_copy, (tensor,), {"device": torch.device("meta")})

    def _compute(self, op: Any, args: Any, kwargs: Any) -> Any:
        if cause := self.why_unknown((args, kwargs)):
            raise UnknownValue(cause)
        return self._deferred(op, args, kwargs)()

    def _remember(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        cause = None if _reads_only_shapes(op) else self.why_unknown((args, kwargs))
        call = cause or self._deferred(op, args, kwargs)
        for index, tensor in enumerate(tensors_in(result)):
            if tensor.is_meta:
                self.contents[tensor.untyped_storage()] = (
                    call if isinstance(call, str) else _written(self._reader(tensor), call, index)
                )

    def _reader(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Gives a copy of what `tensor` holds now, or zeros if that is unknown."""
        storage, dtype = tensor.untyped_storage(), tensor.dtype
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        contents = self.contents.get(storage)
        if not callable(contents):
            contents = functools.partial(torch.zeros, storage.nbytes(), dtype=torch.uint8)
        return lambda: contents().clone().view(dtype).as_strided(*geometry)

    def _deferred(self, op: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
        """The call on the CPU, with the values that its arguments have now."""

        def defer(value: Any) -> Callable[[], Any]:
            if isinstance(value, Tensor) and value.is_meta:
                return self._reader(value)
            return lambda: torch.device("cpu") if isinstance(value, torch.device) else value

        deferred = compat.tree_map(defer, (args, kwargs))

        def call() -> Any:
            args, kwargs = compat.tree_map(lambda each: each(), deferred)
            return op(*args, **kwargs)

        return call


def keep_constants(boundaries: Sequence[Boundary]) -> None:
    """A trunk may build a tensor from Python's numbers, such as an image's grid, and read it back.
    torch would drop the values before any op saw them.
    """
    for boundary in boundaries:
        vars(boundary)["call"] = functools.partial(_call, boundary.call, boundary)


def _call(call: Callable[..., Any], boundary: Boundary, *args: Any) -> Any:
    is_uncompiled = boundary.compiled is None or not boundary.is_worth_compiling(args[2])
    mode: Any = _Constants() if is_uncompiled else contextlib.nullcontext()  # Dynamo would trace it
    with compat.without_function_modes(_Constants), mode:
        return call(*args)


class _Constants(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_made = func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta"
        if is_made and not tensors_in((args, kwargs)) and not kwargs.get("requires_grad"):
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return func(*args, **kwargs)


def _written(
    target: Callable[[], Tensor], call: Callable[[], Any], index: int
) -> Callable[[], Tensor]:
    """Gives the bytes of `target`'s storage, once it holds one of the call's results."""

    @functools.cache
    def contents() -> Tensor:
        tensor = target().copy_(tensors_in(call())[index])
        return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())

    return contents


def _reads_only_shapes(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")
