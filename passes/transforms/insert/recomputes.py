"""Rebuilds, just before a layer's backward, the activations that its forward dropped."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from fsdpc.passes.ir.dialect import RecomputeOp, ReloadOp, SiteOp, backward_of
from fsdpc.passes.ir.op import Op
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True)
class InsertRecomputes:
    """Needs the collectives in their places. A recomputation shares its backward's gathers. What a
    forward offloaded is reloaded one site before its backward.

    forward(%v) {level = 2}; loss          forward(%v) {level = 2}; loss
    backward(%w)                     =>    recompute(%w) {level = 2}; backward(%w)
    """

    needs = ("overlap-reductions",)

    def __call__(self, step: Step) -> None:
        step.remove({*step.find(RecomputeOp), *step.find(ReloadOp)})
        for ops in step.segments():
            sites = step.find(SiteOp, ops)
            earlier, made = (
                dict(zip(sites[1:], sites, strict=False)),
                defaultdict[Op, list[Op]](list),
            )
            for op, backward in backward_of(sites).items():
                attrs: dict[str, Any] = {"layer": op.layer, "like": backward}
                attrs |= {"member": op.member} if "member" in op.attrs else {}
                if op.offload:
                    made[earlier[backward]].insert(0, step.create("fsdp.reload", [], **attrs))
                if op.level:
                    again = step.create("fsdp.recompute", backward.reads, level=op.level, **attrs)
                    made[backward].append(again)
            ops[:] = [each for op in ops for each in (*made.get(op, ()), op)]
        step.commit()
