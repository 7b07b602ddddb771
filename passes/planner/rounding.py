"""Chooses the buckets whose gathers send codes, where `gather_dtype` allows that.

Rounding costs accuracy, so a plan takes it only if that makes the step over 1% faster, and then for
as few buckets as keep the gain. A bucket counts by what it does to the whole step: on a link that
is never idle, a shorter gather shortens the wait for every later one.

The compute that is lost to a gather is taken to stay: coding uses what the smaller transfer frees.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fsdpc.passes.ir.costs import Costs, with_rounded
from fsdpc.passes.ir.dialect import WeightOp, weights_of
from fsdpc.passes.ir.formulas import show_bytes, show_seconds
from fsdpc.passes.ir.op import Value
from fsdpc.passes.planner.lean import TIE
from fsdpc.passes.planner.problem import READ, Bucket, Problem, Schedule
from fsdpc.passes.planner.tradeoff import leanest_schedule, trade

# A weight that is this many times smaller than its bucket's largest, such as a router, stays exact.
_NEGLIGIBLE = 64
# Keeping buckets exact may cost this much of the step, twice over.
_ALLOWANCE = 1.001


class Offer(NamedTuple):
    """A bucket, as it is with these weights rounded."""

    weights: list[WeightOp]
    bucket: Bucket


class Rounding(NamedTuple):
    schedule: Schedule
    weights: list[WeightOp]  # to round
    notes: dict[Value, tuple[str, str]]  # to add to a bucket's decision and its reason


def round_gathers(
    problem: Problem, exact: Schedule, shards: Sequence[Value], costs: Costs, budget: int
) -> Rounding:
    """`exact` is the plan for `problem`, which it returns unless rounding beats it."""
    offers, refused = {}, dict[int, str]()
    for index, (shard, bucket) in enumerate(zip(shards, exact.problem.buckets, strict=True)):
        if not bucket.is_resident and (offer := _offer(shard, bucket, costs)):
            if offer.bucket.gather_seconds < bucket.gather_seconds:
                offers[index] = offer
            else:
                refused[index] = "would be no quicker on this link"
    for index in _too_large(problem, offers, budget):
        refused[index] = f"needs {show_bytes(offers.pop(index).bucket.size.gather_buffer)} of room"
    schedule, chosen = exact, _needed(exact, offers)
    if chosen:
        # Shorter gathers may change what is best to keep, to prefetch and to recompute.
        planned = trade(_taking(problem, offers, chosen), budget, costs.spare)
        undone = [
            problem.buckets[index] if index in chosen else bucket
            for index, bucket in enumerate(planned.problem.buckets)
        ]
        planned = replace(planned, problem=replace(planned.problem, buckets=undone))
        chosen = _needed(planned, {index: offers[index] for index in chosen})
        schedule = replace(planned, problem=_taking(planned.problem, offers, chosen))
    if not chosen or TIE * schedule.cost >= exact.cost:
        schedule, chosen = exact, set()
    refused |= dict.fromkeys(offers.keys() - chosen, "would gain under 1%")
    notes = {shards[i]: ("", f"{_dtype(shards[i])} {why}") for i, why in refused.items()}
    for index in chosen:
        saved = problem.buckets[index].gather_seconds - offers[index].bucket.gather_seconds
        dtype = _dtype(shards[index])
        notes[shards[index]] = (
            f", in {dtype}",
            f"{dtype} takes {show_seconds(saved)} off each gather",
        )
    return Rounding(schedule, [w for index in chosen for w in offers[index].weights], notes)


def _dtype(shard: Value) -> str:
    return next(weight.gather_dtype for weight in weights_of(shard) if weight.gather_dtype)


def _offer(shard: Value, bucket: Bucket, costs: Costs) -> Offer | None:
    """None for a bucket that has been rounded by hand, too."""
    weights = weights_of(shard)
    least = max(weight.bytes for weight in weights) / _NEGLIGIBLE
    allowed = [w for w in weights if w.gather_dtype and w.bytes >= least and not w.outlives_gather]
    if not allowed or any(weight.rounded for weight in weights):
        return None
    gather = costs.gather(size := with_rounded(bucket.size, allowed))
    bucket = replace(bucket, gather_seconds=gather.seconds, wire=(gather.wire, bucket.wire[1]))
    return Offer(allowed, replace(bucket, size=size, is_constant=False))


def _taking(problem: Problem, offers: Mapping[int, Offer], chosen: Collection[int]) -> Problem:
    buckets = [offers[i].bucket if i in chosen else each for i, each in enumerate(problem.buckets)]
    return replace(problem, buckets=buckets)


def _too_large(problem: Problem, offers: Mapping[int, Offer], budget: int) -> set[int]:
    """Those whose codes not even the leanest schedule has room for."""
    if not offers:
        return set()
    lean = leanest_schedule(_taking(problem, offers, offers))
    return {
        gather.bucket
        for gather, slot in lean.placed_gathers
        if gather.bucket in offers and max(lean.memory[slot : 2 * gather.first + 2]) > budget
    }


def _needed(schedule: Schedule, offers: Mapping[int, Offer]) -> set[int]:
    """Takes all offers, and gives back those that this placement gains nothing by. The latest go
    first, since an early gather can relieve a late one and not the other way round.
    """

    def cost(chosen: Collection[int]) -> float:
        return replace(schedule, problem=_taking(schedule.problem, offers, chosen)).cost

    chosen, uses = set(offers), schedule.problem.uses
    least = cost(chosen)
    for index in sorted(offers, key=lambda each: uses.get((READ, each), ()) or [0], reverse=True):
        if (without := cost(chosen - {index})) <= _ALLOWANCE * least:
            chosen.remove(index)
            least = min(least, without)
    return chosen
