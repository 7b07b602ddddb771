"""Decides when each collective starts and ends, given what is kept and held."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fsdpc.passes.planner.problem import Gather, Problem, Schedule

# An eager schedule stops at this many gathers ahead. More only delays the host's next launch.
_MOST_AHEAD = 8
# How many sites past its forecast end a reduction may fly, where that costs no memory.
_SLACK_SITES = 4
_POLICIES = ((False, False), (False, True), (True, False), (True, True))


def placements(
    blocking: Schedule, budget: int, policies: Sequence[tuple[bool, bool]] = _POLICIES
) -> Iterator[Schedule]:
    """What the policies of `place` give within the budget, without repeats."""
    seen = []
    for policy in policies:
        schedule = place(blocking, budget, *policy)
        if (places := (schedule.slots, schedule.waits)) not in seen and schedule.peak <= budget:
            yield schedule
        seen.append(places)


def place(blocking: Schedule, budget: int, eager: bool, favour_reductions: bool) -> Schedule:
    """Walks through the step with the link's queue, and spends free memory on overlap.

    A gather starts at the last gap that is early enough or, if `eager`, whenever the link would
    idle. When memory is short, `favour_reductions` lets them fly on rather than prefetch.
    """
    problem = blocking.problem
    sites, buckets, clock = problem.sites, problem.buckets, problem.clock
    free = [budget - used for used in blocking.memory] + [budget] * 2
    gathers, reduces, extra = blocking.gathers, blocking.reduces, blocking.flight_costs
    slots, waits = list(blocking.slots), list(blocking.waits)
    latest = _latest_starts(problem, gathers)
    ready: dict[int, list[int]] = {}  # the reductions that start in each gap
    queued = [0.0] * (len(sites) + 2)  # and their time on the link
    for index, reduce in enumerate(reduces):
        if buckets[reduce.bucket].sync:
            ready.setdefault(reduce.last + 1, []).append(index)
            queued[reduce.last + 1] += buckets[reduce.bucket].reduce_seconds
    in_flight: deque[tuple[int, float]] = deque()
    done = [0.0] * len(gathers)
    now = link = 0.0
    load = started = awaited = 0

    def reserve(slot: int, beside: int) -> bool:
        """Starts the next gather in `slot`, if it fits there beside that many bytes."""
        if slot < (end := slots[started]):
            size = buckets[gathers[started].bucket].size
            needed, room = size.unsharded + size.staged + size.gather_buffer, free[slot:end]
            if slot < gathers[started].earliest or min(min(room[:2]) - beside, *room) < needed:
                return False
            free[slot:end] = [each - needed for each in room]
            slots[started] = slot
        return True

    def send(index: int) -> None:
        nonlocal link
        link = done[index] = max(link, now) + buckets[gathers[index].bucket].gather_seconds

    def land(gap: int) -> None:
        """Awaits the reductions that are done, that are due, or whose memory is needed."""
        nonlocal now, load
        while in_flight and (
            in_flight[0][1] <= now
            or gap >= reduces[in_flight[0][0]].latest
            or load > min(free[2 * gap + 1], free[2 * gap + 2])
        ):
            index, end = in_flight.popleft()
            now, load, waits[index] = max(now, end), load - extra[index], gap

    for gap in range(len(sites) + 1):
        while started < len(gathers) and (gap in ready or in_flight):
            late = clock[gap] + max(link - now, 0) + queued[gap] > latest[started]
            if not (late and reserve(2 * gap, load)):
                break
            send(started)
            started += 1
        for index in ready.get(gap, ()):
            link = max(link, now) + buckets[reduces[index].bucket].reduce_seconds
            in_flight.append((index, link))
            load += extra[index]
        land(gap)
        if gap == len(sites):
            break
        backlog, first, seconds = max(link - now, 0), started, sites[gap].seconds
        while started < len(gathers):
            late = clock[gap] + max(backlog, seconds) + queued[gap + 1] > latest[started]
            idle = eager and backlog < 2 * seconds and started - awaited < _MOST_AHEAD
            # Where launches count, a run of them would hold up the next site's kernels.
            idle = idle and not (problem.launch_seconds and started > first)
            wanted = slots[started] <= 2 * gap + 1 or late or idle
            if not (wanted and reserve(2 * gap + 1, load if favour_reductions else 0)):
                break
            backlog += buckets[gathers[started].bucket].gather_seconds
            started += 1
        land(gap)
        for index in range(first, started):
            send(index)
        while awaited < len(gathers) and gathers[awaited].first == gap:
            now = max(now, done[awaited])
            awaited += 1
        now += seconds
    return periodic(replace(blocking, slots=slots, waits=waits))


def _latest_starts(problem: Problem, gathers: list[Gather]) -> list[float]:
    """When each gather must start if no site is to wait, reductions aside."""
    result, following = [], float("inf")
    for gather in reversed(gathers):
        following = min(following, problem.clock[gather.first])
        following -= problem.buckets[gather.bucket].gather_seconds
        result.append(following)
    return result[::-1]


def periodic(schedule: Schedule) -> Schedule:
    """The loop's body follows both the first microbatch and itself, so the same collectives must
    cross both boundaries. One that crosses only one is held back, which never adds memory.
    """
    if schedule.problem.copies == 1:
        return schedule
    period, slots, waits = schedule.problem.period, list(schedule.slots), list(schedule.waits)
    early = {
        (each.bucket, each.first): (index, head)
        for index, each in enumerate(schedule.gathers)
        if slots[index] < (head := 2 * (each.first // period) * period + 1)
    }
    late = {
        (each.bucket, each.last): (index, tail)
        for index, each in enumerate(schedule.reduces)
        if waits[index] > (tail := (each.last // period + 1) * period)
    }
    for crossing, places, copies in ((early, slots, (1, 2)), (late, waits, (0, 1))):
        for (bucket, site), (index, boundary) in crossing.items():
            if any((bucket, site % period + copy * period) not in crossing for copy in copies):
                places[index] = boundary
    return replace(schedule, slots=slots, waits=waits)


def loosen(schedule: Schedule) -> Schedule:
    """Real times vary, so memory below the peak is spent on waiting later for reductions."""
    free = [schedule.peak - used for used in schedule.memory]
    waits = list(schedule.waits)
    for _ in range(_SLACK_SITES):
        for index, extra in enumerate(schedule.flight_costs):
            slots = slice(2 * waits[index] + 1, 2 * waits[index] + 3)
            if waits[index] < schedule.reduces[index].latest and min(free[slots]) >= extra:
                free[slots] = [each - extra for each in free[slots]]
                waits[index] += 1
    return periodic(replace(schedule, waits=waits))


def overlapped(problem: Problem) -> Schedule:
    """The leanest schedule in which every collective has one layer's compute to hide behind."""
    sites, buckets = problem.sites, problem.buckets
    sizes = [sum(buckets[each].size.unsharded for each in {*s.reads, *s.writes}) for s in sites]
    # A norm is no cover. Sizes tell so without the noise of measured times.
    typical = sorted(sizes)[len(sizes) // 2] if sizes else 0
    covers = [size > 0 and size >= typical / 8 for size in sizes]
    blocking = problem.blocking([])
    slots, waits = [], []
    for gather in blocking.gathers:
        cover = next((i for i in range(gather.first - 1, -1, -1) if covers[i]), 0)
        slots.append(min(max(2 * cover + 1, gather.earliest | 1), gather.latest))
    for reduce in blocking.reduces:
        cover = next((i for i in range(reduce.last + 1, len(sites)) if covers[i]), len(sites))
        waits.append(min(cover + 1, reduce.latest))
    return periodic(replace(blocking, slots=slots, waits=waits))
