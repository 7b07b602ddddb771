"""Makes every decision but the buckets, and writes it on the ops for later passes to carry out."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import islice

from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.dialect import (
    AllGatherOp,
    ForwardOp,
    ProductsOp,
    ReduceScatterOp,
    SiteOp,
    weights_of,
)
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.op import Value
from fsdpc.passes.ir.step import Step
from fsdpc.passes.planner.forecast import (
    MemoryBudgetError,
    decisions,
    forecast,
    parts_of_peak,
    reason_for,
)
from fsdpc.passes.planner.hosting import placements
from fsdpc.passes.planner.lean import TIE
from fsdpc.passes.planner.problem import Problem, Schedule
from fsdpc.passes.planner.reader import problem_of
from fsdpc.passes.planner.rounding import round_gathers
from fsdpc.passes.planner.tradeoff import estimate, leanest_schedule, trade


@dataclass(frozen=True)
class Plan:
    """Needs each site to have its own gathers and reductions. Afterwards the module has a
    forecast, and the ops say what is to become of them:

        weight          {resident}  or  {rounded}
        forward         {level = 2}  or  {level = 3, offload}
        all_gather      {keep}   or  {ahead = 2, urgent}
        reduce_scatter  {sink}   or  {behind = 1}
    """

    needs = ("peel", "insert-all-gathers", "insert-reduce-scatters")

    def __call__(self, step: Step) -> None:
        if Forecast.is_on(step):
            message = "the module has a plan already. Run plan on the dump of an earlier pass."
            raise InvalidIR(message, "precondition", step.location)
        costs = Costs.of(step)
        budget = int(costs.budget * (1 - costs.margin))
        if (hosted := _with_hosted_state(step, costs, budget)) != costs:
            (costs := hosted).store(step)
        problem, shards = problem_of(step, costs)
        leanest = leanest_schedule(problem)
        # Measurements differ a little between steps, so a budget that we named stays good.
        if costs.goal == "bytes" and leanest.peak > costs.budget * (1 - costs.margin / 2):
            least = math.ceil(leanest.peak / (1 - costs.margin))
            rows = (_most_rows(step, costs, budget), costs.rows)
            inputs = sum(costs.at_size(op.input_bytes) for op in step.find(ForwardOp, step.body))
            host = round(costs.movable + inputs), costs.host_budget
            raise MemoryBudgetError(costs.budget, least, parts_of_peak(leanest, costs), rows, host)
        # The margin in an automatic budget is ours, so it is no reason to refuse a job.
        budget = leanest.peak if costs.goal == "min" else max(budget, leanest.peak)
        schedule = trade(problem, budget, costs.spare)
        schedule, rounded, notes = round_gathers(problem, schedule, shards, costs, budget)
        for weight in rounded:
            weight.rounded = True
        _annotate(step, schedule, shards)
        shown = budget if costs.goal == "min" else max(budget, costs.budget)
        forecast(schedule, costs, shown, step.group).store(step)
        deferred = {shard for op in step.find(ProductsOp) for shard in op.writes}
        for shard, (decision, reason) in zip(shards, decisions(schedule, budget), strict=True):
            assert shard.op is not None
            if shard in deferred:
                decision += ", gradient deferred"
                reason = f"{reason}; it hides the last reductions".removeprefix("; ")
            also, why = notes.get(shard, ("", ""))
            shard.op.set(decision=decision + also, reason="; ".join(filter(None, (reason, why))))


def _with_hosted_state(step: Step, costs: Costs, budget: int) -> Costs:
    """The fastest that fits, or else the leanest. The pass `jam` may have chosen already."""

    def build(costs: Costs) -> Problem:
        return problem_of(step, costs)[0]

    def cost(costs: Costs, problem: Problem) -> float:
        return estimate(problem, budget, costs.spare) + costs.hosting_seconds

    if not costs.most_hosted:
        return costs
    if not (found := list(islice(placements(costs, build, budget), 1 if step.group > 1 else 2))):
        tried = costs, replace(costs, host_state=costs.most_hosted)
        return min(tried, key=lambda each: leanest_schedule(build(each)).peak)
    return found[len(found) > 1 and TIE * cost(*found[1]) < cost(*found[0])][0]


def _most_rows(step: Step, costs: Costs, budget: int) -> int:
    def overflows(rows: int) -> bool:
        smaller = replace(costs, elements=max(costs.elements * rows // costs.rows, 1))
        return leanest_schedule(problem_of(step, smaller)[0]).peak > budget

    return bisect_left(range(1, costs.rows), True, key=overflows)


def _annotate(step: Step, schedule: Schedule, shards: list[Value]) -> None:
    problem = schedule.problem
    for shard, bucket in zip(shards, problem.buckets, strict=True):
        for weight in weights_of(shard) if bucket.is_resident else ():
            weight.resident = True
    levels = problem.levels or [0] * problem.period
    for ops in step.segments():
        sites = step.find(SiteOp, ops)
        for forward, site, level in zip(sites, problem.microbatch, levels, strict=True):
            if len(site.levels) > 1:
                offloads = bool(site.levels[level].reloads)
                forward.set(level=level - offloads or None, offload=offloads or None)
                if forward.attrs.get("frees"):
                    forward.set(reason=reason_for(level, site))
    slots = {(shards[each.bucket], each.first): slot for each, slot in schedule.placed_gathers}
    waits = {(shards[each.bucket], each.last + 1): wait for each, wait in schedule.placed_reduces}
    gap = 0
    for op in step.ops():
        gap += isinstance(op, SiteOp)
        if isinstance(op, AllGatherOp):
            if (slot := slots.get((op.shard, gap))) is None:
                op.keep = True
            else:
                op.set(ahead=gap - slot // 2 or None, urgent=slot % 2 == 0 or None)
        elif isinstance(op, ReduceScatterOp):
            if (wait := waits.get((op.shard, gap))) is None:
                op.sink = True
            else:
                op.set(behind=wait - gap or None)
