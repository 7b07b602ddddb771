"""Finds this rank's process group, device and mesh, and makes them where the script has not."""

from __future__ import annotations

import os
import re

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fsdpc.runtime import compat
from fsdpc.runtime.comm.startup import teardown
from fsdpc.runtime.comm.startup.gloo_setup import gloo_settings
from fsdpc.runtime.comm.startup.roll_call import RollCall

_SLURM_NAMES = {
    "RANK": "SLURM_PROCID",
    "WORLD_SIZE": "SLURM_STEP_NUM_TASKS",  # SLURM_NTASKS is also set where srun started nothing
    "LOCAL_RANK": "SLURM_LOCALID",
    "LOCAL_WORLD_SIZE": "SLURM_STEP_TASKS_PER_NODE",
}


def default_mesh(model: torch.nn.Module) -> DeviceMesh:
    """One dimension over all ranks."""
    # transformers' expert parallelism may share a batch between ranks, and no parameter shows it.
    if isinstance(size := getattr(model, "tp_size", None), int) and size > 1:
        raise ValueError(
            f"This {type(model).__name__} has tp_size={size}, so not all ranks have different "
            "data. Give the data-parallel slice of its mesh, as in options={'mesh': mesh['dp']}."
        )
    if not dist.is_initialized():
        _start_process_group()
    # A script that chose gloo and left its model on the host wants the host.
    wants_gpu = (
        any(param.is_cuda for param in model.parameters()) or "nccl" in dist.get_backend_config()
    )
    return mesh_of_all_ranks("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")


def mesh_of_all_ranks(kind: str) -> DeviceMesh:
    if not dist.is_initialized():
        _start_process_group()
    device_for(kind)
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, kind)


def check_backends() -> None:
    """Refuses torchcomms, whose coalesced gather takes one tensor where a bucket has several."""
    if compat.uses_torchcomms():
        raise RuntimeError(
            "torchcomms is turned on, and fsdpc cannot send its buckets with it. Unset "
            "TORCH_DISTRIBUTED_USE_TORCHCOMMS, and leave torch.distributed.config.use_torchcomms "
            "False. Nothing was sharded."
        )


def device_for(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda":
        raise ValueError(f"fsdpc runs on 'cuda' and 'cpu' meshes, but the mesh is on {kind!r}")
    # `set_device` initialises CUDA, and so does asking for the current device.
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None and not chosen:  # `device_id=` does not set the current device
        torch.cuda.set_device(bound)
    elif chosen is None:
        return use_local_gpu()
    return torch.device("cuda", torch.cuda.current_device())


def use_local_gpu() -> torch.device:
    local_rank = int(_launcher_says("LOCAL_RANK") or dist.get_rank())
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def local_ranks() -> int:
    # Slurm writes "8(x3),4" for three nodes of eight tasks and one of four.
    counts = re.findall(r"(?:^|,)(\d+)", _launcher_says("LOCAL_WORLD_SIZE"))
    return max(map(int, counts), default=0) or (
        dist.get_world_size() if dist.is_initialized() else 1
    )


def _launcher_says(name: str) -> str:
    """One of torchrun's variables, or Slurm's for it if srun started the ranks themselves."""
    tasks = os.environ.get(_SLURM_NAMES["WORLD_SIZE"])
    by_srun = tasks and tasks == (os.environ.get("WORLD_SIZE") or tasks)
    slurm = os.environ.get(_SLURM_NAMES[name], "") if by_srun and name in _SLURM_NAMES else ""
    return os.environ.get(name) or slurm


def _start_process_group() -> None:
    check_backends()
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    store, rank, size = _find_ranks()
    call = RollCall(store, range(size), rank, dist.default_pg_timeout)
    with gloo_settings(call, lazy=True):
        dist.init_process_group(backend, store=call.store, rank=rank, world_size=size)
    teardown.watch(dist.group.WORLD)


def _find_ranks() -> tuple[dist.Store, int, int]:
    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    missing = [name for name in needed if not _launcher_says(name)]
    size = int(_launcher_says("WORLD_SIZE") or 1)
    if not missing:
        rank = int(_launcher_says("RANK"))
        return next(dist.rendezvous("env://", rank, size, timeout=dist.default_pg_timeout))
    if size == 1:
        return dist.HashStore(), 0, 1
    if not os.environ.get("WORLD_SIZE"):
        raise RuntimeError(
            f"srun started {size} tasks, but {', '.join(missing)} is not set. Export MASTER_ADDR "
            "(the job's first node) and MASTER_PORT (a free port) before srun. If each task "
            "should train on its own, export WORLD_SIZE=1."
        )
    raise RuntimeError(
        f"WORLD_SIZE is {size}, but {', '.join(missing)} is not set. Launch with torchrun, "
        "or call torch.distributed.init_process_group() before torch.compile."
    )
