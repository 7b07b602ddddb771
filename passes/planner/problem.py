"""A step as the planner sees it, and the time and memory of a schedule for it.

Site i computes in slot 2i + 1. Slot 2g is the gap before site g, at the moment when its urgent
gathers and its reductions have started and no reduction has been awaited yet.

This is a fast model of what the interpreter in `analysis` counts, and a test holds them equal.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from fsdpc.passes.analysis.memory import BUFFERS, GRADIENTS, UNSENT, WEIGHTS
from fsdpc.passes.ir.costs import Sizes

READ, WRITE, PREFETCH = "read", "write", "prefetch"


@dataclass(frozen=True)
class Bucket:
    size: Sizes
    shard_gradient: int  # what it adds to `.grad`; 0 if that exists already
    gather_seconds: float
    reduce_seconds: float
    wire: tuple[int, int]  # what all ranks together send, for a gather and for a reduction
    sync: bool = True  # False: its gradient stays local
    keep: bool | None = None  # set by hand, for the time from forward to backward
    most_in_flight: int = 0  # of reductions, when its own starts; 0 for no limit
    is_constant: bool = False  # it may become resident
    is_resident: bool = False
    lost_share: float = 1.0  # of the problem's `lost_seconds_per_byte`, on this bucket's link

    def made_resident(self) -> Bucket:
        size = self.size._replace(unsharded=0, staged=0, gather_buffer=0)
        return replace(
            self, size=size, gather_seconds=0.0, wire=(0, self.wire[1]), is_resident=True
        )


class Level(NamedTuple):
    frees: int  # bytes, from a layer's forward to its backward
    seconds: float
    reloads: int = 0  # the part of `frees` that waits on the host, and is back one site early


_NOTHING = Level(0, 0.0)


class Site(NamedTuple):
    seconds: float
    peak: int
    live: int
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    is_loss: bool = False
    prefetches: tuple[int, ...] = ()  # set by hand: buckets whose next gather starts here
    levels: tuple[Level, ...] = (_NOTHING,)  # of recomputation
    backward: int = 0  # the site that would recompute


class Join(NamedTuple):
    """A choice to bridge the time between two uses of a bucket, in every microbatch: to keep its
    weights rather than gather again, or to hold its gradient rather than reduce twice.
    """

    kind: str
    bucket: int
    pairs: tuple[tuple[int, int], ...]  # sites


class Gather(NamedTuple):
    bucket: int
    first: int  # the sites that it serves
    last: int
    earliest: int  # the slots where it may start
    latest: int


class Reduce(NamedTuple):
    bucket: int
    last: int  # the last site whose gradient it sends
    latest: int  # the gap where it must be awaited
    since: int  # the slot from which the gradient is live
    local: int  # its bytes
    kept: int  # what it adds to `.grad` for good


class Line(NamedTuple):
    """A cost of the step, as it grows with the number of microbatches."""

    once: float
    each: float

    def at(self, microbatches: int) -> float:
        return self.once + self.each * microbatches


@dataclass
class Problem:
    buckets: list[Bucket]
    microbatch: list[Site]
    count: int = 1  # microbatches
    resident: int = 0
    buffers: int = 0  # the part of `resident` that is for communication
    floor: int = 0  # the optimizer step's peak
    holding: bool = False
    copies: int = 1  # 3 when peeled: first, body and last
    lost_seconds_per_byte: float = 0.0  # of compute, for each byte on the costliest link
    launch_seconds: float = 0.0  # of compute, for each collective; see Note [Launches]
    other_calls: int = 0  # forwards whose activations are alive throughout
    unchanged: int = 0  # the part of `resident` that is resident weights
    levels: tuple[int, ...] = ()  # that `choosing` has applied to the sites

    def __post_init__(self) -> None:
        self.sites = self.microbatch * self.copies
        self.period = len(self.microbatch)
        self.collectives: dict[frozenset[Join], tuple[list[Gather], list[Reduce]]] = {}

    def _with_costs(self, **changes: Any) -> Problem:
        """A copy with other times or activations. What follows from the uses alone is shared."""
        other = replace(self, **changes)
        for name in ("uses", "prefetchers", "neighbours", "joins", "collectives"):
            setattr(other, name, getattr(self, name))
        return other

    def slowed(self, factor: float) -> Problem:
        """The same step on a link that takes `factor` times as long."""

        def slow(bucket: Bucket) -> Bucket:
            gather, reduce = factor * bucket.gather_seconds, factor * bucket.reduce_seconds
            return replace(bucket, gather_seconds=gather, reduce_seconds=reduce)

        return self._with_costs(buckets=list(map(slow, self.buckets)))

    def choosing(self, levels: tuple[int, ...], residents: Collection[int] = ()) -> Problem:
        """The step with each site at its level, and these buckets resident."""
        sites, dropped, due = [], 0, dict[int, Level]()
        for index, (site, chosen) in enumerate(zip(self.microbatch, levels, strict=True)):
            frees, seconds, reloads = due.pop(index, _NOTHING)
            dropped -= frees - reloads + due.get(index + 1, _NOTHING).reloads
            peak = max(site.peak - dropped, 0)
            if chosen:
                due[site.backward] = site.levels[chosen]
                dropped += site.levels[chosen].frees
            live = max(site.live - dropped, 0)
            sites.append(Site(site.seconds + seconds, peak, live, *site[3:]))
        if not residents:
            return self._with_costs(microbatch=sites, levels=levels)
        sizes = [self.buckets[each].size for each in residents]
        added = sum(size.unsharded for size in sizes)
        filling = max((size.gather_buffer + size.staged for size in sizes), default=0)
        return replace(
            self,
            buckets=[
                b.made_resident() if i in residents else b for i, b in enumerate(self.buckets)
            ],
            microbatch=sites,
            resident=self.resident + added + filling,
            buffers=self.buffers + filling,
            floor=self.floor and self.floor + added,
            unchanged=self.unchanged + added,
            levels=levels,
        )

    def size(self, join: Join) -> int:
        size = self.buckets[join.bucket].size
        return size.unsharded if join.kind == READ else size.accumulated

    @cached_property
    def largest_read(self) -> int:
        """The most bytes of weights that one site needs."""
        reads = ([self.buckets[each] for each in site.reads] for site in self.microbatch)
        return max((sum(each.size.unsharded for each in read) for read in reads), default=0)

    @cached_property
    def base(self) -> list[int]:
        """The bytes in each slot that no schedule changes."""
        at_loss = max((site.live for site in self.microbatch if site.is_loss), default=0)
        slots = [lasting := self.resident + self.other_calls * at_loss]
        for site in self.sites:
            slots += [max(lasting + site.peak, slots[-1]), lasting + site.live]
        return slots

    @cached_property
    def clock(self) -> list[float]:
        """When each site would start if nothing had to be waited for."""
        return [0.0, *accumulate(site.seconds for site in self.sites)]

    @cached_property
    def losses_after(self) -> list[int]:
        """For each site, the next loss, or else the end."""
        ends = [index for index, site in enumerate(self.sites) if site.is_loss] + [len(self.sites)]
        return [ends[bisect_right(ends, index)] for index in range(len(self.sites))]

    @cached_property
    def uses(self) -> dict[tuple[str, int], list[int]]:
        return self._sites_by_bucket(READ, WRITE)

    @cached_property
    def prefetchers(self) -> dict[tuple[str, int], list[int]]:
        return self._sites_by_bucket(PREFETCH)

    def _sites_by_bucket(self, *kinds: str) -> dict[tuple[str, int], list[int]]:
        result: dict[tuple[str, int], list[int]] = {}
        for index, site in enumerate(self.sites):
            named = {READ: site.reads, WRITE: site.writes, PREFETCH: site.prefetches}
            for kind in kinds:
                for bucket in named[kind]:
                    result.setdefault((kind, bucket), []).append(index)
        return result

    def fixed(self, kind: str, bucket: int, earlier: int, later: int) -> bool | None:
        """Whether two uses in a row are joined, where that is not the planner's choice."""
        settings = self.buckets[bucket]
        if later == earlier + 1 or (settings.is_resident if kind == READ else not settings.sync):
            return True
        same_microbatch = earlier // self.period == later // self.period
        return settings.keep if kind == READ and same_microbatch else None

    @cached_property
    def neighbours(self) -> dict[tuple[str, int, int, int], bool | None]:
        """`fixed`, for each two uses of a bucket in a row."""
        pairs = ((*use, *pair) for use, sites in self.uses.items() for pair in pairwise(sites))
        return {each: self.fixed(*each) for each in pairs}

    @cached_property
    def joins(self) -> list[Join]:
        pairs: dict[tuple[str, int, int], list[tuple[int, int]]] = {}
        for (kind, bucket, earlier, later), fixed in self.neighbours.items():
            if fixed is None:
                pairs.setdefault((kind, bucket, later % self.period), []).append((earlier, later))
        return [Join(kind, bucket, tuple(each)) for (kind, bucket, _), each in pairs.items()]

    def blocking(self, joins: Collection[Join]) -> Schedule:
        """The leanest schedule with these joins: nothing overlaps, unless the script said so."""
        if (key := frozenset(joins)) not in self.collectives:
            self.collectives[key] = self._collectives(key)
        gathers, reduces = self.collectives[key]
        slots, waits = [each.latest for each in gathers], [each.last + 1 for each in reduces]
        return Schedule(self, key, gathers, reduces, slots, waits)

    def _collectives(self, joins: Collection[Join]) -> tuple[list[Gather], list[Reduce]]:
        joined = {(join.kind, join.bucket, *pair) for join in joins for pair in join.pairs}
        joined |= {each for each, fixed in self.neighbours.items() if fixed}
        gathers, reduces = [], []
        for (kind, bucket), sites in self.uses.items():
            first, previous = sites[0], -1
            for site, later in pairwise([*sites, -1]):
                if (kind, bucket, site, later) in joined:
                    continue
                if kind == READ:
                    gathers.append(self._gather(bucket, first, site, previous))
                else:
                    reduces.append(self._reduce(bucket, first, site, previous))
                first, previous = later, site
        gathers.sort(key=lambda each: (each.first, self.sites[each.first].reads.index(each.bucket)))
        reduces.sort(key=lambda each: (each.last, self.sites[each.last].writes.index(each.bucket)))
        for index, reduce in enumerate(reduces):
            if 0 < (most := self.buckets[reduce.bucket].most_in_flight) <= index:
                # The limit counts those that fly on once this one has started.
                earlier, gap = reduces[index - most], reduce.last + 1
                reduces[index - most] = earlier._replace(latest=min(earlier.latest, gap))
        return gathers, reduces

    def _gather(self, bucket: int, first: int, last: int, previous: int) -> Gather:
        """It starts after the bucket's previous reshard, and at most one microbatch early."""
        start = first // self.period * self.period
        for site in self.prefetchers.get((PREFETCH, bucket), ()):
            if max(previous + 1, start) <= site < first:
                return Gather(bucket, first, last, 2 * site + 1, 2 * site + 1)
        earliest = max(2 * max(start - self.period, 0) + 1, 2 * previous + 2)
        return Gather(bucket, first, last, earliest, 2 * first + 1)

    def _reduce(self, bucket: int, first: int, last: int, previous: int) -> Reduce:
        """It never flies past a loss, where a program may be dropped."""
        latest = min(self.losses_after[last], (last // self.period + 2) * self.period)
        size, inherited = self.buckets[bucket].size, self.holding and previous < 0
        local = size.gradient if first == last and not inherited else size.accumulated
        kept = self.buckets[bucket].shard_gradient if previous < 0 else 0
        return Reduce(bucket, last, latest, 0 if inherited else 2 * first + 2, local, kept)


@dataclass
class Schedule:
    """Gathers are in the order of their first sites, and reductions of their last."""

    problem: Problem
    joins: frozenset[Join]
    gathers: list[Gather]
    reduces: list[Reduce]
    slots: list[int]  # where each gather starts
    waits: list[int]  # the gap where each reduction is awaited

    @property
    def placed_gathers(self) -> Iterator[tuple[Gather, int]]:
        return zip(self.gathers, self.slots, strict=True)

    @property
    def placed_reduces(self) -> Iterator[tuple[Reduce, int]]:
        return zip(self.reduces, self.waits, strict=True)

    @cached_property
    def flight_costs(self) -> list[int]:
        """What it adds, at most, to wait later for each reduction."""
        once, sizes = self.problem.copies == 1, [each.size for each in self.problem.buckets]
        return [
            max(local + sizes[bucket].sent + sizes[bucket].buffer_beside(local) - once * kept, 0)
            for bucket, _, _, _, local, kept in self.reduces
        ]

    @cached_property
    def arriving(self) -> dict[int, int]:
        """A site's gathers free their buffers before it computes, so its slot has two peaks.
        These are the slots where the first is the higher, and the bytes of those buffers.
        """
        base, sizes = self.problem.base, dict[int, int]()
        for gather in self.gathers:
            if size := self.problem.buckets[gather.bucket].size.gather_buffer:
                sizes[2 * gather.first + 1] = sizes.get(2 * gather.first + 1, 0) + size
        return {slot: size for slot, size in sizes.items() if base[slot - 1] + size > base[slot]}

    def changes(self) -> dict[str, list[int]]:
        """How each kind of memory changes from the slot before."""
        problem = self.problem
        end = len(problem.base)
        weights, held, shards, buffers = ([0] * (end + 1) for _ in range(4))
        for (number, first, last, _, _), slot in self.placed_gathers:
            size = problem.buckets[number].size
            weights[slot] += size.unsharded + size.staged
            weights[2 * first + 2] -= size.staged
            weights[2 * last + 2] -= size.unsharded
            if size.gather_buffer:
                buffers[slot] += size.gather_buffer
                buffers[2 * first + 1 + (2 * first + 1 in self.arriving)] -= size.gather_buffer
        for (number, last, _, since, local, kept), wait in self.placed_reduces:
            held[since] += local
            if (bucket := problem.buckets[number]).sync:
                held[2 * last + 2] += (sent := bucket.size.sent)
                held[2 * wait + 1] -= local + sent
                buffers[2 * last + 2] += bucket.size.buffer_beside(local)
                buffers[2 * wait + 1] -= bucket.size.buffer_beside(local)
                # The body's second trip has from its start whatever the first trip delivered.
                repeated = problem.copies > 1 and last < 2 * problem.period
                shards[2 * (min(wait, problem.period) if repeated else wait) + 1] += kept
            else:
                shards[end - 1] += kept
        return {WEIGHTS: weights, UNSENT: held, GRADIENTS: shards, BUFFERS: buffers}

    @cached_property
    def memory(self) -> list[int]:
        totals = accumulate(map(sum, zip(*self.changes().values(), strict=True)))
        bases = list(self.problem.base)
        for slot in self.arriving:
            bases[slot] = bases[slot - 1]
        return [base + total for base, total in zip(bases, totals, strict=False)]

    @cached_property
    def peak(self) -> int:
        return max(self.problem.floor, *self.memory)

    @cached_property
    def starts(self) -> list[float]:
        """When each site starts, then when the step ends. All links share one queue, in order."""
        buckets, sites = self.problem.buckets, self.problem.sites
        # Each has the slot where it joins the queue, the moment when it is awaited, and its time.
        # Moment 2g is after the starts in slot 2g, and moment 2g + 1 just before site g.
        queue = [
            (slot, 2 * each.first + 1, buckets[each.bucket].gather_seconds)
            for each, slot in self.placed_gathers
        ] + [
            (2 * each.last + 2, 2 * wait, buckets[each.bucket].reduce_seconds)
            for each, wait in self.placed_reduces
            if buckets[each.bucket].sync
        ]
        queue.sort(key=itemgetter(0))
        queue.reverse()
        done, starts = [0.0] * (2 * len(sites) + 2), []
        now = link = 0.0
        for slot in range(len(done)):
            while queue and queue[-1][0] == slot:
                _, awaited, seconds = queue.pop()
                link = done[awaited] = max(link, now) + seconds
            if done[slot] > now:
                now = done[slot]
            if slot % 2:
                starts.append(now)
                now += sites[slot // 2].seconds if slot // 2 < len(sites) else 0.0
        return starts

    def _line(self, costs: Callable[[Bucket], tuple[float, float]]) -> Line:
        """The sum over the step's collectives, given each bucket's cost to gather and to reduce."""
        problem = self.problem
        table = list(map(costs, problem.buckets))
        paid = [(each.first, table[each.bucket][0]) for each in self.gathers]
        sent = (each for each in self.reduces if problem.buckets[each.bucket].sync)
        paid += [(each.last, table[each.bucket][1]) for each in sent]
        body = sum([cost for site, cost in paid if site // problem.period == problem.copies // 2])
        return Line(sum([cost for _, cost in paid]) - problem.copies * body, body)

    @cached_property
    def link_line(self) -> Line:
        """How long the link is busy. No placement of these collectives is faster."""
        return self._line(lambda bucket: (bucket.gather_seconds, bucket.reduce_seconds))

    @cached_property
    def wire_line(self) -> Line:
        return self._line(lambda bucket: bucket.wire)

    @cached_property
    def seconds_line(self) -> Line:
        problem, starts = self.problem, self.starts
        if problem.copies == 1 or not problem.period:
            return Line(0.0, starts[-1])
        # Three copies may not be enough for the queue to fill.
        body = max(starts[2 * problem.period] - starts[problem.period], self.link_line.each)
        return Line(starts[-1] - problem.copies * body, body)

    @property
    def seconds(self) -> float:
        return self.seconds_line.at(self.problem.count)

    @property
    def wire(self) -> float:
        return self.wire_line.at(self.problem.count)

    @cached_property
    def lost(self) -> float:
        """Seconds that the collectives take from compute, even where they overlap it."""
        problem, launching = self.problem, 0.0
        if problem.launch_seconds:
            launches = self._line(lambda each: (not each.is_resident, 1))
            launching = problem.launch_seconds * launches.at(problem.count)
        if not (rate := problem.lost_seconds_per_byte):
            return launching
        # Whole bytes add up exactly, so plans that send the same lose the same.
        line = self._line(
            lambda each: (
                round(each.lost_share * each.size.unsharded),
                round(each.lost_share * each.size.accumulated),
            )
        )
        return launching + rate * line.at(problem.count)

    @property
    def least_cost(self) -> float:
        """No placement of these collectives costs less."""
        problem = self.problem
        compute = problem.clock[problem.period] * problem.count
        return max(compute, self.link_line.at(problem.count)) + self.lost

    @property
    def cost(self) -> float:
        """What the search minimises. A forecast is `seconds` alone, because the sites' measured
        times already include what the plan in force loses.
        """
        return self.seconds + self.lost
