"""Prepares each trainer and `Accelerator` that a script makes, for `fsdpc run`.

A library is patched when the script imports it. The script may first set variables that it reads.
"""

from __future__ import annotations

import functools
import importlib.abc
import inspect
import os
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from fsdpc.compiler.options import Options
from fsdpc.integrations import internals, loading, parallel
from fsdpc.integrations.models import OF_ONE_MODEL
from fsdpc.integrations.prepare import prepare
from fsdpc.runtime.model import lone
from fsdpc.runtime.model.sharding import ranks

Stock = Callable[..., Any]
_TRAINER_METHODS = ("train", "evaluate", "predict", "save_model")


class Launch(importlib.abc.MetaPathFinder):
    def __init__(self, options: dict[str, Any], load: str) -> None:
        self.options, self.replaces_fsdp, self.has_compiled = options, False, False
        self.patches: dict[str, list[tuple[str, str, Callable[..., Any]]]] = {
            "accelerate.state": [("PartialState", "__init__", _start_ranks)],
            "accelerate.accelerator": [("Accelerator", "__init__", self._make_accelerator)],
            "accelerate.parallelism_config": [
                ("ParallelismConfig", internals.VALIDATE_ACCELERATOR, _validate_layout)
            ],
            "transformers.training_args": [
                ("TrainingArguments", "__post_init__", self._make_arguments)
            ],
            "transformers.trainer": [
                ("Trainer", "__init__", self._make_trainer),
                *(("Trainer", name, self._use_trainer) for name in _TRAINER_METHODS),
            ],
            "transformers.distributed.configuration_utils": [
                ("DistributedConfig", "__post_init__", _make_layout)
            ],
            "transformers.modeling_utils": [
                (
                    "PreTrainedModel",
                    internals.LOAD_WEIGHTS,
                    functools.partial(loading.for_transformers, load),
                )
            ],
            "diffusers.models.modeling_utils": [
                (
                    "ModelMixin",
                    internals.LOAD_WEIGHTS,
                    functools.partial(loading.for_diffusers, load),
                )
            ],
        }

    def install(self) -> None:
        if os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true":
            self._replace_fsdp("Accelerate's config")
        for name in [each for each in os.environ if each.startswith("FSDP_")]:
            del os.environ[name]  # one of them has all ranks but the first load no weights
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise ValueError(
                "Accelerate's config asks for DeepSpeed, and fsdpc does the sharding itself. "
                "Launch with torchrun, or with a config for several GPUs or for FSDP."
            )
        internals.wrap(torch, "compile", self._compile)
        internals.wrap(dist, "barrier", _barrier)
        internals.wrap(dist, "destroy_process_group", _destroy_group)
        for name in self.patches.keys() & sys.modules.keys():
            self._patch(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.patches:
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if (spec := next(filter(None, others), None)) is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = functools.partial(
                self._load, spec.loader.exec_module
            )
        return spec

    def _load(self, stock: Stock, module: ModuleType) -> None:
        stock(module)
        self._patch(module)

    def _patch(self, module: ModuleType) -> None:
        for kind, name, wrapper in self.patches.pop(module.__name__, ()):
            internals.wrap(getattr(module, kind), name, wrapper)

    def _replace_fsdp(self, source: str) -> None:
        if not self.replaces_fsdp and os.environ.get("RANK", "0") == "0":
            print(f"fsdpc: sharding in place of the FSDP that {source} asks for.", file=sys.stderr)
        self.replaces_fsdp = True

    def _compile(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """The flags also reach a model that the script shards itself."""
        if kwargs.get("backend") != "fsdpc":
            return stock(*args, **kwargs)
        own, ours = Options.parse(kwargs.get("options")), Options.parse(self.options)
        options = {k: v for k, v in (kwargs.get("options") or {}).items() if v is not None}
        for name in self.options.keys() - (OF_ONE_MODEL if self.has_compiled else ()):
            if name in options and getattr(own, name) != getattr(ours, name):
                raise ValueError(
                    f"The script gives options[{name!r}] = {options[name]!r}, and a flag of fsdpc "
                    f"run gives {self.options[name]!r}. Remove one of them."
                )
            options[name] = self.options[name]
        self.has_compiled = True
        return stock(*args, **kwargs | {"options": options})

    def _make_accelerator(self, stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock).bind(accelerator, *args, **kwargs)
        if given.arguments.pop("fsdp_plugin", None) is not None:
            self._replace_fsdp("fsdp_plugin=")
        parallel.check_layout(given.arguments.get("parallelism_config"))
        stock(*given.args, **given.kwargs)
        prepare(accelerator, self.options)
        accelerator.sharder.upcasts = self.replaces_fsdp

    def _make_arguments(self, stock: Stock, arguments: Any) -> None:
        """Scripts parse their arguments before they load a model, so a refusal is early here."""
        from fsdpc.integrations.trainer import check_arguments, check_devices

        if arguments.fsdp:
            self._replace_fsdp(f"fsdp={arguments.fsdp!r}")
        arguments.fsdp = arguments.fsdp_config = None
        arguments.use_cpu |= not torch.accelerator.is_available()
        check_arguments(arguments)
        stock(arguments)
        check_devices(arguments)

    def _make_trainer(self, stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """A subclass's constructor may still change the model, so the first use prepares it."""
        arguments = inspect.signature(stock).bind(trainer, *args, **kwargs).arguments.get("args")
        # The constructor refuses checkpoints under tensor parallelism, which fsdpc can write.
        with mock.patch.object(arguments, "save_only_model", True) if arguments else nullcontext():
            stock(trainer, *args, **kwargs)
        if getattr(arguments, "precompute_ref_log_probs", False):  # TRL's then runs the model
            prepare(trainer)

    def _use_trainer(self, stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from fsdpc.integrations.trainer import ShardedTrainer

        if isinstance(trainer, ShardedTrainer):
            return stock(trainer, *args, **kwargs)
        prepare(trainer)
        return getattr(ShardedTrainer, stock.__name__)(trainer, *args, **kwargs)


def serve_lone_ranks() -> None:
    """Comes before a wait for all ranks, of which one may be saving. See Note [Lone ranks]."""
    if dist.is_initialized() and threading.current_thread() is threading.main_thread():
        for each in list(ranks.COORDINATORS.get(dist.group.WORLD, {}).values()):
            if each.failure is None and not (each.scopes or lone.is_serving()):
                each.share(lone.WAITING)


def _barrier(stock: Stock, group: Any = None, async_op: bool = False, *args: Any, **kw: Any) -> Any:
    if group in (None, dist.group.WORLD) and not async_op:
        serve_lone_ranks()
    return stock(group, async_op, *args, **kw)


def _destroy_group(stock: Stock, group: Any = None) -> None:
    """A rank that is failing or exiting must not wait for the others."""
    is_ending = sys.exc_info()[1] is not None or not threading.main_thread().is_alive()
    if group in (None, dist.group.WORLD) and not is_ending:
        serve_lone_ranks()
    stock(group)


def _start_ranks(stock: Stock, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    """With no GPU, Accelerate would have each rank run alone, on the same data."""
    stock(state, cpu or not torch.accelerator.is_available(), **kwargs)


def _validate_layout(stock: Stock, layout: Any, accelerator: Any) -> None:
    """Accelerate knows no layout of ranks on CPUs."""
    with mock.patch.object(type(accelerator), "multi_device", accelerator.use_distributed):
        stock(layout, accelerator)


def _make_layout(stock: Stock, layout: Any) -> None:
    parallel.check_layout(layout)
    stock(layout)
