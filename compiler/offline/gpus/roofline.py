"""The work in a graph, kernel by kernel: the arithmetic, and the bytes that cross memory."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from fsdpc.compiler.capture.footprint import is_alias, is_reduction, stored_nodes
from fsdpc.compiler.offline.gpus.ops import ATTENTION, DROPOUT_MASK, attention_flops
from fsdpc.runtime import compat
from fsdpc.runtime.compat.nested import tensors_in

_aten = torch.ops.aten
# Ops that read only what they pick from an input, nothing of it, or that run no kernel at all.
_LOOKUPS = (_aten.embedding, _aten.gather, _aten.index, _aten.index_select, _aten.nll_loss_forward)
_FILLS = (_aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.nll_loss_backward)
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty)
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)


class Kernel(NamedTuple):
    bytes: int
    flops: float = 0.0
    dtype: str = ""
    is_attention: bool = False
    # Of a product: its count of matrices, the rows and columns of each, and the length of a sum.
    # Of attention: its count of heads, the queries and keys of each, and the width of a head.
    shape: tuple[int, ...] = ()
    is_backward: bool = False  # of attention
    largest: int = 0  # bytes of the largest tensor that it makes


def kernel_of(op: Any, args: Any, result: Any) -> Kernel:
    """An uncompiled op reads all of its inputs, and writes all of its results."""
    made, packet = tensors_in(result), getattr(op, "overloadpacket", None)
    sizes = [min(t.nbytes, t.untyped_storage().nbytes()) for t in (*made, *tensors_in(args))]
    written, read = sizes[: len(made)], sizes[len(made) :]
    if packet in _LOOKUPS:
        read = [min(size, sum(written)) for size in read]
    if op is DROPOUT_MASK or packet in _FILLS:
        read = []
    return _kernel(0 if packet in _ALLOCATIONS else sum(read + written), op, args, result)


def kernels_of(graph: GraphModule) -> list[Kernel]:
    """A node whose result gets a buffer is a kernel. It reads the buffers behind its inputs."""
    nodes = list(graph.graph.nodes)
    stored = stored_nodes(nodes, fused=True)
    behind: dict[Node, dict[Node, int]] = {}  # the elements that are read from each buffer
    kernels = []
    for node in nodes:
        made = _tensors(node)
        elements = sum(tensor.numel() for tensor in made)
        reads: dict[Node, int] = {}
        for each in node.all_input_nodes if node.target is not DROPOUT_MASK else ():
            for buffer, count in behind[each].items():
                reads[buffer] = max(reads.get(buffer, 0), count)
        args = map_arg(node.args, lambda each: each.meta.get("val"))
        kernel = _kernel(0, node.target, args, node.meta.get("val"))
        if not kernel.flops and not is_reduction(node):
            # A slice or a lookup reads no more than it gives.
            reads = {buffer: min(count, elements) for buffer, count in reads.items()}
        picked = node.target is operator.getitem
        if picked and is_alias(node.all_input_nodes[0]):
            behind[node] = reads
        elif node in stored or node.op == "placeholder":
            behind[node] = {node: elements} if made else {}
            if node in stored and not picked:
                moved = sum(count * _tensors(each)[0].itemsize for each, count in reads.items())
                moved += sum(tensor.nbytes for tensor in made)
                kernels.append(kernel._replace(bytes=moved))
        else:
            behind[node] = reads
    return kernels


def _tensors(node: Node) -> list[Tensor]:
    return tensors_in(node.meta.get("val"))


def _kernel(moved: int, op: Any, args: Any, result: Any) -> Kernel:
    made = tensors_in(result)
    dtype = str(made[0].dtype).removeprefix("torch.") if made else ""
    kernel = Kernel(moved, dtype=dtype, largest=max((each.nbytes for each in made), default=0))
    if flops := attention_flops(op, args):
        query, key = args[:2]
        shape = query.shape[:-2].numel(), query.shape[-2], key.shape[-2], query.shape[-1]
        is_backward = op is not ATTENTION
        return kernel._replace(flops=flops, is_attention=True, shape=shape, is_backward=is_backward)
    if op in compat.grouped_products():
        # Each row meets one expert, however the rows are dealt.
        left, right = args[:2]
        flops = 2 * left.numel() * right.shape[-1] / (len(left) if left.ndim > right.ndim else 1)
        count = max((len(t) for t in (left, right, made[0]) if t.ndim == 3), default=1)
        return kernel._replace(flops=flops, shape=_product_shape(flops, count, made[0]))
    packet = getattr(op, "overloadpacket", None)
    flops = flop_registry[packet](*args, out_val=result) if packet in flop_registry else 0
    if flops and packet in _PRODUCTS:
        count = made[0].shape[:-2].numel()
        return kernel._replace(flops=flops, shape=_product_shape(flops, count, made[0]))
    return kernel._replace(flops=flops)


def _product_shape(flops: float, count: int, result: Tensor) -> tuple[int, ...]:
    if not flops:
        return ()
    columns = result.shape[-1]
    rows = max(result.numel() // (count * columns), 1)
    return count, rows, columns, max(round(flops / (2 * result.numel())), 1)
