"""Leaves compute for the end of backward, for the last reductions to hide behind."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import (
    BackwardOp,
    BucketOp,
    Collective,
    ProductsOp,
    SiteOp,
    settings_of,
)
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.op import Value
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import leave_off

_MOST_LAYERS = 4
_PIECES = (1, 2, 4)  # of a layer, each with a reduction of its own
_LEAST_GAIN = 0.01  # of a microbatch's compute


class _Work(NamedTuple):
    """Compute, and the gradients that are complete after it."""

    seconds: float
    shards: list[Value]


# For each deferred layer, its pieces in order.
_Choice = dict[BackwardOp, list[_Work]]


@dataclass(frozen=True)
class DeferProducts:
    """Needs sites that write weights. Afterwards the last layers compute their inputs' gradients
    first, and the products that give their weights' gradients come last, the largest first. Each
    reduction then runs behind the next product, and only a small one is left exposed.

        backward(%a, %b) {operand_bytes}       backward()
        backward(%embedding)            =>     backward(%embedding)
                                               products(%a); products(%b)
    """

    def __call__(self, step: Step) -> None:
        for op in step.ops():
            if isinstance(op, (Collective, BucketOp, ProductsOp)) or len(step.segments()) > 1:
                raise BrokenRule("precondition", op, "is too late; defer-products must run first")
        costs, sites = Costs.of(step), step.find(BackwardOp, step.body)
        if sites and (reason := _defer(step, sites, costs)):
            leave_off(step, "deferred products", reason)


def _defer(step: Step, sites: list[BackwardOp], costs: Costs) -> str:
    """Returns why nothing is deferred, if nothing is."""
    if not costs.sync:
        return "nothing is reduced under no_sync"
    if costs.goal == "min":
        return "their operands take memory"
    last = {shard: op for op in sites for shard in op.writes}
    tail = {
        op: [shard for shard in op.writes if last[shard] is op]
        for op in sites[-_MOST_LAYERS - 1 :]
        if any(settings_of(shard).product_seconds for shard in op.writes if last[shard] is op)
    }
    if not tail:
        return "no weight's gradient in the last layers is a compiled matrix product"
    # The runtime knows a deferred product by its layer, so it would defer those of every call.
    calls = Counter(op.layer for op in sites)
    if not (tail := {op: shards for op, shards in tail.items() if calls[op.layer] == 1}):
        return "the last layers run several times in a forward"
    movable = {op: free for op, shards in tail.items() if (free := _free(shards, last))}
    if not movable:
        return "tensor or expert parallelism has cut the last layers, or they are another model's"
    choices: list[_Choice] = [
        {op: _pieces(movable[op], count, costs) for op in list(movable)[-layers:]}
        for layers in range(1, len(movable) + 1)
        for count in _PIECES
    ]
    if not (fitting := [each for each in choices if _fits(each, step, costs)]):
        return "the budget has no room for their operands"
    best = min(fitting, key=lambda each: _seconds(each, sites, costs))
    compute = sum(costs.at_size(op.seconds) for op in step.find(SiteOp, step.body))
    if _seconds({}, sites, costs) - _seconds(best, sites, costs) <= _LEAST_GAIN * compute:
        return "they would gain under 1%"
    _apply(best, step, costs)
    return ""


def _free(shards: list[Value], written: Collection[Value]) -> list[Value]:
    """Those of a site's shards that may wait. A group made by hand waits whole, or not at all."""
    split = {settings_of(shard).group for shard in written if shard not in shards} - {None}
    weights = {shard: settings_of(shard) for shard in shards}
    return [
        s for s, w in weights.items() if w.model is None and w.parts == 1 and w.group not in split
    ]


def _product_seconds(shard: Value, costs: Costs) -> float:
    return costs.at_size(settings_of(shard).product_seconds)


def _pieces(shards: list[Value], count: int, costs: Costs) -> list[_Work]:
    """A layer's other weights, such as its norms, go with the last piece."""
    count = 1 if any(settings_of(shard).group for shard in shards) else count
    products = [shard for shard in shards if _product_seconds(shard, costs)]
    products.sort(key=lambda shard: -costs.sizes(shard).accumulated)
    total, passed = sum(costs.sizes(shard).accumulated for shard in products), 0
    pieces: dict[int, list[Value]] = {}
    for shard in products:
        pieces.setdefault(passed * count // max(total, 1), []).append(shard)
        passed += costs.sizes(shard).accumulated
    for last in list(pieces.values())[-1:]:
        last += [shard for shard in shards if shard not in products]
    return [_Work(sum(_product_seconds(s, costs) for s in each), each) for each in pieces.values()]


def _seconds(choice: _Choice, sites: list[BackwardOp], costs: Costs) -> float:
    """Of backward, if each gradient is reduced as soon as it is complete."""
    last_writers = {shard: op for op in sites for shard in op.writes}
    works, now, link = [], 0.0, 0.0
    for op in sites:
        pieces = choice.get(op, [])
        moved = {shard for piece in pieces for shard in piece.shards}
        seconds = costs.at_size(op.seconds) - sum(piece.seconds for piece in pieces)
        # The operands are copied in every microbatch, and each piece is gathered by itself too.
        copying = costs.at_size(op.operand_seconds) * costs.microbatches * bool(pieces)
        now += copying + len(pieces[1:]) * costs.gather_latency
        works.append(
            _Work(seconds, [s for s in op.writes if last_writers[s] is op and s not in moved])
        )
    for seconds, shards in (*works, *(piece for pieces in choice.values() for piece in pieces)):
        now += seconds
        if sizes := [costs.sizes(shard) for shard in shards]:
            latency = costs.link(sizes[0].link).reduce_latency
            each = (costs.reduce_scatter(size).seconds - latency for size in sizes)
            link = max(link, now) + latency + sum(each)
    return max(now, link)


def _held(op: BackwardOp, pieces: list[_Work], costs: Costs) -> int:
    """The operands, and the gradients that are no products."""
    others = (s for piece in pieces for s in piece.shards if not _product_seconds(s, costs))
    return round(costs.at_size(op.operand_bytes)) + sum(costs.sizes(s).gradient for s in others)


def _fits(choice: _Choice, step: Step, costs: Costs) -> bool:
    """Whether the end of backward has room for it, with all of its collectives in flight."""
    sites = step.find(BackwardOp, step.body)
    tail = sites[max(min(map(sites.index, choice)) - 1, 0) :]
    sizes = [costs.sizes(shard) for shard in {s for op in tail for s in op.operands}]
    in_flight = sum(s.unsharded + s.accumulated + s.sent + s.reduce_buffer for s in sizes)
    gradients = sum(costs.sizes(s).shard_gradient for s in {s for op in sites for s in op.writes})
    state = sum(costs.resident.values()) + (0 if costs.gradients else gradients)
    held = sum(_held(op, pieces, costs) for op, pieces in choice.items())
    activations = max(costs.at_size(op.peak) for op in tail)
    members = min(costs.most_jammed, costs.microbatches)
    return state + in_flight + members * held + activations <= costs.budget * (1 - costs.margin)


def _apply(choice: _Choice, step: Step, costs: Costs) -> None:
    sites, held, made = step.find(SiteOp, step.body), 0, []
    for op in sites[min(map(sites.index, choice)) :]:
        pieces = choice.get(op, []) if isinstance(op, BackwardOp) else []
        if isinstance(op, BackwardOp) and pieces:
            held += _held(op, pieces, costs)
            moved = {shard for piece in pieces for shard in piece.shards}
            left = costs.at_size(op.seconds) - sum(piece.seconds for piece in pieces)
            seconds = max(left, 0) + costs.at_size(op.operand_seconds)
            writes = [shard for shard in op.writes if shard not in moved]
            new = step.site(op.name, op.reads, writes, like=op, seconds=_scaled(seconds, costs))
            assert isinstance(new, SiteOp)
            step.body[step.body.index(op)] = op = new
        live = op.live
        op.set(peak=_plus(op.peak, held, costs), live=_plus(op.live, held, costs))
    for op, pieces in choice.items():
        for piece in pieces:
            new_bytes = sum(costs.sizes(shard).gradient for shard in piece.shards)
            peak = f"{_plus(live, held, costs)} + {new_bytes}"
            held -= _held(op, pieces, costs) * (piece is pieces[-1])
            site = step.site("fsdp.products", [], piece.shards, layer=op.layer)
            site.set(seconds=_scaled(piece.seconds, costs), peak=peak)
            site.set(live=_plus(live, held, costs))
            site.raw.location = op.raw.location
            made.append(site)
    step.body += made
    step.commit()


def _scaled(seconds: float, costs: Costs) -> str:
    return f"{seconds / costs.elements:.4g}*N"


def _plus(formula: str | float, size: int, costs: Costs) -> str | float:
    return f"{formula} + {size}*N/{costs.elements}" if size else formula
