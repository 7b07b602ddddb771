"""An `Accelerator` that shards its models where it would wrap them in DDP."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from fsdpc.integrations import internals, states
from fsdpc.integrations.models import Sharder
from fsdpc.runtime import compat
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.model.loop.accumulate import microbatch_backward, reduce_held_gradients
from fsdpc.runtime.model.state import ModelState

_RIVALS = {
    "fsdp_plugin": "FSDP (`fsdp=`, `fsdp_plugin=`, or `distributed_type: FSDP` in its config)",
    "deepspeed_plugin": "DeepSpeed (`deepspeed=`, `deepspeed_plugin=`, or its config file)",
    "megatron_lm_plugin": "Megatron-LM (`megatron_lm_plugin=`, or its config file)",
}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def prepare_accelerator(accelerator: Any, options: dict[str, Any]) -> None:
    if isinstance(accelerator, ShardingAccelerator):
        accelerator.sharder.check_same(options)
        return
    internals.check(accelerator, "accelerate")
    _check_settings(accelerator)
    dtype = _DTYPES.get(accelerator.mixed_precision) if accelerator.native_amp else None
    accelerator.sharder = Sharder(options, accelerator.device, dtype)
    accelerator.__class__ = beneath(type(accelerator), ShardingAccelerator)


def beneath(kind: type, ours: type) -> type:
    """`kind`, with `ours` between it and the library's class. A script's overrides still apply."""
    bases = (ours,) if kind in ours.__mro__ else (kind, ours)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def _check_settings(accelerator: Any) -> None:
    for name, setting in _RIVALS.items():
        if getattr(accelerator.state, name, None) is not None:
            raise ValueError(
                f"This job is set up for {setting}, and fsdpc.prepare does the sharding itself. "
                "Remove that setting, and launch as for DDP."
            )
    config = accelerator.parallelism_config
    if config is not None and config.non_data_parallel_size > 1:
        raise ValueError(
            f"fsdpc.prepare cannot use parallelism_config={config}, which is more than data "
            "parallelism. Remove it. For HSDP, give options={'mesh': ...}."
        )
    if accelerator.mixed_precision == "fp8":
        raise ValueError("fsdpc.prepare cannot use mixed_precision='fp8'. Give 'bf16'.")
    if accelerator.project_configuration.save_on_each_node:
        raise ValueError(
            "save_on_each_node=True cannot work, since each rank saves only its shards. Remove "
            "it, and save to a folder that all nodes share."
        )
    if (launched := int(os.environ.get("WORLD_SIZE") or 1)) > accelerator.num_processes:
        raise ValueError(
            f"WORLD_SIZE is {launched}, but Accelerate counts {accelerator.num_processes} process, "
            "so every rank would read the same data. On CPUs, give use_cpu=True to the trainer's "
            "arguments, or cpu=True to the Accelerator."
        )
    for model in internals.models(accelerator):
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"Accelerate has put this {type(model.module).__name__} in DDP already. Call "
                "fsdpc.prepare before accelerator.prepare, or before trainer.train."
            )


class ShardingAccelerator(Accelerator):
    sharder: Sharder
    looping: ModelState | None = None  # whose microbatch loop a trainer is running
    reads_partial_gradients = False

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        model = self.sharder.shard(model)
        if model_state_for(model) is not None:
            device_placement = False
        # Evaluation mode leaves DDP out, and still adds autocast. The model is compiled already.
        with mock.patch.object(self.state.dynamo_plugin, "backend", DynamoBackend.NO):
            return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Its state lies where its shards do, which under offload is the host."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Keeps gradients local only if they fit. Their sum is the same either way."""
        state = model_state_for(model)
        holds = not self.reads_partial_gradients and state and state.scheduler.can_hold_gradients()
        with state.params.syncing(False) if state and holds else contextlib.nullcontext():
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with microbatch_backward(self.looping) if self.looping else contextlib.nullcontext():
            super().backward(loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Clipping starts here. A script that clips each microbatch needs each one reduced."""
        if not (self.sync_gradients or self.reads_partial_gradients):
            self.reads_partial_gradients = True
            for state in filter(None, map(model_state_for, internals.models(self))):
                reduce_held_gradients(state)
        super().unscale_gradients(optimizer)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole tensors on the first rank's host, and nothing on the others, as under FSDP2."""
        if model_state_for(model) is None:
            return super().get_state_dict(model, unwrap)
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        return get_model_state_dict(compat.unwrap(model), options=options)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """A hook on saving may edit the weights, so with one Accelerate saves them whole."""
        models, is_hooked = internals.models(self), internals.has_save_hooks(self)
        with internals.leaving_out(self, models=not is_hooked):
            folder = super().save_state(*args, **kwargs)
        for index, model in enumerate(models):
            if is_hooked and self.is_main_process:
                states.remove_model(Path(folder), index)
            elif not is_hooked and model.state_dict():
                states.save_model(model, Path(folder), index)
        for index, optimizer in enumerate(internals.optimizers(self)):
            states.save_optimizer(models, optimizer, Path(folder), index)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        models, optimizers = internals.models(self), internals.optimizers(self)

        def load(left: list[nn.Module], folder: str) -> None:
            """The last hook. The script's own have taken from the list what they loaded."""
            for index, model in enumerate(left):
                if model.state_dict() and not states.load_model(model, Path(folder), index):
                    raise _missing(folder, f"model {index}")
            left.clear()
            for index, optimizer in enumerate(optimizers):
                if not states.load_optimizer(models, optimizer, Path(folder), index):
                    raise _missing(folder, f"optimizer {index}")

        # Accelerate finds the latest folder, and tells its hooks.
        with self.register_load_state_pre_hook(load), internals.leaving_out(self, models=False):
            super().load_state(*args, **kwargs)


def _missing(folder: str, what: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{str(folder)!r} has no state for {what}. Give a folder that save_state wrote, and "
        "prepare the same models and optimizers, in the same order."
    )
