"""What `torch.save` writes for a sharded tensor: one rank's shard, which knows that it is one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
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
            if any(not isinstance(each, DTensor) and each.dim() for each in tensors):
                shard = next(each for each in tensors if isinstance(each, cls))
                raise RuntimeError(
                    f"This file holds one rank's shard, {list(compat.local(shard).shape)} of "
                    f"{list(shard.shape)}, because torch.save was given a sharded state dict. To "
                    "write the whole model, call fsdpc.save_pretrained(model, folder) on all ranks."
                )
            result = func(*args, **kwargs or {})
            if type(result) is DTensor and op_of(func).may_view:
                result.__class__ = cls
            return result


del OneRanksShard.__slots__  # pickling reads only the slots that this name lists
torch.serialization.add_safe_globals([OneRanksShard])
