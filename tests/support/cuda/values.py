"""Computes on the host the few values that steer a script, since no kernel runs.

Token ids, masks and counts decide which code runs and how large tensors are. So after the real
kernel has made its checks and allocations, a small integer or boolean result gets its true values.
One that depends on floating-point values is all zeros.
"""

import contextlib
import ctypes
import functools
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fsdpc.runtime.compat import untraced

aten = torch.ops.aten
MOST_ELEMENTS = 1 << 17
_STEERING_DTYPES = (torch.int64, torch.int32, torch.bool)

_OPS = """
    eq ne lt le gt ge isin isnan add sub mul div floor_divide remainder neg clamp clamp_min minimum
    maximum bitwise_and bitwise_or bitwise_not logical_and logical_or logical_not where masked_fill
    all any sum cumsum max min amax argmax sort arange fill copy cat index index_select gather
""".split()  # noqa: SIM905

_inside = threading.local()  # ops call each other, and only the outermost one needs values


def on_host(value):
    """A CPU tensor on the same memory as a CUDA tensor."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    memory = (ctypes.c_char * (span * value.itemsize)).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _has_values(tensor):
    """Bytes are most often those of floating-point values."""
    return tensor.dtype in _STEERING_DTYPES and tensor.numel() <= MOST_ELEMENTS


def replace_kernel(library, op, make):
    """`make(real, *args, **kwargs)` becomes the op's CUDA kernel."""
    kernel = torch.library.get_kernel(op, "CUDA")
    wants_tensor = [str(argument.type) == "Tensor" for argument in op._schema.arguments]

    @untraced
    def run(keys, *args, **kwargs):
        # In `x + 1` the number was a tensor until it came to Python, and must be one again.
        args = [
            torch.tensor(each, dtype=torch.result_type(*args[:2]), device="cpu")
            if is_tensor and isinstance(each, int | float)
            else each
            for each, is_tensor in zip(args, wants_tensor, strict=False)
        ]
        return make(functools.partial(kernel.call_boxed, keys), *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):  # torch warns of each replaced kernel
        library.impl(op, run, "CUDA", with_keyset=True)


def _with_values(op, real, *args, **kwargs):
    if getattr(_inside, "op", None):
        return real(*args, **kwargs)
    _inside.op = op
    try:
        result = real(*args, **kwargs)
    finally:
        _inside.op = None
    # A kernel that writes in place has done nothing, so the host still finds the old values.
    outputs = _tensors(result)
    if all(map(_has_values, outputs)):
        if all(map(_has_values, _tensors((args, kwargs)))):
            found = _tensors(op(*tree_map(on_host, args), **tree_map(on_host, kwargs)))
        else:
            found = [torch.zeros((), device="cpu")] * len(outputs)
        for output, values in zip(outputs, found, strict=True):
            on_host(output).copy_(values)
    return result


def _nonzero(real, mask):
    """The real kernel would read its result's size from the device."""
    return on_host(mask).nonzero().to(mask.device)


def _equal(real, one, other):
    """Tensors that have no values count as equal."""
    torch.cuda.current_stream().synchronize()
    return not _has_values(one) or torch.equal(on_host(one), on_host(other))


def _overloads(name):
    for packet in filter(None, (getattr(aten, each, None) for each in (name, f"{name}_"))):
        for op in (getattr(packet, each) for each in packet.overloads()):
            # The others are TorchScript's alone, or are made of ops that have kernels.
            is_dispatched = torch._C._dispatch_has_kernel(op.name())
            if is_dispatched and not op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
                yield op


@contextlib.contextmanager
def computing():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in (op for name in _OPS for op in _overloads(name)):
            replace_kernel(library, op, functools.partial(_with_values, op))
        replace_kernel(library, aten.nonzero.default, _nonzero)
        replace_kernel(library, aten.equal.default, _equal)
        yield
