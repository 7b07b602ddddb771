"""Makes `to_empty` safe: real buffers keep their values, and what is left empty is noticed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat


def keep_or_poison(to_empty: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    empty = to_empty(tensor)
    if not tensor.is_meta and not isinstance(tensor, nn.Parameter):
        return tensor.to(empty.device)
    if (poison := _poison(empty)) is not None:
        _local(empty).fill_(poison)
    return empty


def keep_on_host(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """A script that moves its model to the device does not know that fsdpc has spilled shards."""
    if not isinstance(tensor, DTensor):
        return change(tensor)
    like = change(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    if like.is_cpu or like.is_meta:
        return change(tensor)
    if tensor.is_meta:
        return keep_or_poison(lambda each: torch.empty_like(each, device="cpu"), tensor)
    return tensor.to(like.dtype)


def check_initialised(model: nn.Module) -> None:
    tensors = (*model.named_parameters(), *model.named_buffers())
    with compat.no_torch_function():
        empty = [name for name, each in tensors if not each.is_meta and is_empty(each)]
    if empty:
        raise RuntimeError(
            f"{', '.join(empty[:5])}{' and more' * (len(empty) > 5)} came from the meta device "
            "and got no value after to_empty(). Initialise or load each before the first "
            "forward. A non-persistent buffer is in no checkpoint, so compute it again, or use "
            "fsdpc.load_pretrained."
        )


def is_empty(tensor: Tensor) -> bool:
    """Whether it is on `meta`, or this rank's part of it is as `to_empty` left it."""
    part, poison = _local(tensor), _poison(tensor)
    if part.is_meta or poison is None or not part.numel():
        return part.is_meta
    return bool((part.isnan() if part.is_floating_point() else part == poison).all())


def _local(tensor: Tensor) -> Tensor:
    return compat.local(tensor) if isinstance(tensor, DTensor) else tensor


def _poison(tensor: Tensor) -> Any:
    """Returns the value that marks `tensor` as uninitialised, or None if its dtype has none.

    In such a dtype, every value is a likely one.
    """
    if tensor.is_floating_point():
        return torch.nan
    return -0x5EEDBAD if tensor.dtype in (torch.int32, torch.int64) else None
