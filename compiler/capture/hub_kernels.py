"""Has Dynamo capture a norm's or an activation's own code, where a Hub kernel has replaced it.

On a GPU transformers swaps in kernels from the Hugging Face Hub by default. Inductor cannot fuse
such a kernel with its neighbours, and no level of recomputation can drop what it saves, so a layer
would hold more than `fsdpc plan` forecasts. The module's own code is a few token-wise ops, which
Inductor compiles well. Uncompiled code, such as `generate`, still runs the Hub's kernel.

Kernels with several inputs or with matrices, such as attention or a scan, are left as they are.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn

from fsdpc.runtime.model.boundary import Body


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = type(module).forward if torch.compiler.is_compiling() else module.hub_forward
    return chosen(module, *args, **kwargs)


def _is_token_wise(module: nn.Module) -> bool:
    """Whether it is a leaf that the Hub can replace, with one input and no matrix."""
    if not hasattr(type(module), "kernel_layer_name") or next(module.children(), None) is not None:
        return False
    _, *inputs = inspect.signature(type(module).forward).parameters.values()
    is_unary = [each.kind for each in inputs] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
    return is_unary and all(param.dim() <= 1 for param in module.parameters())


def with_own_code(body: Body, modules: Sequence[nn.Module]) -> Body:
    tables = [vars(each) for each in modules if _is_token_wise(each)]

    def call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Each `train()` or `eval()` may swap the kernels in again.
        for table in tables:
            forward = table.get("forward") if "_kernel_repo" in table else None
            if isinstance(forward, MethodType) and forward.__func__ is not _forward:
                table["hub_forward"] = forward.__func__
                table["forward"] = MethodType(_forward, forward.__self__)
        return body(module, args, kwargs)

    return call if tables else body
