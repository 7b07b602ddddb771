"""Gives every site unsharded weights."""

from dataclasses import dataclass

from fsdpc.passes.ir.dialect import GATHERING, SHARD, WHOLE, SiteOp
from fsdpc.passes.ir.op import Op
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class InsertAllGathers:
    """Afterwards no site reads a shard. A backward that reads nothing gathers nothing.

    "fsdp.forward"(%s)    =>    %p = "fsdp.all_gather"(%s)
                                %w = "fsdp.wait"(%p)
                                "fsdp.forward"(%w)
    """

    needs = ("bucket",)

    def __call__(self, step: Step) -> None:
        for ops in step.segments():
            result: list[Op] = []
            for op in ops:
                gathers, waits = [], []
                for index, value in enumerate(op.reads if isinstance(op, SiteOp) else ()):
                    if value.type == SHARD:
                        gathers.append(step.create("fsdp.all_gather", [value], GATHERING, like=op))
                        waits.append(step.create("fsdp.wait", gathers[-1].results, WHOLE, like=op))
                        op.set_operand(index, waits[-1].result)
                result += [*gathers, *waits, op]
            ops[:] = result
        step.commit()
