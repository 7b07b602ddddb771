"""Moves a step's first gathers into the optimizer's step before it, where the link is idle."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import NamedTuple

from fsdpc.passes.analysis.timeline import Timeline, simulate
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.dialect import (
    AllGatherOp,
    Declaration,
    LossOp,
    WeightOp,
    settings_of,
    weights_of,
)
from fsdpc.passes.ir.formulas import show_seconds
from fsdpc.passes.ir.op import Op
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import leave_off

# The hosts then wait for each other twice more in a step, so a smaller gain is none.
_LEAST_SECONDS, _LEAST_SHARE = 1e-3, 0.005
_MOST_TRIALS = 8
_NEARLY = 0.95  # of the best gain; the fewest buckets that reach it are taken
_NO_GAIN = "they would gain under 1 ms, or under 0.5% of a step"


class _Trial(NamedTuple):
    buckets: int
    ops: list[Op]
    timeline: Timeline


@dataclass(frozen=True)
class GatherEarly:
    """Needs a finished schedule, and `optimizer_seconds` in the costs. It marks the first gathers
    `early` if that shortens the step and fits the budget. Where there is room, the forward's
    other gathers move up by as many places, so that the link has as much queued as before.

        all_gather(%a); all_gather(%b)            all_gather(%a) {early}
        forward(a)                          =>    all_gather(%b); all_gather(%c)
        all_gather(%c); forward(b)                forward(a); forward(b)
    """

    needs = ("apply-reshard-settings", "insert-all-reduces", "insert-recomputes")

    def __call__(self, step: Step) -> None:
        if step.update is not None and (reason := _gather_early(step, Costs.of(step))):
            leave_off(step, "early gathers", reason)


def _gather_early(step: Step, costs: Costs) -> str:
    """Returns why no gather is early, if none is."""
    if reason := _obstacle(step, costs):
        return reason
    if not (head := _head(step)):
        return "the first gather is rounded or another model's, or the script keeps its weights"
    before, least = _simulate(step), _overstatement(costs, head[0])
    least *= max(_LEAST_SECONDS, _LEAST_SHARE * (before.seconds + costs.optimizer_seconds))
    if sum(span.end - span.start for span in before.spans if span.kind == "wait") < least:
        return _NO_GAIN
    if not (trials := list(_trials(step, costs, head))):
        return "the budget has no room for them beside the optimizer's step"
    gains = [before.seconds - trial.timeline.seconds for trial in trials]
    if max(gains) < least:
        return _NO_GAIN
    chosen = next(index for index, gain in enumerate(gains) if gain >= _NEARLY * max(gains))
    (count, ops, after), gain = trials[chosen], gains[chosen]
    step.segments()[0][:] = ops
    for gather in head[:count]:
        gather.early = True
        _explain(gather, gain)
    step.commit()
    if Forecast.is_on(step):
        forecast = Forecast.of(step).plus(seconds=-gain)
        if after.peak_bytes > forecast.peak:
            parts = {name: size for name, size in after.peak.parts.items() if size}
            forecast = replace(forecast, peak=after.peak_bytes, parts=parts)
        forecast.store(step)
    return ""


def _obstacle(step: Step, costs: Costs) -> str:
    if costs.goal == "min":
        return "they take memory"
    if costs.holding:
        return "this call finds local gradients, so it does not follow an optimizer's step"
    if any(w.parts > 1 or w.offloaded_bytes is not None for w in step.find(WeightOp)):
        return "a gather of offloaded or partitioned weights needs more than the updated shard"
    if not costs.optimizer_seconds:
        return "the optimizer's step has not been timed"
    is_peeled = costs.microbatches == 1 or step.group > 1 or len(step.segments()) > 1
    is_placed = not any(op.early or op.ahead or op.keep for op in step.find(AllGatherOp))
    return "" if is_peeled and is_placed else "a pass that they need was left out"


def _head(step: Step) -> list[AllGatherOp]:
    """The first forward's gathers in their order, until one repeats, is rounded or is another
    model's. An early gather is exact.
    """
    forward = list(takewhile(lambda op: not isinstance(op, LossOp), step.segments()[0]))
    awaited, seen, head = {gather for gather, _ in step.gathers(forward)}, set[WeightOp](), []
    for op in step.find(AllGatherOp, forward):
        weights = weights_of(op.shard)
        if op.retained:
            continue
        is_other = settings_of(op.shard).model or any(weight.rounded for weight in weights)
        if op not in awaited or is_other or not seen.isdisjoint(weights):
            break
        seen.update(weights)
        head.append(op)
    return head


def _overstatement(costs: Costs, first: AllGatherOp) -> float:
    """Of a forecast gain. Where the cores that compute also move the bytes, it is smaller."""
    link = costs.link(settings_of(first.shard).link)
    free = link.gather_seconds_per_byte - link.lost_seconds_per_byte
    return link.gather_seconds_per_byte / free if free > 0 else float("inf")


def _simulate(step: Step) -> Timeline:
    """The gain is once in a step, so it is weighed against the fewest microbatches."""
    return simulate(step, max(len(step.segments()) - 1, step.group))


def _trials(step: Step, costs: Costs, head: list[AllGatherOp]) -> Iterator[_Trial]:
    """Those that fit, with ever more buckets, up to the first that outlasts the optimizer."""
    ends = list(accumulate(costs.gather(costs.sizes(op.shard)).seconds for op in head))
    most = min(bisect_left(ends, costs.optimizer_seconds) + 1, len(head))
    counts = {-(-most * part // _MOST_TRIALS) for part in range(1, _MOST_TRIALS + 1)} | {most - 1}
    limit = int(costs.budget * (1 - costs.margin))
    limit = min(limit, Forecast.of(step).budget) if Forecast.is_on(step) else limit
    ops = step.segments()[0]
    # Where the script has said when to prefetch, the other gathers stay in their places.
    may_move = not any(weight.forward_prefetch for weight in step.find(WeightOp))
    for count in sorted(counts - {0}):
        orders = [*[_moved_up(ops, head, count)] * may_move, ops]
        for trial in (_try(step, head, count, each) for each in orders):
            if trial.timeline.peak_bytes <= limit:
                yield trial
                break


def _moved_up(ops: list[Op], head: list[AllGatherOp], count: int) -> list[Op]:
    instead: dict[Op, list[AllGatherOp]] = {
        op: head[index + count if index else 0 : index + count + 1] for index, op in enumerate(head)
    }
    return [each for op in ops for each in instead.get(op, [op])]


def _try(step: Step, head: list[AllGatherOp], count: int, ops: list[Op]) -> _Trial:
    """Leaves the step as it was."""
    segment, ops = step.segments()[0], list(ops)
    original, segment[:] = list(segment), ops
    for gather in head[:count]:
        gather.early = True
    timeline = _simulate(step)
    for gather in head[:count]:
        gather.set(early=None)
    segment[:] = original
    return _Trial(count, ops, timeline)


def _explain(gather: AllGatherOp, gain: float) -> None:
    declared = gather.shard.op
    if isinstance(declared, Declaration) and declared.decision is not None:
        reason = f"early gathers save {show_seconds(gain)} in all"
        declared.set(
            decision=f"gather early, {declared.decision}",
            reason="; ".join(filter(None, (reason, declared.reason))),
        )
