"""Puts sharded parameters where a model's parameters stood."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import Owner, register
from fsdpc.runtime.tensors.sharded import ShardedTensor, allow_in_stock_graphs


def adopt(param: DTensor, weight: Weight, owner: Owner) -> None:
    register(param, weight, owner)
    param.__class__ = ShardedTensor
    compat.forbid_pointer(param)
    vars(param).pop("recipe", None)
    weight.bind(param)
    weight.gradient.node = None
    weight.count_replacement()


def is_adopted(param: Tensor) -> bool:
    return type(param) is ShardedTensor and "recipe" not in vars(param)


def _forward(
    _: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    args, kwargs = compat.tree_map_only(_REPLACED, successor, (args, kwargs or {}))
    return func(*args, **kwargs)


def _attribute(old: Tensor, name: str) -> Any:
    return getattr(successor(old), name)


def _copy(old: Tensor, memo: dict[int, Any]) -> Tensor:
    return copy.deepcopy(successor(old), memo)


class ReplacedParameter(nn.Parameter):
    """What a parameter becomes once it is sharded. Lists made earlier reach the new one."""

    __torch_function__: Any = classmethod(_forward)
    __getattr__, __deepcopy__ = _attribute, _copy


class ReplacedDTensor(DTensor):
    __slots__ = ()
    __torch_function__: Any = classmethod(_forward)
    __getattr__, __deepcopy__ = _attribute, _copy


_REPLACED = (ReplacedParameter, ReplacedDTensor)
for _kind in _REPLACED:
    allow_in_stock_graphs(_kind)


def successor(param: Tensor) -> Tensor:
    return vars(param)["successor"] if type(param) in _REPLACED else param


def retire(old: Tensor, new: Tensor) -> None:
    """Frees `old`'s memory, and forwards all later uses of it to `new`."""
    old.grad = None
    if isinstance(old, DTensor):
        compat.empty_shard(old)
    elif hasattr(old, "__tensor_flatten__"):
        for name in old.__tensor_flatten__()[0]:
            delattr(old, name)
    else:
        old.data = old.new_empty(0)
    vars(old)["successor"] = new
    old.__class__ = ReplacedDTensor if isinstance(old, DTensor) else ReplacedParameter
