"""Makes torch behave as on a GPU where a dispatch mode cannot. Nothing of fsdpc is patched."""

import contextlib
import contextvars
import functools
import threading

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fsdpc.runtime.compat import untraced
from tests.support.places import here
from tests.support.sim.kernels import dense

BACKWARD_THREAD = "simulated-autograd"


def run_backward_on_a_thread(gpu):
    """Autograd gives each GPU a thread. That inherits torch's own state, and not Python's."""
    stock = torch.autograd._engine_run_backward

    @untraced
    def run(*args, **kwargs):
        if (
            threading.current_thread().name == BACKWARD_THREAD
            or torch._guards.TracingContext.try_get()
            # Their state cannot be handed to a thread from Python.
            or torch.autograd.profiler._is_profiler_enabled
            or torch._C._are_functorch_transforms_active()
        ):
            return stock(*args, **kwargs)
        inherited, results, errors = [gpu.stream(gpu.current_stream()), *_torch_state()], [], []

        def there():
            try:
                with contextlib.ExitStack() as stack:
                    for context in inherited:
                        stack.enter_context(context)
                    results.append(stock(*args, **kwargs))
            except BaseException as error:
                errors.append(error)

        context = contextvars.copy_context()
        thread = threading.Thread(None, context.run, BACKWARD_THREAD, (there,), daemon=True)
        thread.start()
        thread.join()
        if errors:
            raise errors.pop()
        return results.pop()

    torch.autograd._engine_run_backward = run


def _torch_state():
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    casts, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return [
        _with_modes(_get_current_dispatch_mode_stack()),
        torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad(),
        *([torch.autocast("cpu", dtype)] if casts else []),
        *([torch.autograd.graph.saved_tensors_hooks(*hooks)] if hooks else []),
    ]


@contextlib.contextmanager
def _with_modes(modes):
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch._C._pop_torch_dispatch_stack(None)


def watch_host_reads(kernels):
    def watched(name):
        stock = getattr(torch.Tensor, name)

        @untraced
        @functools.wraps(stock)
        def method(tensor, *args, **kwargs):
            kernels.read_on_host(tensor, f"{name}()")
            return stock(tensor, *args, **kwargs)

        return method

    for name in ("tolist", "numpy", "cpu"):
        setattr(torch.Tensor, name, watched(name))


def watch_record_stream(memory):
    @untraced
    def record_stream(tensor, stream):
        if (block := memory.find(tensor)) is not None:
            block.recorded.add(stream)

    torch.Tensor.record_stream = record_stream


def watch_inductor(kernels):
    """Its kernels bypass the dispatcher, so a compiled graph counts as one op on its inputs."""
    stock = CompiledFxGraph.__call__

    @untraced
    def call(graph, inputs):
        stream, place, written = kernels.gpu.current_stream(), here(), graph.mutated_input_idxs
        used = [(t, index in written) for index, each in enumerate(inputs) for t in dense(each)]
        kernels.launch(used, stream, place)
        del used  # the graph frees its inputs as it goes
        outputs = stock(graph, inputs)
        kernels.produce(outputs, stream, place)
        return outputs

    CompiledFxGraph.__call__ = call
