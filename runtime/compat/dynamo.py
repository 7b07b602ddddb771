"""Dynamo."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """Hides a callback, and all that it calls, from Dynamo at no cost per call."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


dynamo_settings = torch._dynamo.config.patch


def dynamo_setting(name: str) -> Any:
    return getattr(torch._dynamo.config, name)


def is_compiling_on_any_thread() -> bool:
    """A backward that is compiled at its first run counts too."""
    counter = "_CompilationCallbackHandler__pending_callbacks_counter"
    return bool(getattr(torch._dynamo.callback_handler, counter, 0))


def break_graph_if_tracing(reason: str) -> None:
    """For code that Dynamo itself calls, as when it makes a fake tensor of a real one."""
    if torch._guards.CompileContext.try_get() is not None:
        raise torch._dynamo.exc.Unsupported(reason)


def frames_traced() -> int:
    return torch._dynamo.convert_frame.FRAME_COUNTER + sum(
        torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values()
    )


@untraced
def forget_guards(backends: Collection[Callable[..., Any]]) -> None:
    """Frees the guards of all code that these backends compiled.

    Dynamo frees them when an object that they name dies, and classes and functions never do.
    """
    finalizers: Any = weakref.finalize
    doomed = []
    for finalizer, info in list(finalizers._registry.items()):
        owner = getattr(getattr(info.func, "func", None), "__self__", None)
        if type(owner) is torch._dynamo.guards.CheckFunctionManager:
            entry = getattr(getattr(owner, "guard_manager", None), "cache_entry", None)
            if getattr(getattr(entry, "backend", None), "compiler_fn", None) in backends:
                doomed.append(finalizer)
    for finalizer in doomed:
        finalizer()


# Changes with every write to a dict that is not empty. Dynamo's guards rely on it too.
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
# Python 3.13.0 does not count a write to an object's attribute (CPython issue 125608).
DICTS_HAVE_VERSIONS = sys.version_info[:3] != (3, 13, 0)
