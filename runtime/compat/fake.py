"""Running with no device and no other ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

tree_map = _pytree.tree_map


def grouped_products() -> tuple[Any, ...]:
    return (torch.ops.aten._grouped_mm.default,)


def start_fake_world() -> None:
    """A default process group of one rank, which opens no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)


class DeviceMode(TorchDispatchMode):
    """A context in which `handle(op, args, kwargs)` runs each op, except while Dynamo compiles."""

    is_device = True  # see `no_dispatch_modes`

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handle = handle

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A tensor subclass goes first, and its ops on plain tensors come back here.
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        return self.handle(op, args, kwargs or {})


@contextlib.contextmanager
def meta_overrides(**functions: Callable[..., Any]) -> Iterator[None]:
    """Replaces composite aten ops for meta tensors, above autograd."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, function in functions.items():
            library.impl(name, function, "AutogradMeta")
        yield


@contextlib.contextmanager
def compiling_in_haste() -> Iterator[None]:
    """Leaves out work that changes no graph: Inductor's patterns, which it builds even where it is
    told to match none, and names that Dynamo collects for its logs and for export.
    """
    from torch._dynamo import output_graph, symbolic_convert
    from torch._inductor.fx_passes import joint_graph

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (joint_graph, "lazy_init"),
            (symbolic_convert, "get_funcname"),
            (output_graph.OutputGraph, "add_fqn_info_for_inlined_modules"),
        ):
            stack.enter_context(mock.patch.object(owner, name, lambda *_: None, create=True))
        yield


@contextlib.contextmanager
def compiling_on_meta() -> Iterator[None]:
    """torch gives some composite ops, such as `nll_loss`, a meta kernel in Python. A graph that is
    traced on meta tensors would take that one, which has no gradient.
    """
    key = torch._C.DispatchKey
    hidden = {
        op: op.py_kernels.pop(key.Meta)
        for table in torch._decomp.global_decomposition_table.values()
        for op in table
        if key.Meta in op.py_kernels
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key.CompositeImplicitAutograd)
    }
    try:
        for op in hidden:
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernel in hidden.items():
            op.py_impl(key.Meta)(kernel)
