"""Times what each stream does, and counts the bytes that are sent."""

from collections import defaultdict
from typing import NamedTuple

from fsdpc.passes.analysis.interpreter import Flight, Observer
from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import (
    AllGatherOp,
    ForwardOp,
    ProductsOp,
    RecomputeOp,
    ReduceScatterOp,
    ReloadOp,
    SiteOp,
    UpdateOp,
    WaitOp,
    name_of,
)


class Span(NamedTuple):
    """A "wait" is on the compute stream, and is communication that nothing hides."""

    stream: str  # compute, gather, reduce, all-reduce, copy-in, copy-out, or a name set by hand
    kind: str  # forward, loss, recompute, backward, optimizer, wait, copy, or a collective
    label: str
    start: float  # seconds from the step's start
    end: float


class Clock(Observer):
    """Gathers and reduce-scatters take turns, whatever their links. So do all-reduces."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self.now, self.wire_bytes = costs, 0.0, 0
        self.spans: list[Span] = []
        self.ends: dict[Flight, float] = {}
        self.busy = defaultdict[object, float](float)  # until when each link, stream and shard is
        self.early: list[Flight] = []

    def compute(self, kind: str, label: str, end: float) -> None:
        self.spans.append(Span("compute", kind, label, self.now, end))
        self.now = end

    def site(self, op: SiteOp, reads: list[Flight]) -> None:
        label = op.kind if op.layer is None else op.layer
        kind = "backward" if isinstance(op, ProductsOp) else op.kind
        if isinstance(op, ForwardOp) and op.offload:
            self.copy("copy-out", op)
        self.compute(kind, label, self.now + self.costs.at_size(op.seconds))

    def recompute(self, op: RecomputeOp, forward: ForwardOp, reads: list[Flight]) -> None:
        seconds = self.costs.at_size(forward.recompute_seconds[op.level - 1])
        self.compute(op.kind, op.layer, self.now + seconds)

    def reload(self, op: ReloadOp, forward: ForwardOp) -> None:
        self.copy("copy-in", forward)
        self.compute(
            "wait", f"copies of {op.layer}", self.now + self.costs.offload_seconds(forward)
        )

    def copy(self, stream: str, op: ForwardOp) -> None:
        start = max(self.now, self.busy["stream", stream])
        end = start + self.costs.offloaded_by(op) * self.costs.copy_seconds_per_byte
        self.busy["stream", stream] = end
        self.spans.append(Span(stream, "copy", op.layer or "", start, end))

    def start(self, flight: Flight) -> None:
        if flight.early:
            self.early.append(flight)
        else:
            self.send(flight)

    def send(self, flight: Flight) -> None:
        op, costs, size = flight.op, self.costs, self.costs.sizes(flight.shard)
        stream, lane = op.stream or op.kind, op.copy_stream or "copy-out"
        queues: list[object] = [("stream", stream), "ranks"]
        if isinstance(op, AllGatherOp):
            lane = op.copy_stream or "copy-in"
            seconds, copy, sent = (0.0, 0.0, 0) if op.retained else costs.gather(size, op.ranks)
        elif isinstance(op, ReduceScatterOp):
            seconds, copy, sent = costs.reduce_scatter(size)
            queues.append(flight.shard)
        else:
            seconds, copy, sent = costs.all_reduce(size)
            queues[1:] = ["replicas", flight.shard]
        start = max(self.now, *(self.busy[queue] for queue in queues))
        end = self.ends[flight] = start + seconds
        self.busy.update(dict.fromkeys(queues, end))
        self.wire_bytes += sent
        if end > start:
            self.spans.append(Span(stream, op.kind, name_of(flight.shard), start, end))
        if copy:
            self.spans.append(Span(lane, "copy", name_of(flight.shard), start, start + copy))

    def wait(self, op: WaitOp, flight: Flight) -> None:
        self.reach(flight)

    def reach(self, flight: Flight) -> None:
        if (end := self.ends.pop(flight, 0.0)) > self.now:
            self.compute("wait", f"{flight.op.kind} of {name_of(flight.shard)}", end)

    def update(self, op: UpdateOp) -> None:
        """The optimizer updates the early buckets first, and at its end waits for their gathers.
        Only that wait is added to `now`.
        """
        if not self.early:
            return
        costs, start = self.costs, self.now
        total = sum(costs.sizes(shard).gradient for shard in op.operands)
        for flight in self.early:
            self.now += costs.optimizer_seconds * costs.sizes(flight.shard).gradient / max(total, 1)
            self.send(flight)
        self.now = start
        self.compute("optimizer", "optimizer", start + costs.optimizer_seconds)
        for flight in self.early:
            self.reach(flight)
        self.now -= costs.optimizer_seconds
