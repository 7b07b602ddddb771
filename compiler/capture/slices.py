"""For each level of recomputation, the slice of a forward graph that rebuilds what it drops.

A slice is pure. It has no random op, writes to nothing, and makes no choice (an index, a mask)
that rounding could turn the other way. A value that needs one of those is kept.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fsdpc.compiler.capture.footprint import is_alias, stored_nodes
from fsdpc.runtime import compat
from fsdpc.runtime.calls import second_order
from fsdpc.runtime.compat.nested import tensors_in

_FEW_BYTES = 1 << 16


class Slice(NamedTuple):
    nodes: list[Node]  # that it computes, in order
    inputs: list[int]  # positions among the graph's inputs
    kept: list[int]  # positions among its outputs: saved values that the slice reads
    dropped: list[int]  # positions among the outputs: saved values that the slice rebuilds
    is_complete: bool  # it drops every saved value but the region's inputs and results


class ForwardGraph:
    """AOTAutograd's forward. Its first `results` outputs are the model's; the rest are saved."""

    def __init__(self, module: GraphModule, results: int, fused: bool) -> None:
        self.module, self.fused = module, fused
        self.nodes = list(module.graph.nodes)
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.outputs: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self.saved = {
            position: node
            for position, node in enumerate(self.outputs)
            if position >= results and _is_dense(node)
        }
        self.results = {_base(n): at for at, n in enumerate(self.outputs[:results]) if _is_dense(n)}
        self.alive = {*self.results, *self.inputs}  # these stay in memory at every level
        written = {_base(node.all_input_nodes[0]) for node in self.nodes if _writes(node)}
        self.written = [index for index, node in enumerate(self.inputs) if node in written]
        self.is_random = any(_is_random(node) or _is_opaque(node) for node in self.nodes)
        self.can_rerun = not any(map(_is_unrepeatable, self.nodes))

    def slices(self) -> list[Slice]:
        """One slice for each level of recomputation, from level 1 on. See LEVELS in the dialect."""
        return [
            self._slice(lambda node: _is_attention(node) or _is_product(node)),
            self._slice(_is_attention),
            self._slice(lambda node: False),
        ]

    def saved_inputs(self) -> dict[int, int]:
        """For each saved output that is an input or a view of one, that input's position."""
        return self._saved_aliases({node: at for at, node in enumerate(self.inputs)})

    def saved_results(self) -> dict[int, int]:
        """Likewise for each that shares its memory with a result."""
        return self._saved_aliases(self.results)

    def _saved_aliases(self, positions: dict[Node, int]) -> dict[int, int]:
        bases = {place: _base(node) for place, node in self.saved.items()}
        return {place: positions[base] for place, base in bases.items() if base in positions}

    def whole(self) -> Slice:
        """All of the graph, for running its own kernels again."""
        dropped = [at for at, node in self.saved.items() if _base(node) not in self.alive]
        return Slice(self.nodes, list(range(len(self.inputs))), [], dropped, True)

    def describe(self, graph: second_order.Graph, weights: Collection[int]) -> None:
        """Fills in what running the region again needs. `weights` are input positions."""
        needed = set(self.saved.values())
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        places = {node: compat.input_position(node) for node in self.inputs}
        others = {node: at for node, at in places.items() if at is not None and at not in weights}
        bases = set(map(_base, self.saved.values())) - (places.keys() - others.keys())
        unsaved = sum(_bytes(node) for node in others if node in needed and node not in bases)
        # An index must keep its values, whatever depends on it, or the op could fail.
        graph.needed = {at for node, at in others.items() if node in needed or not _is_float(node)}
        graph.written = {
            others[self.inputs[at]] for at in self.written if self.inputs[at] in others
        }
        graph.has_small_inputs = unsaved <= max(sum(map(_bytes, bases)) // 4, _FEW_BYTES)
        if any(map(_is_random, self.nodes)) or not self.can_rerun:
            graph.obstacle = "it draws random numbers, communicates, or has a data-dependent size"

    def _slice(self, is_costly: Callable[[Node], bool]) -> Slice:
        saved, known, kept = set(self.saved.values()), set(self.inputs), set[Node]()
        alive = set(self.alive)
        for node in self.nodes:
            free = node.op != "output" and not (is_costly(node) or _is_pinned(node))
            computable = free and known.issuperset(node.all_input_nodes)
            if node in saved and (not computable or _base(node) in alive):
                kept.add(node)
                alive.add(_base(node))
            if computable or node in saved:
                known.add(node)
        dropped = [at for at, node in self.saved.items() if _base(node) not in alive]
        needed = {self.outputs[at] for at in dropped}
        for node in reversed(self.nodes):
            if node in needed and node not in kept:
                needed.update(node.all_input_nodes)
        needed.update(node for node in self.inputs if not _is_dense(node))  # the sizes
        read = {node: at for at, node in self.saved.items() if node in needed & kept}
        return Slice(
            [n for n in self.nodes if n in needed and n not in kept and n.op != "placeholder"],
            [at for at, node in enumerate(self.inputs) if node in needed and node not in read],
            list(read.values()),
            dropped,
            alive == self.alive,
        )

    def extract(self, part: Slice, contiguous: Collection[int]) -> GraphModule:
        """Builds the slice as a graph that takes its inputs, then its kept values. The caller must
        make the kept values at the positions `contiguous` contiguous.
        """
        graph, copies = Graph(), {}
        kept = {self.outputs[at]: at for at in part.kept}
        for node in (*(self.inputs[at] for at in part.inputs), *kept):
            copies[node] = graph.placeholder(node.name)
            value = node.meta["val"]
            copies[node].meta["val"] = (
                value.new_empty(value.shape) if kept.get(node) in contiguous else value
            )
        for node in part.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[self.outputs[at]] for at in part.dropped))
        return GraphModule(self.module, graph)


def work(nodes: Iterable[Node], among: list[Node], fused: bool, flops_per_byte: float) -> float:
    """A roofline's time for these nodes of a graph, in flops. Only ratios of it are used."""
    stored = stored_nodes(among, fused)
    return sum(
        max(_flops(node), 3 * flops_per_byte * _bytes(node)) for node in nodes if node in stored
    )


def copy_work(node: Node, flops_per_byte: float) -> float:
    return 2 * flops_per_byte * _bytes(node)


def unsaved_inputs(joint: Graph, activations: Collection[int]) -> set[int]:
    """The positions of the inputs that uncompiled code would not save for backward.

    One of the `activations` counts as saved if its cast is. Almost every norm in 16 bits is like
    that, and a checksum costs less than a copy. See Note [Exposed inputs].
    """
    inputs = joint.find_nodes(op="placeholder")
    later = {node for node in inputs if "tangents" in node.name}
    for node in joint.nodes:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    forward = set(joint.output_node().all_input_nodes) - later
    for node in reversed(joint.nodes):
        if node in forward or _writes(node):
            forward.update((node, *node.all_input_nodes))
    read = (each for node in joint.nodes if node not in forward for each in node.all_input_nodes)
    saved = set(map(_base, read))
    cast = {_base(node.all_input_nodes[0]) for node in saved if node.target in compat.casts}
    saved.update(node for node in cast if compat.input_position(node) in activations)
    positions = (compat.input_position(node) for node in inputs if node not in saved)
    return {at for at in positions if at is not None}


def _base(node: Node) -> Node:
    """The node whose memory this one is a view of."""
    while node.all_input_nodes and (
        is_alias(node) or node.target is operator.getitem and is_alias(node.all_input_nodes[0])
    ):
        node = node.all_input_nodes[0]
    return node


def _is_dense(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, Tensor) and compat.is_plain_fake(value)


def _is_float(node: Node) -> bool:
    return _is_dense(node) and node.meta["val"].is_floating_point()


def _name(node: Node) -> str:
    return str(node.target) if node.op == "call_function" else ""


def _is_attention(node: Node) -> bool:
    return "attention" in _name(node)


def _is_product(node: Node) -> bool:
    return node.target in compat.matrix_products or "_mm." in _name(node)


def _writes(node: Node) -> bool:
    return compat.op_writes(node.target)


def _is_random(node: Node) -> bool:
    if _is_attention(node):
        return compat.op_argument(node, "dropout_p") != 0
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_opaque(node: Node) -> bool:
    """A custom op, or one that holds a graph. It may draw random numbers."""
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "inductor_prims")


def _is_unrepeatable(node: Node) -> bool:
    """True for an op that cannot be rerun: a collective, which needs the other ranks, or an op with
    a data-dependent size, which may come out differently.
    """
    is_collective = "c10d" in _name(node) or "dtensor" in _name(node)
    return is_collective or compat.has_data_dependent_size(node)


def cannot_tile(node: Node) -> bool:
    """True for a node that a tiled backward could not run again to the same effect."""
    if node.op != "call_function":
        return node.op == "get_attr"
    is_function = getattr(node.target, "__module__", "") == "_operator"
    is_op = hasattr(node.target, "overloadpacket")
    return not (is_op or is_function) or _writes(node) or _is_unrepeatable(node)


def may_draw(node: Node) -> bool:
    """Inductor's random ops have no tag, and draw by themselves when they run uncompiled."""
    return _is_random(node) or _is_opaque(node) or "inductor_rand" in _name(node)


def _is_pinned(node: Node) -> bool:
    if may_draw(node) or _writes(node) or _is_unrepeatable(node):
        return True
    if node.target is operator.getitem or _is_attention(node):
        return False
    chooses = not all(each.is_floating_point() for each in _tensors(node))
    reads = (each for source in node.all_input_nodes for each in _tensors(source))
    return chooses and any(each.is_floating_point() for each in reads)


def _tensors(node: Any) -> list[Tensor]:
    return tensors_in(node.meta.get("val")) if isinstance(node, Node) else []


def _shape(node: Any) -> list[int]:
    return [compat.size_hint(size) for tensor in _tensors(node)[:1] for size in tensor.shape]


def _bytes(node: Node) -> int:
    return math.prod(_shape(node)) * node.meta["val"].itemsize if _is_dense(node) else 0


def _flops(node: Node) -> float:
    if _is_attention(node) and len(keys := _shape(node.args[1])) > 1:
        share = 0.5 if compat.op_argument(node, "is_causal") else 1.0
        share *= 2.5 if "backward" in _name(node) else 1.0
        return 4 * share * math.prod(_shape(node.args[0])) * keys[-2]
    if not _is_product(node):
        return 0
    if "convolution" in _name(node):
        return 2 * math.prod(_shape(node)) * math.prod(_shape(node.args[1])[1:])
    return 2 * math.prod(_shape(node)) * _shape(node.args["add" in _name(node)])[-1]
