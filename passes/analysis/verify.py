"""Checks a finished module by running it abstractly. It shares no logic with the planner."""

import functools
from dataclasses import dataclass

from fsdpc.passes.analysis.interpreter import Flight, Observer, interpret
from fsdpc.passes.analysis.memory import Memory
from fsdpc.passes.ir import dialect
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.dialect import AllGatherOp, ReduceScatterOp, SiteOp, name_of, settings_of
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.formulas import show_bytes
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import check_structure, pending

# Two trips through the loop's body show all that more would.
_MOST_TRIPS = 2


@dataclass(frozen=True)
class Verify:
    """Changes nothing, but reads the step anew from the module. For every number of microbatches:

    use-before-wait    a site reads only weights whose gather has been awaited
    use-after-reshard  nothing uses weights that were freed
    stream-race        each collective names a stream, and compute waits for it exactly once
                       before its buffers are freed or the program can be dropped
    leak               every gathered weight is freed
    reduce-once        each gradient is in exactly one reduction
    recompute          what a forward drops is rebuilt once, from the weights of its backward
    products           deferred products follow their layer's backward, and read no weights
    early              an early gather is the step's first of its weights, and comes from shards
    rounded            a rounded copy is freed whole, and serves no gather but its own
    microbatches       each microbatch runs once, in order
    budget             live bytes never exceed the budget

    With `so_far`, it does not ask for what a pass in `fsdp.pending` has yet to provide.
    """

    so_far: bool = False
    with_budget: bool = True

    def __call__(self, step: Step) -> None:
        step.reload()
        check_structure(step)
        costs, waiting = Costs.of(step), pending(step) if self.so_far else []
        budgeted = budgeted_counts(step, costs) if self.with_budget and not waiting else []
        check = functools.partial(_check_budget, limit_of(step, costs))
        for count in _counts(step):
            memory = [Memory(step, costs, check)] if count in budgeted else []
            interpret(step, count, _Rules(step, costs, count, waiting), *memory)


def _counts(step: Step) -> range:
    least, group = len(step.segments()) - 1, step.group
    return range(max(least, 1) * group, (least + _MOST_TRIPS + 1) * group, group)


def budgeted_counts(step: Step, costs: Costs) -> list[int]:
    """A plan for one microbatch is right for more, but a second finds the first's gradients."""
    group = step.group
    return [count for count in _counts(step) if count == group or costs.microbatches > group]


def limit_of(step: Step, costs: Costs) -> int:
    limit = Forecast.of(step).budget if Forecast.is_on(step) else costs.budget
    return min(limit, costs.budget) if costs.goal == "bytes" else limit


def _check_budget(limit: int, op: Op, memory: Memory) -> None:
    if (live := sum(memory.live.values())) > limit:
        sizes = f"{live} bytes ({show_bytes(live)}) are live, over the budget of {limit}"
        raise BrokenRule("budget", op, f"runs while {sizes}")


def _check_exact(op: Op, shard: Value, is_reused: object) -> None:
    """A copy that stays is shown to the script, and its edits go back to the shard."""
    for weight in dialect.weights_of(shard) if is_reused else ():
        if weight.rounded:
            raise BrokenRule("rounded", op, f"reuses a copy of {weight.fqn}, which must be exact")


class _Rules(Observer):
    """Every rule but the budget. `waiting` has the passes whose absence excuses a fault."""

    def __init__(self, step: Step, costs: Costs, count: int, waiting: list[str]) -> None:
        if (
            taken := costs.host_bytes(step)
        ) > costs.host_budget or costs.host_state > costs.movable:
            message = f"puts {taken} bytes on the host, which is more than fsdp.costs allows"
            raise BrokenRule("budget", step.loop, message)
        self.has_update = step.update is not None
        self.sync, self.count, self.waiting, self.started = costs.sync, count, waiting, 0
        self.awaited: dict[Flight, bool] = {}  # a collective leaves once its memory is freed
        self.unsent: dict[dialect.WeightOp, None] = {}
        self.gathered: dict[Value, None] = {}
        self.narrowed: dict[Value, int | None] = {}  # the `ranks` of each shard's last reshard
        self.partial: dict[Value, None] = {}  # reduce-scattered, but not summed over replicas
        self.needed: dict[SiteOp, dialect.ForwardOp] = {}  # backwards whose forward has dropped
        self.rebuilt: tuple[Op, dialect.ForwardOp, list[Flight]] | None = None  # for the next site
        self.parked: dict[SiteOp, dialect.ForwardOp] = {}  # backwards whose inputs are on the host
        self.ended: set[object] = set()  # layers whose backward has run in this microbatch
        self.backwards = {
            forward: backward
            for ops in step.segments()
            for forward, backward in dialect.backward_of(step.find(SiteOp, ops)).items()
        }
        for op in step.find(SiteOp) if costs.holding else ():
            self.add_gradients(op)

    def add_gradients(self, op: SiteOp) -> None:
        self.unsent |= {w: None for v in op.writes for w in dialect.weights_of(v) if not w.frozen}

    def microbatch(self, op: dialect.MicrobatchOp, index: int) -> None:
        if index != (due := self.started):
            raise BrokenRule("microbatches", op, f"starts number {index} in place of {due}")
        self.started, self.ended = self.started + op.jam, set()

    def check_reads(self, op: Op, reads: list[Flight]) -> None:
        for flight in reads:
            self.use(op, flight)
        for value in op.reads if "insert-all-gathers" not in self.waiting else ():
            if value.type == dialect.SHARD:
                raise BrokenRule("use-before-wait", op, f"reads {name_of(value)}, which is sharded")

    def site(self, op: SiteOp, reads: list[Flight]) -> None:
        self.check_reads(op, reads)
        for flight in self.awaited if isinstance(op, dialect.LossOp) else ():
            if not isinstance(flight.op, AllGatherOp):
                raise BrokenRule("stream-race", flight.op, "is still in flight at a loss")
        self.add_gradients(op)
        self.check_rebuilt(op, reads)
        if isinstance(op, dialect.BackwardOp):
            self.ended.add((op.layer, op.member))
        elif isinstance(op, dialect.ProductsOp) and (
            op.reads or (op.layer, op.member) not in self.ended
        ):
            raise BrokenRule("products", op, "must follow its layer's backward, and read nothing")
        if self.parked.pop(op, None) and "insert-recomputes" not in self.waiting:
            raise BrokenRule("reload", op, "needs inputs that are still on the host")
        if isinstance(op, dialect.ForwardOp) and op.offload:
            if op not in self.backwards:
                raise BrokenRule("reload", op, "offloads its inputs, but has no backward")
            self.parked[self.backwards[op]] = op
        if isinstance(op, dialect.ForwardOp) and op.level:
            if op not in self.backwards:
                raise BrokenRule("recompute", op, "drops activations, but has no backward")
            self.needed[self.backwards[op]] = op

    def reload(self, op: dialect.ReloadOp, forward: dialect.ForwardOp) -> None:
        self.parked.pop(self.backwards[forward], None)

    def recompute(
        self, op: dialect.RecomputeOp, forward: dialect.ForwardOp, reads: list[Flight]
    ) -> None:
        self.check_reads(op, reads)
        if self.rebuilt is not None:
            raise BrokenRule("recompute", op, "follows another; each belongs before its backward")
        self.rebuilt = (op, forward, reads)

    def check_rebuilt(self, op: SiteOp, reads: list[Flight]) -> None:
        rebuilt, self.rebuilt = self.rebuilt, None
        forward = self.needed.pop(op, None)
        if rebuilt is not None and rebuilt[1:] != (forward, reads):
            message = "must come just before its layer's backward, and read the same weights"
            raise BrokenRule("recompute", rebuilt[0], message)
        if rebuilt is None and forward is not None and "insert-recomputes" not in self.waiting:
            raise BrokenRule("recompute", op, "needs activations that were dropped")

    def use(self, op: Op, flight: Flight) -> None:
        if flight not in self.awaited:
            raise BrokenRule("use-after-reshard", op, f"uses {name_of(flight.shard)} once freed")

    def start(self, flight: Flight) -> None:
        op, shard, name = flight.op, flight.shard, name_of(flight.shard)
        if isinstance(op, AllGatherOp):
            if flight.early:
                self.check_early(op)
            self.gathered[shard] = None
            _check_exact(op, shard, op.retained or op.ranks or settings_of(shard).resident)
            if settings_of(shard).resident and not (op.retained or self.waiting):
                raise BrokenRule("leak", op, f"gathers {name}, which is resident, a second time")
            if op.ranks not in (self.narrowed.pop(shard, None), None):
                raise BrokenRule("use-after-reshard", op, f"finds no part of {name} to gather")
        elif isinstance(op, ReduceScatterOp):
            weights = [weight for weight in dialect.weights_of(shard) if not weight.frozen]
            if not weights or any(weight not in self.unsent for weight in weights):
                raise BrokenRule("reduce-once", op, f"finds no new gradient of {name}")
            for weight in weights:
                del self.unsent[weight]
        elif shard in self.partial:
            del self.partial[shard]
        else:
            raise BrokenRule("reduce-once", op, f"finds no awaited reduction of {name}")
        if op.stream is None and "assign-streams" not in self.waiting:
            raise BrokenRule("stream-race", op, "names no stream; run assign-streams")
        self.awaited[flight] = False

    def check_early(self, op: AllGatherOp) -> None:
        weights, name = dialect.weights_of(op.shard), name_of(op.shard)
        if not {w for each in self.gathered for w in dialect.weights_of(each)}.isdisjoint(weights):
            raise BrokenRule("early", op, f"is not the step's first gather of {name}")
        is_simple = weights[0].parts == 1 and not weights[0].offloaded_bytes
        if op.retained or op.ranks or not (is_simple and self.has_update):
            raise BrokenRule("early", op, f"cannot gather {name} in the optimizer's step")

    def wait(self, op: dialect.WaitOp, flight: Flight) -> None:
        if self.awaited.get(flight, True):
            raise BrokenRule("stream-race", op, f"awaits {name_of(flight.shard)} a second time")
        self.awaited[flight] = True
        if not isinstance(flight.op, AllGatherOp):
            del self.awaited[flight]
        if isinstance(flight.op, ReduceScatterOp) and settings_of(flight.shard).replicas > 1:
            self.partial[flight.shard] = None

    def reshard(self, op: dialect.ReshardOp, flight: Flight) -> None:
        self.use(op, flight)
        _check_exact(op, flight.shard, op.retain or op.ranks)
        del self.awaited[flight]
        if op.ranks:
            self.narrowed[flight.shard] = op.ranks

    def finish(self, end: Op) -> None:
        for flight, awaited in self.awaited.items():
            name = name_of(flight.shard)
            if not awaited:
                raise BrokenRule("stream-race", flight.op, f"of {name} is never awaited")
            if "place-reshards" not in self.waiting:
                raise BrokenRule("leak", flight.op, f"of {name} is never resharded")
        for weight in self.unsent if "insert-reduce-scatters" not in self.waiting else ():
            if self.sync and weight.sync:
                raise BrokenRule("reduce-once", weight, f"{weight.fqn} is never reduced")
        for shard in self.partial if "insert-all-reduces" not in self.waiting else ():
            if settings_of(shard).all_reduce:
                raise BrokenRule("reduce-once", end, f"leaves {name_of(shard)} not all-reduced")
        if self.started != self.count:
            raise BrokenRule("microbatches", end, f"follows {self.started} of {self.count}")
