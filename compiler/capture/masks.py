"""Lays out an attention mask so that one compiled graph serves every sequence length.

A GPU's attention kernels want the rows of a mask to start at multiples of 8 elements. torch
compiles one graph for lengths that are such multiples, and another for the rest. With ragged
batches each rank would meet the second kind at a step of its own, and the others would wait while
it compiled. A mask whose rows are always padded needs no such guard.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

_ALIGNMENT = 8


@torch.compiler.allow_in_graph
def attention_with_aligned_mask(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """What Dynamo captures in place of `scaled_dot_product_attention`."""
    if _has_ragged_rows(attn_mask):
        attn_mask = _aligned(attn_mask, query.dtype)
    return functional.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


def _has_ragged_rows(mask: Any) -> bool:
    is_plain = isinstance(mask, Tensor) and not hasattr(mask, "__tensor_flatten__")
    return is_plain and mask.dim() > 1 and isinstance(mask.shape[-1], torch.SymInt)


def _aligned(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `mask` with its rows padded in memory to a multiple of `_ALIGNMENT`.

    The result is additive and has its final dtype, since a later conversion would drop the padding.
    """
    shape = mask.shape
    # What the script has only expanded is not copied, unless each element gets a gradient.
    for dim in range(0 if mask.requires_grad else mask.dim() - 1):
        mask = mask.narrow(dim, 0, 1) if statically_known_true(mask.stride(dim) == 0) else mask
    if torch.is_autocast_enabled(mask.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(mask.device.type)
        mask = mask.to(dtype) if mask.is_floating_point() else mask
    if mask.dtype == torch.bool:
        mask = torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf)
    length = mask.shape[-1]
    # Some padding is always there, or torch would guard on whether the result is contiguous.
    width = (length // _ALIGNMENT + 1) * _ALIGNMENT
    padded = functional.pad(mask, (0, width - length)).contiguous()
    return padded.as_strided(mask.shape, padded.stride()).expand(shape)
