"""Carries out the settings under which a reshard does not free everything."""

from dataclasses import dataclass

from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.dialect import AllGatherOp, BackwardOp, LossOp, ReshardOp, WaitOp, settings_of
from fsdpc.passes.ir.op import Value
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class ApplyReshardSettings:
    """Needs gathers and reshards in their places. It reads four attributes of the weights:

    reshard_to = k  the reshard after forward keeps a k-th, and backward gathers among k ranks
    retain          the step's last reshard leaves the weights unsharded
    retained        they are unsharded already, so the step's first gather sends nothing, nor
                    does any other in a step with no backward
    resident        they stay unsharded from step to step, so no gather sends anything

        reshard(%w); loss; gather(%s)  =>  reshard(%w) {ranks = 2}; loss; gather(%s) {ranks = 2}
    """

    needs = ("place-reshards", "prefetch")

    def __call__(self, step: Step) -> None:
        costs, segments = Costs.of(step), step.segments()
        first: dict[Value, AllGatherOp] = {}
        last: dict[Value, ReshardOp] = {}
        saved_once = saved_each = 0
        only_reads = len(segments) == 1 and not step.find(BackwardOp)
        for ops in segments:
            in_forward, freed = True, dict[Value, ReshardOp]()
            # A gather that is awaited here serves this microbatch.
            awaited = {op.start for op in step.find(WaitOp, ops)}
            for op in ops:
                in_forward &= not isinstance(op, LossOp)
                if isinstance(op, ReshardOp):
                    last[shard := step.shard_behind(op.operands[0])] = op
                    if in_forward:
                        freed[shard] = op
                elif isinstance(op, AllGatherOp):
                    if settings_of(op.shard).resident:
                        op.retained = True
                        continue
                    is_later = first.setdefault(op.shard, op) is not op
                    if is_later and settings_of(op.shard).retained and only_reads:
                        op.retained = True
                        saved_each += costs.gather(costs.sizes(op.shard)).wire
                        continue
                    ranks, reshard = settings_of(op.shard).reshard_to, freed.pop(op.shard, None)
                    if ranks and reshard is not None and op in awaited:
                        reshard.ranks = op.ranks = ranks
                        if ops is step.body:
                            size = costs.sizes(op.shard)
                            saved_each += costs.gather(size).wire - costs.gather(size, ranks).wire
        for shard, gather in first.items():
            if settings_of(shard).retained and (len(segments) > 1 or costs.microbatches == 1):
                gather.retained = True
                saved_once += costs.gather(costs.sizes(shard)).wire
            if settings_of(shard).retain and shard in last:
                last[shard].retain = True
        if (saved_once or saved_each) and Forecast.is_on(step):
            Forecast.of(step).plus(wire=-saved_once, wire_each=-saved_each).store(step)
