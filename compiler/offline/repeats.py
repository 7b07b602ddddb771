"""Runs a few of each kind of layer, and writes the others into the trace from those.

A layer's build is its modules, settings and weights. Its kind is that, its arguments, and the build
of the layer before it. The first of a kind may pay for something that all share, such as a mask.
The second stands for the rest, and the third checks it: where those two cost differently, `Unlike`
asks for a step that skips nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from fsdpc.compiler.capture.regions import Regions
from fsdpc.runtime import compat
from fsdpc.runtime.compat.nested import tensors_in
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.model.boundary import Boundary
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, Site, Trace

_RUN = 3  # layers of each kind
_INDEX = re.compile(r"layer_(idx|id|index|num|number)")
T = TypeVar("T")


class Unlike(Exception):
    """Layers that looked alike are not."""


class _Place(NamedTuple):
    layer: Boundary
    call: Callable[..., Any]
    builds: tuple[int, ...]  # of the layer before it, and its own
    ends: Container[int | None]  # builds of the layers that a skip from here could end with


class Repeats:
    def __init__(self, boundaries: Sequence[Boundary], regions: Regions) -> None:
        """It stands in for the call of each layer among `boundaries`."""
        self.regions, self.calls = regions, Counter[str]()
        self.run = defaultdict[Hashable, list[Boundary]](list)  # by kind
        self.gives: dict[Hashable, Hashable] = {}  # the output of each kind
        # By the layer that ran before them: those that did not, each with its kind.
        self.skipped = defaultdict[str, list[tuple[Boundary, Hashable]]](list)
        self.latest: tuple[str, Hashable, Callable[[], Any]] = ("", None, lambda: None)
        layers = [each for each in boundaries if each.unit.role == "layer"]
        users = Counter(weight for each in boundaries for weight in each.weights)
        stacks = defaultdict[str, list[Boundary]](list)
        for layer in layers:
            stacks[layer.name.rpartition(".")[0]].append(layer)
        numbers = dict[Hashable, int]()
        self.builds = {each.name: numbers.setdefault(_build(each), len(numbers)) for each in layers}
        for stack in stacks.values():
            builds = [self.builds[layer.name] for layer in stack]
            for index, layer in enumerate(stack):
                # What a layer frees depends on the one before it. So those that are skipped must
                # end with one that is built as the last that ran. The stack's last always runs.
                ends = set(builds[index:-1]) if all(users[w] == 1 for w in layer.weights) else ()
                place = _Place(
                    layer, layer.call, tuple(builds[max(index - 1, 0) : index + 1]), ends
                )
                vars(layer)["call"] = functools.partial(self._call, place)

    def _call(self, place: _Place, iteration: Iteration, *rest: Any) -> Any:
        layer, call = place.layer, place.call
        if compat.in_backward():
            return call(iteration, *rest)
        self.calls[layer.name] += 1
        given, profiler = rest[1:3], iteration.meter.profiler
        kind, (before, gave, revive) = (place.builds, _describe(given)), self.latest
        # A hook may collect each layer's results.
        may_skip = self.builds.get(before) in place.ends and not any(layer.hooks.tables)
        if may_skip and len(self.run[kind]) >= _RUN and self.gives[kind] == gave:
            output = revive()
            last, first = (tensors_in(each)[:1] for each in (output, given))
            follows = bool(last and first) and last[0] is first[0]
            if follows and profiler is not None and profiler.site.label == before:
                self.skipped[before].append((layer, kind))
                return output
        graphs = self.regions.graphs
        output = call(iteration, *rest)
        if self.regions.graphs != graphs:  # so a layer that branches on its index always runs
            self.run[kind].clear()
        self.run[kind].append(layer)
        self.gives[kind] = gave = _describe(output)
        self.latest = layer.name, gave, _weakly(output)
        return output

    def complete(self, trace: Trace) -> tuple[Trace, Callable[[list[tuple[Site, T]]], Any]]:
        """Also a function that completes a list of what happened at each site."""
        if not self.skipped:
            return trace, list
        befores = [0, *(site.live for site in trace.sites)]
        # With the memory of each, over what the site before it left.
        own = {
            (site.kind, site.label): replace(site, peak=site.peak - live, live=site.live - live)
            for site, live in zip(trace.sites, befores, strict=False)
        }
        self._check(trace, own)
        sites: list[Site] = []
        copies = defaultdict[tuple[str, str], list[Site]](list)

        def add(kind: str, after: str) -> int:
            start = sites[-1].live
            for layer, like in self.skipped.get(after, [])[:: 1 if kind == FORWARD else -1]:
                twin, live = self.run[like][1], sites[-1].live
                site = _as(own[kind, twin.name], twin, layer)
                sites.append(replace(site, peak=site.peak + live, live=site.live + live))
                copies[kind, twin.name].append(sites[-1])
            return sites[-1].live - start

        more = 0
        for site in trace.sites:
            more += add(BACKWARD, site.label) if site.kind == BACKWARD else 0
            sites.append(replace(site, peak=site.peak + more, live=site.live + more))
            more += add(FORWARD, site.label) if site.kind == FORWARD else 0

        def events(known: list[tuple[Site, T]]) -> list[tuple[Site, T]]:
            return [(at, each) for s, each in known for at in (s, *copies[s.kind, s.label])]

        return replace(trace, sites=sites), events

    def _check(self, trace: Trace, own: Mapping[tuple[str, str], Site]) -> None:
        counts = Counter((site.kind, site.label) for site in trace.sites)
        for before, skipped in self.skipped.items():
            for (layer, like), kind in itertools.product(skipped, (FORWARD, BACKWARD)):
                if self.calls[layer.name] > 1 or len(self.run[like]) < _RUN:
                    raise Unlike
                twin, check = self.run[like][1:_RUN]
                found = {counts[kind, name] for name in (before, twin.name, check.name)}
                if found not in ({0}, {1}):
                    raise Unlike
                if found == {1}:
                    first, second = _as(own[kind, twin.name], twin, check), own[kind, check.name]
                    same_time = math.isclose(first.seconds, second.seconds, rel_tol=1e-6)
                    if not same_time or replace(first, seconds=second.seconds) != second:
                        raise Unlike


def _as(site: Site, twin: Boundary, layer: Boundary) -> Site:
    """A site of `twin`, as `layer` would have it."""
    ids = {old.id: new.id for old, new in zip(twin.weights, layer.weights, strict=True)}
    reads, writes = ({ids.get(each, each) for each in own} for own in (site.reads, site.writes))
    return replace(site, label=layer.name, reads=reads, writes=writes)


def _build(layer: Boundary) -> Hashable:
    modules = _describe([(type(module), vars(module)) for module in layer.unit.owners])
    return modules, *((w.shape, w.dtype, w.trainable) for w in layer.weights)


def _describe(value: Any) -> Hashable:
    """Equal for values that can make no difference to a layer's costs."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, dict):
        public = (key for key in map(str, value) if key[:1] != "_" and not _INDEX.fullmatch(key))
        named = {str(key): each for key, each in value.items()}
        return tuple((key, _describe(named[key])) for key in public)
    if isinstance(value, list | tuple):
        return type(value), *map(_describe, value)
    if isinstance(value, int | float | str):
        return value
    return getattr(value, "__code__", None) or id(value)


def _weakly(output: Any) -> Callable[[], Any]:
    """Gives `output` again, or None. To hold it would keep its memory alive."""
    if isinstance(output, Tensor):
        return weakref.ref(output)
    if type(output) is not tuple or not all(t is None or isinstance(t, Tensor) for t in output):
        return lambda: None
    parts = [None if each is None else weakref.ref(each) for each in output]

    def revive() -> Any:
        found = tuple(each and each() for each in parts)
        return found if _describe(found) == shapes else None

    shapes = _describe(output)
    return revive
