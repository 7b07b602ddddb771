"""Finds the fastest way to take a global batch on a cluster.

Each layout may cost a trace, so the search climbs: it moves along one flag for as long as that
gains, then along the next, until no flag gains. The winner has beaten all of its neighbours.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import replace

from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.job import MOST_TOKENS, Job
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.search.answer import (
    LAYOUT,
    Answer,
    Candidate,
    candidate,
    changed,
    divisors,
)

_AXES = ("replicas", "expert_parallel", "tensor_parallel", "batch")


def best_layout(planner: Planner, job: Job, given: Collection[str]) -> Answer:
    """The fields that are `given` stay as `job` has them."""
    layouts, node = _layouts(planner, job, given), planner.hardware.device.links.node
    scores, planned = dict[Job, tuple[bool, float]](), list[Candidate]()

    def score(layout: Job) -> tuple[bool, float]:
        """Among layouts that do not fit, less memory is a gain."""
        if layout not in scores:
            try:
                scores[layout] = _score(planner, layout, planned)
            except PlanError:  # the model does not take this size
                if planner.source.is_spent:
                    raise
                scores[layout] = True, math.inf
        return scores[layout]

    def line(start: Job, axis: str) -> list[Job]:
        plain = replace(start, offload=False)
        found = (each for each in layouts if _moved(each, axis, start) == plain)
        return [replace(each, offload=start.offload) for each in found]

    def following(start: Job, axis: str) -> list[Job]:
        return (jobs := line(start, axis))[jobs.index(start) + 1 :][:1]

    def along(best: Job, axis: str) -> Job:
        jobs = line(best, axis)
        # Replicas may gain nothing until a shard group stays in its node.
        far = [each for each in jobs if axis == "replicas" and each.span == node]
        at = jobs.index(best)
        better = min([best, *jobs[max(at - 1, 0) : at + 2], *far], key=score)
        return best if better == best else along(better, axis)

    def climb(start: Job) -> Job:
        best = functools.reduce(along, _AXES, start)
        return best if best == start else climb(best)

    def detours(start: Job) -> list[Job]:
        """A change that loses by itself may free the memory for a larger batch."""
        found = [replace(start, offload=job.offload or not start.offload)]
        if any(score(each)[0] for each in following(start, "batch")):
            found += following(start, "tensor_parallel") + following(start, "expert_parallel")
            return [along(each, "batch") for each in found]
        return found

    best = climb(replace(layouts[0], offload=job.offload))
    while (better := min([best, *detours(best)], key=score)) != best:
        best = climb(better)
    ranked = sorted(planned, key=lambda each: (each.job != best, scores[each.job]))
    return Answer(ranked if not score(best)[0] else [candidate(planner, best)], LAYOUT)


def _moved(layout: Job, axis: str, to: Job) -> Job:
    return replace(layout, **{axis: getattr(to, axis)})


def _score(planner: Planner, layout: Job, planned: list[Candidate]) -> tuple[bool, float]:
    if planner.least_state(layout) > planner.limit(layout):
        return True, math.inf
    if planner.may_fit(layout) and (found := candidate(planner, layout)).outcome.fits:
        planned.append(found)
        return False, found.outcome.step_seconds
    return True, planner.least_peak(layout)


def _layouts(planner: Planner, job: Job, given: Collection[str]) -> list[Job]:
    """All that can be arranged, without offload, from the plainest on."""
    assert job.global_batch
    size, node = job.world_size, planner.hardware.device.links.node
    values = {
        "replicas": [
            n for n in divisors(size) if (size // n) % node == 0 or node % (size // n) == 0
        ],
        "expert_parallel": divisors(size),
        "tensor_parallel": divisors(math.gcd(size, node)),
        "batch": [n for n in divisors(job.global_batch) if n * (job.seq or 1) <= MOST_TOKENS],
    }
    values["replicas"] = sorted({1, *values["replicas"]})
    values |= {axis: [getattr(job, axis)] for axis in _AXES if axis in given}
    planner.plans(job)  # so that a model that cannot be traced gets its own error
    for axis in ("expert_parallel", "tensor_parallel"):
        alone = (changed(Job(n), **{axis: n}) for n in values[axis])
        values[axis] = [each.world_size for each in alone if planner.allows(each)]
    jobs = (
        changed(job, offload=False, **dict(zip(values, each, strict=True)))
        for each in itertools.product(*values.values())
    )
    if not (found := [each for each in jobs if not each.fault]):
        raise PlanError(f"No layout suits these flags. {job.fault}")
    return found
