"""Takes an imported step through the passes. It needs no model, device or process group."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import leave_off
from fsdpc.passes.pipeline import PIPELINE, Pass, run_passes
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.passes.transforms.bucket import Bucket
from fsdpc.passes.transforms.defer_products import DeferProducts

# The share of a budget that is left for errors of the forecast.
MARGIN = 0.03
# The most microbatches in a group. Each has a thread, and planning takes longer with each.
MOST_JAMMED = 16
_LEAST_GAIN = 1.03  # a jammed loop must be this much faster, since it also costs the host more

Stage = tuple[str, str]  # "import" or a pass's name, and the module's text after it


class Price(NamedTuple):
    """What a plan costs in seconds, with the compute that its collectives take away."""

    forecast: Forecast
    lost_seconds_per_byte: float  # on the wire
    group: int
    hosting_seconds: float
    host_bytes: int

    @classmethod
    def of(cls, step: Step) -> Price:
        costs = Costs.of(step)
        lost = costs.lost_seconds_per_byte / max(costs.ranks - 1, 1)
        return cls(
            Forecast.of(step), lost, step.group, costs.hosting_seconds, costs.host_bytes(step)
        )

    def at(self, count: int) -> float:
        lost = self.lost_seconds_per_byte * evaluate(self.forecast.wire, M=count)
        return evaluate(self.forecast.seconds, M=count) + lost + self.hosting_seconds

    def may_gain_by_jamming(self, count: int) -> bool:
        least = evaluate(self.forecast.compute_seconds, M=count)
        return count > 1 and _LEAST_GAIN * least < self.at(count)

    def beats(self, plain: Price, count: int) -> bool:
        return self.group > 1 and _LEAST_GAIN * self.at(count) < plain.at(count)


@dataclass(frozen=True)
class Lowering:
    """An importer and its passes. Passes are pure, so a rerun can show the stages."""

    imported: Callable[[], Step]
    passes: Sequence[Pass] = PIPELINE

    def run(self, stages: list[Stage] | None = None) -> Step:
        """Runs the passes. `stages` gets the module's text after each pass that succeeds."""
        step = self.imported()
        if stages is None:
            return run_passes(step, self.passes)
        stages[:] = [("import", step.text(locations=True))]
        return run_passes(
            step, self.passes, lambda name, step: stages.append((name, step.text(locations=True)))
        )

    def stages(self) -> list[Stage]:
        self.run(stages := list[Stage]())
        return stages

    def within_budget(self, stages: list[Stage] | None = None) -> tuple[Lowering, Step]:
        """The lowering that met the budget, and its step. Raises MemoryBudgetError, unless the
        budget is automatic: then the leanest step may exceed it.
        """
        with contextlib.suppress(MemoryBudgetError):
            step = self.run(stages)
            if Forecast.of(step).peak <= Costs.of(step).budget:
                return self, step
        step = (plain := self.plain()).run(stages)
        if len(plain.passes) < len(self.passes) and step.update is not None:
            leave_off(step, "deferred products", "the budget has no room for their operands")
        return plain, step

    def plain(self) -> Lowering:
        """With no bucket resizing and no deferred products. Without them, the least budget does
        not depend on the measured link.
        """
        passes = [Bucket(resize=False) if isinstance(p, Bucket) else p for p in self.passes]
        return Lowering(self.imported, [p for p in passes if not isinstance(p, DeferProducts)])
