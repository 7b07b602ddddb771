"""Raises if DDP would replicate a sharded model, and tells the user what to call instead."""

from __future__ import annotations

from typing import Any, cast

from torch import nn

from fsdpc.runtime.tensors.owners import weight_of

_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_FIX = (
    "Under a trainer, call fsdpc.prepare(trainer) after its constructor. With Accelerate, call "
    "fsdpc.prepare(accelerator) before accelerator.prepare. In a loop of your own, use the model "
    "as it is."
)


def check_wrapper(owner: nn.Module, child: nn.Module | None) -> None:
    """Raises if DDP or DataParallel is wrapping a sharded model.

    This runs whenever a module registers a child, which DDP does before its first collective.
    """
    is_wrapped = isinstance(owner, _REPLICATORS) and child is not None
    if is_wrapped and any(map(weight_of, cast(nn.Module, child).parameters())):
        raise RuntimeError(
            f"This {type(child).__name__} is sharded by fsdpc, and {type(owner).__name__} would "
            f"take its shards for replicas. {_FIX}"
        )


def check_accelerate(accelerator: Any, model: nn.Module, evaluation_mode: bool) -> None:
    """Raises if Accelerate is about to wrap a sharded model in DDP.

    On GPUs it refuses DTensors in its own words, before `check_wrapper` runs. TRL's constructors
    prepare a reference model for evaluation, before `fsdpc.prepare` can run.
    """
    wants_ddp = accelerator.use_distributed and not evaluation_mode
    if wants_ddp and any(map(weight_of, model.parameters())):
        raise RuntimeError(f"This model is sharded by fsdpc, and Accelerate wants DDP. {_FIX}")
