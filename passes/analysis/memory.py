"""Counts the bytes that are live on one rank, by kind."""

from collections.abc import Callable, Iterable

from fsdpc.passes.analysis.interpreter import Flight, Observer
from fsdpc.passes.ir import dialect
from fsdpc.passes.ir.costs import Costs, resident_bytes
from fsdpc.passes.ir.dialect import AllGatherOp, ReduceScatterOp, SiteOp, WeightOp, weights_of
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step

BUFFERS, WEIGHTS, UNSENT = "communication buffers", "gathered weights", "whole gradients"
GRADIENTS, ACTIVATIONS, OPTIMIZER_STEP = "gradients", "activations", "optimizer step"
UNCHANGED = "resident weights"
# In the order of a stack, with what lasts longest at the bottom.
_RESIDENT = ("shards", "optimizer state", "other", UNCHANGED)
MEMORY_KINDS = (*_RESIDENT, BUFFERS, GRADIENTS, WEIGHTS, UNSENT, ACTIVATIONS, OPTIMIZER_STEP)


class Memory(Observer):
    """Calls `sample(op, self)` at each moment that may be the peak. `live` then has the bytes."""

    def __init__(self, step: Step, costs: Costs, sample: Callable[[Op, "Memory"], None]) -> None:
        self.costs, self.sample = costs, sample
        self.unsent: dict[WeightOp, int] = {}  # bytes of each weight's local gradient
        self.sending: dict[Flight, int] = {}
        self.delivered: set[Value] = set()
        self.has_reduced = False
        self.arrived = 0  # bytes of offloaded shards' copies, which the next site frees
        losses = (round(costs.at_size(op.live)) for op in step.find(dialect.LossOp))
        freed = sum(map(self.given_up_by, step.find(SiteOp, step.body)))
        self.other_calls = costs.other_calls * max(max(losses, default=0) - freed, 0)
        self.dropped = 0  # bytes of activations that are yet to be recomputed or reloaded
        self.live = dict.fromkeys(MEMORY_KINDS, 0) | costs.resident
        self.live |= {ACTIVATIONS: self.other_calls, BUFFERS: self.lasting_buffers(step)}
        self.live[UNCHANGED] = resident_bytes(step)
        # Early gathers hold their weights from the optimizer's step, which has their buffers too.
        self.early = [costs.sizes(op.shard) for op in step.find(AllGatherOp) if op.early]
        self.live[WEIGHTS] += sum(size.unsharded for size in self.early)
        if costs.holding:
            self.add_gradients({v for op in step.find(SiteOp) for v in op.writes}, True)

    def lasting_buffers(self, step: Step) -> int:
        used = ({op.shard for op in step.find(kind)} for kind in (AllGatherOp, ReduceScatterOp))
        return self.costs.lasting_buffers(*used)

    def peak_of(self, op: SiteOp) -> int:
        return self.activations(op.peak)

    def activations(self, formula: str | float) -> int:
        return self.other_calls + max(round(self.costs.at_size(formula)) - self.dropped, 0)

    def recompute(
        self, op: dialect.RecomputeOp, forward: dialect.ForwardOp, reads: list[Flight]
    ) -> None:
        self.dropped -= self.costs.freed_by(forward)

    def reload(self, op: dialect.ReloadOp, forward: dialect.ForwardOp) -> None:
        self.dropped -= self.costs.offloaded_by(forward)

    def given_up_by(self, op: SiteOp) -> int:
        if not isinstance(op, dialect.ForwardOp):
            return 0
        return self.costs.freed_by(op) + self.costs.offloaded_by(op)

    def site(self, op: SiteOp, reads: list[Flight]) -> None:
        self.live[ACTIVATIONS] = max(self.live[ACTIVATIONS], self.peak_of(op))
        self.sample(op, self)
        self.dropped += self.given_up_by(op)
        self.live[ACTIVATIONS] = self.activations(op.live)
        self.live[WEIGHTS] -= self.arrived
        self.arrived = 0
        self.add_gradients(op.writes)

    def add_gradients(self, shards: Iterable[Value], accumulated: bool = False) -> None:
        for weight in (weight for shard in shards for weight in weights_of(shard)):
            size = self.costs.sizes(weight.result)
            new = size.accumulated if accumulated or weight in self.unsent else size.gradient
            self.live[UNSENT] += new - self.unsent.get(weight, 0)
            self.unsent[weight] = new

    def take_gradients(self, shard: Value) -> int:
        return sum(self.unsent.pop(weight, 0) for weight in weights_of(shard))

    def deliver(self, shard: Value) -> None:
        if shard not in self.delivered and not self.costs.gradients:
            self.live[GRADIENTS] += self.costs.sizes(shard).shard_gradient
        self.delivered.add(shard)

    def start(self, flight: Flight) -> None:
        size = self.costs.sizes(flight.shard)
        if isinstance(flight.op, AllGatherOp):
            # One that did not run early runs here, so it keeps the room for its buffers.
            self.live[WEIGHTS] -= size.unsharded * flight.early
            self.live[WEIGHTS] += size.unsharded + size.staged
            self.live[BUFFERS] += size.gather_buffer
        elif isinstance(flight.op, ReduceScatterOp):
            self.sending[flight] = self.take_gradients(flight.shard)
            self.live[UNSENT] += size.sent
            self.live[BUFFERS] += size.buffer_beside(self.sending[flight])
        self.sample(flight.op, self)

    def wait(self, op: dialect.WaitOp, flight: Flight) -> None:
        self.sample(op, self)
        size = self.costs.sizes(flight.shard)
        if isinstance(flight.op, AllGatherOp):
            self.live[BUFFERS] -= size.gather_buffer
            self.arrived += size.staged
        elif isinstance(flight.op, ReduceScatterOp):
            self.live[BUFFERS] -= size.buffer_beside(self.sending[flight])
            self.live[UNSENT] -= self.sending.pop(flight) + size.sent
            self.deliver(flight.shard)

    def reshard(self, op: dialect.ReshardOp, flight: Flight) -> None:
        self.live[WEIGHTS] -= self.costs.sizes(flight.shard).unsharded

    def finish(self, end: Op) -> None:
        self.has_reduced = bool(self.delivered)
        for weight in self.unsent:  # a gradient that stays local gets its `.grad` now
            self.deliver(weight.result)
        self.sample(end, self)

    def update(self, op: dialect.UpdateOp) -> None:
        if self.has_reduced or self.early:  # else the optimizer waits for a later call
            self.live[ACTIVATIONS] -= self.other_calls
            self.live |= {OPTIMIZER_STEP: self.costs.stepping, BUFFERS: 0, UNSENT: 0}
            self.live[WEIGHTS] += sum(size.unsharded for size in self.early)
            self.live[BUFFERS] += sum(size.gather_buffer for size in self.early)
            self.sample(op, self)
