"""Modules and optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch.distributed.tensor import DTensor
from torch.optim import _muon


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def backward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._backward_pre_hooks, module._backward_hooks


def global_hook_tables() -> list[dict[int, Any]]:
    tables = vars(nn.modules.module).items()
    return [
        table for name, table in tables if name.startswith("_global_") and isinstance(table, dict)
    ]


def is_checkpoint_hook(hook: Any) -> bool:
    """Whether `torch.distributed._composable.checkpoint` registered it."""
    module = getattr(hook, "__module__", None)
    return module == "torch.distributed._composable.checkpoint_activation"


def take_checkpoint_hooks(module: nn.Module) -> list[Any]:
    return [
        table.pop(key)
        for table in hook_tables(module)
        for key, hook in list(table.items())
        if is_checkpoint_hook(hook)
    ]


def has_load_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    wrapped = module._load_state_dict_pre_hooks.values()
    return any(getattr(each, "hook", None) is hook for each in wrapped)


def has_optimizer_load_hook(optimizer: Any, hook: Any) -> bool:
    return hook in optimizer._optimizer_load_state_dict_pre_hooks.values()


def has_state_dict_hook(optimizer: Any, hook: Callable[..., Any]) -> bool:
    return hook in optimizer._optimizer_state_dict_post_hooks.values()


def hollow_copy(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """A `kind` with `module`'s attributes, but no children, tensors or link to a model state."""
    copy = object.__new__(kind)
    vars(copy).update(vars(module), _modules={}, _parameters={}, _buffers={})
    for interceptor in ("_compiled_call_impl", "_call_impl", "_apply", "__deepcopy__"):
        vars(copy).pop(interceptor, None)
    return copy


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def transient_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def relist_weights(rnn: Any) -> None:
    """A recurrent layer lists its weights, and would keep them whole or try to flatten them."""
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
    unsharded = not any(isinstance(weight, DTensor) for weight in rnn._flat_weights)
    # `Module.to` refuses a parameter that has weak references.
    rnn._flat_weight_refs = [
        weakref.ref(w) if unsharded and w is not None else None for w in rnn._flat_weights
    ]


def no_split_names(module: nn.Module) -> Any:
    """A wrapper's `__getattr__` would give the names of the model inside it."""
    is_own = "_no_split_modules" in vars(module) or hasattr(type(module), "_no_split_modules")
    return module._no_split_modules if is_own else None


def fp32_names(module: nn.Module, dtype: torch.dtype | None) -> list[str]:
    """Those that transformers would not cast to `dtype`. Some overflow only in float16."""
    names = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    return [each for name in names for each in vars(module).get(name) or ()]


call_module = nn.Module._call_impl


def interceptor(module: nn.Module) -> Any:
    return vars(module).get("_call_impl")


def module_behind(target: Any) -> nn.Module | None:
    """The module whose `compile()` method passed `target` to `torch.compile`, if any."""
    return target.__self__ if getattr(target, "__func__", None) is call_module else None


def convert(module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool) -> nn.Module:
    return type(module)._apply(module, change, recurse)


def conversion_of(kind: Any) -> dict[str, Any]:
    """A class's own conversion method, to override the one in torch's `FSDPModule`."""
    return {"_apply": kind._apply}


def is_to_empty(change: Callable[[Tensor], Tensor]) -> bool:
    return "to_empty" in getattr(change, "__qualname__", "")


def unwrap(module: Any) -> Any:
    while isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    return module


class CompiledModule(eval_frame.OptimizedModule):
    """torch's wrapper type, which other libraries look for, without its whole-model tracing."""

    def __init__(self, module: nn.Module, context: Any = None) -> None:
        super().__init__(module, context)

    def _initialize(self) -> None:
        self.forward = self.make_forward(self._orig_mod)

    def make_forward(self, module: nn.Module) -> Callable[..., Any]:
        raise NotImplementedError


def without_step_hooks(method: Any) -> Any:
    """torch wraps `step` on the class of an optimizer, even where that only inherits it."""
    while getattr(method, "hooked", False):
        method = method.__wrapped__
    return method


orthogonalise = _muon._zeropower_via_newtonschulz
muon_rate = _muon._adjust_lr


def remove_fsdp2(module: nn.Module) -> None:
    """Takes FSDP2's class, state and hooks off one module. Its parameters stay as they are."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__bases__[-1]
        vars(module).pop(STATE_KEY, None)
        vars(module).pop(REGISTRY_KEY, None)
        _module_state_mapping.pop(module, None)
    hooks: Any = [module._state_dict_pre_hooks, module._load_state_dict_pre_hooks]
    hooks += [module._load_state_dict_post_hooks, module._forward_pre_hooks, module._forward_hooks]
    for table in hooks:
        for key, hook in list(table.items()):
            function = getattr(hook, "func", None) or getattr(hook, "hook", hook)
            if str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp."):
                del table[key]
