"""Closes the ways in which torch.distributed.checkpoint would hang, or save or load wrong rows."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.startup.process_groups import host_group
from fsdpc.runtime.model.sharding.ranks import COORDINATORS
from fsdpc.runtime.tensors import exchange
from fsdpc.runtime.tensors.chunks import is_strided
from fsdpc.runtime.tensors.loans import without_loans
from fsdpc.runtime.tensors.sharded import ShardedTensor

# For each world: the group of the saving threads, and the future of the latest save.
_SAVING_GROUPS = weakref.WeakKeyDictionary[Any, tuple[dist.ProcessGroup, list[Any]]]()


def _compare_steps(settings: dict[str, Any]) -> bool:
    """Raises if the ranks' shards are from different optimizer steps.

    Returns whether the save is one that all ranks of some sharded model make together.
    """
    if settings.get("no_dist") or not (
        settings.get("use_collectives", True) and dist.is_initialized()
    ):
        return False
    ranks = set(dist.get_process_group_ranks(settings.get("process_group") or dist.group.WORLD))
    coordinators = COORDINATORS.get(dist.group.WORLD, {}).values()
    covered = [each for each in coordinators if each.models and ranks.issuperset(each.peers.ranks)]
    for coordinator in covered:
        coordinator.share("saving a checkpoint")
    return any(not each.peers.alone for each in covered)


def _save(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if threading.current_thread() is threading.main_thread() and not args:
        _compare_steps(kwargs)
    return stock(*args, **kwargs)


def _save_later(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The saving thread gets a group of its own, or its messages would pair with the script's."""
    if not _compare_steps(kwargs) or kwargs.get("process_group") is not None:
        return stock(*args, **kwargs)
    if (world := dist.group.WORLD) not in _SAVING_GROUPS:
        _SAVING_GROUPS[world] = host_group(range(dist.get_world_size()), torch.device("cpu")), []
    group, running = _SAVING_GROUPS[world]
    futures.wait(running)  # two saves' messages would pair with each other's too
    response = stock(*args, **kwargs | {"process_group": group})
    running[:] = [getattr(response, "upload_completion", response)]
    return response


def _stage(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with without_loans():
        return stock(*args, **kwargs)


def _distribute(
    stock: Callable[..., None], state: dict[str, Any], keys: Sequence[str], *args: Any, **kw: Any
) -> None:
    """Cuts what `broadcast_from_rank0` has sent. torch would take a strided shard for one block."""
    for key in keys:
        pair: Any = state.get(key)
        target, whole = pair if isinstance(pair, tuple) else (None, pair)
        if isinstance(target, ShardedTensor) and is_strided(target):
            with compat.no_torch_function():
                is_meta = target.is_meta
                part = exchange.sharded_like(whole, target, whole.device if is_meta else None)
            state[key] = part if is_meta else target.copy_(part)
    stock(state, keys, *args, **kw)


def _read_items(stock: Callable[..., list[Any]], key: str, stored: Any, target: Any) -> list[Any]:
    """Raises if the checkpoint lacks rows that this rank needs. torch would leave them unread."""
    items = stock(key, stored, target)
    is_whole_or_sharded = type(target) in (Tensor, nn.Parameter) or isinstance(target, DTensor)
    if is_whole_or_sharded and hasattr(stored, "chunks"):
        shard = compat.local(target) if isinstance(target, DTensor) else target
        if (found := sum(item.lengths.numel() for item in items)) < shard.numel():
            raise ValueError(
                f"The checkpoint has only {found:,} of the {shard.numel():,} elements of {key} "
                "that this rank needs. With no_dist=True a rank saves only its own shards. Load "
                "each rank's own checkpoint, or call dcp.save on all ranks without that option."
            )
    return items


@functools.cache
def guard_checkpoints() -> None:
    compat.wrap_checkpoints(_save, _save_later, _stage, _distribute, _read_items)
