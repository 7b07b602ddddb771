"""Every private name of transformers' Trainer and of Accelerate that this package relies on."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

# The methods of `ShardedTrainer` that stand in for private ones.
_OVERRIDES = {
    "write_model": "_save",
    "save_optimizer": "_save_optimizer_and_scheduler",
    "load_optimizer": "_load_optimizer_and_scheduler",
    "load_model": "_load_from_checkpoint",
    "load_best_model": "_load_best_model",
    "place_model": "_move_model_to_device",
    "log_save_evaluate": "_maybe_log_save_evaluate",
}
# Not every version has these, and one that lacks them needs no stand-in.
_OPTIONAL_OVERRIDES = {"has_mixed_meshes": "_has_mixed_mesh_grads"}
PREPARE_INPUTS = "_prepare_inputs"
_NEEDED = {
    "transformers": (*_OVERRIDES.values(), PREPARE_INPUTS),
    "accelerate": (
        *("_models", "_optimizers", "_save_model_state_pre_hook"),
        *("gradient_state._set_sync_gradients", "_clip_grad_norm_dtensor_aware"),
    ),
}
_TESTED = {"transformers": "5.27", "accelerate": "1.16"}


def check(target: Any, library: str) -> None:
    """An override of a method that is gone would be skipped in silence."""
    for name in _NEEDED[library]:
        try:
            functools.reduce(getattr, name.split("."), target)
        except AttributeError:
            raise ImportError(
                f"fsdpc.prepare needs {type(target).__name__}.{name}, which {library} "
                f"{version(library)} lacks. Install '{library}=={_TESTED[library]}.*'."
            ) from None


def override_private_methods(kind: type) -> None:
    for ours, theirs in (_OVERRIDES | _OPTIONAL_OVERRIDES).items():
        setattr(kind, theirs, vars(kind)[ours])
        delattr(kind, ours)  # a subclass may use the name for something else


def models(accelerator: Any) -> list[Any]:
    return accelerator._models


def optimizers(accelerator: Any) -> list[Any]:
    return accelerator._optimizers


def set_sync_gradients(accelerator: Any, value: bool) -> None:
    accelerator.gradient_state._set_sync_gradients(value)


def has_save_hooks(accelerator: Any) -> bool:
    return bool(accelerator._save_model_state_pre_hook)


@contextlib.contextmanager
def leaving_out(accelerator: Any, models: bool) -> Iterator[None]:
    """`save_state` and `load_state` then leave out the optimizers, and perhaps the models."""
    before = accelerator._models, accelerator._optimizers
    accelerator._models, accelerator._optimizers = [] if models else before[0], []
    try:
        yield
    finally:
        accelerator._models, accelerator._optimizers = before


def write_model(trainer: Any, folder: str) -> None:
    trainer._save(folder)


def has_own_writer(trainer: Any, ours: Any) -> bool:
    return type(trainer)._save is not ours._save


def write_state_dict(trainer: Any, folder: str | None, state: dict[str, Any]) -> None:
    trainer._save(folder, state)


def load_model(trainer: Any, folder: str) -> None:
    trainer._load_from_checkpoint(folder)


def log_save_evaluate(trainer: Any, *args: Any, **kwargs: Any) -> None:
    trainer._maybe_log_save_evaluate(*args, **kwargs)


def meshes_of(model: Any) -> Any:
    """What `from_pretrained(distributed_config=...)` has left on the model, if anything."""
    return vars(model).get("_mesh_manager")


def forget_fsdp2(model: Any) -> None:
    vars(model).pop("_is_fsdp_managed_module", None)


def mark_loaded(tensor: Any) -> None:
    """Keeps transformers from initialising it as a missing weight."""
    tensor._is_hf_initialized = True


def is_loaded(tensor: Any) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the stock function, and then its arguments."""
    stock = inspect.getattr_static(owner, name)
    function = getattr(stock, "__func__", stock)
    wrapped = functools.wraps(function)(lambda *a, **k: wrapper(function, *a, **k))
    setattr(owner, name, wrapped if function is stock else type(stock)(wrapped))


LOAD_WEIGHTS = "_load_pretrained_model"  # of transformers' and of diffusers' models
FLATTEN_FOR_SAVING = "_flatten_as_ptr"  # of safetensors.torch
VALIDATE_ACCELERATOR = "_validate_accelerator"  # of ParallelismConfig
