"""A region's forward kernels, which drop saved values at the level that the plan gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule

from fsdpc.compiler.capture.slices import ForwardGraph, Slice, work
from fsdpc.runtime import compat
from fsdpc.runtime.calls import recompute
from fsdpc.runtime.calls.inputs import protect, saving_old_values, sharing_versions
from fsdpc.runtime.calls.recompute import Rebuild
from fsdpc.runtime.execution.activations import RERUN
from fsdpc.runtime.execution.coordinator import Coordinator


class Levels:
    """A callable that replaces the forward kernels inside AOTAutograd's autograd Function."""

    def __init__(
        self,
        forward: compat.TrainingForward,
        coordinator: Coordinator[Any],
        allowance: Callable[[], int],
        obstacle: str,
        unsaved: Collection[int],
        weights: Collection[int],
        derived: Collection[int],
    ) -> None:
        """`allowance` is what a step with no plan may keep. `obstacle` rules out every level.

        `unsaved` are the region's inputs that uncompiled code would not save, and `derived`
        are such `weights`.
        """
        self.forward, self.coordinator, self.allowance = forward, coordinator, allowance
        self.obstacle = obstacle or forward.obstacle
        self.graph = graph = ForwardGraph(forward.module, forward.results, forward.fused)
        # See Note [Exposed inputs].
        views, self.kernels = graph.saved_inputs(), forward.kernels
        written = {*graph.written, *forward.written_after}
        if stale := {place: at for place, at in views.items() if at in written}:
            self.kernels = functools.partial(saving_old_values, forward.kernels, stale)
        given = {at: compat.input_position(graph.inputs[at]) for at in views.values()}
        self.exposed = [at for at in given.keys() - written if given[at] in unsaved]
        self.derives = any(each in derived for each in given.values())
        of_inputs = {
            place: at
            for place, at in views.items()
            if at not in written and given[at] not in weights
            if graph.saved[place] is not graph.inputs[at]
        }
        of_results = {
            place: at for place, at in graph.saved_results().items() if place not in views
        }
        if of_inputs or of_results:
            self.kernels = functools.partial(sharing_versions, self.kernels, of_inputs, of_results)

    @functools.cached_property
    def recipes(self) -> dict[int, Rebuild]:
        """Levels with the same slice share a recipe, and so its kernels."""
        graph, slices = self.graph, self.graph.slices()
        rerun = self._recipe(graph.whole(), self._rerun, graph.is_random)
        recipes: dict[int, Rebuild] = {}
        for level, part in enumerate(slices, start=1):
            if level == len(slices) and graph.can_rerun and not part.is_complete:
                recipes[level] = rerun
            elif level > 1 and part == slices[level - 2]:
                recipes[level] = recipes[level - 1]
            else:
                recipes[level] = self._recipe(part, _Lazy(self, part), False)
        return recipes | {RERUN: rerun if graph.can_rerun else recipes[len(slices)]}

    @functools.cached_property
    def work(self) -> float:
        return self._work(self.graph.whole())

    def _work(self, part: Slice) -> float:
        rate = self.coordinator.peers.platform.flops_per_byte
        return work(part.nodes, self.graph.nodes, self.graph.fused, rate)

    def _recipe(self, part: Slice, run: Callable[[list[Any]], Any], is_random: bool) -> Rebuild:
        written = frozenset(self.graph.written)
        return Rebuild(
            run, part.inputs, part.kept, part.dropped, written, is_random, self._work(part)
        )

    def _rerun(self, inputs: list[Any]) -> Sequence[Any]:
        outputs = self.kernels(inputs)
        return [outputs[at] for at in self.recipes[RERUN].dropped]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        iteration, kernels = self.coordinator.iteration, self.kernels
        if self.exposed:
            protect(iteration, inputs := list(inputs), self.exposed)
        if iteration is None or compat.in_backward():
            return kernels(inputs)
        if self.derives:
            iteration.calls.note_rebuilding()
        profiler = iteration.meter.profiler
        level = iteration.meter.activations.level(self.allowance)
        if profiler is None and not level:
            return kernels(inputs)
        obstacle = self.obstacle or recompute.obstacle(iteration)
        if profiler is not None:
            profiler.computed(self.work, obstacle)
        if obstacle or not recompute.is_in_layer(iteration):
            return kernels(inputs)
        return recompute.run_forward(
            iteration, kernels, inputs, self.forward.results, self.recipes, level
        )


class _Lazy:
    """A slice's kernels. They compile at their first run, once for all layers of the kind."""

    def __init__(self, levels: Levels, part: Slice) -> None:
        self.graph, self.forward, self.part = levels.graph, levels.forward, part

    @functools.cached_property
    def kernels(self) -> Callable[[list[Any]], Sequence[Any]]:
        module: GraphModule = self.graph.extract(self.part, self.forward.restrided)
        return self.forward.compile(module)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        for index, at in enumerate(self.part.kept, start=len(self.part.inputs)):
            if at in self.forward.restrided:
                inputs[index] = inputs[index].contiguous()
        return self.kernels(inputs)
