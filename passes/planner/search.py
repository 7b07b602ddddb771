"""Finds the fastest schedule within a budget. The effort depends on the problem alone, never on
a clock, so that every rank finds the same one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from fsdpc.passes.planner.place import loosen, overlapped, place
from fsdpc.passes.planner.problem import READ, Join, Problem, Schedule

TIE = 1.01  # times this close count as equal
# Memory left free for collectives in flight, in units of the largest site's weights.
_RESERVES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_POLICIES = ((False, False), (False, True), (True, False), (True, True))
# Problems this small can afford to try every set of joins, or to move each collective by hand.
_FEW_JOINS, _SOME_JOINS, _FEW_SITES = 5, 24, 12


def search(problem: Problem, budget: int) -> Schedule:
    """Among times within 1% of the best: the fewest bytes sent, then the least memory.

    The budget must allow `problem.blocking([])`.
    """
    tried: dict[frozenset[Join], Schedule | None] = {}
    found = [each for each in (problem.blocking([]), overlapped(problem)) if each.peak <= budget]

    def attempt(joins: frozenset[Join]) -> None:
        if joins not in tried:
            tried[joins] = best = _placed(problem.blocking(joins), budget)
            found.extend([best] if best else [])

    for joins in _greedy_joins(problem, budget):
        attempt(joins)
    if len(problem.joins) <= _FEW_JOINS:
        for size in range(len(problem.joins) + 1):
            for chosen in combinations(problem.joins, size):
                attempt(frozenset(chosen))
    elif len(problem.joins) <= _SOME_JOINS:
        for join in problem.joins:
            attempt(_preferred(found).joins ^ {join})
    if len(problem.sites) <= _FEW_SITES and problem.copies == 1:
        fastest = sorted(found, key=lambda each: each.seconds)[:3]
        found += [_polished(each, budget) for each in fastest]
    limit = TIE * min(each.seconds for each in found)
    return loosen(_tightened(_preferred(found), limit))


def _preferred(schedules: Sequence[Schedule]) -> Schedule:
    limit = TIE * min(each.seconds for each in schedules)
    return min(
        (each for each in schedules if each.seconds <= limit),
        key=lambda each: (each.wire, each.peak, each.seconds),
    )


def _placed(blocking: Schedule, budget: int) -> Schedule | None:
    if blocking.peak > budget:
        return None
    schedules = (place(blocking, budget, *policy) for policy in _POLICIES)
    fitting = [each for each in schedules if each.peak <= budget]
    return min([*fitting, blocking], key=lambda each: each.seconds)


def _greedy_joins(problem: Problem, budget: int) -> Iterator[frozenset[Join]]:
    """Takes joins in order of the link time that they save for the memory that they hold."""
    yield frozenset()
    buckets, lean = problem.buckets, problem.blocking([]).memory
    unit = max((sum(buckets[b].whole for b in site.reads) for site in problem.sites), default=0)

    def size(join: Join) -> int:
        return buckets[join.bucket].whole if join.kind == READ else buckets[join.bucket].accumulated

    def cost(join: Join) -> float:
        bucket, (earlier, later) = buckets[join.bucket], join.pairs[0]
        saved = bucket.gather_seconds if join.kind == READ else bucket.reduce_seconds
        return size(join) * (later - earlier) / max(saved, 1e-15)

    order = sorted(problem.joins, key=cost)
    for reserve in _RESERVES:
        free = [budget - reserve * unit - used for used in lean]
        chosen = []
        for join in order:
            # A held gradient is also there while its next site makes another.
            spans = [slice(2 * a + 2, 2 * b + 1 + (join.kind != READ)) for a, b in join.pairs]
            if all(min(free[span]) >= (needed := size(join)) for span in spans):
                chosen.append(join)
                for span in spans:
                    free[span] = [each - needed for each in free[span]]
        yield frozenset(chosen)
        if len(chosen) == len(order) and min(free) >= _RESERVES[-1] * unit:
            return


def _tightened(schedule: Schedule, limit: float) -> Schedule:
    """Gives back the memory that buys no time, then starts gathers as early as the rest allows."""
    blocking = schedule.problem.blocking(schedule.joins)
    low, high = blocking.peak, schedule.peak
    for attempt in range(4):
        if low >= high:
            break
        middle = (low + high) // 2 if attempt else low
        leaner = _placed(blocking, middle)
        if leaner is not None and leaner.seconds <= limit:
            schedule, high = leaner, leaner.peak
        else:
            low = middle + 1
    early = place(blocking, schedule.peak, eager=True, favour_reductions=True)
    no_worse = early.peak <= schedule.peak and early.seconds <= schedule.seconds * (1 + 1e-9)
    return early if no_worse else schedule


def _polished(schedule: Schedule, budget: int) -> Schedule:
    """Moves one collective at a time, or two where memory ties them, while that gains time."""
    if schedule.seconds <= TIE * schedule.problem.clock[-1]:
        return schedule
    while True:
        faster = [each for each in _moves(schedule) if each.seconds < schedule.seconds * 0.9999]
        faster.sort(key=lambda each: each.seconds)
        fitting = [each for each in faster if each.peak <= budget] or [
            second
            for first in faster[:6]
            for second in _moves(first)
            if second.peak <= budget and second.seconds < schedule.seconds * 0.9999
        ]
        if not fitting:
            return schedule
        schedule = min(fitting, key=lambda each: each.seconds)


def _moves(schedule: Schedule) -> Iterator[Schedule]:
    gathers, reduces = schedule.gathers, schedule.reduces
    for index, gather in enumerate(gathers):
        low = max(gather.earliest, gather.slot - 4)
        for slot in range(low, min(gather.latest, gather.slot + 4) + 1):
            if slot != gather.slot:
                moved = [*gathers[:index], gather._replace(slot=slot), *gathers[index + 1 :]]
                yield replace(schedule, gathers=moved)
    for index, reduce in enumerate(reduces):
        for wait in range(reduce.last + 1, reduce.latest + 1):
            if wait != reduce.wait:
                delayed = [*reduces[:index], reduce._replace(wait=wait), *reduces[index + 1 :]]
                yield replace(schedule, reduces=delayed)
