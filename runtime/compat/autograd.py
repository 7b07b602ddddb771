"""Autograd and the profiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime.compat.tensors import no_dispatch_modes

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
_THREAD_STATE_WORDS = 1024  # of 16 bytes; several times the size of the class


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# `record_function` is an op, and a selective checkpoint would expect it again when it recomputes.
@contextlib.contextmanager
def profiler_range(name: str) -> Iterator[None]:
    marker = torch.profiler.record_function(name)
    with no_dispatch_modes():
        marker.__enter__()
    try:
        yield
    finally:
        with no_dispatch_modes():
            marker.__exit__(None, None, None)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


no_autocast = torch._C._DisableAutocast
in_function_transform = torch._C._are_functorch_transforms_active


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when this backward pass ends. If the pass fails, drops it uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_is_selective() -> bool:
    """Whether this is `autograd.grad` or `backward(inputs=...)`, which fill not every `.grad`."""
    return not torch.autograd._is_checkpoint_valid()


def saved_tensor_hooks() -> Hooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def nested_saved_tensor_hooks() -> list[Hooks]:
    """All that are installed, the innermost first. torch shows only the top of its stack."""
    found = []
    while (hooks := saved_tensor_hooks()) is not None:
        found.append(hooks)
        pop_saved_tensor_hooks()
    for hooks in reversed(found):
        push_saved_tensor_hooks(*hooks)
    return found


def in_function_forward() -> bool:
    """Inside an autograd Function's forward, gradients are off although they will flow."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def as_function_forward() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


current_node = torch._C._current_autograd_node


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def in_function_backward() -> bool:
    return isinstance(current_node(), torch.autograd.function.BackwardCFunction)


next_node_number = torch.autograd._get_sequence_nr


def function_nodes(outputs: Sequence[Tensor], first: int) -> list[Any]:
    """The `ctx` of each custom Function behind `outputs`, from the node numbered `first` on."""
    seen: dict[Any, None] = {}
    pending: list[Any] = [each.grad_fn for each in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first:
            seen[node] = None
            pending += (source for source, _ in node.next_functions)
    return [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]


def compiled_node(outputs: Sequence[Any]) -> Any:
    """AOTAutograd's node, if one of its call's outputs comes straight from it."""
    nodes = (each.grad_fn for each in outputs if isinstance(each, Tensor))
    return next((node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"), None)


def will_run(node: Any) -> bool:
    """Whether this backward needs the node. One that asks only for some gradients may not."""
    return not backward_is_selective() or torch._C._will_engine_execute_node(node)


def without_base(tensor: Tensor) -> Tensor:
    """An autograd Function must not save or return a view that it made."""
    return tensor.detach() if tensor._is_view() else tensor


def keeps_graph() -> bool:
    """Whether this backward has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def these_modes() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Returns a context in which another thread has this one's modes, hooks and profiler."""
    from torch.utils import _python_dispatch

    hooks, functions = saved_tensor_hooks(), torch.overrides._get_current_function_mode_stack()
    dispatchers = _python_dispatch._get_current_dispatch_mode_stack()
    state = None
    if torch.autograd._profiler_enabled():
        with contextlib.ExitStack() as restore:
            if hooks is not None:  # ours, which would keep the model alive
                pop_saved_tensor_hooks()
                restore.callback(push_saved_tensor_hooks, *hooks)
            state, functions, dispatchers = _thread_state(), [], []  # it has the modes

    @contextlib.contextmanager
    def inherit() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if state is not None:
                stack.enter_context(_with_thread_state(state))
            for each in functions:
                torch._C._push_on_torch_function_stack(each)
                stack.callback(torch._C._pop_torch_function_stack)
            for mode in dispatchers:
                _python_dispatch._push_mode(mode)
                stack.callback(_python_dispatch._pop_mode, getattr(mode, "_mode_key", None))
            if hooks is not None:
                push_saved_tensor_hooks(*hooks)
                stack.callback(pop_saved_tensor_hooks)
            yield

    return inherit


def _thread_state() -> Any:
    """An `at::ThreadLocalState`, which is how autograd's own threads join a profiler.

    torch exports no destructor for it, so what it refers to is never freed.
    """
    state = (ctypes.c_longdouble * _THREAD_STATE_WORDS)()
    _library()._ZN2at16ThreadLocalStateC1Ev(state)
    return state


@contextlib.contextmanager
def _with_thread_state(state: Any) -> Iterator[None]:
    own, put = _thread_state(), _library()._ZN2at16ThreadLocalState19setThreadLocalStateERKS0_
    put(state)
    try:
        yield
    finally:
        put(own)


@functools.cache
def _library() -> ctypes.PyDLL:
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / f"libtorch_cpu.{suffix}"))


def release_blas_buffers() -> None:
    """Frees the buffers that MKL keeps for this thread."""
    if torch.backends.mkl.is_available():
        _library().mkl_serv_thread_free_buffers()
