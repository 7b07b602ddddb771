"""Lets gradients add up locally, so that a later reduction sends them all at once."""

from dataclasses import dataclass

from fsdpc.passes.ir.dialect import ReduceScatterOp, WaitOp
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class SinkReduceScatters:
    """Afterwards no reduction says `sink`. The gradient accumulates in place, in the reduce
    dtype, until the next one: a tied weight's other use, or the last microbatch.

        for { backward(%s); reduce_scatter(%s) {sink} }         for { backward(%s) }
        backward(%s); reduce_scatter(%s)                  =>    backward(%s); reduce_scatter(%s)
    """

    needs = ("plan",)

    def __call__(self, step: Step) -> None:
        for ops in step.segments():
            sunk = {op for op in step.find(ReduceScatterOp, ops) if op.sink}
            step.remove({*sunk, *(op for op in step.find(WaitOp, ops) if op.start in sunk)})
        step.commit()
