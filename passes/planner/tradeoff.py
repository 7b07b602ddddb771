"""Shares a budget among activations, resident weights, and the collectives' own schedule.

Each candidate sets some memory aside for the collectives, recomputes the least that then fits, and
gives what is left to weights that do not change. The best by a quick placement is searched in full.
"""

from __future__ import annotations

import functools
import math
import statistics
from bisect import bisect_left
from collections.abc import Iterator

from fsdpc.passes.planner.joins import greedy_joins
from fsdpc.passes.planner.lean import TIE
from fsdpc.passes.planner.place import placements
from fsdpc.passes.planner.problem import READ, Problem, Schedule
from fsdpc.passes.planner.search import search

Levels = tuple[int, ...]  # for each site of a microbatch

# In units of the largest site's weights.
_IN_FLIGHT = 3
_QUICK_RESERVES = (1.5, 3)
_QUICK_POLICIES = ((False, False), (True, True))


def leanest_schedule(problem: Problem) -> Schedule:
    """Nothing overlaps, and each layer frees all that it can, in the quickest way."""
    levels = tuple(
        min(range(len(site.levels)), key=lambda k: (-site.levels[k].frees, site.levels[k].seconds))
        for site in problem.microbatch
    )
    return problem.choosing(levels).blocking([])


def trade(problem: Problem, budget: int, spare: int) -> Schedule:
    """`spare` limits the resident weights. The budget must allow the leanest levels."""
    ladder = _Ladder(problem)
    if not ladder.steps and not any(each.is_constant for each in problem.buckets):
        return search(problem, budget)
    return search(_choose(problem, ladder, budget, spare)[1], budget)


def estimate(problem: Problem, budget: int, spare: int) -> float:
    """About the cost of what `trade` would give, in a part of its time."""
    return _choose(problem, _Ladder(problem), budget, spare)[0]


def _choose(problem: Problem, ladder: _Ladder, budget: int, spare: int) -> tuple[float, Problem]:
    found: dict[tuple[Levels, frozenset[int]], tuple[float, Problem]] = {}
    unit = max(problem.largest_read, 1)
    most = sum(each.size.unsharded + each.size.accumulated for each in problem.buckets)
    best = math.inf
    for reserve in _reserves(unit, most + _IN_FLIGHT * unit):
        levels = ladder.least_within(budget - reserve)
        blocking = problem.choosing(levels).blocking([])
        # More memory for the collectives can only add to the compute.
        if best <= TIE * blocking.problem.clock[problem.period] * problem.count:
            break
        room = budget - blocking.peak
        for limit in (room + unit, room - _IN_FLIGHT * unit, 0):
            if (key := (levels, _residents(problem, min(limit, spare)))) not in found:
                chosen = problem.choosing(*key)
                found[key] = (cost := _quick_cost(chosen, budget, TIE * best), chosen)
                best = min(best, cost)
    tied = [each for cost, each in found.values() if cost <= TIE * best]
    return best, min(tied, key=lambda each: (each.clock[-1], -each.unchanged))


def _reserves(unit: int, most: int) -> Iterator[int]:
    reserve = 0
    while reserve < most:
        yield reserve
        reserve += max(unit, reserve * 2 // 3)
    yield most


def _residents(problem: Problem, limit: int) -> frozenset[int]:
    """Those that save the most link time for their size come first."""

    def saved(index: int) -> float:
        bucket, uses = problem.buckets[index], problem.uses.get((READ, index), ())
        return (
            min(len(uses), 2 * problem.copies)
            * bucket.gather_seconds
            / (bucket.size.unsharded or 1)
        )

    constant = [index for index, each in enumerate(problem.buckets) if each.is_constant]
    chosen = set()
    for index in sorted(constant, key=saved, reverse=True):
        if (size := problem.buckets[index].size.unsharded) <= limit:
            chosen.add(index)
            limit -= size
    return frozenset(chosen)


def _quick_cost(problem: Problem, budget: int, limit: float) -> float:
    """A cost that would be over `limit` may be given as infinite."""
    best, sets = math.inf, dict.fromkeys(greedy_joins(problem, budget, _QUICK_RESERVES))
    for blocking in map(problem.blocking, sorted(sets, key=len, reverse=True)):
        if blocking.least_cost <= min(best, limit) and blocking.peak <= budget:
            placed = [*placements(blocking, budget, _QUICK_POLICIES)] or [blocking]
            best = min(best, *(each.cost for each in placed))
    return best


class _Ladder:
    """Steps of one site to a leaner level, from the least time for each byte to the most."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        alike: dict[tuple[int, ...], list[int]] = {}
        for index, site in enumerate(problem.microbatch):
            alike.setdefault(tuple(level.frees for level in site.levels), []).append(index)
        priced = []
        for frees, sites in alike.items():
            # Like layers get one price, or noise would choose. The earliest frees for longest.
            times = zip(*(problem.microbatch[each].levels for each in sites), strict=True)
            seconds = [statistics.fmean(level.seconds for level in each) for each in times]
            for order, (price, level) in enumerate(_hull(frees, seconds)):
                priced += [(price, order, site, level) for site in sites]
        self.steps = [(site, level) for _, _, site, level in sorted(priced)]
        self.memory = functools.cache(self._memory)

    def levels(self, count: int) -> list[int]:
        chosen = dict(self.steps[:count])
        return [chosen.get(site, 0) for site in range(self.problem.period)]

    def _memory(self, count: int) -> list[int]:
        return self.problem.choosing(tuple(self.levels(count))).blocking([]).memory

    def least_within(self, limit: int) -> Levels:
        """The least recomputation under which the blocking schedule fits, or comes closest."""
        if max(self.memory(0)) <= limit:
            return tuple(self.levels(0))
        limit = max(limit, *self.memory(len(self.steps)))
        count = bisect_left(
            range(len(self.steps)), True, key=lambda n: max(self.memory(n)) <= limit
        )
        levels = self.levels(count)
        if not self.problem.other_calls:
            self._undo_needless(levels, count, limit)
        return tuple(levels)

    def _undo_needless(self, levels: list[int], count: int, limit: int) -> None:
        """A step frees nothing at the peak if, say, it is the last layer's."""
        problem, earlier = self.problem, dict[int, list[int]]()
        for index, level in self.steps[:count]:
            earlier.setdefault(index, [0]).append(level)
        free = [limit - used for used in self.memory(count)]
        rises = _rises(problem.choosing(tuple(levels)))
        for index, level in reversed(self.steps[:count]):
            if levels[index] != level:
                continue
            site, lower = problem.microbatch[index], earlier[index][-2]
            needed = site.levels[level].frees - site.levels[lower].frees
            # Its own backward has all the activations at any level.
            beyond = max(needed - rises[site.backward], 0)
            starts = range(0, 2 * len(problem.sites), 2 * problem.period)
            spans = [slice(s + 2 * index + 2, s + 2 * site.backward + 1) for s in starts]
            if all(min(free[span]) >= needed and free[span.stop] >= beyond for span in spans):
                levels[index] = lower
                earlier[index].pop()
                rises[site.backward] -= needed - beyond
                for span in spans:
                    free[span] = [each - needed for each in free[span]]
                    free[span.stop] -= beyond


def _rises(problem: Problem) -> list[int]:
    """How far each site's peak is above what is live just before it, buffers included."""
    base, buckets = problem.base, problem.buckets
    return [
        max(base[2 * i + 1] - base[2 * i] - sum(buckets[b].size.gather_buffer for b in s.reads), 0)
        for i, s in enumerate(problem.microbatch)
    ]


def _hull(frees: tuple[int, ...], seconds: list[float]) -> Iterator[tuple[float, int]]:
    """The levels that are worth taking, each with its price over the one before."""
    at, price = 0, -math.inf
    while True:
        prices = {
            k: (seconds[k] - seconds[at]) / (frees[k] - frees[at])
            for k in range(len(frees))
            if frees[k] > frees[at]
        }
        if not prices:
            return
        at = min(prices, key=prices.__getitem__)
        # Rounding must not put a leaner level before the one that it follows.
        yield (price := max(price, prices[at])), at
