"""Frees unsharded weights as early as their readers allow."""

from dataclasses import dataclass

from fsdpc.passes.ir.dialect import WHOLE, ReshardOp
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class PlaceReshards:
    """Afterwards each whole weight is resharded after its last use, or after the loop if it was
    gathered before the loop and is last used inside.

        "fsdp.forward"(%w)    =>    "fsdp.forward"(%w)
                                    "fsdp.reshard"(%w)
    """

    needs = ("insert-all-gathers", "hoist-gathers")

    def __call__(self, step: Step) -> None:
        last: dict[Value, Op] = {}
        inside = {*step.carried, *(value for op in step.body for value in op.results)}
        body = {*step.body, step.repeat}
        for op in (*step.before, *step.body, step.repeat, step.loop, *step.after):
            for value in (*op.results, *op.operands):
                if value.type == WHOLE:
                    last[value] = step.loop if op in body and value not in inside else op
        # The loop takes over what it is given, and what its body hands on.
        handed_on = {*step.loop.operands, *step.repeat.operands}
        freed: dict[Op, list[Op]] = {}
        for value, op in last.items():
            if not isinstance(op, ReshardOp) and value not in handed_on:
                freed.setdefault(op, []).append(step.create("fsdp.reshard", [value], like=op))
        step.insert_after(freed)
        step.after[:0] = freed.get(step.loop, ())
        step.commit()
