"""Runs a region with its inputs on the host, or in tiles, where the program says so.

A step with no program has no measurements. It goes by the lifetimes in the region's graph, and does
either only if the leanest other way may not fit. Its trace then tells the plan of any tiles. If
no plan fits a trace without them, the next step is measured with them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from fsdpc.compiler.capture.tiles import Joint, Tiling
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.runtime import compat
from fsdpc.runtime.calls import recompute
from fsdpc.runtime.calls.parked import Parked, may_park
from fsdpc.runtime.calls.tiled import Tiled
from fsdpc.runtime.execution.activations import RERUN, Room
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.profiling.trace import Site, Tiles

# The shares of the room above which a step with no program parks its inputs, and takes tiles.
_PARKS_ABOVE, _TILES_ABOVE = 0.7, 0.9
_LEAST_SAVING = 0.8  # tiles must take at most this share of the memory
_WEIGHTS = 4  # tiles are for activations that are this many times the region's weights


class Placement:
    def __init__(
        self, joint: Joint, weights: Collection[int], room: Callable[[], Room], has_host: bool
    ) -> None:
        self.joint, self.weights, self.room, self.has_host = joint, weights, room, has_host

    def choose(self, iteration: Iteration, args: Sequence[Any], may_tile: bool) -> Tiling | None:
        """Parks the inputs that are due, and returns the tiles to run in, if any."""
        meter, activations = iteration.meter, iteration.meter.activations
        if compat.in_backward() or recompute.obstacle(iteration):
            return None
        if not recompute.is_in_layer(iteration) or len(args) != len(self.joint.primals):
            return None
        others = (each for at, each in enumerate(args) if at not in self.weights)
        inputs = {compat.storage_id(each): each for each in others if may_park(each)}
        if (place := activations.place) is None:
            to_host, tile = self._unplanned(iteration, args, sum(t.nbytes for t in inputs.values()))
        else:
            to_host, tile = place.parked is not None, place.tile
            if tile and meter.profiler is None and self._need(args) <= place.room:
                activations.planned, activations.counts, tile = RERUN, False, 0
        for storage, tensor in inputs.items() if to_host or meter.profiler else ():
            if self.has_host and storage not in iteration.calls.open:
                activations.parked[storage] = parked = Parked(iteration, tensor, to_host)
                if place is not None and place.parked is not None:
                    place.parked.append(weakref.ref(parked))
                if meter.profiler is not None:
                    count = functools.partial(_count, weakref.ref(parked), meter.profiler.site)
                    activations.at_loss.append(count)
        if (tiling := self._tiling(args, tile) if tile and may_tile else None) is not None:
            site = meter.recorder.site
            site.tiles = site.tiles.join(Tiles(tile, _bytes(tiling)))
        return tiling

    def _tiling(self, args: Sequence[Any], tile: int) -> Tiling | None:
        return self.joint.tiling(frozenset(self.joint.sizes(args).items()), tile)

    def _need(self, args: Sequence[Any]) -> int:
        return self.joint.footprint.peak(self.joint.sizes(args))

    def _unplanned(self, iteration: Iteration, args: Sequence[Any], size: int) -> tuple[bool, int]:
        activations = iteration.meter.activations
        room = activations.room = activations.room or self.room()
        need, kept = self._need(args), size * room.layers
        to_host = (
            need + kept > _PARKS_ABOVE * room.device and activations.on_host + size <= room.host
        )
        activations.on_host += size * to_host
        weights = sum(args[at].nbytes for at in self.weights)
        # With its inputs on the host, a layer still holds its own and the next one's.
        is_short = need + (2 * size if to_host else kept) > _TILES_ABOVE * room.device
        cache = iteration.meter.cache
        is_short |= cache is not None and cache.needs_tiles
        tile = self.joint.tile_for(args) if need > _WEIGHTS * weights else 0
        site = iteration.meter.recorder.site
        site.tiles = site.tiles.join(Tiles(are_possible=bool(tile) and not is_short))
        tiling = self._tiling(args, tile) if tile and is_short else None
        if tiling and _bytes(tiling) < _LEAST_SAVING * need:
            need = _bytes(tiling)
        else:
            tile = 0
        # A first step does not raise, since only its measurements can name the least budget.
        is_late = room.budget and cache and (cache.trace or cache.refused)
        if is_late and need > room.budget and room.device > 0:
            state = room.budget - room.device
            parts = {f"activations of {site.label}": need, "state": state}
            raise MemoryBudgetError(room.budget, state + need, parts)
        return to_host, tile


def _bytes(tiling: Tiling) -> int:
    return max(half.peak_bytes for half in tiling)


def _count(parked: Callable[[], Parked | None], site: Site) -> None:
    if (found := parked()) is not None and found.is_only_holder():
        site.input_bytes += found.nbytes


def run_tiled(
    iteration: Iteration,
    tiling: Tiling,
    halves: compat.Halves,
    unsaved: Collection[int],
    args: Sequence[Any],
) -> Sequence[Any]:
    profiler = iteration.meter.profiler
    iteration.calls.note_rebuilding()
    exposed = [at for at in unsaved if isinstance(args[at], Tensor)]
    for each in args if profiler else ():
        if profiler and isinstance(each, Tensor):
            profiler.watch(each)
    if profiler is not None:
        profiler.computed(0.0, "it runs in tiles")
        profiler.in_region = True
    try:
        outputs = Tiled.apply(iteration, tiling, halves.differentiable, exposed, *args)
    finally:
        if profiler is not None:
            profiler.in_region = False
    for each in outputs:
        if profiler is not None:
            profiler.watch(each)
    return outputs
