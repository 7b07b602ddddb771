"""Refuses the ways of saving and loading that would take one rank's shards for the whole."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.tensors.owners import owner_of, weight_of

# Whether each library's `save_pretrained` gathers DTensors. A script's own is left alone.
_GATHERS = {"peft": True, "transformers": False, "diffusers": False, "huggingface_hub": False}


def guard(model: nn.Module) -> None:
    for module in model.modules():
        method: Any = getattr(type(module), "save_pretrained", None)
        if _library(method) in _GATHERS:
            checked = functools.partial(_checked_save, module)
            vars(module).setdefault("save_pretrained", functools.update_wrapper(checked, method))
    if not compat.has_load_hook(model, _check_own_shards):
        model.register_load_state_dict_pre_hook(_check_own_shards)


def unguard(copy: nn.Module) -> None:
    """Removes a shallow copy's `save_pretrained` guard, which would save the original model."""
    vars(copy).pop("save_pretrained", None)


def _library(method: Any) -> str:
    return str(getattr(method, "__module__", "")).partition(".")[0]


def _checked_save(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    method = type(module).save_pretrained
    given = inspect.signature(method).bind(module, *args, **kwargs).arguments | kwargs
    if (state := given.get("state_dict")) is None:
        state = module.state_dict()
    is_sharded = any(isinstance(each, DTensor) for each in state.values())
    if is_sharded and _GATHERS[_library(method)]:
        # The ranks agree first, so a lone caller is noticed and its gathers pair with nothing else.
        weights = filter(None, map(weight_of, module.parameters()))
        owner: Any = next(filter(None, map(owner_of, weights)), None)
        if owner is not None:
            owner.coordinator.share("save_pretrained, which needs every rank")
    elif is_sharded and not given.get("distributed_checkpoint"):
        raise RuntimeError(
            f"This {type(module).__name__} is sharded, and its own save_pretrained cannot write "
            "shards. Call fsdpc.save_pretrained(model, folder) on every rank, or "
            "fsdpc.prepare(trainer) before a trainer saves."
        )
    return method(module, *args, **kwargs)


def _check_own_shards(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    with compat.no_torch_function():
        for key, value in state.items():
            if isinstance(value, DTensor) and (rank := _other_owner(value)) is not None:
                raise RuntimeError(
                    f"The state dict's {key} is rank {rank}'s shard, and this is rank "
                    f"{dist.get_rank()}. torch.save writes only the shards of the rank that calls "
                    "it. Use torch.distributed.checkpoint, or give each rank its own file."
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
