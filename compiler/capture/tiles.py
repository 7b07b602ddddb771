"""Runs the token-wise parts of a region's graph a tile of tokens at a time.

Note [Tiles]
A tiled forward keeps only its inputs. Its backward runs the joint graph, and so recomputes. In
both, a node that mixes tokens, such as attention, runs whole. The nodes between those run in loops
over tiles, and a weight's gradient adds up over them in fp32. Only what a later loop or a whole
node reads is ever held for all tokens, so an MLP's wide values never are.

The ops run one by one, with no generated kernels, so tiles are only for what would not fit.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node, map_arg

from fsdpc.compiler.capture.footprint import Footprint, is_alias
from fsdpc.compiler.capture.slices import cannot_tile, may_draw
from fsdpc.compiler.capture.tokens import RESHAPES, SIZED, Axis, Rule, Shape, packet, rule_for
from fsdpc.runtime import compat
from fsdpc.runtime.calls.tiled import Drawing
from fsdpc.runtime.comm.platform import Platform
from fsdpc.runtime.compat.nested import tensors_in

aten = torch.ops.aten
LEAST_TOKENS, _MOST_TOKENS, _TILES = 128, 8192, 16  # the first two count all rows of a tile


class Joint:
    """A region's forward and backward as one graph."""

    def __init__(self, graph: Graph, activations: Collection[int], fused: bool) -> None:
        """The tokens run along the last dimension but one of the first of the `activations`."""
        self.graph = Graph()
        self.graph.output(self.graph.graph_copy(graph, {}))
        self.inputs = self.graph.find_nodes(op="placeholder")
        self.primals = [node for node in self.inputs if "tangents" not in node.name]
        self.outputs: list[Any] = list(compat.tree_leaves(self.graph.output_node().args[0]))
        places = ((at, compat.input_position(node)) for at, node in enumerate(self.primals))
        values = (
            (at, self.primals[at].meta.get("val")) for at, own in places if own in activations
        )
        self.first = next((at for at, each in values if getattr(each, "ndim", 0) > 1), None)
        self.fused = fused
        self.tiling = functools.lru_cache(4)(functools.partial(Tiling.of, self))

    @functools.cached_property
    def footprint(self) -> Footprint:
        """Of a recomputation and its backward, without tiles."""
        return Footprint(self.graph, False, self.fused, None)

    def sizes(self, args: Sequence[Any]) -> dict[Any, int]:
        found: dict[Any, int] = {}
        for node, arg in zip(self.primals, args, strict=True):
            value = node.meta.get("val")
            pairs = (
                zip(value.shape, arg.shape, strict=True) if _is_tensor(value) else [(value, arg)]
            )
            found |= {old.node.expr: new for old, new in pairs if isinstance(old, SymInt)}
        return found

    def tile_for(self, args: Sequence[Any]) -> int:
        """The tokens of each row in a tile, or 0 if there would be only one tile."""
        if self.first is None:
            return 0
        *rows, tokens, _ = args[self.first].shape
        least, most = (-(-each // math.prod(rows)) for each in (LEAST_TOKENS, _MOST_TOKENS))
        tile = min(max(-(-tokens // _TILES), least), most)
        return tile if 2 * tile <= tokens else 0


class Tiling(NamedTuple):
    forward: Run
    backward: Run

    @staticmethod
    def of(joint: Joint, sizes: frozenset[tuple[Any, int]], tile: int) -> Tiling | None:
        if joint.first is None or any(map(cannot_tile, joint.graph.nodes)):
            return None
        results = len(joint.outputs) - len(joint.primals)
        try:
            found = _Analysis(joint, dict(sizes), tile)
            return Tiling(Run(found, joint.outputs[:results]), Run(found, joint.outputs[results:]))
        except _Untileable:
            return None


class _Untileable(Exception):
    """A size depends on the data, or a whole node reads a tuple of tiles."""


def _has_tensor(node: Node) -> bool:
    return _is_tensor(node.meta.get("val"))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


class _Analysis:
    """The graph at these sizes. A node has a rule if it can run in tiles, and else runs whole."""

    def __init__(self, joint: Joint, sizes: Mapping[Any, int], tile: int) -> None:
        self.inputs, self.nodes = joint.inputs, list(joint.graph.nodes)[:-1]
        self.size = functools.cache(functools.partial(_evaluate, sizes))
        self.numbers: dict[Node, int] = {}
        self.shapes: dict[Node, Shape] = {}
        for node in self.nodes:
            if isinstance(value := node.meta.get("val"), SymInt):
                self.numbers[node] = self.size(value.node.expr)
            for tensor in tensors_in(value)[:1]:
                self.shapes[node] = self.concrete(tensor.shape)
        assert joint.first is not None
        self.tokens, self.tile = self.shapes[joint.primals[joint.first]][-2], tile
        self.rules: dict[Node, Rule] = {}
        self.axes: dict[Node, Axis] = {}
        self.ready: dict[Node, int] = {}  # the first loop that may read it
        for node in self.nodes:
            self._classify(node, joint.primals[joint.first])

    def concrete(self, sizes: Iterable[Any]) -> Shape:
        return tuple(self.size(n.node.expr) if isinstance(n, SymInt) else n for n in sizes)

    def operands(self, node: Node) -> list[Node]:
        return [] if node in self.numbers else node.all_input_nodes

    def is_tiled(self, node: Node) -> bool:
        return node in self.rules and node in self.axes

    def _classify(self, node: Node, first: Node) -> None:
        operands, shape = self.operands(node), self.shapes.get(node, ())
        tiled = list(filter(self.is_tiled, operands))
        sources = tiled or [each for each in operands if each in self.axes]
        rule = None
        if sources and node in self.shapes and not may_draw(node):
            rule = rule_for(node, sources[0], self.axes[sources[0]], self.shapes)
        if rule and any(rule.operands.get(each) != self.axes[each] for each in tiled):
            rule = None
        if node.target is operator.getitem and not tiled:
            rule = None  # the items of a whole tuple differ in shape
        if rule and (tiled or not is_alias(node)):
            self.rules[node] = rule
        if rule and rule.result:
            self.axes[node] = rule.result
        elif node is first:
            self.axes[node] = Axis(len(shape) - 2)
        elif not rule and self.tokens in shape and (sources or "tangents" in node.name):
            # A guess. A whole value can be cut along any dimension, so a wrong one is only slow.
            self.axes[node] = Axis(shape.index(self.tokens))
        elif not rule and sources and not _has_tensor(node):
            self.axes[node] = Axis(0)  # so that the items of this tuple get a guess
        is_whole = node not in self.rules
        waits = (self.ready[each] + (is_whole and each in tiled) for each in operands)
        self.ready[node] = max(waits, default=0) + (not is_whole and node not in self.axes)

    def bytes_of(self, node: Node) -> int:
        values = tensors_in(node.meta.get("val"))
        is_new = not (is_alias(node) or node.target is operator.getitem or _is_constant(node, self))
        return is_new * sum(math.prod(self.concrete(each.shape)) * each.itemsize for each in values)


def _evaluate(sizes: Mapping[Any, int], expression: Any) -> int:
    if not (value := sympy.sympify(expression.xreplace(sizes))).is_number:
        raise _Untileable
    return int(value)


def _is_constant(node: Node, found: _Analysis) -> bool:
    """True for a filled tensor that only tiles read. One element then stands for it."""
    return node.target is aten.full.default and all(each in found.rules for each in node.users)


class _Loop(NamedTuple):
    nodes: dict[Node, None]
    kept: dict[Node, None]  # values that outlive the loop: stored for all tokens, or summed


class Run:
    """Computes some outputs of the graph, from its inputs."""

    def __init__(self, found: _Analysis, outputs: Sequence[Node | None]) -> None:
        self.found, self.outputs = found, outputs
        needed = {each for each in outputs if each is not None}
        for node in reversed(found.nodes):
            needed.update(found.operands(node) if node in needed else ())
        nodes = [node for node in found.nodes if node in needed and node.op != "placeholder"]
        self.steps: list[Node | _Loop] = []
        for number, loop in enumerate(self._loops(nodes)):
            self.steps += [n for n in nodes if n not in found.rules and found.ready[n] == number]
            self.steps += [_Loop({n: None for n in nodes if n in loop.nodes}, loop.kept)]
        last = {each: at for at, step in enumerate(self.steps) for each in self._reads(step)}
        self.last = last | dict.fromkeys(filter(None, outputs), len(self.steps))
        self.peak_bytes = self._peak()

    def _loops(self, nodes: list[Node]) -> list[_Loop]:
        """Each value is made in the last loop that can make it in time."""
        found = self.found
        loops = [
            _Loop({}, {}) for _ in range(max(map(found.ready.__getitem__, nodes), default=0) + 1)
        ]
        due = {n: found.ready[n] - 1 for n in nodes if n in found.rules and n not in found.axes}
        due |= {each: found.ready[each] for each in self.outputs if each and found.is_tiled(each)}
        for node in (node for node in nodes if node not in found.rules):
            for each in filter(found.is_tiled, found.operands(node)):
                due[each] = min(due.get(each, len(loops)), found.ready[node] - 1)
        made: dict[Node, _Loop] = {}

        def is_costly(node: Node) -> bool:
            operands = (n for n in found.operands(node) if n in made and n not in made[n].kept)
            return packet(node) in (aten.mm, aten.addmm) or any(map(costly, operands))

        for number, loop in enumerate(loops):
            loop.kept.update((node, None) for node in nodes if due.get(node) == number)
            wanted, costly = set(loop.kept), functools.cache(is_costly)
            for node in reversed(nodes):
                if node not in wanted or not (node in loop.kept or found.is_tiled(node)):
                    continue
                # A tuple cannot be kept, so its op runs again on a kept operand.
                is_earlier = node in made and node not in loop.kept and _has_tensor(node)
                if is_earlier and (node in made[node].kept or costly(node)):
                    made[node].kept[node] = None
                else:
                    loop.nodes[node] = None
                    wanted.update(found.operands(node))
            made |= dict.fromkeys(loop.nodes, loop)
        if not all(_has_tensor(node) for loop in loops for node in loop.kept):
            raise _Untileable
        return loops

    def _reads(self, step: Node | _Loop) -> list[Node]:
        if isinstance(step, Node):
            return self.found.operands(step)
        return [n for node in step.nodes for n in self.found.operands(node) if n not in step.nodes]

    def _peak(self) -> int:
        """The most bytes that it adds to its inputs."""
        found, live, peak = self.found, dict[Node, int](), 0
        until = _lifetimes([n for step in self.steps for n in _made(step)], self.last)
        for at, step in enumerate(self.steps):
            passing = 0
            if isinstance(step, Node):
                live[step] = found.bytes_of(step)
            else:
                for node in step.kept:
                    size = 4 if node not in found.axes else node.meta["val"].itemsize
                    live[node] = math.prod(found.shapes[node]) * size
                passing = self._peak_of_tile(step)
            peak = max(peak, sum(live.values()) + passing)
            live = {node: size for node, size in live.items() if until.get(node, 0) > at}
        return peak

    def _peak_of_tile(self, loop: _Loop) -> int:
        found, live, peak = self.found, dict[Node, int](), 0
        until = _lifetimes(list(loop.nodes), self._last_uses(loop))
        for at, node in enumerate(loop.nodes):
            share = min(found.tile / found.tokens, 1) if node in found.axes else 1
            live[node] = math.ceil(found.bytes_of(node) * share)
            peak = max(peak, sum(live.values()))
            live = {each: size for each, size in live.items() if until.get(each, 0) > at}
        return peak

    def _last_uses(self, loop: _Loop) -> dict[Node, int]:
        return {n: at for at, node in enumerate(loop.nodes) for n in self.found.operands(node)}

    def __call__(self, inputs: list[Any], drawing: Drawing, platform: Platform) -> list[Any]:
        """It empties `inputs`, so that each is freed after its last use."""
        found = self.found
        values = {node: each for node, each in zip(found.inputs, inputs, strict=False)}
        inputs.clear()
        for at, step in enumerate(self.steps):
            if isinstance(step, Node):
                with drawing(step) if may_draw(step) else contextlib.nullcontext():
                    values[step] = self._whole(step, values)
            else:
                values |= self._tiled(step, values, platform)
            values = {node: each for node, each in values.items() if self.last.get(node, 0) > at}
        return [None if each is None else values[each] for each in self.outputs]

    def _whole(self, node: Node, values: Mapping[Node, Any]) -> Any:
        found = self.found
        if node in found.numbers:
            return found.numbers[node]
        if _is_constant(node, found):
            return aten.full.default([], node.args[1], **node.kwargs).expand(found.shapes[node])
        return _call(node, values, found.shapes.get(node, ()))

    def _tiled(
        self, loop: _Loop, whole: Mapping[Node, Any], platform: Platform
    ) -> dict[Node, Tensor]:
        found, last = self.found, self._last_uses(loop)
        kept = {node: self._new(node) for node in loop.kept}
        for start in platform.each_of(range(0, found.tokens if kept else 0, found.tile)):
            span, tiles = (start, min(found.tile, found.tokens - start)), dict[Node, Any]()
            for at, node in enumerate(loop.nodes):
                rule, shape = found.rules[node], list(found.shapes[node])
                given = {n: tiles[n] if n in loop.nodes else whole[n] for n in node.all_input_nodes}
                for each, axis in rule.operands.items():
                    if each not in loop.nodes:
                        given[each] = _part(given[each], axis, *span).flatten(*_pair(axis))
                if rule.result is not None:
                    shape[rule.result.dim] = rule.result.outer * span[1]
                tiles[node] = _call(node, given, shape)
                if rule.result is None:
                    kept[node].add_(tiles[node])
                elif node in kept:
                    part = _part(kept[node], rule.result, *span)
                    part.copy_(tiles[node].reshape(part.shape))
                for each in (node, *given):
                    if last.get(each, 0) <= at:
                        tiles.pop(each, None)
        return {node: kept.pop(node).to(node.meta["val"].dtype) for node in list(kept)}

    def _new(self, node: Node) -> Tensor:
        value, shape = node.meta["val"], self.found.shapes[node]
        strides = self.found.concrete(value.stride())
        # An expanded dimension goes outermost, since attention needs its last one innermost.
        order = sorted(range(len(shape)), key=lambda dim: -(strides[dim] or math.inf))
        dtype = value.dtype
        if is_sum := node not in self.found.axes:
            dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        made = torch.empty_permuted(shape, order, dtype=dtype, device=value.device)
        return made.zero_() if is_sum else made


def _made(step: Node | _Loop) -> Iterable[Node]:
    return [step] if isinstance(step, Node) else step.kept


def _lifetimes(nodes: Sequence[Node], last: Mapping[Node, int]) -> dict[Node, int]:
    """The last use of each node's memory, which its views prolong."""
    until = dict(last)
    for node in reversed(nodes):
        if is_alias(node) or node.target is operator.getitem:
            for base in node.all_input_nodes[:1]:
                until[base] = max(until.get(base, 0), until.get(node, 0))
    return until


def _pair(axis: Axis) -> tuple[int, int]:
    return axis.dim, axis.dim + 1


def _part(whole: Tensor, axis: Axis, start: int, length: int) -> Tensor:
    """A view of a tile, with the dimension of the tokens split from the one outside it."""
    return whole.unflatten(axis.dim, (axis.outer, -1)).narrow(axis.dim + 1, start, length)


def _call(node: Node, values: Mapping[Node, Any], shape: Sequence[int]) -> Any:
    args: Any
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if packet(node) in RESHAPES and not _is_cast(node):  # a tile has other strides
        return args[0].reshape(shape)
    if packet(node) in SIZED:
        args = (args[0], list(shape), *args[2:])
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _is_cast(node: Node) -> bool:
    return node.target is aten.view.dtype
