"""Cross-entropy of a head's output, and its gradients, one chunk of rows at a time."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsdpc.runtime.loss import products
from fsdpc.runtime.loss.formulas import RowOp
from fsdpc.runtime.loss.head import Head, exact_dtype

Needs = tuple[bool, ...]  # whether the hidden states, the weight and the bias want a gradient


class Transform(NamedTuple):
    """`outer * tanh(inner * x)` if it is capped, and else `inner * x`."""

    inner: float = 1.0
    is_capped: bool = False
    outer: float = 1.0
    is_normalised: bool = False  # a log_softmax follows

    @staticmethod
    def of(steps: tuple[RowOp, ...], dtype: torch.dtype) -> Transform | None:
        """Folds `steps` into one Transform, or returns None if they do not fit its form.

        The kernel works in fp32, so it ignores a cast that keeps every value of the head's `dtype`.
        """
        inner, is_capped, outer, is_normalised = Transform()
        for kind, args in steps:
            if kind == "log_softmax":
                is_normalised = True
            elif kind == "to":
                old, new = torch.finfo(dtype), torch.finfo(args[0])
                if new.eps > old.eps or new.max < old.max:
                    return None
            elif is_normalised or (is_capped and kind == "tanh"):
                return None
            elif kind == "tanh":
                is_capped = True
            else:
                factor = args[0] if kind == "mul" else 1 / args[0]
                inner, outer = (inner, outer * factor) if is_capped else (inner * factor, outer)
        return Transform(inner, is_capped, outer, is_normalised)


class Problem(NamedTuple):
    head: Head
    rows: Tensor  # of the head's output, one for each label
    labels: Tensor  # all valid
    transform: Transform
    smoothing: float


def cross_entropy(
    problem: Problem, scales: Tensor, needs: Needs, counted: Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    """Each label's loss, and the gradients of the losses' sum when weighted by `scales`.

    A label that is not `counted` has a scale of 0, and its loss is never read.
    """
    head, rows, labels, transform, smoothing = problem
    weight, exact, count = head.weight, exact_dtype(head.weight.dtype), len(rows)
    scales = scales.to(exact) * (transform.inner * transform.outer)
    # Chunks of one size share one compiled kernel. The last is filled with rows that weigh nothing.
    chunks = -(-count // head.chunk)
    size = -(-count // chunks)
    if (kept := head.kept_rows(counted, size)) is not None:
        rows, labels, scales = (each[kept] for each in (rows, labels, scales))
        chunks = -(-len(kept) // size)
    if extra := chunks * size - len(rows):
        rows, labels = (torch.cat([each, each[-1:].expand(extra)]) for each in (rows, labels))
        scales = functional.pad(scales, (0, extra))
    logits = products.new_logits(head, size)
    of_hidden = torch.zeros_like(head.hidden) if needs[0] else None
    of_weight = products.WeightGradient(head, chunks) if needs[1] else None
    of_bias = weight.new_zeros(head.classes, dtype=exact) if needs[2] else None
    head.watch(logits, of_hidden)
    softmax, losses = head.fused or functools.partial(_in_place, head), list[Tensor]()
    for row, label, scale in zip(*(t.split(size) for t in (rows, labels, scales)), strict=True):
        hidden = head.hidden.index_select(0, row)
        products.project(head, hidden, logits)
        # Copies, because Dynamo would guard on the tensors behind views.
        label, scale = label[:, None].clone(), scale[:, None].clone()
        losses.append(softmax(logits, label, scale if any(needs) else None, transform, smoothing))
        if of_hidden is not None:
            of_hidden.index_add_(0, row, products.hidden_gradient(head, logits))
        if of_weight is not None:
            of_weight.add(logits, hidden)
        if of_bias is not None:
            of_bias += logits.sum(0, dtype=exact)
    del logits  # rounding the weight's gradient takes some memory
    gradients = [
        of_hidden,
        None if of_weight is None else of_weight.finish(),
        None if of_bias is None else of_bias.to(weight.dtype),
    ]
    found = torch.cat(losses)[:, 0]
    if kept is None:
        return found[:count], gradients
    return found.new_zeros(count).index_copy_(0, kept, found[: len(kept)]), gradients


def fusible(
    logits: Tensor, label: Tensor, scale: Tensor | None, transform: Transform, smoothing: float
) -> Tensor:
    """Returns a chunk's losses. With a `scale`, it turns `logits` into their gradient."""
    block = logits.to(exact_dtype(logits.dtype)) * transform.inner
    if transform.is_capped:
        capped = block.tanh()
        block = capped * transform.outer
    total, wanted = block.logsumexp(1, keepdim=True), block.gather(1, label)
    if smoothing:
        wanted = wanted * (1 - smoothing) + block.mean(1, keepdim=True) * smoothing
    losses, classes = total - wanted, logits.shape[1]
    if scale is not None:
        is_label = torch.arange(classes, device=logits.device) == label
        truth = is_label.to(block.dtype) * (1 - smoothing) + smoothing / classes
        gradient = ((block - total).exp() - truth) * scale
        logits.copy_(gradient * (1 - capped.square()) if transform.is_capped else gradient)
    return losses


def _in_place(
    head: Head,
    logits: Tensor,
    label: Tensor,
    scale: Tensor | None,
    transform: Transform,
    smoothing: float,
) -> Tensor:
    """As `fusible`, with the fewest temporaries that uncompiled ops can have."""
    block, capped = logits.to(exact_dtype(logits.dtype)), None
    if transform.inner != 1:
        block.mul_(transform.inner)
    if transform.is_capped:
        torch.mul(capped := block.tanh(), transform.outer, out=block)
    head.watch(block, capped)
    block.sub_(block.amax(1, keepdim=True))
    wanted = block.gather(1, label)
    if smoothing:
        wanted = wanted.lerp(block.mean(1, keepdim=True), smoothing)
    total = block.exp_().sum(1, keepdim=True)
    if scale is not None:
        block.mul_(scale / total).scatter_add_(1, label, scale * (smoothing - 1))
        if smoothing:
            block.sub_(scale * (smoothing / head.classes))
        if capped is not None:
            block.addcmul_(block, capped.square_(), value=-1)
        if block is not logits:
            logits.copy_(block)
    return total.log() - wanted
