"""Makes fsdpc's own process groups, so that the script's collectives can never pair with ours."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from fsdpc.runtime import compat
from fsdpc.runtime.comm.channel import neighbours
from fsdpc.runtime.comm.startup import teardown, world
from fsdpc.runtime.comm.startup.gloo_setup import gloo_settings
from fsdpc.runtime.comm.startup.roll_call import RollCall

_USUAL_BACKEND = {"cpu": "gloo", "cuda": "nccl"}


def spread_over_gpus(ranks: Sequence[int], device: torch.device) -> torch.device:
    """Moves ranks that all sit on GPU 0 to their own, where NCCL would refuse them.

    A script that calls `model.cuda()` and never chooses a device looks like one that chose GPU 0.
    """
    if device.type != "cuda" or "cuda:nccl" not in dist.get_backend_config():
        return device
    call = _roll_call(ranks, device)
    if _owner_of(device, call) != call.rank:
        call.claim("clash", "yes")
    call.barrier()
    return world.use_local_gpu() if call.claim("clash", "") and device.index == 0 else device


def host_group(ranks: Sequence[int], device: torch.device) -> dist.ProcessGroup:
    """Makes the gloo group for the control plane's small messages. Only `ranks` call this."""
    call = _roll_call(ranks, device)
    with gloo_settings(call, lazy=True):
        group = _new_group(call, "gloo")
    # Only an open connection tells a rank at once that its neighbour has died.
    for neighbour in itertools.chain(*neighbours(call.index, call.size)):
        greet = group.send if neighbour < call.index else group.recv
        greet([torch.zeros(1, device="cpu")], neighbour, 0).wait()
    return group


def device_group(ranks: Sequence[int], device: torch.device, everyone: bool) -> dist.ProcessGroup:
    """Makes a group for tensors on `device`. With `everyone`, all of the job's ranks call this, not
    only `ranks`.
    """
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    backend = backends.get(device.type, _USUAL_BACKEND[device.type])
    if backend not in _USUAL_BACKEND.values():  # such as "fake", whose other ranks never come
        timeout = _timeout(device)
        return dist.new_group(list(ranks), timeout, use_local_synchronization=not everyone)
    if dist.get_rank() not in ranks:
        return cast(dist.ProcessGroup, dist.GroupMember.NON_GROUP_MEMBER)
    call = _roll_call(ranks, device)
    if backend == "gloo":
        with gloo_settings(call, lazy=False):
            return _new_group(call, backend)
    _check_own_gpu(call, device)
    teardown.watch_gpu(device)
    return _new_group(call, backend)


def _timeout(device: torch.device) -> timedelta:
    assert dist.group.WORLD is not None
    return compat.group_timeout(dist.group.WORLD, device) or dist.default_pg_timeout


def _roll_call(ranks: Sequence[int], device: torch.device) -> RollCall:
    teardown.watch()
    return RollCall(compat.default_store(), ranks, dist.get_rank(), _timeout(device))


def _new_group(call: RollCall, backend: str) -> dist.ProcessGroup:
    return compat.new_named_group(call.name, call.ranks, backend, call.timeout)


def _owner_of(device: torch.device, call: RollCall) -> int:
    """The first rank that claimed this physical GPU in the store."""
    # NCCL takes ranks with different host ids for different machines.
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return int(
        call.claim(f"{host} {torch.cuda.get_device_properties(device).uuid}", str(call.rank))
    )


def _check_own_gpu(call: RollCall, device: torch.device) -> None:
    owner, problem, host = _owner_of(device, call), "", socket.gethostname()
    if owner != call.rank:
        problem = (
            f"Ranks {owner} and {call.rank} both use {device} on {host}, which NCCL refuses. Call "
            'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before anything else uses CUDA, '
            f"and start no more ranks on a node than it has GPUs (rank {call.rank} sees "
            f"{torch.cuda.device_count()}). To train on the CPU, set CUDA_VISIBLE_DEVICES=''."
        )
    call.barrier(problem)
