"""Starts gathers early, in forward and in backward, so that they overlap compute."""

from dataclasses import dataclass

from fsdpc.passes.ir.gaps import Gaps
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class Prefetch:
    """Moves each gather up by `ahead` sites, into the previous microbatch if need be. An `urgent`
    one takes the link before the reductions that start at the same place.

        forward(%a)                                 %p = all_gather(%s)
        %p = all_gather(%s) {ahead = 1}      =>     forward(%a)
        forward(wait(%p))                           forward(wait(%p))
    """

    needs = ("hoist-gathers",)

    def __call__(self, step: Step) -> None:
        gaps = Gaps(step)
        pairs = [(gather, wait) for gather, wait in step.gathers() if gaps.can_move(gather)]
        for gather, _ in pairs:
            gaps.move(gather, max(gaps.gap_of(gather) - gather.ahead, 0))
            gather.set(ahead=None)
        gaps.commit([wait for _, wait in pairs])
