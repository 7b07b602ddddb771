"""The report's numbers for a step of any length, from a few simulated microbatches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fsdpc.passes.analysis.clock import Span
from fsdpc.passes.analysis.timeline import Timeline, simulate
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.ir.step import Step

MOST_DRAWN = 4  # the first, two trips round the loop, and the last
# The planner's figure is the one that `explain` prints, so it stands unless the ops disagree.
_AGREEMENT = 0.01


@dataclass(frozen=True)
class Figures:
    timeline: Timeline  # of the microbatches that are drawn
    totals: dict[str, float]  # as from `totals`, for all microbatches
    wire_bytes: float
    budget: int | None
    planned_seconds: float | None  # only where the planner's forecast is another

    @staticmethod
    def of(step: Step, microbatches: int) -> Figures:
        trips = -(-microbatches // step.group)
        timeline = simulate(step, min(trips, MOST_DRAWN) * step.group)
        sums, wire = totals(timeline.spans), timeline.wire_bytes
        if (more := trips - MOST_DRAWN) > 0:
            shorter = simulate(step, (MOST_DRAWN - 1) * step.group)
            less = totals(shorter.spans)
            sums |= {kind: total + more * (total - less[kind]) for kind, total in sums.items()}
            wire += more * (wire - shorter.wire_bytes)
        forecast = Forecast.of(step) if Forecast.is_on(step) else None
        planned = evaluate(forecast.seconds, M=microbatches) if forecast else None
        if planned is not None and abs(planned - sums["step"]) <= _AGREEMENT * planned:
            sums["wait"] = max(sums["wait"] + planned - sums["step"], 0.0)
            sums["step"], planned = planned, None
        # The planner raises an automatic budget that no plan meets, which the reader should see.
        budget = min(forecast.budget if forecast else Costs.budget, Costs.of(step).budget)
        return Figures(timeline, sums, wire, budget if budget < Costs.budget else None, planned)


def totals(spans: Sequence[Span]) -> dict[str, float]:
    """Seconds by kind, and as "step" the time until all has ended, less the optimizer's."""
    result = defaultdict[str, float](float)
    for span in spans:
        result[span.kind] += span.end - span.start
    end = max((span.end for span in spans if span.kind != "optimizer"), default=0.0)
    overlaps = (min(span.end, end) - span.start for span in spans if span.kind == "optimizer")
    result["step"] = end - sum(max(each, 0.0) for each in overlaps)
    return result


def shortened(spans: Sequence[Span]) -> list[Span]:
    """A measured step with as many microbatches as are drawn: the last follows the first few."""
    starts, in_forward = [], False
    for span in sorted(spans, key=lambda span: span.start):
        if span.kind in ("forward", "loss", "backward"):
            if span.kind == "forward" and not in_forward:
                starts.append(span.start)
            in_forward = span.kind == "forward"
    if len(starts) <= MOST_DRAWN:
        return list(spans)
    unit, resume = starts[MOST_DRAWN - 1], starts[-1]

    def moved(time: float) -> float:
        return min(time, unit) if time <= resume else unit + (time - resume)

    return [
        span._replace(start=moved(span.start), end=moved(span.end))
        for span in spans
        if span.start < unit or span.end > resume
    ]
