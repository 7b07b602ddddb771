"""Finds the products in a backward graph that are weights' gradients, for the runtime to run.

See Note [Products] in runtime/calls/products.py.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fsdpc.compiler.capture.footprint import bytes_of
from fsdpc.compiler.capture.slices import copy_work, work
from fsdpc.runtime import compat
from fsdpc.runtime.calls.products import Product, Products, current, weight_at
from fsdpc.runtime.profiling.recorder import Profiler

aten = torch.ops.aten
_CASTS = (torch.ops.prims.convert_element_type.default, compat.to_copy)


def _product(left: Tensor, right: Tensor, number: int) -> Tensor:
    """Hands one product to the runtime. The empty result is a graph output, so that no pass drops
    the call.
    """
    assert current.products is not None
    current.products.run(number, left, right)
    return _empty(left.device, left.dtype)


@functools.cache
def _empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, device=device, dtype=dtype)


_library = torch.library.Library("fsdpc", "FRAGMENT")
_library.define(
    "weight_gradient(Tensor left, Tensor right, int number) -> Tensor",
    tags=[torch.Tag.flexible_layout],
)
_library.impl("weight_gradient", _product, "CompositeExplicitAutograd")
torch.library.register_fake("fsdpc::weight_gradient", lambda a, b, _: a.new_empty(0), lib=_library)


class _Found(NamedTuple):
    position: int  # among the graph's outputs
    product: Product
    node: Node
    is_transposed: bool
    work: float


class WeightGradients:
    """The products of one backward graph."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Node],
        weights: Collection[int],
        fused: bool,
        flops_per_byte: float,
    ) -> None:
        """`inputs` are the forward's, and `weights` the parameters' places in Dynamo's graph."""
        self.fused, self.found = fused, list[_Found]()
        nodes, outputs = list(graph.graph.nodes), graph.graph.output_node().args[0]
        tensors = [node for node in inputs if isinstance(node.meta.get("val"), Tensor)]
        self.inputs, sources = len(tensors), dict[Node, int]()
        # A subclass is several inputs here, and one to autograd.
        is_plain = None not in map(compat.input_position, tensors)
        if not (is_plain and isinstance(outputs, (list, tuple)) and len(outputs) == len(inputs)):
            inputs = outputs = ()

        def number(operand: Any, is_transposed: bool) -> int:
            while _is_transpose(operand):
                operand, is_transposed = operand.args[0], not is_transposed
            return 2 * sources.setdefault(operand, len(sources)) + is_transposed

        for position, (primal, output) in enumerate(zip(inputs, outputs, strict=True)):
            if compat.input_position(primal) not in weights or outputs.count(output) > 1:
                continue
            if isinstance(output, Node) and (match := _product_behind(output)):
                node, is_transposed = match
                if node.target is not aten.mm.default:
                    rows, dtype = len(output.meta["val"]), output.meta["val"].dtype
                    product = Product(tensors.index(primal), (0, 0), dtype, rows)
                    self.found.append(_Found(position, product, node, False, 0.0))
                    continue
                left, right = node.args[::-1] if is_transposed else node.args
                operands = number(left, is_transposed), number(right, is_transposed)
                product = Product(tensors.index(primal), operands, output.meta["val"].dtype)
                cost = work([node], [node], False, flops_per_byte)
                self.found.append(_Found(position, product, node, is_transposed, cost))
        self.work = work(nodes, nodes, fused, flops_per_byte)
        self.operands = [(bytes_of(each), copy_work(each, flops_per_byte)) for each in sources]

    def profile(self, node: Any, profiler: Profiler, sizes: dict[Any, int]) -> None:
        """Tells the profiler how much work deferring the products would move, and how many bytes it
        would hold. `node` is the autograd node that has just run this graph.
        """
        profiler.computed(self.work, "")
        if len(edges := node.next_functions) != self.inputs or compat.backward_is_selective():
            return
        taken = {e[1]: each for each in self.found if (e := weight_at(edges, each.product.edge))}
        profiler.site.lookups += [weight.id for weight, each in taken.items() if each.product.rows]
        taken = {weight: each for weight, each in taken.items() if not each.product.rows}
        sources = {number // 2 for each in taken.values() for number in each.product.operands}
        operands = [self.operands[each] for each in sources]
        size = sympy.sympify(sum(size for size, _ in operands)).xreplace(sizes)
        if taken and sympy.sympify(size).is_number:  # else it depends on the data
            works = {weight.id: each.work for weight, each in taken.items()}
            profiler.could_defer(works, int(size), sum(cost for _, cost in operands))

    def compile(self, module: GraphModule, lower: Callable[[], compat.Boxed]) -> compat.Boxed:
        """Rewrites the graph, and gives what runs in place of its kernels."""
        if not self.found:
            return lower()
        self._rewrite(module)
        kernels, inputs = lower(), self.inputs
        positions, products = [e.position for e in self.found], [e.product for e in self.found]

        def run(arguments: list[Any]) -> Sequence[Any]:
            outer, running = current.products, Products(products, inputs)
            current.products = running
            try:
                with compat.no_autocast():
                    outputs = list(kernels(arguments))
            finally:
                current.products = outer
            for number, position in enumerate(positions):
                outputs[position] = running.gradients[number]
            return outputs

        return run

    def _rewrite(self, module: GraphModule) -> None:
        graph, end = module.graph, module.graph.output_node()
        outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
        # Inductor calls only ops. A plain call is quicker, and dispatch modes see into it.
        target: Any = torch.ops.fsdpc.weight_gradient.default if self.fused else _product

        def transposed(operand: Any) -> Any:
            if _is_transpose(operand):
                return operand.args[0]
            node = graph.call_function(aten.permute.default, (operand, [1, 0]))
            node.meta["val"] = operand.meta["val"].t()
            return node

        replaced = []
        for number, each in enumerate(self.found):
            operands: Any = each.node.args
            with graph.inserting_before(each.node):
                operands = _looked_up(graph, each.node) if each.product.rows else operands
                operands = (
                    tuple(map(transposed, operands[::-1])) if each.is_transposed else operands
                )
                call = graph.call_function(target, (*operands, number))
            call.meta["val"] = operands[0].meta["val"].new_empty(0)
            replaced.append(outputs[each.position])
            outputs[each.position] = call
        end.args = (tuple(outputs),)
        for node in replaced:
            while node.target is not aten.mm.default and node.target not in compat.scatters:
                source = node.args[0]
                graph.erase_node(node)
                node = source
            zeros = node.args[0] if node.target in compat.scatters else None
            graph.erase_node(node)
            if zeros is not None and not zeros.users:
                graph.erase_node(zeros)
        module.recompile()


def _is_transpose(node: Node) -> bool:
    is_swap = node.target is aten.permute.default and list(node.args[1]) == [1, 0]  # type: ignore[arg-type]
    return is_swap or node.target is aten.t.default


def _is_lookup(node: Any) -> bool:
    """True for an embedding's backward, as Inductor decomposes it: rows that add to zeros."""
    if node.target not in compat.scatters[:3]:
        return False
    if "embedding" not in str(node.meta.get("original_aten")):  # indexing has other rules
        return False
    base, indices, rows = (compat.op_argument(node, each) for each in ("self", "indices", "values"))
    if base.target is not aten.full.default or base.args[1] != 0 or len(indices) != 1:
        return False
    table, index, added = (each.meta["val"] for each in (base, *indices, rows))
    is_plain = table.dim() == 2 and type(table.shape[0]) is int and index.dtype == torch.int64
    return is_plain and added.dim() == index.dim() + 1


def _looked_up(graph: Graph, node: Node) -> tuple[Node, Node]:
    """The indices and the rows of an embedding's backward. A masked row, as of padding, is zero."""
    (index,), rows, mask = (compat.op_argument(node, n) for n in ("indices", "values", "mask"))
    if mask is not None:
        value = rows.meta["val"]
        options = {"dtype": value.dtype, "device": value.device}
        zero = graph.call_function(aten.full.default, ([], 0), options)
        rows = graph.call_function(aten.where.self, (mask, rows, zero))
        zero.meta["val"], rows.meta["val"] = value.new_empty(()), value.new_empty(value.shape)
    return index, rows


def _product_behind(node: Any) -> tuple[Node, bool] | None:
    """The product that `node` is a transpose or a cast of, if nothing else reads it."""
    is_transposed, casts = False, 0
    while len(node.users) == 1 and casts <= 1:
        if node.target is aten.mm.default:
            return (node, is_transposed) if node.meta["val"].is_floating_point() else None
        if _is_lookup(node):
            return None if is_transposed else (node, False)
        if node.target in _CASTS and node.meta["val"].device == node.args[0].meta["val"].device:
            casts += 1
        elif _is_transpose(node):
            is_transposed = not is_transposed
        else:
            break
        node = node.args[0]
    return None
