"""Makes every scheduling decision, and writes it on the ops for the later passes to carry out."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fsdpc.passes.costs import Costs, Sizes
from fsdpc.passes.forecast import MemoryBudgetError, decisions, forecast, parts_of_peak
from fsdpc.passes.mlir import InvalidIR, Op, Step, Value
from fsdpc.passes.planner.place import overlapped
from fsdpc.passes.planner.problem import Bucket, Problem, Schedule, Site
from fsdpc.passes.planner.search import search


@dataclass(frozen=True)
class Plan:
    """Needs each site to have its own gathers and reductions. Afterwards the module has a
    forecast, and the collectives say what is to become of them:

        all_gather      {keep}   or  {ahead = 2, urgent}
        reduce_scatter  {sink}   or  {behind = 1}
    """

    def __call__(self, step: Step) -> None:
        costs = Costs.of(step)
        problem, shards, scratch = problem_of(step, costs)
        leanest = problem.blocking([])
        budget = int(costs.budget * (1 - costs.margin))
        # Measurements differ a little between steps, so a budget that we named stays good.
        if costs.goal == "bytes" and leanest.peak > costs.budget * (1 - costs.margin / 2):
            least = math.ceil(leanest.peak / (1 - costs.margin))
            raise MemoryBudgetError(costs.budget, least, parts_of_peak(leanest, costs, scratch))
        if costs.goal == "min":
            budget = min(budget, overlapped(problem).peak)
        # The margin in an automatic budget is ours, so it is no reason to refuse a job.
        budget = max(budget, leanest.peak)
        schedule = search(problem, budget)
        _annotate(step, schedule, shards)
        shown = budget if costs.goal == "min" else max(budget, costs.budget)
        forecast(schedule, costs, shown, scratch).store(step)
        for shard, (decision, reason) in zip(shards, decisions(schedule, budget), strict=True):
            assert shard.op is not None
            shard.op.set(decision=decision, reason=reason)


def _shard_behind(whole: Value) -> Value:
    gather = whole.op and whole.op.name == "fsdp.wait" and whole.op.operands[0].op
    if not gather or gather.name != "fsdp.all_gather":
        raise InvalidIR(
            "plan must run after insert-all-gathers, and before the passes that move them"
        )
    return gather.operands[0]


def problem_of(step: Step, costs: Costs) -> tuple[Problem, list[Value], int]:
    """Also the shard of each bucket, and the bytes that collectives need as scratch."""
    numbers: dict[Value, int] = {}
    sites = []
    for op in step.body:
        if op.is_site:
            reads, writes = (
                tuple(numbers.setdefault(shard, len(numbers)) for shard in shards)
                for shards in (map(_shard_behind, op.reads), op.writes)
            )
            peak, live = (round(costs.at_site(op, name)) for name in ("peak", "live"))
            seconds = costs.at_site(op, "seconds")
            sites.append(Site(seconds, peak, live, reads, writes, op.name == "fsdp.loss"))
    written = {bucket for site in sites for bucket in site.writes}
    sizes = [Sizes.of(shard, costs.ranks) for shard in numbers]
    buckets = [
        Bucket(
            size.whole,
            size.gradient,
            size.accumulated,
            size.shard_gradient if index in written and not costs.gradients else 0,
            costs.gather_seconds(size.whole),
            costs.reduce_seconds(size.accumulated),
        )
        for index, size in enumerate(sizes)
    ]
    scratch = int(costs.gather_scratch * max((size.whole for size in sizes), default=0))
    if costs.sync:
        scratch += int(
            costs.reduce_scratch * max((sizes[i].accumulated for i in written), default=0)
        )
    lasting = costs.shards + costs.gradients + costs.optimizer + costs.other
    waiting = costs.other_calls * max((site.live for site in sites if site.is_loss), default=0)
    floor = 0
    if written and costs.sync:
        floor = lasting + sum(bucket.shard_gradient for bucket in buckets)
        floor += costs.optimizer_step + sites[-1].live
    problem = Problem(
        buckets,
        sites,
        costs.ranks,
        costs.microbatches,
        lasting + waiting + scratch,
        floor,
        costs.sync,
        costs.holding,
        len(step.segments()),
    )
    return problem, list(numbers), scratch


def _annotate(step: Step, schedule: Schedule, shards: list[Value]) -> None:
    gathers = {(shards[each.bucket], each.first): each for each in schedule.gathers}
    reduces = {(shards[each.bucket], each.last + 1): each for each in schedule.reduces}
    gap = 0
    op: Op
    for op in step.ops():
        gap += op.is_site
        if op.name == "fsdp.all_gather":
            if gather := gathers.get((op.operands[0], gap)):
                op.set(ahead=gap - gather.slot // 2 or None, urgent=gather.slot % 2 == 0 or None)
            else:
                op.set(keep=True)
        elif op.name == "fsdp.reduce_scatter":
            if reduce := reduces.get((op.operands[0], gap)):
                op.set(behind=reduce.wait - gap or None)
            else:
                op.set(sink=True)
