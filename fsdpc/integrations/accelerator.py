"""An `Accelerator` that shards its models where it would wrap them in DDP."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from fsdpc.compiler.inspect.stats import stats
from fsdpc.integrations import internals, loaders, parallel, states
from fsdpc.integrations.models import Sharder
from fsdpc.runtime.model import lone
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.model.loop.accumulate import microbatch_backward, reduce_held_gradients
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.tensors.owners import origin_of, owner_of

_RIVALS = {
    "fsdp_plugin": "FSDP (`fsdp=`, `fsdp_plugin=`, or `distributed_type: FSDP` in its config)",
    "deepspeed_plugin": "DeepSpeed (`deepspeed=`, `deepspeed_plugin=`, or its config file)",
    "megatron_lm_plugin": "Megatron-LM (`megatron_lm_plugin=`, or its config file)",
}
# By the ids of their models, which are the same on every rank.
_PREPARED: weakref.WeakValueDictionary[int, ShardingAccelerator] = weakref.WeakValueDictionary()
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def prepare_accelerator(accelerator: Any, options: dict[str, Any]) -> None:
    if isinstance(accelerator, ShardingAccelerator):
        accelerator.sharder.add_options(options)
        return
    internals.check(accelerator, "accelerate")
    _check_settings(accelerator)
    dtype = _DTYPES.get(accelerator.mixed_precision) if accelerator.native_amp else None
    accelerator.sharder = Sharder(
        options, accelerator.device, dtype, accelerator.parallelism_config
    )
    write_whole_tensors()
    accelerator.__class__ = beneath(type(accelerator), ShardingAccelerator)


@functools.cache
def write_whole_tensors() -> None:
    """Scripts hand parts of a state dict to safetensors, as when they save adapters."""

    def flatten(stock: Callable[..., Any], tensors: Any, *args: Any) -> Any:
        values = tensors.values() if isinstance(tensors, dict) else ()
        owners = (owner_of(origin_of(each)) for each in values if isinstance(each, Tensor))
        is_served = any(owner and owner.serves_lone_ranks() for owner in owners)
        return stock(lone.on_host(tensors) if is_served else tensors, *args)

    internals.wrap(safetensors.torch, internals.FLATTEN_FOR_SAVING, flatten)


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
    parallel.check_layout(accelerator.parallelism_config)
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


def _serving(name: str) -> Callable[..., Any]:
    """Builds a method that waits for all ranks, and first serves any that works alone."""

    def method(accelerator: ShardingAccelerator, *args: Any, **kwargs: Any) -> Any:
        accelerator.serve_lone_ranks()
        return getattr(super(ShardingAccelerator, accelerator), name)(*args, **kwargs)

    return method


class ShardingAccelerator(Accelerator):
    sharder: Sharder
    looping: ModelState | None = None  # whose microbatch loop a trainer is running
    reads_partial_gradients = False

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        model = self.sharder.shard(model, trains=not evaluation_mode)
        if (state := model_state_for(model)) is not None:
            device_placement, _PREPARED[state.id] = False, self
        # Evaluation mode leaves DDP out, and still adds autocast. The model is compiled already.
        with mock.patch.object(self.state.dynamo_plugin, "backend", DynamoBackend.NO):
            return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Its state lies where its shards do, which under offload is the host."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return loaders.serving(super().prepare_data_loader(*args, **kwargs), self.serve_lone_ranks)

    def skip_first_batches(self, *args: Any, **kwargs: Any) -> Any:
        return loaders.serving(super().skip_first_batches(*args, **kwargs), self.serve_lone_ranks)

    # A trainer's ranks wait in these for the slowest loader, which `fsdpc.stats` then sees.
    gather, gather_for_metrics = _serving("gather"), _serving("gather_for_metrics")
    reduce, pad_across_processes = _serving("reduce"), _serving("pad_across_processes")
    wait_for_everyone, end_training = _serving("wait_for_everyone"), _serving("end_training")

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._first(super().main_process_first(), self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return self._first(super().local_main_process_first(), self.is_local_main_process)

    @contextlib.contextmanager
    def _first(self, stock: AbstractContextManager[None], is_first: bool) -> Iterator[None]:
        if not is_first:
            self.serve_lone_ranks()
        with stock:
            yield
            if is_first:
                self.serve_lone_ranks()

    def _sharded(self) -> list[ModelState]:
        return list(filter(None, map(model_state_for, internals.models(self))))

    def serve_lone_ranks(self) -> None:
        """Comes before Accelerate's own waits for other ranks. See Note [Lone ranks]."""
        for state in self._sharded()[:1]:
            if state.serves_lone_ranks():
                state.coordinator.share(lone.WAITING)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """The first model that has trained gets its measurements logged beside a loss."""
        has_loss = any("loss" in str(name) for name in values)
        found = (stats(each.model) for each in self._sharded() if has_loss)
        measured = next((each.as_dict() for each in found if each.steps), {})
        super().log(measured | dict(values), *args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Keeps gradients local only if they fit. Their sum is the same either way."""
        state = model_state_for(model)
        holds = not self.reads_partial_gradients and state and state.scheduler.can_hold_gradients()
        if state is not None:
            state.params.reduce_on_demand = self._reduce_from_now_on
        with state.params.syncing(False) if state and holds else contextlib.nullcontext():
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with microbatch_backward(self.looping) if self.looping else contextlib.nullcontext():
            super().backward(loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Clipping starts here. A script that clips each microbatch needs each one reduced."""
        if not (self.sync_gradients or self.reads_partial_gradients):
            self._reduce_from_now_on()
        super().unscale_gradients(optimizer)

    def _reduce_from_now_on(self) -> None:
        self.reads_partial_gradients = True
        for state in self._sharded():
            reduce_held_gradients(state)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole tensors on the first rank's host, and nothing on the others, as under FSDP2."""
        if (state := model_state_for(model)) is None:
            return super().get_state_dict(model, unwrap)
        return _whole_state(state.coordinator, "get_state_dict", state.id)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """A hook on saving may edit the weights, so with one Accelerate saves them whole."""
        is_hooked = internals.has_save_hooks(self)
        with internals.leaving_out(self, models=not is_hooked):
            folder = super().save_state(*args, **kwargs)
        if sharded := self._sharded():
            first = sharded[0]
            _save_shards(
                first.coordinator, "save_state", first.id, str(folder), is_hooked, in_turn=True
            )
        else:
            self.save_shards(Path(folder), is_hooked)
        return folder

    def save_shards(self, folder: Path, is_hooked: bool) -> None:
        for index, model in enumerate(models := internals.models(self)):
            if is_hooked and self.is_main_process:
                states.remove_model(folder, index)
            elif not is_hooked and model.state_dict():
                states.save_model(model, folder, index)
        for index, optimizer in enumerate(internals.optimizers(self)):
            states.save_optimizer(models, optimizer, folder, index)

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


@lone.service
def _whole_state(coordinator: Any, model: int) -> dict[str, Any]:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    return get_model_state_dict(coordinator.models[model].model, options=options)


@lone.service
def _save_shards(_: Any, model: int, folder: str, is_hooked: bool) -> None:
    _PREPARED[model].save_shards(Path(folder), is_hooked)


def _missing(folder: str, what: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{str(folder)!r} has no state for {what}. Give a folder that save_state wrote, and "
        "prepare the same models and optimizers, in the same order."
    )
