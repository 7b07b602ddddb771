"""Sums gradients over the replicas of a two-dimensional mesh."""

from __future__ import annotations

from dataclasses import dataclass

from fsdpc.passes.costs import Costs, Sizes, evaluate, setting
from fsdpc.passes.forecast import Forecast
from fsdpc.passes.mlir import REDUCING, Op, Step, Value


@dataclass(frozen=True)
class InsertAllReduces:
    """Needs the reductions' waits in their places. Afterwards each replicated bucket is
    all-reduced once per step, after its last reduce-scatter, and awaited at the step's end.

        wait(reduce_scatter(%s))    =>    wait(reduce_scatter(%s)); %p = all_reduce(%s)
        backward(..)                      backward(..); wait(%p)
    """

    def __call__(self, step: Step) -> None:
        ops, last = step.segments()[-1], dict[Value, Op]()
        for op in ops:
            if op.name == "fsdp.wait" and op.operands[0].type == REDUCING:
                shard = step.shard_behind(op.operands[0])
                if setting(shard, "replicas", 1) > 1 and setting(shard, "all_reduce", True):
                    last[shard] = op
        starts = {
            wait: step.create("fsdp.all_reduce", [shard], REDUCING, like=wait)
            for shard, wait in last.items()
        }
        ops[:] = [each for op in ops for each in (op, starts.get(op)) if each is not None]
        ops += [step.create("fsdp.wait", start.results, like=start) for start in starts.values()]
        step.commit()
        if last and step.get("fsdp.forecast"):
            _add_to_forecast(step, list(last))


def _add_to_forecast(step: Step, shards: list[Value]) -> None:
    """They have a link of their own, and the last microbatch's backward to hide behind."""
    costs, seconds, wire = Costs.of(step), [], 0
    for shard in shards:
        size = Sizes.of(shard, costs.ranks)
        seconds.append(costs.all_reduce_latency + size.sent * costs.all_reduce_seconds_per_byte)
        wire += 2 * (setting(shard, "replicas") - 1) * size.accumulated
    backward = [op for op in step.body if op.name == "fsdp.backward"]
    cover = sum(evaluate(op.attrs.get("seconds", 0), N=costs.elements) for op in backward[1:])
    Forecast.of(step).plus(max(seconds[-1], sum(seconds) - cover), wire).store(step)
