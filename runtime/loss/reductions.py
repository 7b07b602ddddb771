"""Sums, gathers and losses of logits that are too large to be dense. See Note [Formulas].

torch's own backward of each would make a dense gradient, so these stand in above autograd. Each
returns None where it needs the dense logits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from fsdpc.runtime import compat
from fsdpc.runtime.loss.formulas import Formula
from fsdpc.runtime.loss.head import Head, exact_dtype
from fsdpc.runtime.loss.rowwise import (
    MOST_STACKED,
    Lazy,
    chunks_of,
    from_formula,
    is_rowwise,
    per_row,
)

_REDUCTIONS = ("none", "sum", "mean")


def _remember(ctx: Any, logits: Lazy) -> None:
    """The head is held weakly, since its own node frees it when backward has passed."""
    ctx.kind, ctx.head, ctx.shape = type(logits), logits.buffer.origin, logits.shape
    ctx.dtype = logits.dtype


def _gradient(ctx: Any, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The logits' gradient, `function(*operands)`, lazy if it can be. Each has a row a token."""
    if torch.is_grad_enabled() or (head := ctx.head()) is None:
        return function(*(each.expand(*ctx.shape[:-1], -1) for each in operands))
    formula = Formula(function, [per_row(each, ctx.shape) for each in operands])
    return from_formula(ctx.kind, head, formula, ctx.shape, ctx.dtype)


class _SumOfClasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Lazy) -> Tensor:
        _remember(ctx, logits)
        with compat.no_torch_function():
            return compat.without_base(logits.sum(-1, True, dtype=exact_dtype(logits.dtype)))

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _gradient(ctx, functools.partial(_spread, ctx.shape[-1]), grad.to(ctx.dtype))


def _spread(classes: int, rows: Tensor) -> Tensor:
    return rows.expand(*rows.shape[:-1], classes)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Lazy, index: Tensor) -> Tensor:
        _remember(ctx, logits)
        ctx.index, chunks = index.clone(), chunks_of(logits)
        parts = iter(index.reshape(-1, index.shape[-1]).split(chunks.size))
        found = torch.cat(chunks.map(lambda values: values.gather(1, next(parts))))
        return compat.without_base(found.view(index.shape))

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gradient(ctx, functools.partial(_scatter, ctx.shape[-1]), ctx.index, grad), None


def _scatter(classes: int, index: Tensor, rows: Tensor) -> Tensor:
    return rows.new_zeros(*rows.shape[:-1], classes).scatter_add(-1, index, rows)


class _Extreme(torch.autograd.Function):
    """`amax` or `amin`. torch's backward looks for the value that its forward returned, but a chunk
    of other rows may round differently. This one looks for the extreme in its own chunk.
    """

    @staticmethod
    def forward(ctx: Any, logits: Lazy, reduce: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.function = functools.partial(_share_among_extremes, reduce)
        with compat.no_torch_function():
            return compat.without_base(reduce(logits, -1, True))

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (logits,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_rowwise(logits):
            return ctx.function(logits.detach().contiguous(), grad), None
        operands = logits.buffer.rows_for(logits), per_row(grad, logits.shape)
        formula, head = Formula(ctx.function, operands), cast(Head, logits.buffer.head)
        return from_formula(type(logits), head, formula, logits.shape, logits.dtype), None


def _share_among_extremes(reduce: Callable[..., Tensor], values: Tensor, grad: Tensor) -> Tensor:
    is_extreme = values == reduce(values, -1, True)
    return is_extreme * (grad / is_extreme.sum(-1, True))


def _is_over_classes(input: Tensor, dim: Any) -> bool:
    """True for a reduction over the classes alone, whose gradient is needed."""
    dims = list(dim) if isinstance(dim, Sequence) else [dim]
    is_last = len(dims) == 1 and type(dims[0]) is int and dims[0] in (-1, input.dim() - 1)
    return is_last and torch.is_grad_enabled() and input.requires_grad and is_rowwise(input)


def _extreme(
    reduce: Callable[..., Tensor],
    input: Tensor,
    dim: Any = (),
    keepdim: bool = False,
    **others: Any,
) -> Tensor | None:
    if others or not _is_over_classes(input, dim):
        return None
    found = _Extreme.apply(input, reduce)
    return found if keepdim else found.squeeze(-1)


def _select(select: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`topk`, or `max` or `min` with their indices. The values are gathered by those."""
    given = (*args[1:], -1) if select is torch.topk else (*args, None)
    if kwargs.keys() & {"out", "axis"} or not _is_over_classes(input, kwargs.get("dim", given[0])):
        return None
    with torch.no_grad():
        found = select(input, *args, **kwargs)
    values = _gather(input, -1, found.indices.reshape(*input.shape[:-1], -1))
    return values if values is None else type(found)((values.view_as(found.indices), found.indices))


def _sum(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    is_mean: bool = False,
    **others: Any,
) -> Tensor | None:
    is_several = dim is None or isinstance(dim, Sequence)
    dims: list[Any] = list(cast(Any, dim) or range(input.dim())) if is_several else [dim]
    is_valid = all(isinstance(each, int) and -input.dim() <= each < input.dim() for each in dims)
    if others or not (is_valid and is_rowwise(input) and (dtype or input.dtype).is_floating_point):
        return None
    if not input.is_floating_point():
        return None
    if input.dim() - 1 in {each % input.dim() for each in dims}:
        total = _SumOfClasses.apply(input).sum(dims, keepdim)
    elif (folded := _fold(torch.add, input, dims, keepdim)) is not None:
        total = folded
    else:
        return None
    total = total / math.prod(input.shape[each] for each in dims) if is_mean else total
    upcasts = not is_mean and _is_upcast(input)
    return total.to(dtype or (total.dtype if upcasts else input.dtype))


def _is_upcast(input: Tensor) -> bool:
    """A GPU's autocast gives sums in fp32."""
    return input.device.type == "cuda" and torch.is_autocast_enabled("cuda")


def _fold(
    join: Callable[[Tensor, Tensor], Tensor], input: Tensor, dims: Sequence[int], keepdim: bool
) -> Tensor | None:
    """Reduces a short first dimension, such as that of `torch.stack`, with an elementwise op."""
    if list(dims) not in ([0], [-input.dim()]) or input.dim() < 3:
        return None
    if not 1 < len(input) <= MOST_STACKED:
        return None
    total = functools.reduce(join, (each.to(exact_dtype(each.dtype)) for each in input.unbind()))
    return total.unsqueeze(0) if keepdim else total


def _logsumexp(
    input: Tensor, dim: int | Sequence[int] = (), keepdim: bool = False, **others: Any
) -> Tensor | None:
    """Over a short first dimension. Over the classes, torch's own backward stays lazy."""
    if others or not (is_rowwise(input) and input.is_floating_point()):
        return None
    total = _fold(torch.logaddexp, input, [dim] if isinstance(dim, int) else dim, keepdim)
    return total if total is None or _is_upcast(input) else total.to(input.dtype)


def _gather(input: Tensor, dim: Any, index: Tensor, **others: Any) -> Tensor | None:
    if others or not is_rowwise(input) or dim not in (-1, input.dim() - 1):
        return None
    fits = type(index) is Tensor and index.shape[:-1] == input.shape[:-1] and index.numel()
    return _Gather.apply(input, index) if fits else None


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


def _exact(tensor: Tensor) -> Tensor:
    """Autocast runs losses in fp32."""
    is_on = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return tensor.to(exact_dtype(tensor.dtype)) if is_on else tensor


def _kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor | None:
    is_plain = size_average is None and reduce is None and reduction in (*_REDUCTIONS, "batchmean")
    if not (is_plain and is_rowwise(input) and is_rowwise(target)):
        return None
    input, target = _exact(input), _exact(target)
    terms = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    return terms.sum() / len(input) if reduction == "batchmean" else _reduce(terms, reduction)


def _mse_loss(input: Tensor, target: Tensor, reduction: str = "mean", **others: Any) -> Any:
    is_plain = all(each is None for each in others.values()) and reduction in _REDUCTIONS
    if not (is_plain and is_rowwise(input) and is_rowwise(target) and input.shape == target.shape):
        return None
    return _reduce((_exact(input) - _exact(target)).square(), reduction)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    normalises: bool = True,
) -> Tensor | None:
    """For what the quicker one in losses.py leaves: class weights, soft targets and formulas."""
    is_plain = size_average is None and reduce is None and reduction in _REDUCTIONS
    if not (is_plain and 0 <= label_smoothing <= 1 and input.dim() > 1):
        return None
    if not is_rowwise(scores := input.movedim(1, -1)):
        return None
    classes, dtype = scores.shape[-1], _exact(scores).dtype
    is_soft = normalises and target.shape == input.shape and is_rowwise(target.movedim(1, -1))
    is_hard = type(target) is Tensor and (target.dtype, target.shape) == (
        torch.int64,
        scores.shape[:-1],
    )
    if not (is_soft or is_hard) or (weight is not None and weight.shape != (classes,)):
        return None
    exact = scores.to(exact_dtype(dtype))
    logs = exact.log_softmax(-1) if normalises else exact
    logs = logs if weight is None else logs * weight
    if is_soft:
        shares = target.movedim(1, -1) * (1 - label_smoothing) + label_smoothing / classes
        return _reduce(-(logs * shares).sum(-1), reduction).to(dtype)
    labels = target * (counted := target != ignore_index)
    losses = (label_smoothing - 1) * logs.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    losses = losses - label_smoothing * logs.mean(-1) if label_smoothing else losses
    losses = torch.where(counted, losses, 0)
    if reduction != "mean":
        return _reduce(losses, reduction).to(dtype)
    return (losses.sum() / (counted if weight is None else weight[labels] * counted).sum()).to(
        dtype
    )


REDUCTIONS: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((torch.sum, Tensor.sum), _sum),
    **dict.fromkeys((torch.mean, Tensor.mean), functools.partial(_sum, is_mean=True)),
    **dict.fromkeys((torch.logsumexp, Tensor.logsumexp), _logsumexp),
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    **{
        getattr(owner, name): functools.partial(stand_in, getattr(torch, name))
        for stand_in, names in ((_extreme, ("amax", "amin")), (_select, ("topk", "max", "min")))
        for name in names
        for owner in (torch, Tensor)
    },
    functional.kl_div: _kl_div,
    functional.mse_loss: _mse_loss,
    functional.cross_entropy: _cross_entropy,
    functional.nll_loss: functools.partial(_cross_entropy, normalises=False),
}
