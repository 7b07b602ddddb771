"""Finds the calls of a layer that may have written to a gathered weight through `.data`.

Note [Writes through data]
Such a write leaves the version as it was, so only the values show it. They are compared only if the
layer's code names `.data`. Often that code does not run, as PEFT's `unmerge` does not, so two kinds
of call are let off. One is a single compiled graph, where every write changes the version unless a
Triton kernel makes it. The other is an uncompiled call in which nothing asked for `.data`.

A GPU compares without making the host wait (params/comparisons.py). The error then comes at the end
of the backward, or of a forward that has none, and so before any optimizer's step.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_DATA = inspect.getattr_static(torch.Tensor, "data")


class DataWatch(TorchFunctionMode):
    saw_data = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling() and getattr(func, "__self__", None) is _DATA:
            self.saw_data = True
        return func(*args, **kwargs or {})


def mentions_data(function: Any, owner: object, seen: set[CodeType]) -> bool:
    """True if `function` names `.data`, itself or through functions and methods of its module."""
    function = getattr(function, "func", function)
    if not inspect.isroutine(function):
        function, owner = getattr(type(function), "__call__", None), function  # noqa: B004
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    if code is None or code in seen or str(function.__module__).startswith("torch."):
        return False
    seen.add(code)
    names, owner = set(_names(code)), getattr(function, "__self__", owner)
    named = [function.__globals__.get(name, getattr(type(owner), name, None)) for name in names]
    return "data" in names or any(
        mentions_data(each, owner, seen)
        for each in named
        if inspect.isfunction(each) and each.__module__ == function.__module__
    )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
