"""The losses that can run in chunks. Each returns None where it needs the dense logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fsdpc.runtime import compat
from fsdpc.runtime.calls.saved import has_foreign_hooks
from fsdpc.runtime.loss import gradients
from fsdpc.runtime.loss.head import Buffer, class_dim, rows_of
from fsdpc.runtime.loss.kernel import Problem, Transform


def _cross_entropy(
    buffer: Buffer,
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
    is_plain = weight is None and size_average is None and reduce is None
    if not (is_plain and reduction in ("mean", "sum", "none") and 0 <= label_smoothing <= 1):
        return None
    loss = _run(buffer, input, 1, target, ignore_index, reduction, label_smoothing, normalises)
    if loss is None:
        return None
    upcasts = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    return loss.to(torch.promote_types(input.dtype, torch.float32) if upcasts else input.dtype)


def _nll_loss(buffer: Buffer, *args: Any, **kwargs: Any) -> Tensor | None:
    return _cross_entropy(buffer, *args, normalises=False, **kwargs)


def _gather(buffer: Buffer, input: Tensor, dim: Any, index: Tensor, **others: Any) -> Tensor | None:
    if others or not isinstance(dim, int) or not -input.dim() <= dim < input.dim():
        return None
    if type(index) is not Tensor or index.dim() != input.dim() or index.shape[dim] != 1:
        return None
    loss = _run(buffer, input, dim % input.dim(), index.squeeze(dim), None, "none", 0.0, False)
    return None if loss is None else loss.neg().unsqueeze(dim).to(input.dtype)


def _run(
    buffer: Buffer,
    logits: Tensor,
    dim: int,
    target: Tensor,
    ignore_index: int | None,
    reduction: str,
    smoothing: float,
    normalises: bool,
) -> Tensor | None:
    head = buffer.head if buffer.formula is None else None
    transform = None if head is None else Transform.of(buffer.steps, head.weight.dtype)
    if head is None or transform is None or not (normalises or transform.is_normalised):
        return None
    # A checkpoint's recomputation must save what its forward saved, so both are dense.
    if head.is_observed or has_foreign_hooks() or compat.in_backward():
        return None
    if (
        class_dim(logits, head.classes) != dim
        or not logits.numel()
        or compat.in_function_transform()
    ):
        return None
    rows, ports = rows_of(logits, buffer.all_rows(), dim), gradients.ports_behind(logits, head)
    expected = (torch.int64, rows.shape, rows.device)
    if type(target) is not Tensor or (target.dtype, target.shape, target.device) != expected:
        return None
    if ports is None:
        return None
    labels = target.reshape(-1)
    counted = torch.ones_like(labels, dtype=torch.bool)
    if ignore_index is not None:
        counted = labels != ignore_index
    problem = Problem(head, rows.reshape(-1), labels * counted, transform, smoothing)
    twin = Buffer(head, None, buffer.steps)
    loss = gradients.chunked(
        gradients.Loss(problem, counted, reduction, dim, twin, normalises), logits, ports
    )
    return loss.view(target.shape) if reduction == "none" else loss


LOSSES: dict[Any, Callable[..., Tensor | None]] = {
    functional.cross_entropy: _cross_entropy,
    functional.nll_loss: _nll_loss,
    torch.gather: _gather,
    Tensor.gather: _gather,
}
