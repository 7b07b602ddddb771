"""Turns ops on lazy logits into formulas, and runs reductions of those. See Note [Formulas]."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.compat.nested import tensors_in
from fsdpc.runtime.loss.formulas import Chunks, Formula, PerRow, Rows, Stack
from fsdpc.runtime.loss.head import Buffer, Head, class_dim, exact_dtype

aten = torch.ops.aten
_OVER_CLASSES = {aten.logsumexp, aten.amax, aten.amin, aten.max, aten.min, aten.argmax}
_OVER_CLASSES |= {aten.argmin, aten.topk, aten.var, aten.std, aten.linalg_vector_norm, aten.any}
_ELEMENTWISE = {aten.where, aten.masked_fill, aten.xlogy, aten.logaddexp, aten.tanh_backward}
_PADDING = (aten.slice_backward.default, aten.select_backward.default)
_MOST_KEPT = 1024  # of each row, by `topk`
MOST_STACKED = 8


class Lazy(Tensor):
    """A tensor whose memory is a buffer."""

    buffer: Buffer

    @staticmethod
    def __new__(cls, buffer: Buffer, like: Tensor, device: torch.device) -> Any:
        """Makes a tensor with the layout and dtype of `like`, but no memory."""
        lazy = compat.tensor_without_memory(cls, like, device)
        lazy.buffer = buffer
        compat.forbid_pointer(lazy)
        return lazy

    def __init__(self, *_: Any) -> None: ...


def is_rowwise(value: Any) -> TypeGuard[Lazy]:
    """True for lazy logits that are too large to be dense, with the classes last."""
    head = value.buffer.head if isinstance(value, Lazy) else None
    if head is None or not head.is_tight or head.is_observed or not value.numel():
        return False
    return class_dim(value, head.classes) == value.dim() - 1


def _head(logits: Lazy) -> Head:
    assert logits.buffer.head is not None
    return logits.buffer.head


def chunks_of(logits: Lazy) -> Chunks:
    return Chunks(logits.buffer.rows_for(logits))


def from_formula(
    like: type[Lazy], head: Head, formula: Formula, shape: Sequence[int], dtype: torch.dtype
) -> Lazy:
    with compat.no_dispatch_at_all():
        layout = torch.empty(shape, dtype=dtype, device="meta")
    buffer = Buffer(head, None, (), formula, layout.numel() // head.classes)
    return like(buffer, layout, head.hidden.device)


def per_row(values: Tensor, shape: Sequence[int]) -> PerRow:
    """A copy, with a row for each of a result of this shape."""
    rows = values.detach().expand(*shape[:-1], values.shape[-1])
    return PerRow(rows.clone(memory_format=torch.contiguous_format).view(-1, values.shape[-1]))


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result with no dense logits, or NotImplemented."""
    lazy = [each for each in tensors_in((args, kwargs)) if isinstance(each, Lazy)]
    packet, logits = op.overloadpacket, lazy[0]
    if not all(map(is_rowwise, lazy)) or compat.op_writes(op) or tensors_in(kwargs):
        return NotImplemented
    given = compat.bound_arguments(op, args, kwargs)
    dims = given.get("dim")
    dims = {each % logits.dim() for each in ([dims] if isinstance(dims, int) else dims or ())}
    is_last = dims == {logits.dim() - 1}
    if op in _PADDING and logits is args[0] and len(args[1]) - 1 > args[2] % len(args[1]):
        pad = functools.partial(op, input_sizes=args[1][:-1], dim=args[2] % len(args[1]))
        rest = dict(list(given.items())[3:])
        return _padded(logits, lambda numbers: pad(numbers, **rest))
    if op is aten.index_put.default and _is_scattered(*args[:3]):
        blank = torch.zeros(args[0].shape[:-1], dtype=torch.int64, device=logits.device)
        return _padded(args[2], functools.partial(blank.index_put_, args[1]))
    if op is aten.stack.default and given.get("dim", 0) == 0:
        return _stacked(args[0])
    if packet is aten.sum and logits is args[0]:
        return _sum(logits, dims or set(range(logits.dim())), given)
    if packet in _OVER_CLASSES and is_last and given.get("k", 0) <= _MOST_KEPT:
        return _over_classes(op, logits, given)
    is_elementwise = packet in _ELEMENTWISE or torch.Tag.pointwise in op.tags
    is_pure = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}.isdisjoint(
        op.tags
    )
    if (is_elementwise and is_pure) or (packet in compat.softmaxes and is_last):
        return _deferred(op, logits, given | ({"dim": 1} if dims else {}))
    return NotImplemented


def _deferred(op: Any, logits: Lazy, given: dict[str, Any]) -> Any:
    tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    shape, head = torch.broadcast_shapes(*(t.shape for t in tensors.values())), _head(logits)
    if shape[-1] != head.classes or len(tensors) != len(tensors_in(given)):
        return NotImplemented
    operands, samples = dict[str, Rows | PerRow](), dict[str, Tensor]()
    for name, each in tensors.items():
        with compat.no_dispatch_at_all():  # to learn the result's dtype
            samples[name] = torch.empty(
                [1, 1][: 2 * bool(each.dim())], dtype=each.dtype, device="meta"
            )
        if isinstance(each, Lazy):
            operands[name] = each.buffer.rows_for(each, shape[:-1])
        elif type(each) not in (Tensor, torch.nn.Parameter):
            return NotImplemented
        elif all(n == 1 or not s for n, s in zip(each.shape[:-1], each.stride(), strict=False)):
            given[name] = each.detach()[(0,) * (each.dim() - 1)].clone()  # the same for each row
        elif each.shape[-1] == 1 or not each.stride(-1):
            operands[name] = per_row(each[..., :1], shape)
        else:
            return NotImplemented  # it is as large as dense logits
    with compat.no_dispatch_at_all():
        result = op(**given | samples)
    if not isinstance(result, Tensor):
        return NotImplemented
    fixed = {name: each for name, each in given.items() if name not in operands}
    function = functools.partial(_apply, op, fixed, list(operands), head.classes)
    return from_formula(
        type(logits), head, Formula(function, [*operands.values()]), shape, result.dtype
    )


def _apply(op: Any, fixed: dict[str, Any], names: list[str], classes: int, *rows: Tensor) -> Tensor:
    wide = [each.expand(-1, classes) for each in rows]
    if op.overloadpacket in compat.softmaxes:  # their backward does not broadcast its gradient
        fixed = {k: v.expand_as(wide[0]) if isinstance(v, Tensor) else v for k, v in fixed.items()}
    return op(**fixed, **dict(zip(names, wide, strict=True)))


def _stacked(parts: Sequence[Tensor]) -> Any:
    first, lazy = parts[0], [each for each in parts if isinstance(each, Lazy)]
    is_alike = all((each.shape, each.dtype) == (first.shape, first.dtype) for each in parts)
    if not (is_alike and len(lazy) == len(parts) <= MOST_STACKED):
        return NotImplemented
    formula = Stack([each.buffer.rows_for(each) for each in lazy])
    shape = len(parts), *first.shape
    return from_formula(type(lazy[0]), _head(lazy[0]), formula, shape, first.dtype)


def _over_classes(op: Any, logits: Lazy, given: dict[str, Any]) -> Any:
    first, *_ = given
    given["dim"] = 1 if isinstance(given["dim"], int) else [1]
    parts = chunks_of(logits).map(lambda values: op(**given | {first: values}))

    def join(each: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(each)).view((*logits.shape[:-1], *each[0].shape[1:]))

    return (
        join(parts) if isinstance(parts[0], Tensor) else tuple(map(join, zip(*parts, strict=True)))
    )


def _sum(logits: Lazy, dims: set[int], given: dict[str, Any]) -> Any:
    last, dtype = logits.dim() - 1, given.get("dtype") or logits.dtype
    if not dtype.is_floating_point or (last not in dims and len(dims) < last):
        return NotImplemented
    shape = [1 if dim in dims else size for dim, size in enumerate(logits.shape)]
    along, exact = int(last in dims), exact_dtype(dtype)
    parts = torch.cat(chunks_of(logits).map(lambda each: each.sum(along, True, dtype=exact)))
    total = parts.view(*logits.shape[:-1], 1).sum(sorted(dims), True) if along else parts.sum(0)
    kept = [size for dim, size in enumerate(shape) if given.get("keepdim") or dim not in dims]
    return total.to(dtype).view(kept)


def _padded(logits: Lazy, place: Callable[[Tensor], Tensor]) -> Lazy:
    """Puts these rows among rows of zeros. `place` lays out their numbers, which count from 1."""
    rows = logits.buffer.rows_for(logits)
    numbers = place(rows.order.view(logits.shape[:-1]) + 1)
    moved = rows._replace(order=(numbers.flatten() - 1).clamp(min=0), key=(object(),))
    formula = Formula(_masked, [moved, PerRow(numbers.reshape(-1, 1) > 0)])
    shape = *numbers.shape, logits.shape[-1]
    return from_formula(type(logits), _head(logits), formula, shape, logits.dtype)


def _masked(values: Tensor, is_kept: Tensor) -> Tensor:
    return torch.where(is_kept, values, 0)


def _zeros(classes: int, dtype: torch.dtype, rows: Tensor) -> Tensor:
    return torch.zeros(len(rows), classes, dtype=dtype, device=rows.device)


def new_zeros(logits: Lazy, shape: Sequence[int]) -> Lazy:
    """Lazy zeros, into which the backward of `logits[mask]` scatters its gradient."""
    rows = per_row(torch.zeros(1, dtype=torch.bool, device=logits.device), shape)
    formula = Formula(functools.partial(_zeros, shape[-1], logits.dtype), [rows])
    return from_formula(type(logits), _head(logits), formula, shape, logits.dtype)


def _is_scattered(base: Any, indices: Sequence[Tensor | None], values: Any) -> bool:
    """True where a mask puts lazy rows among zeros."""
    if not (is_rowwise(base) and is_rowwise(values) and values.dim() == 2) or base.buffer.steps:
        return False
    is_zero = getattr(getattr(base.buffer.formula, "function", None), "func", None) is _zeros
    masks = [each for each in indices if each is not None and each.dtype == torch.bool]
    return is_zero and len(indices) == len(masks) == 1 and masks[0].shape == base.shape[:-1]
