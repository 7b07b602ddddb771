"""Has PEFT merge one layer's adapters, in a copy of that layer whose weights are whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fsdpc.pretrained.skeleton import Skeleton, is_peft
from fsdpc.runtime import compat


def _is_wrapper(module: nn.Module) -> bool:
    kind = type(module)
    unloads = hasattr(kind, "get_base_layer") or hasattr(kind, "unload_and_optionally_merge_module")
    return unloads and is_peft(kind)


def wrappers(module: Any, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """PEFT's outermost layers, each with the prefix of its tensors in the plain model."""
    module = compat.unwrap(module)
    if is_peft(type(module)) and hasattr(type(module), "get_base_model"):
        if (config := module.active_peft_config).is_prompt_learning:
            raise ValueError(
                f"A {type(config).__name__} learns a prompt, which cannot be merged into weights. "
                "Stream with merge_adapters=False."
            )
        yield from wrappers(module.get_base_model(), path)
    elif _is_wrapper(module):
        yield path, module
    else:
        for name, child in compat.child_table(module).items():
            if child is not None:
                yield from wrappers(child, f"{path}{name}.")


def merged(wrapper: nn.Module, whole: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """The state dict of the plain layer. PEFT writes to the tensors that `whole` gives."""
    skeleton = Skeleton(wrapper)
    for module in skeleton.root.modules():
        # A skeleton shares these with the model, and PEFT notes in them what it has merged.
        notes = {k: copy.copy(v) for k, v in vars(module).items() if type(v) in (list, dict, set)}
        vars(module).update(notes)
    for stand_in, real in skeleton.pairs.values():
        value = whole(real).detach()
        is_parameter = isinstance(stand_in, nn.Parameter)
        torch.utils.swap_tensors(stand_in, nn.Parameter(value, False) if is_parameter else value)
    return _unloaded(skeleton.root).state_dict()


def _unloaded(module: Any) -> nn.Module:
    if _is_wrapper(module):
        merges = not module.disable_adapters
        if not merges and "modules_to_save" in compat.child_table(module):
            return _unloaded(module.original_module)  # before 0.22, PEFT gives the trained copy
        if not merges and getattr(module, "merged", False):
            module.unmerge()  # as its forward would
        if hasattr(type(module), "unload_and_optionally_merge_module"):
            return _unloaded(module.unload_and_optionally_merge_module(merges, False, None))
        if merges and not module.merged:  # a merged layer's forward adds no other adapter
            module.merge()
        return _unloaded(module.get_base_layer())
    children = compat.child_table(module)
    children.update({k: _unloaded(child) for k, child in children.items() if child is not None})
    return module
