"""Raises if DDP would replicate a sharded model, and tells the user what to call instead."""

from __future__ import annotations

import inspect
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


def mark_unprepared(model: nn.Module) -> None:
    """Sets a flag that raises our error when Accelerate is about to wrap `model` in DDP.

    On GPUs Accelerate refuses DTensors before `check_wrapper` runs, but it reads this flag first.
    """
    vars(model).setdefault("_is_accelerate_prepared", _Unprepared())


class _Unprepared:
    def __bool__(self) -> bool:
        frame: Any = inspect.currentframe()
        caller = frame.f_back.f_locals
        # TRL's constructors prepare a reference model for evaluation, before fsdpc.prepare can run.
        is_training = caller.get("evaluation_mode") is False
        if is_training and getattr(caller.get("self"), "use_distributed", False):
            raise RuntimeError(f"This model is sharded by fsdpc, and Accelerate wants DDP. {_FIX}")
        return False
