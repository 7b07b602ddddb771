"""Gives the first and the last microbatch code of their own."""

from dataclasses import dataclass

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import INDEX, ConstantOp
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class Peel:
    """Needs a loop that carries nothing. Afterwards the step needs M >= 2.

    A gather that leaves the loop then still overlaps the first microbatch's forward, and a
    reduction the last one's backward. A module that is jammed, or for one microbatch, stays.

        for i in 0..M { body(i) }    =>    body(0); for i in 1..M-1 { body(i) }; body(M-1)
    """

    needs = ("defer-products", "jam")

    def __call__(self, step: Step) -> None:
        if Costs.of(step).microbatches < 2 or len(step.segments()) > 1 or step.group > 1:
            return
        if step.carried:
            raise BrokenRule("precondition", step.loop, "carries values; peel must run earlier")
        zero, count, one = step.loop.operands
        bounds = [each.op.value for each in (zero, one) if isinstance(each.op, ConstantOp)]
        if bounds != [0, 1] or count is not step.count:
            raise BrokenRule("precondition", step.loop, "must run from 0 to the count, by 1")
        last = step.create("arith.subi", [count, one], INDEX, like=step.loop)
        step.before += [last, *_copy(step, zero)]
        step.after[:0] = _copy(step, last.result)
        step.loop.set_operand(0, one)
        step.loop.set_operand(1, last.result)
        step.commit()


def _copy(step: Step, index: Value) -> list[Op]:
    values, ops = {step.index: index}, []
    for op in step.body:
        operands = [values.get(value, value) for value in op.operands]
        types = [result.type for result in op.results]
        ops.append(step.create(op.name, operands, *types, like=op, **op.attrs))
        values.update(zip(op.results, ops[-1].results, strict=True))
    return ops
