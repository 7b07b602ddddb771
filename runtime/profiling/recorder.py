"""Writes down a running step as a trace. The profiler also measures it, by watching only."""

from __future__ import annotations

import contextlib
import statistics
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.streams import Streams
from fsdpc.runtime.comm.tape import named
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, LOSS, Deferrable, Site, Size, Trace

# Uncompiled code has no graph to analyse. Its temporaries count as this many of its largest tensor.
_EAGER_TEMPORARIES = {FORWARD: 2, BACKWARD: 3}


class Recorder:
    """Records the order of a step's sites, and the weights that each reads and writes.

    A forward site runs from a layer's entry to the next entry. A backward site runs from the
    previous layer's gradients to this layer's, so it starts before its label is known.
    """

    def __init__(self, size: Size) -> None:
        self.size = size
        self.share = 1.0  # scales the times, so that they are those of a step's mean microbatch
        self.sites: list[Site] = []
        self.site = Site(FORWARD, "")

    def begin(self, kind: str, label: str = "") -> None:
        self.site = Site(kind, label)
        if label:
            self.sites.append(self.site)

    def reach_backward(self, label: str) -> Site:
        if self.site.kind != BACKWARD or self.site.label not in ("", label):
            self.begin(BACKWARD, label)
        elif not self.site.label:
            self.site.label = label
            self.sites.append(self.site)
        return self.site

    def wrote(self, label: str, weights: Iterable[Weight]) -> None:
        self.reach_backward(label).writes.update(weight.id for weight in weights)
        self.begin(BACKWARD)

    @property
    def is_running(self) -> bool:
        return False

    def pause(self) -> None:
        """Time until `resume` is not compute."""

    def resume(self) -> None: ...

    @contextlib.contextmanager
    def recomputing(self, label: str) -> Iterator[None]:
        """The block rebuilds activations. It is no part of the site's own time."""
        with named("recompute", label):
            yield

    @contextlib.contextmanager
    def counting_for(self, site: Site) -> Iterator[None]:
        """Adds the block's time to `site`, the earlier site that deferred this work."""
        running, current = self.is_running, self.site
        self.pause()
        self.site = site
        self.resume()
        try:
            with named("products", site.label):
                yield
        finally:
            self.pause()
            self.site = current
            if running:
                self.resume()

    def trace(self, timed: bool = True) -> Trace:
        return Trace(self.sites, self.size)


class Stopwatch(Recorder):
    """A recorder that also times the sites, at next to no cost."""

    def __init__(self, size: Size, streams: Streams) -> None:
        super().__init__(size)
        self.streams = streams
        self.frames: int | None = compat.frames_traced()
        self.compiled = False
        self.started: Any = None
        self.paused_at: float | None = None
        self.spans: list[tuple[Site, Any, Any]] = []

    def begin(self, kind: str, label: str = "") -> None:
        running = self.is_running
        self.pause()
        super().begin(kind, label)
        if kind == LOSS:  # the script's own time follows
            self.paused_at = None
        if running:
            self.resume()

    @property
    def is_running(self) -> bool:
        return self.started is not None

    def pause(self) -> None:
        if self.started is not None:
            self.paused_at = self.streams.launch_clock()
            self.spans.append((self.site, self.started, self.streams.mark()))
            self.started = None
            if self.streams.tape is not None:
                self.streams.tape.sites.append(self.spans[-1])

    def resume(self) -> None:
        if self.started is None:
            if self.paused_at is not None:
                self.site.seconds += self.streams.launch_clock() - self.paused_at
            self.started = self.streams.mark()

    @contextlib.contextmanager
    def recomputing(self, label: str) -> Iterator[None]:
        running = self.is_running
        self.pause()
        start = self.streams.mark()
        with super().recomputing(label):
            yield
        if self.streams.tape is not None:
            self.streams.tape.marked.append(
                ("compute", "recompute", label, start, self.streams.mark())
            )
        self.paused_at = None
        if running:
            self.resume()

    def stop(self) -> None:
        """Ends the timing of the step. Compiling that happens later does not spoil its times."""
        self.pause()
        if self.frames is not None:
            self.compiled |= compat.frames_traced() != self.frames
        self.frames = None

    def trace(self, timed: bool = True) -> Trace:
        """Returns the trace. With `timed`, the host first waits for the device to finish."""
        self.stop()
        for site, start, end in self.spans if timed else ():
            site.seconds += self.streams.seconds(start, end)
        for site in self.sites:
            site.seconds *= self.share
        self.spans, self.share = [], 1.0
        return super().trace()


@dataclass
class _Hold:
    size: int
    counted: object = None


class Profiler(Stopwatch):
    """A stopwatch that also tracks the memory of activations, which slows the step."""

    def __init__(self, size: Size, streams: Streams, weights: Container[int | None]) -> None:
        """`weights` holds the storages of the unsharded weights that are in use at the moment."""
        super().__init__(size, streams)
        self.weights = weights
        self.live = 0
        self.storages: dict[int, weakref.ref[Any]] = {}
        self.in_region = False
        self.largest_eager: dict[str, int] = {}
        self.live_at_start = 0
        self.outliving = weakref.WeakValueDictionary[int | None, _Hold]()  # by a weight's storage
        self.work, self.work_again = 0.0, list[float]()  # of this site: all, and at each level
        self.products: dict[int, float] = {}  # the work of this site's, by the id of their weight
        self.operand_work = 0.0  # of copying what they read
        self.replay_reads: dict[str, set[int]] = {}
        # By storage, the views of it that replays would share a copy of.
        self.copied: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()

    def begin(self, kind: str, label: str = "") -> None:
        self._end_site()
        super().begin(kind, label)
        for key, hold in list(self.outliving.items()):
            if hold.counted is None and key not in self.weights:
                hold.counted = self.count_as_live(hold.size)
        self.site.peak = self.live_at_start = self.live
        self.work, self.work_again, self.products, self.operand_work = 0.0, [], {}, 0.0

    def _end_site(self) -> None:
        site = self.site
        site.live = self.live
        again = tuple(round(each / (self.work or 1), 4) for each in self.work_again)
        site.levels = site.levels._replace(shares=again)
        if self.products.keys() & site.writes:
            works = [
                *(self.products.get(each, 0.0) for each in sorted(site.writes)),
                self.operand_work,
            ]
            *shares, operands = (round(each / (self.work or 1), 4) for each in works)
            site.products = Deferrable(tuple(shares), operands, site.products.operand_bytes)
        if site.kind != LOSS:
            base = self.live if site.kind == FORWARD else self.live_at_start
            eager = _EAGER_TEMPORARIES[site.kind] * self.largest_eager.get(site.label, 0)
            site.peak = max(site.peak, base + eager)

    def wrote(self, label: str, weights: Iterable[Weight]) -> None:
        weights, site = list(weights), self.reach_backward(label)
        made = sum(weight.new_gradient_bytes for weight in weights)
        if label in self.largest_eager:
            self.live_at_start += made
        site.peak = max(site.peak, self.live + made)
        super().wrote(label, weights)

    def watch(self, tensor: Tensor) -> int:
        """Counts the tensor's memory as an activation until it is freed. Returns its size."""
        key = compat.storage_id(tensor)
        if key is None and hasattr(tensor, "__tensor_flatten__"):
            return sum(map(self.watch, compat.plain_parts(tensor)))
        if key is None or key in self.weights:
            return 0
        return self._count(tensor.untyped_storage())

    def outlives_site(self, weight: Tensor) -> object:
        """Counts an unsharded weight as an activation, from when its site releases it until the
        returned token is freed. A plan that keeps the weight for longer counts that itself.
        """
        key = compat.storage_id(weight)
        if key not in self.outliving and self.watch(weight):
            return None
        return self.outliving.setdefault(key, _Hold(weight.untyped_storage().nbytes()))

    def forget(self, tensor: Tensor | None) -> None:
        """Stops counting `tensor` as an activation, although it stays alive."""
        if tensor is not None and (key := compat.storage_id(tensor)) in self.storages:
            del self.storages[key]
            self.live -= tensor.untyped_storage().nbytes()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Times the block even at the loss, where the clock is paused for the script's own code."""
        if self.started is not None or self.site.kind != LOSS:
            yield
            return
        self.resume()
        try:
            yield
        finally:
            self.pause()
            self.paused_at = None

    def _count(self, storage: Any) -> int:
        key, size = compat.id_of_storage(storage), storage.nbytes()
        if key not in self.storages:
            owner = weakref.ref(self)

            def freed(_: Any) -> None:
                if (profiler := owner()) is not None:
                    del profiler.storages[key]
                    profiler.live -= size

            self.storages[key] = weakref.ref(storage, compat.untraced(freed))
            self.live += size
            self.reach(self.live)
        return size

    def live_besides(self, storages: Mapping[int, int]) -> int:
        """The live bytes, without those of these storages, which are given with their sizes."""
        return self.live - sum(size for key, size in storages.items() if key in self.storages)

    def count_as_live(self, size: int) -> object:
        """Counts `size` dropped bytes as live, until the returned token is freed."""
        self.live += size
        self.reach(self.live)
        weakref.finalize(token := set[None](), self._uncount, size).atexit = False
        return token

    @compat.untraced
    def _uncount(self, size: int) -> None:
        self.live -= size

    def computed(self, work: float, obstacle: str) -> None:
        """Records that a region ran. `obstacle` is why its forward could drop nothing, if so."""
        self.work += work
        self.site.levels = self.site.levels._replace(obstacle=self.site.levels.obstacle or obstacle)

    def could_drop(self, frees: Sequence[int], work: Sequence[float]) -> None:
        """Adds the bytes freed and the work repeated, by level, for the region that just ran."""
        total = tuple(map(sum, zip_longest(self.site.levels.frees, frees, fillvalue=0)))
        self.site.levels = self.site.levels._replace(frees=total)
        self.work_again = list(map(sum, zip_longest(self.work_again, work, fillvalue=0.0)))

    def could_defer(self, products: Mapping[int, float], operand_bytes: int, work: float) -> None:
        """Records the products that the backward region which just ran could defer.

        `products` has their work by weight id. `work` is that of copying their operands.
        """
        for weight, each in products.items():
            self.products[weight] = self.products.get(weight, 0.0) + each
        self.site.products = Deferrable(
            operand_bytes=self.site.products.operand_bytes + operand_bytes
        )
        self.operand_work += work

    def read_in_backward(self, label: str, weight: Weight) -> None:
        """Records that a recomputation would read `weight`, even if the backward does not."""
        self.replay_reads.setdefault(label, set()).add(weight.id)

    def reach(self, live: int) -> None:
        self.site.peak = max(self.site.peak, live)

    def saved(self, tensor: Tensor | None) -> None:
        """Autograd saved `tensor`, or a weight if it is None."""
        size = 0 if tensor is None else self.watch(tensor)
        if not (self.in_region or self.streams.is_modelled):
            label = self.site.label
            self.largest_eager[label] = max(self.largest_eager.get(label, 0), size)

    def trace(self, timed: bool = True) -> Trace:
        self._end_site()
        trace = super().trace(timed)
        for site in self.sites:
            if site.kind == BACKWARD:
                site.reads |= self.replay_reads.get(site.label, set())
        if self.compiled and self.sites and not self.streams.is_modelled:
            # Compiling shows as a few sites that are far too slow. A clean step will follow.
            typical = statistics.median_low(site.seconds for site in self.sites)
            for site in self.sites:
                site.seconds = min(site.seconds, 3 * typical)
        return trace
