"""The memory that a region's kernels use while they run, from the lifetimes in its graph."""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from fsdpc.runtime import compat

_MOST_READS_TO_RECOMPUTE = 4  # Inductor's `realize_reads_threshold`


class Footprint:
    """A list of allocations and frees, in bytes that are expressions of the symbolic sizes."""

    def __init__(
        self, graph: Graph, is_backward: bool, fused: bool, forward: Footprint | None
    ) -> None:
        nodes = list(graph.nodes)
        stored = stored_nodes(nodes, fused)
        # The stored nodes that each node's value is read from.
        sources: dict[Node, set[Node]] = {}
        last_use: dict[Node, Node] = {}
        for node in nodes:
            read = set().union(*(sources[each] for each in node.all_input_nodes))
            last_use.update(dict.fromkeys(read, node))
            own = node in stored or node.op == "placeholder"
            sources[node] = {node} if own else read
        self.changes: list[sympy.Expr] = []
        freed: dict[Node, list[Node]] = {}
        for node in nodes:
            if node.op == "placeholder":
                if is_backward and node.name.startswith("tangents"):
                    self.changes.append(bytes_of(node))
                elif is_backward and forward and _is_activation(node, forward) and node in last_use:
                    freed.setdefault(last_use[node], []).append(node)
            elif node in stored:
                freed.setdefault(last_use.get(node, node), []).append(node)
        for node in nodes[:-1]:
            allocated = [bytes_of(node)] if node in stored else []
            released = [-bytes_of(each) for each in freed.get(node, ())]
            if not fused and "convolution" in str(node.target):
                # The library copies its operands and results into a layout of its own.
                results = [node] if bytes_of(node) else [*node.users]
                scratch = sum(map(bytes_of, (*node.all_input_nodes, *results, *results)))
                self.changes += [scratch, -scratch]
            # A fused kernel writes over an input of its own size that it is the last to read.
            in_place = fused and _is_generated(node) and -bytes_of(node) in released
            self.changes += released + allocated if in_place else allocated + released
        self.views = {
            node.name
            for node in nodes
            if all(each.op == "placeholder" for each in sources[node]) and node not in stored
        }

    def peak(self, sizes: dict[Any, int]) -> int:
        """The most that the region adds to what was live when it began."""
        values: dict[sympy.Expr, int] = {}
        live = peak = 0
        for change in self.changes:
            if change not in values:
                value = sympy.sympify(change.xreplace(sizes))
                values[change] = int(value) if value.is_number else 0  # it depends on the data
            live += values[change]
            peak = max(peak, live)
        return peak


def _is_activation(node: Node, forward: Footprint) -> bool:
    """Whether backward frees this saved input. A weight, or a view of one, stays."""
    return node.name not in forward.views


def is_alias(node: Node) -> bool:
    target = node.target
    return (
        getattr(target, "is_view", False)
        or target in compat.hidden_views
        or node.op in ("get_attr", "output", "placeholder")
    )


def _is_generated(node: Node) -> bool:
    return node.target not in compat.matrix_products and compat.is_fusible(node.target)


def stored_nodes(nodes: list[Node], fused: bool) -> set[Node]:
    """The nodes whose result gets a buffer. Inductor fuses away most pointwise results."""
    stored = set()
    needed: set[Node] = set()  # by the caller, or by a library call
    for node in reversed(nodes):
        if is_alias(node):
            if node in needed or node.op == "output":
                needed.update(node.all_input_nodes)
        elif node.target is operator.getitem:
            stored.add(node)
        elif not fused or not _is_generated(node):
            stored.add(node)
            needed.update(node.all_input_nodes)
        elif node in needed or is_reduction(node) or node.target in compat.scatters:
            stored.add(node)
    return stored | _stored_for_two_passes(nodes, stored) if fused else stored


def _stored_for_two_passes(nodes: list[Node], stored: set[Node]) -> set[Node]:
    """A kernel such as a softmax's backward passes over each row twice: to reduce it, and to use
    the result. Inductor computes a shared value in both passes, unless that reads many buffers.
    """
    reads: dict[Node, set[Node]] = {}
    found = set()
    for node in nodes:
        reads[node] = set().union(*(reads[each] for each in node.all_input_nodes))
        is_shared = len(node.users) > 1 and any(map(is_reduction, node.users))
        if is_shared and not is_alias(node) and len(reads[node]) > _MOST_READS_TO_RECOMPUTE:
            found.add(node)
        if node in stored or node in found or node.op == "placeholder":
            reads[node] = {node}
    return found


def is_reduction(node: Node) -> bool:
    reduction = getattr(torch.Tag, "reduction", None)
    return reduction in getattr(node.target, "tags", ())


def bytes_of(node: Node) -> sympy.Expr:
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.is_nested:
        return sympy.Integer(0)  # a tuple's tensors are counted at their `getitem`
    count = value.numel()
    return (count.node.expr if isinstance(count, SymInt) else sympy.Integer(count)) * value.itemsize
