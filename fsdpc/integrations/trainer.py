"""transformers' `Trainer` on sharded models: what it saves, and what it loads."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.utils import can_return_loss, find_labels

from fsdpc.compiler.inspect.stats import stats
from fsdpc.integrations import internals, loaders, parallel, states
from fsdpc.integrations.accelerator import beneath, prepare_accelerator
from fsdpc.integrations.accumulation import StepLoop
from fsdpc.pretrained.load import load_weights
from fsdpc.pretrained.save import save_pretrained
from fsdpc.pretrained.together import settled_state, together
from fsdpc.runtime import compat
from fsdpc.runtime.model import lone
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.model.state_dicts.guards import without_layout


def prepare_trainer(trainer: Any, options: dict[str, Any]) -> None:
    internals.check(trainer, "transformers")
    check_arguments(trainer.args)
    check_devices(trainer.args)
    accelerator = trainer.accelerator
    prepare_accelerator(accelerator, options)
    if isinstance(trainer, ShardedTrainer):
        return
    if compat.unwrap(trainer.model) is not trainer.model:
        _look_past_wrapper(trainer)
    # TRL's constructors prepare their reference and reward models, for evaluation.
    for model in (trainer.model, *internals.models(accelerator)):
        accelerator.sharder.shard(model, trains=model is trainer.model)
    trainer.__class__ = beneath(type(trainer), ShardedTrainer)
    StepLoop(trainer)


def check_arguments(args: Any) -> None:
    for name in ("fsdp", "deepspeed"):
        if value := getattr(args, name):
            raise ValueError(
                f"The trainer has {name}={value!r}, and fsdpc.prepare does the sharding itself. "
                f"Remove {name}= from its arguments."
            )
    if args.save_on_each_node:
        raise ValueError(
            "save_on_each_node=True cannot work, since each rank saves only its shards. Remove "
            "it, and give an output_dir that all nodes share."
        )
    parallel.check_layout(args.parallelism_config)


def check_devices(args: Any) -> None:
    if args.n_gpu > 1:
        raise ValueError(
            f"This one process would drive {args.n_gpu} GPUs, with DataParallel. Launch it with "
            f"torchrun --nproc-per-node {args.n_gpu}."
        )


def _look_past_wrapper(trainer: Any) -> None:
    """The constructor has read the signature of `torch.compile`'s wrapper, which names nothing."""
    model = trainer.model = trainer.model_wrapped = compat.unwrap(trainer.model)
    trainer.callback_handler.model = model
    kind = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    trainer.can_return_loss = can_return_loss(kind)
    if trainer.args.label_names is None:
        trainer.label_names = find_labels(kind)


def _is_of_sentences(trainer: Any) -> bool:
    return any(
        each.__module__.startswith("sentence_transformers.") for each in type(trainer).__mro__
    )


def _has_own_save(model: Any) -> bool:
    stock = PreTrainedModel.save_pretrained
    return isinstance(model, PreTrainedModel) and type(model).save_pretrained is not stock


def _writes_on_first_rank(trainer: Any, is_partitioned: bool) -> bool:
    is_overridden = internals.has_own_writer(trainer, ShardedTrainer) or _has_own_save(
        trainer.model
    )
    return _is_of_sentences(trainer) or (is_overridden and not is_partitioned)


class ShardedTrainer(Trainer):
    """`internals.py` gives some of these methods their private names."""

    is_evaluating = saves_alone = False

    def create_accelerator_and_postprocess(self) -> None:
        """Each trial of `hyperparameter_search` makes a new accelerator."""
        options = self.accelerator.sharder.options
        super().create_accelerator_and_postprocess()
        prepare_accelerator(self.accelerator, options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = output_dir or self.args.output_dir
        state = settled_state(self.model, "save_model")
        if state.serves_lone_ranks() and not lone.have_all_come(state.coordinator, "save_model"):
            if self.args.should_save:
                internals.write_state_dict(self, folder, self.model.state_dict())
        elif not _writes_on_first_rank(self, state.params.is_partitioned):
            internals.write_model(self, folder)
        else:  # a subclass writes files of its own, which only the first rank does under DDP
            with together(state, "save_model"), mock.patch.object(self, "saves_alone", True):
                if self.args.should_save:
                    internals.write_model(self, folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Keeps Trainer from splitting its groups by mesh, which ties a checkpoint to a layout."""
        with mock.patch("transformers.trainer.has_mixed_dtensor", lambda _: False, create=True):
            return super().create_optimizer(*args, **kwargs)

    def has_mixed_meshes(self, model: nn.Module) -> bool:
        """Leaves clipping to Accelerate. Trainer's own for mixed meshes forgets to unscale fp16."""
        return False

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_resumed_dataloader(*args, **kwargs)
        return loaders.serving(loader, self.accelerator.serve_lone_ranks)

    def log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """It gathers the loss by itself, while a callback may be generating on the first rank."""
        if self.control.should_log:
            self.accelerator.serve_lone_ranks()
        internals.log_save_evaluate(super(), *args, **kwargs)

    def store_flos(self) -> None:
        self.accelerator.serve_lone_ranks()
        super().store_flos()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        is_measured = "loss" in logs and (found := stats(self.model)).steps
        super().log(logs | found.as_dict() if is_measured else logs, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.multiple(self, is_fsdp_enabled=False, is_evaluating=True):
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The evaluator of sentence-transformers follows. With this flag it runs on every rank."""
        output = super().evaluation_loop(*args, **kwargs)
        self.is_fsdp_enabled = _is_of_sentences(self) and self.is_evaluating
        return output

    def write_model(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and self.saves_alone:
            state_dict = self.model.state_dict()
        if state_dict is not None:
            state_dict = lone.on_host(state_dict) if _has_own_save(self.model) else state_dict
            with without_layout(self.model):
                internals.write_state_dict(super(), output_dir, state_dict)
            return
        folder = Path(output_dir or self.args.output_dir)
        save_pretrained(self.model, folder)
        with together(settled_state(self.model, "save_model"), "save_model"):
            if self.args.should_save:
                processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def save_optimizer(self, output_dir: str) -> None:
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        states.save_optimizer([self.model], self.optimizer, Path(output_dir))

    def load_optimizer(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if states.load_optimizer([self.model], self.optimizer, Path(checkpoint)):
            saved = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(saved)
        elif self.is_world_process_zero():
            warnings.warn(
                f"{str(checkpoint)!r} has no optimizer state, as with save_only_model=True. The "
                "optimizer and the schedule start anew.",
                stacklevel=2,
            )

    def load_model(self, checkpoint: str, model: nn.Module | None = None) -> None:
        model = self.accelerator.sharder.shard(self.model)  # `model_init` may have made a new one
        folder = Path(checkpoint)
        has_export = any(folder.glob("*.safetensors")) or any(folder.glob("*/*.safetensors"))
        if has_export or not states.load_model(model, folder):
            load_weights(model, folder, resumes=True)

    def load_best_model(self) -> None:
        internals.load_model(self, self.state.best_model_checkpoint)

    def place_model(self, model: nn.Module, device: torch.device) -> None:
        """Sharding moves each weight by itself, so the model is never whole on a device."""
        if model_state_for(model) is None:
            self.accelerator.sharder.shard(model)


internals.override_private_methods(ShardedTrainer)
