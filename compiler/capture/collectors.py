"""Lets Dynamo trace the hooks with which transformers collects router logits and hidden states.

They append to lists behind a ContextVar. Older Dynamos break the graph there. Newer ones trace
each layer again for its list's length, and a checkpoint's recomputation, which finds no lists,
gets a graph that saves other tensors. So a layer is lent short lists of its own.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fsdpc.runtime import compat
from fsdpc.runtime.model.boundary import Body


class _Variable:
    """A ContextVar in plain Python."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def get(self) -> Any:
        return self.value

    def set(self, value: Any) -> tuple[Any]:
        token, self.value = (self.value,), value
        return token

    def reset(self, token: tuple[Any]) -> None:
        self.value = token[0]


class LendCollector:
    def __init__(self, body: Body, collector: Any, modules: Sequence[nn.Module]) -> None:
        self.body, self.collector = body, collector
        self.hooks = [compat.forward_hooks(module) for module in modules]
        # What recent forwards were lent, by their first input, which a recomputation gets too.
        self.forwards: deque[tuple[int | None, dict[str, Any]]] = deque([(None, {})], maxlen=16)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not any(self.hooks):
            return self.body(module, args, kwargs)
        variable, recomputing = self.collector.context_var, compat.in_backward()
        real = {} if recomputing else variable.get() or {}
        first = compat.storage_id(args[0]) if args else None
        given = _shortened(real)
        if recomputing:
            given = dict(self.forwards).get(first, self.forwards[-1][1])
        elif torch.is_grad_enabled():
            self.forwards.append((first, given))
        lent = {key: list(each) if type(each) is list else each for key, each in given.items()}
        self.collector.context_var = _Variable(lent)
        try:
            output = self.body(module, args, kwargs)
        finally:
            self.collector.context_var = variable
        for key, each in real.items():
            if type(each) is list:
                each += lent[key][len(given[key]) :]
        return output


def _shortened(collected: dict[str, Any]) -> dict[str, Any]:
    """Replaces each list by at most one placeholder, since hooks ask only whether it is empty. If
    `collected` also holds a selection of layers, the lists keep their lengths.
    """
    most = 1 if all(type(each) is list for each in collected.values()) else sys.maxsize
    return {
        key: [None] * min(len(each), most) if type(each) is list else each
        for key, each in collected.items()
    }


def with_collector(body: Body, modules: Sequence[nn.Module]) -> Body:
    library = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(library, "_active_collector", None)
    return LendCollector(body, collector, modules) if hasattr(collector, "context_var") else body
