"""Drops a gather whose weights the plan keeps from their previous use."""

from dataclasses import dataclass

from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import refuse_reshards


@dataclass(frozen=True)
class KeepWeights:
    """Needs no reshards yet. Afterwards only a microbatch's first gather can still say `keep`.

    %w = wait(all_gather(%s));         forward(%w)          %w = wait(all_gather(%s))
    %v = wait(all_gather(%s) {keep});  backward(%v)    =>   forward(%w); backward(%w)
    """

    needs = ("plan",)

    def __call__(self, step: Step) -> None:
        refuse_reshards(step)
        replaced: dict[Value, Value] = {}
        for ops in step.segments():
            latest: dict[Value, Value] = {}
            dropped: set[Op] = set()
            for gather, wait in step.gathers(ops):
                if gather.keep and gather.shard in latest:
                    replaced[wait.result] = latest[gather.shard]
                    dropped |= {gather, wait}
                else:
                    latest[gather.shard] = wait.result
            step.remove(dropped)
        step.replace_uses(replaced)
        step.commit()
