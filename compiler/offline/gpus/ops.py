"""Ops that a GPU runs as one kernel, and that meta tensors would take apart."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat


def as_on_a_gpu() -> AbstractContextManager[None]:
    return compat.meta_overrides(scaled_dot_product_attention=_attend, dropout=_dropout)


def attention_flops(target: Any, args: Any) -> float:
    """0 for any other op. Backward redoes the scores, so it has five products to forward's two."""
    if target not in (ATTENTION, _ATTENTION_BACKWARD):
        return 0
    query, key, value, _, causal = args[:5]
    rows, columns = query.shape[-2], key.shape[-2]
    diagonal = min(rows, columns)
    pairs = rows * columns - causal * diagonal * (2 * columns - diagonal - 1) / 2
    scores, mixes = (1, 1) if target is ATTENTION else (3, 2)
    heads = query.shape[:-2].numel()
    return 2 * heads * pairs * (scores * query.shape[-1] + mixes * value.shape[-1])


# These have shapes and no kernels. Unlike torch's own, they are the same on every build.
_library = torch.library.Library("fsdpc_plan", "DEF")
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? bias, bool causal"
_library.define(f"attention({_INPUTS}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward({_INPUTS}, Tensor out, Tensor sums, Tensor gradient, bool of_bias)"
    " -> Tensor[]"
)
_library.define("dropout_mask(Tensor like) -> Tensor")
ATTENTION = torch.ops.fsdpc_plan.attention.default
_ATTENTION_BACKWARD = torch.ops.fsdpc_plan.attention_backward.default
DROPOUT_MASK = torch.ops.fsdpc_plan.dropout_mask.default


@torch.library.register_fake(ATTENTION, lib=_library)
def _attention_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:-1], value.shape[-1])
    out = torch.empty_like(query) if shape == query.shape else query.new_empty(shape)
    return out, query.new_empty(shape[:-1], dtype=torch.float32)


@torch.library.register_fake(_ATTENTION_BACKWARD, lib=_library)
def _gradient_shapes(*args: Any) -> list[Tensor]:
    query, key, _, bias = args[:4]
    gradients = [torch.empty_like(each) for each in args[:3]]
    return gradients + ([bias.new_empty(*query.shape[:-1], key.shape[-2])] if args[-1] else [])


@torch.library.register_fake(DROPOUT_MASK, lib=_library)
def _mask_shape(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.bool)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.causal = inputs[4]
    ctx.save_for_backward(*inputs[:4], *output)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, out, sums = ctx.saved_tensors
    of_bias = inputs[3] is not None and ctx.needs_input_grad[3]
    found = _ATTENTION_BACKWARD(*inputs, ctx.causal, out, sums, gradient, of_bias)
    return *found[:3], found[3].sum_to_size(inputs[3].shape) if of_bias else None, None


torch.library.register_autograd(ATTENTION, _backward, setup_context=_save, lib=_library)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # the kernels take a bias
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    return ATTENTION(query, key, value, attn_mask, is_causal)[0]


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    if not train or not p:
        return tensor
    return tensor * DROPOUT_MASK(tensor.detach()) * (1 / (1 - p) if p < 1 else 0.0)
