"""Counts the calls of each fused attention kernel, and stands in for cuDNN's."""

import contextlib
import functools
from collections import Counter

import torch
from torch.utils._pytree import tree_map_only

from tests.support.cuda.values import replace_kernel

forwards = Counter()  # by "flash", "efficient" or "cudnn"


def _op(name, suffix=""):
    return getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention{suffix}").default


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _outputs_only(op, *args, **kwargs):
    """cuDNN plans its kernels on the device, so it cannot run. Its workspace is left out."""
    on_meta = tree_map_only(torch.Tensor, lambda each: _like(each, "meta"), args)
    return tree_map_only(torch.Tensor, lambda t: _like(t, args[0].device), op(*on_meta, **kwargs))


def _forward(name, real, *args, **kwargs):
    forwards[name] += 1
    return _outputs_only(_op(name), *args, **kwargs) if name == "cudnn" else real(*args, **kwargs)


def _backward(_, *args, **kwargs):
    return _outputs_only(_op("cudnn", "_backward"), *args, **kwargs)


@contextlib.contextmanager
def counting():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("flash", "efficient", "cudnn"):
            replace_kernel(library, _op(name), functools.partial(_forward, name))
        replace_kernel(library, _op("cudnn", "_backward"), _backward)
        yield
