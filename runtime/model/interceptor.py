"""Routes a module's calls and conversions to its model's state, and finds that from a module."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdpc.runtime import compat
from fsdpc.runtime.model import materialise
from fsdpc.runtime.model.boundary import Boundary
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.model.state_dicts.guards import guard
from fsdpc.runtime.tensors.loans import without_loans

# Methods that call the model a number of times that may differ between ranks.
LOOPING_METHODS = ("generate",)


class Interceptor:
    def __init__(self, boundary: Boundary, model_state: ModelState) -> None:
        self.boundary, self.model_state = boundary, model_state

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model_state.call(self.boundary, args, kwargs, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of one layer is a plain module. A copy of the model gets its own boundaries."""
        return functools.partial(compat.call_module, copy.deepcopy(self.boundary.unit.module, memo))

    def __reduce__(self) -> Any:
        raise TypeError(
            f"{self.boundary.name!r} is sharded, so its pickle would hold one rank's part. Save "
            "its state_dict with torch.distributed.checkpoint, or use fsdpc.save_pretrained."
        )


def intercept(model_state: ModelState) -> None:
    for boundary in model_state.boundaries:
        module = boundary.unit.module
        if (earlier := interceptor_of(module)) is not None:
            earlier.model_state = model_state
            continue
        boundary.own_call = compat.intercept_calls(module, Interceptor(boundary, model_state))
        for name in LOOPING_METHODS:
            # transformers puts a repository's own `generate` on the instance. A copy has ours.
            own = vars(module).get(name)
            is_ours = getattr(own, "func", None) is _call_together
            if callable(method := own or getattr(type(module), name, None)) and not is_ours:
                wrapper = functools.partial(_call_together, module, name, own)
                vars(module)[name] = functools.update_wrapper(wrapper, method, updated=())
    model = model_state.model
    compat.intercept_conversions(model, functools.partial(_convert, model))
    guard(model)


def _call_together(module: nn.Module, name: str, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a method such as `generate` in one scope on all ranks.

    A rank that finishes early serves the others' gathers until they finish too.
    """
    method = own or functools.partial(getattr(type(module), name), module)
    if (model_state := model_state_for(module)) is None or model_state.coordinator.scopes:
        return method(*args, **kwargs)
    with model_state.scheduler.looping({"what": f"{name}()", "model": model_state.id}):
        model_state.calibrate()
        args, kwargs = model_state.to_device((args, kwargs))
        model_state.generating = True
        try:
            return method(*args, **kwargs)
        finally:
            model_state.generating = False


def _convert(
    model: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    if (model_state := model_state_for(model)) is not None:
        model_state.reshard()
        if compat.is_to_empty(change):
            model_state.maybe_empty = True
            change = functools.partial(materialise.keep_or_poison, change)
        if (boundary := boundary_of(model)) is not None and boundary.group.is_spilled:
            change = functools.partial(materialise.keep_on_host, change)
    with without_loans():
        return compat.convert(model, change, recurse)


def interceptor_of(module: Any) -> Interceptor | None:
    call = compat.interceptor(module) if isinstance(module, nn.Module) else None
    return call if isinstance(call, Interceptor) else None


def boundary_of(module: Any) -> Boundary | None:
    call = interceptor_of(module)
    return call.boundary if call else None


def model_state_for(module: Any) -> ModelState | None:
    call = interceptor_of(module) or interceptor_of(compat.unwrap(module))
    return call.model_state if call else None


def require_model_state(model: Any, caller: str) -> ModelState:
    if (model_state := model_state_for(model)) is None:
        raise TypeError(
            f"{caller} needs a model that fsdpc has sharded, but got a {type(model).__name__}. "
            'First write model = torch.compile(model, backend="fsdpc").'
        )
    return model_state
