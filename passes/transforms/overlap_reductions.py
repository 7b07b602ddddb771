"""Waits for reductions late, so that they overlap the next layers' backward."""

from dataclasses import dataclass

from fsdpc.passes.ir.dialect import ReduceScatterOp, WaitOp
from fsdpc.passes.ir.gaps import Gaps
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class OverlapReductions:
    """Moves each reduction's wait down by `behind` sites, into the next microbatch if need be.

    %p = reduce_scatter(%s) {behind = 1}        %p = reduce_scatter(%s)
    wait(%p)                              =>    backward(..)
    backward(..)                                wait(%p)
    """

    needs = ("sink-reduce-scatters", "prefetch")

    def __call__(self, step: Step) -> None:
        gaps, waits = Gaps(step), []
        end = gaps.period * len(gaps.segments)
        for wait in step.find(WaitOp):
            if isinstance(wait.start, ReduceScatterOp) and gaps.can_move(wait):
                gaps.move(wait, min(gaps.gap_of(wait) + wait.start.behind, end))
                wait.start.set(behind=None)
                waits.append(wait)
        gaps.commit(waits)
