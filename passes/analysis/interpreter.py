"""Runs a module abstractly, and tells observers of each op as it happens.

It follows the ops and not the plan, so an edit by hand or by a user's pass shows.
"""

from dataclasses import dataclass

from fsdpc.passes.ir import dialect
from fsdpc.passes.ir.dialect import (
    AllGatherOp,
    Collective,
    ForwardOp,
    MicrobatchOp,
    RecomputeOp,
    ReshardOp,
    SiteOp,
    WaitOp,
)
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step


@dataclass(frozen=True, eq=False)
class Flight:
    """One run of a collective. For a gather it also stands for the weights that arrive."""

    op: Collective
    shard: Value
    early: bool = False  # a gather that ran during the optimizer's step before this one


class Observer:
    """A subclass overrides the events that it needs. `reads` leaves out a site's shards."""

    def microbatch(self, op: MicrobatchOp, index: int) -> None: ...

    def site(self, op: SiteOp, reads: list[Flight]) -> None: ...

    def recompute(self, op: RecomputeOp, forward: ForwardOp, reads: list[Flight]) -> None: ...

    def reload(self, op: dialect.ReloadOp, forward: ForwardOp) -> None: ...

    def start(self, flight: Flight) -> None: ...

    def wait(self, op: WaitOp, flight: Flight) -> None: ...

    def reshard(self, op: ReshardOp, flight: Flight) -> None: ...

    def finish(self, end: Op) -> None:
        """The program has ended. Only the update may follow."""

    def update(self, op: dialect.UpdateOp) -> None: ...


def interpret(step: Step, microbatches: int, *observers: Observer) -> None:
    """Needs a sound structure. Observers hear of each op in the order in which they are given."""
    numbers: dict[Value, int] = {step.count: microbatches}
    flights: dict[Value, Flight] = {}
    dropped: dict[object, list[ForwardOp]] = {}  # not yet recomputed, by layer and member
    parked: dict[object, list[ForwardOp]] = {}  # not yet reloaded

    def execute(ops: list[Op]) -> None:
        for op in ops:
            match op:
                case dialect.ConstantOp():
                    numbers[op.result] = op.value
                case dialect.SubtractOp():
                    numbers[op.result] = numbers[op.operands[0]] - numbers[op.operands[1]]
                case MicrobatchOp():
                    for each in observers:
                        each.microbatch(op, numbers[op.operands[0]])
                case RecomputeOp():
                    waiting = dropped.get((op.layer, op.member))
                    forward = waiting.pop() if waiting else None
                    if forward is None or forward.level != op.level:
                        raise BrokenRule("recompute", op, "finds no forward of that level")
                    for each in observers:
                        each.recompute(op, forward, [flights[v] for v in op.reads if v in flights])
                case dialect.ReloadOp():
                    if not (waiting := parked.get((op.layer, op.member))):
                        raise BrokenRule("reload", op, "finds no forward that offloaded")
                    forward = waiting.pop()
                    for each in observers:
                        each.reload(op, forward)
                case SiteOp():
                    if isinstance(op, ForwardOp) and op.offload:
                        parked.setdefault((op.layer, op.member), []).append(op)
                    if isinstance(op, ForwardOp) and op.level:
                        dropped.setdefault((op.layer, op.member), []).append(op)
                    for each in observers:
                        each.site(op, [flights[value] for value in op.reads if value in flights])
                case Collective():
                    early = isinstance(op, AllGatherOp) and op.early and op.result not in flights
                    flights[op.result] = Flight(op, op.shard, early)
                    for each in observers:
                        each.start(flights[op.result])
                case WaitOp():
                    flights.update(dict.fromkeys(op.results, flights[op.operands[0]]))
                    for each in observers:
                        each.wait(op, flights[op.operands[0]])
                case ReshardOp():
                    for each in observers:
                        each.reshard(op, flights[op.operands[0]])

    execute(step.before)
    low, high, stride = (numbers[value] for value in step.loop.operands[:3])
    if stride < 1 or high - low > microbatches:
        raise BrokenRule("microbatches", step.loop, f"runs from {low} to {high} by {stride}")
    carried = [flights[value] for value in step.loop.operands[3:]]
    for index in range(low, high, stride):
        numbers[step.index] = index
        flights.update(zip(step.carried, carried, strict=True))
        execute(step.body)
        carried = [flights[value] for value in step.repeat.operands]
    flights.update(zip(step.loop.results, carried, strict=True))
    execute(step.after)
    for each in observers:
        each.finish(step.exit)
    for each in observers:
        if isinstance(step.update, dialect.UpdateOp):
            each.update(step.update)
