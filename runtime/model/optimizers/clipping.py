"""Has `clip_grad_norm_` run on the shards themselves, with one all-reduce of one number.

Clipping handles every gradient and its norm. Op by op, as a `ShardedTensor` runs them, that takes
twice the host time of FSDP2's clipping. Gradients that need any of that path's care still take it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.tensors import exchange
from fsdpc.runtime.tensors.owners import meet
from fsdpc.runtime.tensors.sharded import ShardedTensor, follow


def _shards_of(gradients: list[Any]) -> list[Tensor] | None:
    """Returns the local shards, or None if the gradients need the op-by-op path.

    All must be `ShardedTensor`s, placed alike, with no attribute but `origin`. A parameter, a view,
    and a gradient that `no_sync` holds each have another attribute.
    """
    if set(map(type, gradients)) != {ShardedTensor} or torch.compiler.is_compiling():
        return None
    is_bare = set().union(*map(vars, gradients)) == {"origin"}
    with compat.no_torch_function():
        is_usual = is_bare and not exchange.has_terms(gradients[0])
    shards = list(map(compat.local, gradients))
    return shards if is_usual and compat.are_placed_alike(gradients) else None


def _total_norm(
    stock: Callable[..., Tensor],
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    shards = _shards_of(tensors) if isinstance(tensors, list) else None
    if shards is None or norm_type != 2 or error_if_nonfinite:
        return stock(tensors, norm_type, error_if_nonfinite, foreach)
    first, own = tensors[0], stock(shards, norm_type, False, foreach)
    if own.is_cpu:  # the host is about to wait anyway, so it can first serve a lone rank's read
        meet(first, "the norm")
    with compat.no_torch_function():
        squares = own.to(torch.promote_types(own.dtype, torch.float32)).square()
        exchange.combine(squares, first)
        return follow(exchange.replicated(squares.sqrt().to(own.dtype), first), first)


def _scale(
    stock: Callable[..., None],
    parameters: Any,
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    with compat.no_torch_function():
        is_whole = isinstance(total_norm, Tensor) and not exchange.has_terms(total_norm)
        is_number = is_whole and not total_norm.dim()
    if is_number and isinstance(parameters, list):
        shards = _shards_of([grad for each in parameters if (grad := each.grad) is not None])
        if shards is not None:
            parameters = [SimpleNamespace(grad=each) for each in shards]
            total_norm = compat.local(total_norm) if isinstance(total_norm, DTensor) else total_norm
    stock(parameters, max_norm, total_norm, foreach)


@functools.cache
def clip_on_shards() -> None:
    compat.wrap_clipping(_total_norm, _scale)
