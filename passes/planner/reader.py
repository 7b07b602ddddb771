"""Reads a step's module into the plain data that the search works on."""

from collections.abc import Sequence

from fsdpc.passes.ir.costs import Costs, resident_bytes
from fsdpc.passes.ir.dialect import (
    AllGatherOp,
    ForwardOp,
    LossOp,
    SiteOp,
    WaitOp,
    backward_of,
    settings_of,
    weights_of,
)
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.op import Value
from fsdpc.passes.ir.step import Step
from fsdpc.passes.planner.problem import Bucket, Level, Problem, Site

_KEEP_ALL = (Level(0, 0.0),)


def problem_of(step: Step, costs: Costs, sharded: bool = False) -> tuple[Problem, list[Value]]:
    """Also the shard of each bucket. With `sharded`, the sites have no gathers yet."""
    ops = step.find(SiteOp, step.body)
    reads = {op: op.reads if sharded else list(map(_shard_behind, op.reads)) for op in ops}
    shards = list(dict.fromkeys(shard for op in reads for shard in (*reads[op], *op.writes)))
    numbers = {shard: number for number, shard in enumerate(shards)}
    groups: dict[str | None, list[int]] = {}
    for shard, number in numbers.items():
        groups.setdefault(settings_of(shard).group, []).append(number)

    places = {op: index for index, op in enumerate(reads)}
    backwards: dict[SiteOp, SiteOp] = {**backward_of(list(reads))}  # type: ignore[dict-item]
    may_offload, room = set(), (costs.host_budget - costs.host_state) // (1 + costs.other_calls)
    for op in step.find(ForwardOp, ops):  # the earliest stay away for longest
        if op in backwards and 0 < (size := round(costs.at_size(op.input_bytes))) <= room:
            may_offload.add(op)
            room -= size

    def site(op: SiteOp) -> Site:
        own = [w for w in map(settings_of, (*reads[op], *op.writes)) if w.group == op.layer]
        asked: Sequence[str] = ()
        for w in own[:1]:
            asked = w.forward_prefetch if isinstance(op, ForwardOp) else w.backward_prefetch
        return Site(
            costs.at_size(op.seconds),
            round(costs.at_size(op.peak)),
            round(costs.at_size(op.live)),
            tuple(numbers[shard] for shard in reads[op]),
            tuple(numbers[shard] for shard in op.writes),
            isinstance(op, LossOp),
            tuple(number for name in asked for number in groups.get(name, ())),
            _levels(op, costs, op in may_offload) if op in backwards else _KEEP_ALL,
            places[backwards.get(op, op)],
        )

    sites, written = list(map(site, reads)), {shard for op in reads for shard in op.writes}
    lost = max(link.lost_seconds_per_byte for link in (costs, *costs.links))
    buckets = [_bucket(shard, costs, shard in written, lost) for shard in shards]
    sent = [shard for shard in written if buckets[numbers[shard]].sync]
    unchanged, buffers = resident_bytes(step), costs.lasting_buffers(shards, sent)
    lasting = sum(costs.resident.values()) + unchanged
    stepping = lasting + sum(each.shard_gradient for each in buckets) + costs.stepping
    return Problem(
        buckets,
        sites,
        count=-(-costs.microbatches // step.group),
        resident=lasting + buffers,
        buffers=buffers,
        floor=stepping + sites[-1].live if sent and step.update else 0,
        holding=costs.holding,
        copies=len(step.segments()),
        lost_seconds_per_byte=lost,
        launch_seconds=costs.launch_cost(sum(each.seconds for each in sites) / max(len(sites), 1)),
        other_calls=costs.other_calls,
        unchanged=unchanged,
    ), shards


def _levels(op: SiteOp, costs: Costs, may_offload: bool) -> tuple[Level, ...]:
    """If it may offload, one more level does that on top of the last."""
    assert isinstance(op, ForwardOp)
    pairs = zip(op.frees, op.recompute_seconds, strict=True)
    found = *_KEEP_ALL, *(Level(round(costs.at_size(a)), costs.at_size(b)) for a, b in pairs)
    if not may_offload:
        return found
    size, (frees, seconds, _) = round(costs.at_size(op.input_bytes)), found[-1]
    return *found, Level(frees + size, seconds + costs.offload_seconds(op), size)


def _shard_behind(unsharded: Value) -> Value:
    if isinstance(wait := unsharded.op, WaitOp) and isinstance(wait.start, AllGatherOp):
        return wait.start.shard
    raise InvalidIR("plan must run after insert-all-gathers, and before the passes that move them")


def _bucket(shard: Value, costs: Costs, written: bool, most_lost: float) -> Bucket:
    size, settings = costs.sizes(shard), settings_of(shard)
    gather, reduce = costs.gather(size), costs.reduce_scatter(size)
    kept = size.shard_gradient if written and not costs.gradients else 0
    by_hand = (costs.sync and settings.sync, settings.keep, settings.most_in_flight)
    bucket = Bucket(
        *(size, kept, gather.seconds, reduce.seconds, (gather.wire, reduce.wire), *by_hand),
        is_constant=all(w.constant and not (w.resident or w.rounded) for w in weights_of(shard)),
        lost_share=most_lost and costs.link(size.link).lost_seconds_per_byte / most_lost,
    )
    return bucket.made_resident() if settings.resident else bucket
