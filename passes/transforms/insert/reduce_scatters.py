"""Sends every gradient to the ranks that own its shards."""

from dataclasses import dataclass

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import REDUCING, SiteOp, settings_of
from fsdpc.passes.ir.op import Op
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class InsertReduceScatters:
    """Afterwards each site's gradients are reduced at once, unless the step is under no_sync.

    "fsdp.backward"(.., %s)    =>    "fsdp.backward"(.., %s)
                                     %p = "fsdp.reduce_scatter"(%s)
                                     "fsdp.wait"(%p)
    """

    needs = ("bucket",)

    def __call__(self, step: Step) -> None:
        if not Costs.of(step).sync:
            return
        new: dict[Op, list[Op]] = {}
        for op in step.find(SiteOp):
            shards = [shard for shard in op.writes if settings_of(shard).sync]
            starts = [step.create("fsdp.reduce_scatter", [s], REDUCING, like=op) for s in shards]
            new[op] = starts + [step.create("fsdp.wait", each.results, like=op) for each in starts]
        step.insert_after(new)
        step.commit()
