"""Compiles each distinct graph once, however many layers Dynamo captures it from."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import SymInt, Tensor
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from fsdpc.compiler.capture.footprint import Footprint
from fsdpc.compiler.capture.levels import Levels
from fsdpc.compiler.capture.masks import attention_with_aligned_mask
from fsdpc.compiler.capture.placement import Placement, run_tiled
from fsdpc.compiler.capture.products import WeightGradients
from fsdpc.compiler.capture.slices import unsaved_inputs
from fsdpc.compiler.capture.tiles import Joint
from fsdpc.runtime import compat
from fsdpc.runtime.calls import layer_node
from fsdpc.runtime.calls.inputs import Checksum
from fsdpc.runtime.calls.second_order import Graph, Rerun
from fsdpc.runtime.calls.unit_call import UnitCall
from fsdpc.runtime.calls.unreached import drop_unreached
from fsdpc.runtime.comm.tape import named
from fsdpc.runtime.execution.activations import Room
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.profiling.recorder import Profiler

# Inductor would guard on three thresholds of a reduction's size. Ragged batches would then compile
# again on each side of each threshold, and each rank at a step of its own.
_FOR_ANY_SIZE = {"triton.mix_order_reduction_non_strict_mode": True}


class GraphDump(Protocol):
    """Is told what becomes of a captured graph."""

    def half(self, region: str, half: GraphModule, is_backward: bool) -> None: ...

    def shares(self, region: str) -> None: ...


class Region:
    """One graph's kernels, forward and backward."""

    def __init__(
        self,
        name: str,
        graph: GraphModule,
        inputs: Sequence[Any],
        inductor: dict[str, Any] | None,
        coordinator: Coordinator[Any],
        dump: GraphDump | None = None,
        stand_in: Callable[[GraphModule], Any] | None = None,
        allowance: Callable[[], int] | None = None,
        room: Callable[[], Room] | None = None,
        has_host: bool = False,
    ) -> None:
        self.coordinator = coordinator
        obstacle = "the script checkpoints it" if compat.has_checkpoint(graph) else ""
        obstacle = obstacle if allowance else "options['recompute'] is False"
        self.name, self.fused, self.dump = name, inductor is not None, dump
        self.footprints: dict[bool, Footprint] = {}
        self.products: WeightGradients | None = None  # once its backward is compiled
        values = compat.example_values(graph)
        self.symbols = {
            size.node.expr: (position, dim)
            for position, value in enumerate(values)
            for dim, size in _sizes(value)
            if isinstance(size, SymInt)
        }
        if self.symbols and inductor is not None:
            inductor = _FOR_ANY_SIZE | inductor
        weights = {i for i, value in enumerate(inputs) if isinstance(value, torch.nn.Parameter)}
        wrapped = {i for i in weights if not isinstance(inputs[i], DTensor)}
        self.weights = weights
        self.uncompiled: Graph | None = None  # if it has a backward
        self.may_write_weights = True  # until its forward has been analysed

        activations = {i for i, value in enumerate(inputs) if getattr(value, "requires_grad", 0)}
        floats = {
            i for i, v in enumerate(inputs) if isinstance(v, Tensor) and v.is_floating_point()
        }
        self.unsaved = unsaved = set[int]()
        self.only_cast = set[int]()  # activations of which uncompiled code would save only a cast
        self.placement: Placement | None = None
        self.sources: dict[int, frozenset[int]] = {}  # see runtime/calls/unreached.py
        derived = set[int]()  # weights that uncompiled code would not save as they are

        def before_split(joint: torch.fx.Graph) -> None:
            unsaved.update(unsaved_inputs(joint, activations) - weights)
            not_as_they_are = unsaved_inputs(joint, ())
            derived.update(not_as_they_are & weights)
            self.only_cast.update(not_as_they_are - weights - unsaved)
            # A custom backward may add a term that no result's gradient scales: an auxiliary loss.
            if not compat.has_custom_backward(graph, attention_with_aligned_mask):
                self.sources.update(compat.gradient_sources(joint))
            _recompute_casts(weights, joint)
            _recompute_decoding(wrapped, joint)
            if room is not None and not obstacle:
                # A first layer's input may need no gradient.
                tokens = Joint(joint, (activations - weights) or floats - weights, self.fused)
                self.placement = Placement(tokens, weights, room, has_host)

        def around_forward(half: compat.TrainingForward) -> Levels:
            levels = Levels(
                half, coordinator, allowance or int, obstacle, unsaved, weights, derived
            )
            autocast = _present_autocast(coordinator.peers.device)
            self.uncompiled = Graph(graph.forward, autocast, coordinator.peers.device, unsaved)
            levels.graph.describe(self.uncompiled, weights)
            return levels

        self.halves: compat.Halves | None = None  # see Note [Layer nodes]
        self.binding: layer_node.Binding | None = None
        self.kernels = compat.compile_kernels(
            graph,
            inputs,
            inductor=inductor,
            before_split=before_split,
            on_graph=self._analyse,
            stand_in=stand_in,
            around_forward=around_forward,
            around_backward=self._take_products,
            on_halves=functools.partial(setattr, self, "halves"),
        )
        # Kernels may assume things of symbolic sizes. Every other user must guard on them too.
        sizes, shapes = _symbolic_sizes(values), compat.shape_environment()
        self.assumptions = sizes and shapes.produce_guards_expression(
            sizes, guards=shapes.get_pruned_guards(sizes)
        )

    def _analyse(self, half: GraphModule, is_backward: bool) -> None:
        self.footprints[is_backward] = Footprint(
            half.graph, is_backward, self.fused, self.footprints.get(False)
        )
        if not is_backward:
            self.may_write_weights = compat.may_write_inputs(half, self.weights)
        if self.dump is not None:
            self.dump.half(self.name, half, is_backward)

    def _take_products(
        self, half: GraphModule, inputs: Sequence[Node], lower: Callable[[], compat.Boxed]
    ) -> compat.Boxed:
        platform = self.coordinator.peers.platform
        found = WeightGradients(half, inputs, self.weights, self.fused, platform.flops_per_byte)
        self.products = found
        # A forecast has no kernels to change.
        return lower() if platform.device.type == "meta" else found.compile(half, lower)

    def accepts(self, graph: GraphModule) -> bool:
        """Whether `graph`'s sizes meet the kernels' assumptions. Checking also guards on them."""
        sizes = _symbolic_sizes(compat.example_values(graph))
        return not self.assumptions or bool(
            compat.shape_environment().evaluate_guards_expression(self.assumptions, sizes)
        )

    def run(self, *args: Any, call: UnitCall | None = None) -> Any:
        """`call` is given if this region is a whole layer, and the script keeps no weight of it."""
        iteration, graph = self.coordinator.iteration, self.uncompiled
        if graph is None:
            return self._run(iteration, args)
        try:
            if iteration and self.only_cast and not compat.in_backward():
                iteration.calls.checks += [Checksum(args[at]) for at in self.only_cast]
            if iteration and self.placement and not iteration.meter.is_plain():
                halves = None if graph.was_needed else self.halves
                if (tiling := self.placement.choose(iteration, args, bool(halves))) and halves:
                    outputs = run_tiled(iteration, tiling, halves, self.unsaved, args)
                    for node in _new_nodes(args, outputs):
                        drop_unreached(node, self.sources, args, outputs)
                    return outputs
            rerun = Rerun(graph, iteration, args)
            if call and self.binding and self.binding.halves.backward and not compat.is_profiling():
                results = layer_node.run(self.binding, call, args, rerun)
                if results is not None:
                    return results
            outputs = self._run(iteration, args)
            if (node := compat.compiled_node(outputs)) is not None:
                rerun.attach(node, args, outputs)
                drop_unreached(node, self.sources, args, outputs)
            if self.halves is not None and self.binding is None:
                self.halves.marks = [dict(vars(each)) for each in outputs]
                self.binding = layer_node.Binding(self.halves, self.weights, args, self.sources)
            return outputs
        finally:
            if iteration is not None:
                iteration.meter.activations.leave_region()

    def _run(self, iteration: Any, args: Sequence[Any]) -> Any:
        profiler = iteration and iteration.meter.profiler
        if profiler is not None and profiler.started is None:  # no site is computing
            profiler = None
        if compat.is_profiling():
            return self._run_named(profiler, args)
        return self.kernels(*args) if profiler is None else self._run_profiled(profiler, args)

    def _run_named(self, profiler: Profiler | None, args: Sequence[Any]) -> Any:
        """Under `torch.profiler`, both halves get a range with the layer's name."""
        layer, ranges = current_layer(self.coordinator), contextlib.ExitStack()
        with named(f"{self.name} forward", layer):
            outputs = self._run_profiled(profiler, args) if profiler else self.kernels(*args)

        @compat.untraced
        def start(_: Any) -> None:
            ranges.enter_context(named(f"{self.name} backward", layer))

        for node in _new_nodes(args, outputs):
            node.register_prehook(start)
            node.register_hook(compat.untraced(lambda *_: ranges.close()))
        return outputs

    def _run_profiled(self, profiler: Profiler, args: Sequence[Any]) -> Any:
        sizes = {
            symbol: args[position] if dim is None else args[position].shape[dim]
            for symbol, (position, dim) in self.symbols.items()
        }
        if self.name not in profiler.site.regions:
            profiler.site.regions.append(self.name)
        for arg in args:
            if isinstance(arg, Tensor):
                profiler.watch(arg)
        profiler.reach(profiler.live + self._peak(False, sizes))
        profiler.in_region = True
        try:
            outputs = self.kernels(*args)
        finally:
            profiler.in_region = False
        for output in outputs:
            if isinstance(output, Tensor):
                profiler.watch(output)
        for node in _new_nodes(args, outputs):
            self._watch_backward(node, profiler, sizes)
        return outputs

    def _watch_backward(self, node: Any, profiler: Profiler, sizes: dict[Any, int]) -> None:
        before = [0, 0]

        @compat.untraced
        def start(_: Any) -> None:
            before[:] = profiler.live, len(self.footprints)

        @compat.untraced
        def end(*_: Any) -> None:
            profiler.reach(before[0] + self._peak(True, sizes))
            profiler.compiled |= len(self.footprints) > before[1]  # it compiles at its first run
            if self.products is not None:
                self.products.profile(compat.current_node(), profiler, sizes)

        node.register_prehook(start)
        node.register_hook(end)

    def _peak(self, is_backward: bool, sizes: dict[Any, int]) -> int:
        footprint = self.footprints.get(is_backward)
        return footprint.peak(sizes) if footprint else 0


class Regions:
    """One model's regions."""

    def __init__(self, inductor: dict[str, Any] | None, coordinator: Coordinator[Any]) -> None:
        self.inductor, self.coordinator = inductor, coordinator
        self.identified: list[Any] = []  # an id in a fingerprint must never mean another object
        self.known: dict[str, list[Region]] = {}
        self.dump: Callable[[GraphModule, str], GraphDump] | None = None
        self.stand_in: Callable[[GraphModule], Any] | None = None
        # The activations that a step with no plan may keep, or None to keep all in every step.
        self.allowance: Callable[[], int] | None = lambda: 1 << 62
        self.room: Callable[[], Room] | None = None  # None rules out tiles and the host
        self.has_host = False
        self.attention_widths: dict[str, int] = {}  # by region, for `fsdpc.stats`
        self.graphs = 0  # captured
        self.compiled = 0

    def region_for(self, graph: GraphModule, inputs: Sequence[Any]) -> Region:
        self.graphs += 1
        dump = self.dump(graph, current_layer(self.coordinator)) if self.dump else None
        key = compat.global_state() + _fingerprint(graph, {}, self.identified)
        alike = self.known.setdefault(key, [])
        region = next((each for each in alike if each.accepts(graph)), None)
        if region is None:
            settings = (self.inductor, self.coordinator, dump, self.stand_in, self.allowance)
            region = Region(
                f"region_{self.compiled}", graph, inputs, *settings, self.room, self.has_host
            )
            self.attention_widths[region.name] = _attention_width(graph)
            self.compiled += 1
            alike.append(region)
        elif dump is not None:
            dump.shares(region.name)
        return region


def current_layer(coordinator: Coordinator[Any]) -> str:
    calls = coordinator.iteration and coordinator.iteration.calls.stack
    return calls[-1].label if calls else "the model"


def _present_autocast(device: torch.device) -> Callable[[], Any]:
    kind = "cpu" if device.type == "meta" else device.type
    dtype, is_on = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, dtype, is_on)


def _attention_width(graph: GraphModule) -> int:
    """The heads times their size, summed over the graph's calls of attention."""
    kernels = torch.nn.functional.scaled_dot_product_attention, attention_with_aligned_mask
    graphs = (each.graph for each in graph.modules() if isinstance(each, GraphModule))
    calls = (node for each in graphs for node in each.nodes if node.target in kernels)
    shapes = (list(map(compat.size_hint, node.meta["example_value"].shape)) for node in calls)
    return sum(math.prod(shape[1:-2]) * shape[-1] for shape in shapes)


def _new_nodes(args: Sequence[Any], outputs: Sequence[Any]) -> set[Any]:
    inherited = {arg.grad_fn for arg in args if isinstance(arg, Tensor)}
    return {each.grad_fn for each in outputs if isinstance(each, Tensor)} - {None, *inherited}


def _sizes(value: Any) -> list[tuple[int | None, Any]]:
    if isinstance(value, Tensor) and not value.is_nested:
        return list(enumerate(value.shape))
    return [(None, value)]


def _symbolic_sizes(values: Sequence[Any]) -> list[SymInt]:
    sizes = [size for value in values for _, size in _sizes(value)]
    return [size for size in sizes if isinstance(size, SymInt) and size.node.has_hint()]


def _fingerprint(graph: GraphModule, symbols: dict[Any, Any], identified: list[Any]) -> str:
    """Equal for graphs that differ only in names. What it cannot compare makes it unique."""
    numbers = {node: index for index, node in enumerate(graph.graph.nodes)}
    memory: dict[int | None, int] = {}
    lines = []

    def describe(value: Any) -> str:
        if isinstance(value, (SymInt, torch.SymFloat, torch.SymBool)):
            expression = value.node.expr
            for symbol in sorted(expression.free_symbols, key=str):
                symbols.setdefault(symbol, type(symbol)(f"x{len(symbols)}"))
            return str(expression.xreplace(symbols))
        if isinstance(value, Tensor) and compat.is_plain_fake(value):
            geometry = [*value.shape, *value.stride(), value.storage_offset()]
            alias = memory.setdefault(compat.id_of_storage(value.untyped_storage()), len(memory))
            flags = (value.requires_grad, value.is_leaf, value.is_conj(), value.is_inference())
            return f"{list(map(describe, geometry))} {value.dtype} {value.device} {flags} {alias}"
        return repr(value) if isinstance(value, (int, float, type(None))) else unique(value)

    def unique(value: Any) -> str:
        identified.append(value)
        return f"object {id(value)}"

    def constant(value: Any) -> Any:
        if isinstance(value, Node):
            return f"%{numbers[value]}"
        simple = (int, float, complex, str, type(None), type(...), torch.dtype, torch.device)
        known = isinstance(value, (*simple, torch.layout, torch.memory_format))
        return (type(value).__name__, value) if known else unique(value)

    for node in graph.graph.nodes:
        if isinstance(node.meta.get("example_value"), torch.SymFloat):
            # Compiling may bake in the float's value, with a guard that only this frame gets.
            lines.append(unique(object()))
        if node.op == "placeholder":
            lines.append(describe(node.meta.get("example_value")))
        elif node.op in ("get_attr", "call_module"):
            held = operator.attrgetter(node.target)(graph)
            inner = (
                _fingerprint(held, symbols, identified)
                if isinstance(held, GraphModule)
                else unique(held)
            )
            # A selective checkpoint keeps its policy beside its subgraph.
            extras = [unique(v) for v in getattr(held, "meta", {}).values() if callable(v)]
            lines.append(f"{node.op} {inner} {extras} {map_arg(node.args, constant)}")
        else:
            target = node.target if isinstance(node.target, str) else unique(node.target)
            arguments = torch.fx.node.map_aggregate((node.args, node.kwargs), constant)
            lines.append(f"{node.op} {target} {arguments}")
    return "\n".join(lines)


def _recompute_casts(weights: set[int], joint: torch.fx.Graph) -> None:
    """Marks casts of weights for recomputation, since a saved cast would outlive the reshard."""
    inputs = joint.find_nodes(op="placeholder")
    pending = [(node, False) for node in inputs if compat.input_position(node) in weights]
    casts = compat.casts
    while pending:
        node, was_cast = pending.pop()
        for user in node.users:
            if user.target in casts or getattr(user.target, "is_view", False):
                if was_cast or user.target in casts:
                    user.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                    user.meta.setdefault("ac_graph_id", 0)
                pending.append((user, was_cast or user.target in casts))


def _recompute_decoding(weights: set[int], joint: torch.fx.Graph) -> None:
    """Marks for recomputation each value that is computed from a quantized weight's inner tensors
    alone, since a saved one would outlive the reshard.
    """
    inputs = joint.find_nodes(op="placeholder")
    decoded = {node for node in inputs if compat.wrapper_position(node) in weights}
    for node in joint.nodes if decoded else ():
        sources = node.all_input_nodes
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op == "call_function" and sources and decoded.issuperset(sources) and not is_random:
            decoded.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.setdefault("ac_graph_id", 0)
