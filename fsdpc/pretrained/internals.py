"""Every private name of transformers, and of a module's tables, that this package relies on."""

from __future__ import annotations

from typing import Any

from torch import nn


def hollow_copy(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """A `kind` with `module`'s attributes, but no children, tensors or link to an engine."""
    copy = object.__new__(kind)
    vars(copy).update(vars(module), _modules={}, _parameters={}, _buffers={})
    for interceptor in ("_compiled_call_impl", "_call_impl", "_apply", "__deepcopy__"):
        vars(copy).pop(interceptor, None)
    return copy


def child_table(module: nn.Module) -> dict[str, Any]:
    return vars(module)["_modules"]


def transient_buffers(module: nn.Module) -> set[str]:
    return vars(module)["_non_persistent_buffers_set"]


def initialise(owner: nn.Module, module: nn.Module) -> None:
    getattr(owner, "_init_weights", lambda _: None)(module)


def may_be_missing(model: nn.Module) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def may_be_unused(model: nn.Module) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def never_saved(model: nn.Module) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())
