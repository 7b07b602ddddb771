"""Runs a group of microbatches through each layer before the next layer."""

from dataclasses import dataclass, replace
from functools import partial

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import (
    INDEX,
    BackwardOp,
    Collective,
    LossOp,
    MicrobatchOp,
    SiteOp,
    weights_of,
)
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import JAMMING, leave_off
from fsdpc.passes.planner.jamming import Turn, best_size, jammed, turns
from fsdpc.passes.planner.problem import Problem
from fsdpc.passes.planner.reader import problem_of


@dataclass(frozen=True)
class Jam:
    """Needs buckets, no collectives, and `most_jammed` over 1 in the costs. Afterwards the loop
    steps by a group, and has each site once for each member. See Note [Jamming].

        for i in 0..M { a; b }    =>    for i in 0..M by 2 { a; a {member = 1}; b; b {member = 1} }
    """

    needs = ("bucket",)

    def __call__(self, step: Step) -> None:
        costs = Costs.of(step)
        if min(costs.most_jammed, costs.microbatches) < 2 or step.group > 1:
            return
        for op in step.find(Collective) if len(step.segments()) == 1 else [step.loop]:
            raise BrokenRule("precondition", op, "is too late; jam must run before peel")
        if reason := _jam(step, costs):
            leave_off(step, JAMMING, reason)


def _jam(step: Step, costs: Costs) -> str:
    """Returns why the loop stays as it is, if it does."""
    sites = step.find(SiteOp, step.body)
    if costs.goal == "min":
        return "a group's activations take memory"
    if len(step.find(LossOp)) != 1 or not step.find(BackwardOp) or costs.other_calls:
        return "the step is not one forward and backward for each microbatch"
    products = [_added_in_place(op, costs) for op in sites]

    def order(problem: Problem, size: int) -> list[Turn]:
        return turns(problem.microbatch, size, costs.jams_forward, products)

    def build(size: int, costs: Costs) -> Problem:
        # Each member offloads its own inputs.
        room = (costs.host_budget - costs.host_state) // size
        problem, _ = problem_of(step, replace(costs, host_budget=costs.host_state + room), True)
        return jammed(problem, order(problem, size), -(-costs.microbatches // size))

    budget = int(costs.budget * (1 - costs.margin))
    if (best := best_size(partial(_costs_for, step, costs), build, budget)) is None:
        return "the budget has no room for the activations of two microbatches"
    size, chosen = best
    made = []
    for member, index, peak, live in order(problem_of(step, costs, sharded=True)[0], size):
        op, sizes = sites[index], {"peak": peak, "live": live}
        attrs = {name: f"{value}*N/{costs.elements}" for name, value in sizes.items()}
        made.append(step.site(op.name, op.reads, op.writes, like=op, member=member, **attrs))
    step.body[:] = [op for op in step.body if not isinstance(op, SiteOp)] + made
    step.find(MicrobatchOp)[0].jam = size
    step.before.append(stride := step.create("arith.constant", [], INDEX, value=size))
    step.loop.set_operand(2, stride.result)
    chosen.store(step)
    step.commit()
    return ""


def _costs_for(step: Step, costs: Costs, size: int) -> Costs:
    """Every group runs the same code, so a second one must have room for the first's `.grad`."""
    costs = replace(costs, other=costs.other + size * costs.member_bytes)
    if size >= costs.microbatches or costs.gradients:
        return costs
    written = {shard for op in step.find(SiteOp) for shard in op.writes}
    return replace(costs, gradients=sum(costs.sizes(shard).shard_gradient for shard in written))


def _added_in_place(op: SiteOp, costs: Costs) -> int:
    """The bytes of the site's gradients that a later member need not hold. See Note [Products]."""
    if not op.reads and any(w.adds_rows for shard in op.writes for w in weights_of(shard)):
        return round(costs.at_size(op.peak))  # it makes no tensor of the table's size
    weights = (w for shard in op.writes for w in weights_of(shard) if w.product_seconds)
    sizes = [costs.sizes(weight.result) for weight in weights]
    cast = (size.gradient for size in sizes if size.gradient != size.accumulated)
    return sum(size.gradient for size in sizes) - max(cast, default=0)
