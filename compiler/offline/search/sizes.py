"""Finds the largest microbatch, the longest rows and the smallest cluster that fit.

The leanest plan's peak guides each search. The answer and its neighbour are then planned in full.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.job import MOST_TOKENS, Job
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.search.answer import (
    Answer,
    as_flags,
    candidate,
    changed,
    divisors,
    fits,
)
from fsdpc.compiler.offline.workloads.images import TooShort

MOST_RANKS = 16384
_STEP, _FIRST_SEQ = 128, 4096  # tokens
_MOST_GROWTH = 16  # from one size that is tried to the next
_GUESSES = 6  # after so many, every other try halves what is left


def largest_batch(planner: Planner, job: Job) -> Answer:
    most = MOST_TOKENS // (job.seq or 1)
    sizes: Sequence[int] = range(1, most + 1)
    if job.global_batch:
        sizes = [each for each in divisors(job.global_batch // job.data_ranks) if each <= most]
    return _largest(planner, job, "batch", sizes, 1)


def longest_rows(planner: Planner, job: Job) -> Answer:
    sizes = range(_STEP, MOST_TOKENS // job.batch + 1, _STEP)
    if planner.source.images.number:
        try:
            planner.source.example(1, 1)
        except TooShort as error:
            sizes = sizes[bisect_left(sizes, error.needed) :]
    if not sizes:
        raise PlanError(f"--batch {job.batch} leaves no room for a row in {MOST_TOKENS:,} tokens.")
    return _largest(planner, job, "seq", sizes, _FIRST_SEQ)


def smallest_cluster(planner: Planner, job: Job, above: int = 0) -> Answer:
    """Of part of a node, in powers of two, or of whole nodes."""
    node = planner.hardware.device.links.node
    unit = job.replicas * math.lcm(job.tensor_parallel, job.expert_parallel)
    nodes = math.lcm(unit, node)
    parts = (unit << power for power in range(node.bit_length()) if unit << power < node)
    clusters = (replace(job, world_size=n) for n in (*parts, *range(nodes, MOST_RANKS + 1, nodes)))
    jobs = [each for each in clusters if each.world_size > above and not each.fault]
    if not jobs:
        raise PlanError(f"No cluster of up to {MOST_RANKS:,} ranks suits these flags. {job.fault}")

    def may_fit(cluster: Job) -> bool:
        return planner.may_fit(replace(cluster, budget=planner.allowed_peak(job)))

    # Padding may make a large cluster worse than a small one, so the search comes from below.
    low, high = 0, 0
    while not may_fit(jobs[high]):
        if high == len(jobs) - 1:
            return Answer([candidate(planner, jobs[-1])], ("world_size",))
        low, high = high + 1, min(2 * high + 1, len(jobs) - 1)
    first = bisect_left(jobs, True, low, high, key=may_fit)
    jobs.reverse()
    return _confirmed(planner, "world_size", jobs.__getitem__, len(jobs), len(jobs) - 1 - first)


def _largest(planner: Planner, job: Job, name: str, sizes: Sequence[int], start: int) -> Answer:
    def job_at(index: int) -> Job:
        return changed(job, **{name: sizes[index]})

    low, high = -1, len(sizes)  # the last that fits, and the first that does not
    index, peaks = min(bisect_left(sizes, start), high - 1), [(0, 0)]
    limit = planner.allowed_peak(job)
    while high - low > 1:
        try:
            peak = planner.least_peak(job_at(index))
        except PlanError:  # the model may refuse only this size, or the first too
            if index == 0 or planner.source.is_spent:
                raise
            planner.rehearsal(job_at(0))
            high, index = index, (low + index) // 2
            continue
        if planner.least_state(job_at(index)) > limit:  # no size can help
            return Answer([candidate(planner, job_at(index))], (name,))
        peaks.append((sizes[index], peak))
        low, high = (index, high) if peak <= limit else (low, index)
        index = bisect_right(sizes, _guess(*peaks[-2:], limit=limit)) - 1
        if high < len(sizes) and (index >= high or (len(peaks) > _GUESSES and len(peaks) % 2)):
            index = (low + high) // 2
        index = min(max(index, low + 1), high - 1)
    return _confirmed(planner, name, job_at, len(sizes), low)


def _guess(*peaks: tuple[int, int], limit: int) -> float:
    """The size at which a line through two sizes' peaks meets the limit."""
    (before, its), (size, peak) = peaks
    slope = (peak - its) / (size - before)
    if slope <= 0:  # the optimizer's step sets the peak
        return size * _MOST_GROWTH if peak <= limit else 0
    return min(size + (limit - peak) / slope, size * _MOST_GROWTH)


def _confirmed(
    planner: Planner, name: str, job_at: Callable[[int], Job], count: int, index: int
) -> Answer:
    """Each job needs more memory than the one before. That at `index` should be the last to fit."""
    while index >= 0 and not fits(planner, job_at(index)):
        index -= 1
    while index + 1 < count and fits(planner, job_at(index + 1)):
        index += 1
    found, note = [candidate(planner, job_at(max(index, 0)))], ""
    if 0 <= index < count - 1:
        neighbour = job_at(index + 1)
        try:
            found.append(candidate(planner, neighbour))
        except PlanError as error:
            note = f"{as_flags({name: getattr(neighbour, name)})} is refused: {error}"
    return Answer(found, (name, "microbatches") if found[0].job.global_batch else (name,), note)
