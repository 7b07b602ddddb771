"""Brings a stored module up to the present version, so that no other code knows of older ones.

    version 1   its verifier left some bytes out of the budget
    version 2   the costs could hold buffers for the whole step, as multiples of the largest bucket

Neither wrote `fsdp.version`, or had `fsdp.update`. Only version 2 has `lost_seconds_per_byte` in
its costs. Both let a bucket's weights differ in their settings, and ran with the first weight's.
"""

from dataclasses import replace

from fsdpc.passes.analysis.interpreter import Flight, interpret
from fsdpc.passes.analysis.memory import ACTIVATIONS, OPTIMIZER_STEP, Memory
from fsdpc.passes.analysis.verify import Verify, budgeted_counts, limit_of
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.dialect import (
    BUCKET_SETTINGS,
    AllGatherOp,
    BucketOp,
    Collective,
    ReduceScatterOp,
    SiteOp,
    weights_of,
)
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.kinds import Amount, fault, kind_of
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import VERSION, VERSION_ATTRIBUTE, Step
from fsdpc.passes.ir.structure import check_structure, pending

_SCRATCH = dict.fromkeys(("gather_scratch", "reduce_scratch"), kind_of(Amount))


def upgrade(step: Step) -> None:
    """Afterwards the module has a sound structure. It verifies if it did when it was written."""
    if (version := step.attribute(VERSION_ATTRIBUTE)) is not None:
        if type(version) is not int or version != VERSION:
            fix = "Upgrade fsdpc" if type(version) is int and version > VERSION else "Remove it"
            message = f"has {VERSION_ATTRIBUTE} = {version!r}, and this fsdpc writes {VERSION}"
            raise InvalidIR(f"the module {message}. {fix}.", "attribute", step.location)
        return check_structure(step)
    fields = step.attribute(Costs.ATTRIBUTE)
    scratch, is_first = [], False
    if isinstance(fields, dict):
        if message := fault(fields, _SCRATCH):
            raise InvalidIR(f"fsdp.costs {message}", "attribute", step.location)
        scratch = [fields.pop(name, 0) for name in _SCRATCH]
        is_first = "lost_seconds_per_byte" not in fields
        step.put(Costs.ATTRIBUTE, fields)
    step.put(VERSION_ATTRIBUTE, VERSION)
    for bucket in step.find(BucketOp):
        head, *others = weights_of(bucket.result)
        for other in others:
            other.set(**{name: head.attrs.get(name) for name in BUCKET_SETTINGS})
    check_structure(step)
    step.add_update()
    if any(scratch):
        _count_as_other(step, *scratch)
    if is_first and not pending(step):
        _raise_budget(step)


def _count_as_other(step: Step, gather_scratch: float, reduce_scratch: float) -> None:
    """The optimizer's step did not hold the buffers, so its own bytes fall by as much."""
    costs = Costs.of(step)

    def buckets(kind: type[Collective], side: str) -> list[list[Value]]:
        """Before there are collectives, each site's weights stand for a bucket."""
        if step.find(Collective):
            return [[op.shard] for op in step.find(kind)]
        return [list(map(step.shard_behind, getattr(op, side))) for op in step.find(SiteOp)]

    gathered = [sum(costs.sizes(s).unsharded for s in b) for b in buckets(AllGatherOp, "reads")]
    sent = [sum(costs.sizes(s).accumulated for s in b) for b in buckets(ReduceScatterOp, "writes")]
    size = int(gather_scratch * max(gathered, default=0))
    size += int(reduce_scratch * max(sent, default=0))
    passing = max(costs.optimizer_step - size, 0)
    replace(costs, other=costs.other + size, optimizer_step=passing).store(step)


class _Peaks(Memory):
    """The peak by today's count, and by version 1's.

    That left out the device's copies of offloaded shards. It looked only at sites, at the starts of
    collectives and at the optimizer's step, and at a site it took the site's own peak.
    """

    def __init__(self, step: Step, costs: Costs) -> None:
        super().__init__(step, costs, lambda op, _: self.note(op))
        self.now = self.first = self.staged = 0

    def start(self, flight: Flight) -> None:
        if isinstance(flight.op, AllGatherOp):
            self.staged += self.costs.sizes(flight.shard).staged
        super().start(flight)

    def site(self, op: SiteOp, reads: list[Flight]) -> None:
        freed = self.arrived
        super().site(op, reads)
        self.staged -= freed

    def note(self, op: Op) -> None:
        live = sum(self.live.values())
        self.now = max(self.now, live)
        if isinstance(op, SiteOp):
            live += self.peak_of(op) - self.live[ACTIVATIONS]
        if self.live[OPTIMIZER_STEP]:
            self.first = max(self.first, live)
        elif isinstance(op, (SiteOp, Collective)):
            self.first = max(self.first, live - self.staged)


def _raise_budget(step: Step) -> None:
    """To today's count of the same schedule, if version 1 would have accepted it."""
    try:
        Verify(with_budget=False)(step)
    except InvalidIR:
        return  # the caller's own check says why, unless a pass mends the module first
    costs, now, first = Costs.of(step), 0, 0
    for count in budgeted_counts(step, costs):
        interpret(step, count, peaks := _Peaks(step, costs))
        now, first = max(now, peaks.now), max(first, peaks.first)
    if first <= limit_of(step, costs) < now:
        replace(costs, budget=max(costs.budget, now)).store(step)
        if Forecast.is_on(step):
            forecast = Forecast.of(step)
            replace(forecast, budget=max(forecast.budget, now)).store(step)
