"""Rebuilds, just before a layer's backward, the activations that its forward dropped."""

from __future__ import annotations

from dataclasses import dataclass

from fsdpc.passes.ir.dialect import RecomputeOp, SiteOp, backward_of
from fsdpc.passes.ir.op import Op
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class InsertRecomputes:
    """Needs the collectives in their places. A recomputation shares its backward's gathers.

    forward(%v) {level = 2}; loss          forward(%v) {level = 2}; loss
    backward(%w)                     =>    recompute(%w) {level = 2}; backward(%w)
    """

    needs = ("overlap-reductions",)

    def __call__(self, step: Step) -> None:
        step.remove(set(step.find(RecomputeOp)))
        for ops in step.segments():
            made: dict[Op, Op] = {
                backward: step.create(
                    "fsdp.recompute", backward.reads, like=backward, layer=op.layer, level=op.level
                )
                for op, backward in backward_of(step.find(SiteOp, ops)).items()
                if op.level
            }
            for backward, recompute in made.items():
                recompute.set(member=backward.attrs.get("member"))
            ops[:] = [each for op in ops for each in (made.get(op), op) if each is not None]
        step.commit()
