"""What `torch.save` writes for a sharded tensor: one rank's shard, which knows that it is one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.tensors.exchange import has_terms
from fsdpc.runtime.tensors.ops import op_of, tensors_among


class OneRanksShard(DTensor):
    """Stored files name this class, so it must stay in this module."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with compat.no_torch_function():
            tensors = () if op_of(func).is_metadata else tensors_among(args, kwargs or {})
            has_plain = any(not isinstance(each, DTensor) and each.dim() for each in tensors)
            if has_plain or has_terms(result := func(*args, **kwargs or {})):
                shard = next(each for each in tensors if isinstance(each, cls))
                raise RuntimeError(
                    f"This file holds one rank's shard, {list(compat.local(shard).shape)} of "
                    f"{list(shard.shape)}, because torch.save was given a sharded state dict. To "
                    "write the whole model, call fsdpc.save_pretrained(model, folder) on all ranks."
                )
            if type(result) is DTensor and op_of(func).may_view:
                result.__class__ = cls
            return result


del OneRanksShard.__slots__  # pickling reads only the slots that this name lists
torch.serialization.add_safe_globals([OneRanksShard])


def check_own(tensor: DTensor, what: str) -> None:
    if (rank := _other_owner(tensor)) is not None:
        raise RuntimeError(
            f"{what} is rank {rank}'s shard, and this is rank {dist.get_rank()}. torch.save writes "
            "only the shards of the rank that calls it. Use torch.distributed.checkpoint, or give "
            "each rank its own file."
        )


def _other_owner(tensor: DTensor) -> int | None:
    """Returns the rank that saved `tensor`, or None if this rank holds the same shard.

    An unpickled mesh keeps the coordinate of the rank that saved it.
    """
    ranks, saved = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    if saved is None or (owner := int(ranks[tuple(saved)])) == dist.get_rank():
        return None
    axes = zip(tensor.placements, saved, strict=True)
    replicas = ranks[tuple(slice(None) if each.is_replicate() else at for each, at in axes)]
    return None if dist.get_rank() in replicas.flatten().tolist() else owner
