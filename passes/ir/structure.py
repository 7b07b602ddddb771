"""What must hold after any pass, beyond the dialect's types. The passes and the emitter rely on it.

Attributes that the dialect does not declare are the user's own, and may hold anything.
"""

import itertools
from typing import Any, cast

from fsdpc.passes.ir import dialect
from fsdpc.passes.ir.bindings import SEGMENTS
from fsdpc.passes.ir.costs import Costs, Forecast, Link
from fsdpc.passes.ir.dialect import GATHERING, INDEX, REDUCING, SHARD, WHOLE, MicrobatchOp, SiteOp
from fsdpc.passes.ir.errors import BrokenRule, InvalidIR
from fsdpc.passes.ir.kinds import declared, fault, kind_of, list_of, one_of
from fsdpc.passes.ir.op import OPS, Op
from fsdpc.passes.ir.step import Step

PENDING = "fsdp.pending"
OFF = "fsdp.off"  # for each speed-up that a pass has left out, the reason
JAMMING = "jammed microbatches"
# A step is wrong until these have run. The other passes only make it faster.
ESSENTIAL = (
    "insert-all-gathers",
    "insert-reduce-scatters",
    "place-reshards",
    "insert-all-reduces",
    "insert-recomputes",
    "assign-streams",
)
# These become arguments of the emitted calls, so they must be on an op that takes them.
ARGUMENTS = (
    "ranks",
    "retain",
    "retained",
    "stream",
    "copy_stream",
    "level",
    "early",
    "member",
    "jam",
    "offload",
    "tile",
    "room",
)


def pending(step: Step) -> list[str]:
    """The essential passes that are still to run. A module that does not list them is taken as
    finished, unless it is as imported: with no collective and no plan.
    """
    if (listed := step.attribute(PENDING)) is not None:
        return list(listed)
    begun = Forecast.is_on(step) or step.find(dialect.Collective)
    return [] if begun else list(ESSENTIAL)


def leave_off(step: Step, feature: str, reason: str) -> None:
    """Records why the step does without a speed-up, for `explain`."""
    step.put(OFF, step.get(OFF) | {feature: reason})


def check_structure(step: Step) -> None:
    _check_module(step)
    elements = Costs.of(step).elements
    for op in step.ops():
        _check_op(op, elements)
    for op in step.find(dialect.UpdateOp):
        raise BrokenRule("structure", op, "must be the step's last op, and its only update")
    _check_declarations(step)
    _check_loop(step)


def _check_module(step: Step) -> None:
    def refuse(owner: str, message: str) -> None:
        if message:
            raise InvalidIR(f"{owner} {message}", "attribute", step.location)

    def check_fields(owner: str, fields: dict[str, Any], record: type) -> None:
        kinds = declared(record)
        for name in fields.keys() - kinds.keys():
            refuse(owner, f"has no field {name!r}. Its fields are {', '.join(kinds)}")
        refuse(owner, fault(fields, kinds))

    kinds = dict.fromkeys((Costs.ATTRIBUTE, Forecast.ATTRIBUTE, OFF), kind_of(dict))
    kinds[PENDING] = list_of(one_of(*ESSENTIAL))
    given = {name: value for name in kinds if (value := step.attribute(name)) is not None}
    refuse("the module", fault(given, kinds))
    check_fields("fsdp.costs", costs := step.get(Costs.ATTRIBUTE), Costs)
    for number, link in enumerate(costs.get("links", ()), start=1):
        check_fields(f"link {number} of fsdp.costs", link, Link)
    if (forecast := given.get(Forecast.ATTRIBUTE)) is not None:
        if forecast.keys() != (kinds := declared(Forecast)).keys():
            refuse("fsdp.forecast", f"must have the fields {', '.join(kinds)}")
        refuse("fsdp.forecast", fault(forecast, kinds, M=Costs.of(step).microbatches))
        parts = forecast["parts"]
        refuse("fsdp.forecast's parts", fault(parts, dict.fromkeys(parts, kind_of(int))))


def _check_op(op: Op, elements: int) -> None:
    if op.name not in OPS:
        raise BrokenRule("structure", op, f"cannot appear in a step, only {', '.join(OPS)}")
    if op.name.startswith("arith."):
        if op.result.type != INDEX:
            raise BrokenRule("structure", op, f"must give an index, not {op.result.type}")
        if any(value.op and not isinstance(value.op, dialect.ConstantOp) for value in op.operands):
            message = "takes only constants, the count and the loop's index"
            raise BrokenRule("structure", op, message)
    kinds = declared(cast(type, type(op)))
    if message := fault(op.attrs, kinds, N=elements):
        raise BrokenRule("attribute", op, message)
    for name in (*ARGUMENTS, SEGMENTS):
        if name in op.attrs and name not in kinds:
            raise BrokenRule("attribute", op, f"cannot have {name}; remove it")
    if isinstance(op, dialect.ForwardOp) and not (
        len(dialect.LEVELS) > len(op.frees) == len(op.recompute_seconds) >= op.level
    ):
        message = f"needs frees and recompute_seconds for each level up to {op.level}, at most 3"
        raise BrokenRule("attribute", op, message)


def _check_declarations(step: Step) -> None:
    for late in step.find(dialect.Declaration, [*step.body, *step.after]):
        raise BrokenRule("structure", late, "must come before the loop")
    first: dict[str, Op] = {}
    links = len(Costs.of(step).links)
    for weight in step.find(dialect.WeightOp):
        if first.setdefault(weight.fqn, weight) is not weight:
            raise BrokenRule("structure", weight, f"declares {weight.fqn!r} a second time")
        if weight.rounded and not (weight.gather_dtype and weight.code_bytes):
            raise BrokenRule(
                "attribute", weight, "is rounded, so it needs gather_dtype and code_bytes"
            )
        if weight.link > links:
            message = f"has link = {weight.link}, but fsdp.costs lists {links} under links"
            raise BrokenRule("attribute", weight, message)
    for bucket in step.find(dialect.BucketOp):
        head, *others = dialect.weights_of(bucket.result)
        for other, name in itertools.product(others, dialect.BUCKET_SETTINGS):
            if getattr(other, name) != getattr(head, name):
                message = f"has {head.fqn!r} and {other.fqn!r}, which differ in {name}"
                raise BrokenRule("attribute", bucket, f"{message}; set it on all of its weights")
    for op in (*step.find(dialect.BucketOp), *step.find(SiteOp)):
        if any(len(set(values)) < len(values) for values in (op.reads, op.writes)):
            raise BrokenRule("structure", op, "names the same weights twice")


def _check_loop(step: Step) -> None:
    if step.exit.name != "func.return" or step.exit.operands:
        raise BrokenRule("structure", step.exit, "must be a return of nothing")
    if step.index.type != INDEX:
        raise BrokenRule("structure", step.loop, f"must count with an index, not {step.index.type}")
    for value in step.carried:
        if value.type not in (GATHERING, WHOLE, REDUCING):
            kind = "a shard" if value.type == SHARD else value.type
            raise BrokenRule("structure", step.loop, f"carries only collectives, not {kind}")
    if not step.find(MicrobatchOp, step.body):
        raise BrokenRule("microbatches", step.loop, "must hold an fsdp.microbatch")
    group = step.group
    members: list[list[object]] = [[] for _ in range(min(group, len(step.body)))]
    for name, layer, member in sites_of(step.body):
        members[min(member, len(members) - 1)].append((name, layer))
    if any(each != members[0] for each in members) or group > len(step.body):
        raise BrokenRule("microbatches", step.loop, "must run the same sites for each member")
    for ops in (step.before, step.body, step.after):
        marks = [op for op in ops if isinstance(op, (SiteOp, MicrobatchOp))]
        if not marks:
            continue
        first, *others = marks
        if isinstance(first, SiteOp):
            raise BrokenRule("microbatches", first, "comes before its fsdp.microbatch")
        for op in step.find(MicrobatchOp, others):
            raise BrokenRule("microbatches", op, "is the second in one copy of the microbatch")
        for site in step.find(SiteOp, others):
            if site.member >= group:
                raise BrokenRule("microbatches", site, f"is in a group of only {group}")
        if sites_of(ops) != sites_of(step.body):
            raise BrokenRule("microbatches", first, "starts other sites than the loop's body has")


def refuse_reshards(step: Step) -> None:
    """For passes that drop gathers: a reshard would free the weights that they count on."""
    if any(op.keep for op in step.find(dialect.AllGatherOp)):
        for op in step.find(dialect.ReshardOp):
            raise BrokenRule("precondition", op, "exists already; run place-reshards later")


def sites_of(ops: list[Op]) -> list[tuple[str, str | None, int]]:
    return [(op.name, op.layer, op.member) for op in ops if isinstance(op, SiteOp)]
