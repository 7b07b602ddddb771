"""Sums gradients over the replicas of a two-dimensional mesh."""

from dataclasses import dataclass

from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.ir.costs import Forecast
from fsdpc.passes.ir.dialect import REDUCING, WaitOp, settings_of
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class InsertAllReduces:
    """Needs the reductions' waits in their places. Afterwards each replicated bucket is
    all-reduced once per step, after its last reduce-scatter, and awaited at the step's end.

        wait(reduce_scatter(%s))    =>    wait(reduce_scatter(%s)); %p = all_reduce(%s)
        backward(..)                      backward(..); wait(%p)
    """

    needs = ("insert-reduce-scatters", "overlap-reductions")

    def __call__(self, step: Step) -> None:
        ops, last = step.segments()[-1], dict[Value, Op]()
        for op in step.find(WaitOp, ops):
            settings = settings_of(shard := step.shard_behind(op.operands[0]))
            if op.operands[0].type == REDUCING and settings.replicas > 1 and settings.all_reduce:
                last[shard] = op
        count = len(step.segments())
        before = simulate(step, count) if last and Forecast.is_on(step) else None
        starts = [step.create("fsdp.all_reduce", [s], REDUCING, like=op) for s, op in last.items()]
        step.insert_after({op: [start] for op, start in zip(last.values(), starts, strict=True)})
        ops += [step.create("fsdp.wait", start.results, like=start) for start in starts]
        step.commit()
        if before is not None:
            after = simulate(step, count)
            added = (after.seconds - before.seconds, after.wire_bytes - before.wire_bytes)
            Forecast.of(step).plus(*added).store(step)
