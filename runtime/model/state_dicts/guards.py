"""Refuses the ways of saving and loading that would take one rank's shards for the whole."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.model import lone
from fsdpc.runtime.model.units import slots_of
from fsdpc.runtime.tensors.owners import owner_of, weight_of
from fsdpc.runtime.tensors.stored import check_own

# Whether each library's method gathers DTensors. A script's own is left alone.
_SAVERS = {
    "save_pretrained": {
        "peft": True,
        "transformers": False,
        "diffusers": False,
        "huggingface_hub": False,
    },
    "save_torch_weights": {"sentence_transformers": False},
}


def guard(model: nn.Module) -> None:
    for module, (name, libraries) in itertools.product(model.modules(), _SAVERS.items()):
        method: Any = getattr(type(module), name, None)
        if _library(method) in libraries:
            checked = functools.partial(_checked_save, module, name)
            vars(module).setdefault(name, functools.update_wrapper(checked, method))
    if not compat.has_load_hook(model, _check_own_shards):
        model.register_load_state_dict_pre_hook(_check_own_shards)


def unguard(copy: nn.Module) -> None:
    """Removes a shallow copy's `save_pretrained` guard, which would save the original model."""
    for name in _SAVERS:
        vars(copy).pop(name, None)


def _library(method: Any) -> str:
    return str(getattr(method, "__module__", "")).partition(".")[0]


def _checked_save(module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(type(module), name)
    given = inspect.signature(method).bind(module, *args, **kwargs).arguments | kwargs
    if (state := given.get("state_dict")) is None:
        state = module.state_dict()
    is_sharded = any(isinstance(each, DTensor) for each in state.values())
    weights = filter(None, map(weight_of, module.parameters()))
    owner: Any = next(filter(None, map(owner_of, weights)), None)
    is_served = owner is not None and owner.serves_lone_ranks()
    if is_sharded and _SAVERS[name][_library(method)]:
        # The ranks agree first, so a lone caller is noticed and its gathers pair with nothing else.
        if owner is not None and not is_served:
            owner.coordinator.share("save_pretrained, which needs every rank")
    elif is_sharded and is_served and not given.get("distributed_checkpoint"):
        folder = str(list(given.values())[1])
        with lone.first_of_all(owner.coordinator, f"saving into {folder}") as is_first:
            return _save_whole(module, method, args, kwargs) if is_first else None
    elif is_sharded and not given.get("distributed_checkpoint"):
        raise RuntimeError(
            f"This {type(module).__name__} is sharded, and its own save_pretrained cannot write "
            "shards. Call fsdpc.save_pretrained(model, folder) on every rank, or "
            "fsdpc.prepare(trainer) before a trainer saves."
        )
    return method(module, *args, **kwargs)


@contextlib.contextmanager
def without_layout(module: nn.Module) -> Iterator[None]:
    """With its layout, transformers would gather by itself and wait for the other ranks."""
    settings = getattr(getattr(module, "config", None), "__dict__", {})
    with mock.patch.dict(settings):
        settings.pop("distributed_config", None)
        yield


def _save_whole(module: nn.Module, method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For the call, the module has whole parameters on this rank's host."""
    slots = [(table, name, table[name]) for table, name in slots_of(list(module.modules()))]
    whole = lone.on_host({id(param): param for *_, param in slots})
    call = inspect.signature(method).bind(module, *args, **kwargs)
    for given in (call.arguments, call.arguments.get("kwargs", {})):
        if given.get("state_dict") is not None:
            given["state_dict"] = lone.on_host(given["state_dict"])
    params = {key: nn.Parameter(each, requires_grad=False) for key, each in whole.items()}
    try:
        for table, name, param in slots:
            table[name] = params[id(param)]
        with without_layout(module):
            return method(*call.args, **call.kwargs)
    finally:
        for table, name, param in slots:
            table[name] = param


def _check_own_shards(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    with compat.no_torch_function():
        for key, value in state.items():
            if isinstance(value, DTensor):
                check_own(value, f"The state dict's {key}")
