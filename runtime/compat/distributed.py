"""Process groups."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

Coalesced = Callable[[dist.ProcessGroup, list[Tensor], list[Tensor]], None]


def _coalesced(operation: str, old_name: str, options: Any) -> Coalesced:
    """What torch's coalescing manager calls. Going through that costs more than a launch."""
    # torch 2.13 renamed these.
    name = f"{operation}_single_coalesced"
    name = name if hasattr(dist.ProcessGroup, name) else old_name
    options.asyncOp = False

    def run(group: dist.ProcessGroup, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        if (work := getattr(group, name)(outputs, inputs, options)) is not None:
            work.wait()

    return run


# Each is one launch on the current stream. The reduction sums.
all_gather_each = _coalesced("all_gather", "allgather_into_tensor_coalesced", AllgatherOptions())
reduce_scatter_each = _coalesced(
    "reduce_scatter", "reduce_scatter_tensor_coalesced", dist.ReduceScatterOptions()
)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    try:
        return group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):
        return None


def uses_torchcomms() -> bool:
    """Whether new process groups get torchcomms' backends, which needs that package."""
    return dist.distributed_c10d._use_torchcomms_enabled()


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def new_named_group(
    name: str, ranks: list[int], backend: str, timeout: timedelta
) -> dist.ProcessGroup:
    """As `new_group`, but under the caller's name, and with no part for the ranks outside it."""
    c10d, world = dist.distributed_c10d, dist.group.WORLD
    assert world is not None
    index = ranks.index(dist.get_rank())
    # With a bound device torch would split the default communicator, which takes every rank.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            index,
            ranks,
            dist.Backend(backend),
            default_store(),
            c10d.GroupName(name),
            timeout=timeout,
            group_desc="fsdpc",
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group


def abort_all_groups() -> None:
    dist.distributed_c10d._abort_process_group()


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def collectives_begun(kind: str = "cpu:gloo") -> dict[str, int]:
    """How many collectives this rank has begun on each group that is not fsdpc's, by name.

    `kind` is a device and the backend that it must have.
    """
    groups: Any = (each for each in process_groups() if each.group_desc != "fsdpc")
    device = torch.device(kind.partition(":")[0])
    return {
        each.group_name: each._get_backend(device)._get_sequence_number_for_group()
        for each in groups
        if kind in dist.get_backend_config(each)
    }


def innermost_frames(threads: Iterable[threading.Thread]) -> list[FrameType]:
    # A variable that held this thread's frame too would make a cycle, and keep every tensor alive.
    return list(filter(None, map(sys._current_frames().get, (each.ident or 0 for each in threads))))
