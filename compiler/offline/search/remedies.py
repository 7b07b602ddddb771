"""Finds changes that make a job fit. Each one is planned before it is offered."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.job import AUTO, POLICIES, Job
from fsdpc.compiler.offline.planning.outcome import Outcome
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.search.answer import Flags, changes, fits
from fsdpc.compiler.offline.search.sizes import smallest_cluster

Kind = Callable[[Job], Iterator[Job]]  # of change, from its least step to its largest


@dataclass(frozen=True)
class Remedy:
    changes: Flags
    job: Job
    outcome: Outcome


def remedies(planner: Planner, job: Job) -> list[Remedy]:
    """The least change of each kind that is enough, from the fewest GPU-hours to the most.

    More ranks are asked for only as far as the job's own settings cannot make up for them.
    """
    search = _Search(planner, job)
    node = planner.hardware.device.links.node
    splits: tuple[Kind, ...] = (
        _more_expert_parallel,
        functools.partial(_more_tensor_parallel, node=node),
    )
    if found := search.by_settings(job):
        found += search.each_alone(job, *splits, _twice_the_ranks)
    else:
        lean = search.leanest(job)
        for kind in (*splits, _offload):
            found += search.each_alone(job, kind) or search.each_alone(lean, kind)
        found += search.by_ranks(job)
        split = functools.reduce(search.furthest, splits, lean)
        found = found or search.by_ranks(split) or search.each_alone(split, _shorter_rows)
    offered = (Remedy(changes(job, each), each, planner.plan(each)[0]) for each in found)
    return sorted(offered, key=lambda each: -each.outcome.tokens_per_second_per_rank)


class _Search:
    def __init__(self, planner: Planner, job: Job) -> None:
        self.planner = planner
        regroup = _more_replicas if planner.padded(job) else _fewer_replicas
        self.settings: tuple[Kind, ...] = (
            _more_checkpointing,
            _planned_checkpointing,
            _smaller_batches,
            regroup,
        )

    def each_alone(self, start: Job, *kinds: Kind) -> list[Job]:
        firsts = (next((j for j in kind(start) if fits(self.planner, j)), None) for kind in kinds)
        return [each for each in firsts if each]

    def furthest(self, start: Job, kind: Kind) -> Job:
        steps = () if kind is _more_replicas else kind(start)
        return [start, *filter(self.planner.allows, steps)][-1]

    def by_settings(self, start: Job) -> list[Job]:
        """If no kind is enough alone, each is taken as far as it goes, and the next is added."""
        if found := self.each_alone(start, *self.settings):
            return found
        start = self._lean_policy(start)
        for kind in self.settings[2:]:
            if found := self.each_alone(start, kind):
                return found
            start = self.furthest(start, kind)
        return []

    def leanest(self, start: Job) -> Job:
        if self.planner.source.is_spent:
            return start
        return self._lean_policy(functools.reduce(self.furthest, self.settings[2:], start))

    def _lean_policy(self, start: Job) -> Job:
        """The planner's, unless it can free nothing of some layer."""
        with contextlib.suppress(PlanError):
            rehearsal = self.planner.rehearsal(planned := replace(start, checkpointing=AUTO))
            freeing = {site.label for site in rehearsal.trace.sites if any(site.levels.frees)}
            if freeing.issuperset(rehearsal.layers):
                return planned
            self.planner.rehearsal(full := replace(start, checkpointing=POLICIES[-1]))
            return full
        return start

    def by_ranks(self, start: Job) -> list[Job]:
        """The smallest cluster that any settings fit, with the fastest of the least changes."""
        try:
            answer = smallest_cluster(self.planner, self.leanest(start), start.world_size)
        except PlanError:
            return []
        lean, outcome = answer.candidates[0]
        if not outcome.fits:
            return []
        if fits(self.planner, larger := replace(start, world_size=lean.world_size)):
            return [larger]
        found = self.by_settings(larger) or [lean]
        return [max(found, key=lambda each: self.planner.plan(each)[0].tokens_per_second)]


def _more_checkpointing(job: Job) -> Iterator[Job]:
    """A checkpoint may also free what the planner cannot, as in a layer that is not compiled."""
    start = -1 if job.checkpointing == AUTO else POLICIES.index(job.checkpointing) + 1
    for policy in POLICIES[start:]:
        yield replace(job, checkpointing=policy)


def _planned_checkpointing(job: Job) -> Iterator[Job]:
    if job.checkpointing != AUTO:
        yield replace(job, checkpointing=AUTO)


def _smaller_batches(job: Job) -> Iterator[Job]:
    """More microbatches keep the step's tokens, where the batch divides."""
    for batch in _halves(job.batch):
        count = (
            job.microbatches * job.batch // batch if job.batch % batch == 0 else job.microbatches
        )
        yield replace(job, batch=batch, microbatches=count)


def _fewer_replicas(job: Job) -> Iterator[Job]:
    for replicas in _halves(job.replicas):
        yield replace(job, replicas=replicas)


def _more_replicas(job: Job) -> Iterator[Job]:
    """Smaller shard groups need less padding."""
    while job.span % 2 == 0:
        yield (job := replace(job, replicas=2 * job.replicas))


def _more_expert_parallel(job: Job) -> Iterator[Job]:
    while 2 * job.expert_parallel <= job.span:
        size = max(2 * job.expert_parallel, job.tensor_parallel)
        yield (job := replace(job, expert_parallel=size))


def _more_tensor_parallel(job: Job, node: int) -> Iterator[Job]:
    """Within a node. Its ranks share a batch, so more microbatches keep the step's tokens."""
    while (size := 2 * job.tensor_parallel) <= node:
        experts = max(job.expert_parallel, size) if job.expert_parallel > 1 else 1
        job = replace(job, tensor_parallel=size, expert_parallel=experts)
        yield (job := replace(job, microbatches=2 * job.microbatches))


def _twice_the_ranks(job: Job) -> Iterator[Job]:
    yield replace(job, world_size=2 * job.world_size)


def _offload(job: Job) -> Iterator[Job]:
    if not job.offload:
        yield replace(job, offload=True)


def _shorter_rows(job: Job) -> Iterator[Job]:
    for seq in _halves(job.seq or 1)[:3]:
        yield replace(job, seq=seq)


def _halves(number: int) -> list[int]:
    return [number >> shift for shift in range(1, number.bit_length())]
