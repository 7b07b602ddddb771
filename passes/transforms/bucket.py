"""Chooses which weights travel together."""

import math
from dataclasses import dataclass

from fsdpc.passes.ir import dialect
from fsdpc.passes.ir.costs import Costs, Link
from fsdpc.passes.ir.dialect import SHARD, BackwardOp, ForwardOp, ProductsOp, SiteOp, WeightOp
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.op import Value
from fsdpc.passes.ir.step import Step

# A piece of a split bucket takes at least this many latencies, so splitting costs under 1%.
_PIECE_LATENCIES = 128
_MOST_PIECES = 4


@dataclass
class _Group:
    weights: list[WeightOp]
    sites: tuple[int, ...]  # the forward sites that read it
    dtypes: tuple[object, ...]  # and whatever else the weights of a collective must share
    even: float  # the size at which a collective on its link spends as long on bytes as on latency

    @property
    def by_hand(self) -> bool:
        return self.weights[0].group is not None

    @property
    def bytes(self) -> int:
        return sum(weight.bytes for weight in self.weights)


@dataclass(frozen=True)
class Bucket:
    """Needs sites that read shards. Afterwards they read one bucket per layer, dtype and link.

    With `resize`, its link's costs decide more: a bucket that takes less time than a collective's
    latency joins its neighbour, and a very long one is split, so that others can pass it.
    A group that was made by hand stays as it is, and so does each piece of deferred products.

        "fsdp.forward"(%q, %k)    =>    %b = "fsdp.bucket"(%q, %k)
                                        "fsdp.forward"(%b)
    """

    needs = ("defer-products",)
    resize: bool = True

    def __call__(self, step: Step) -> None:
        for op in step.ops():
            if isinstance(op, (dialect.Collective, dialect.BucketOp)):
                raise BrokenRule("precondition", op, "exists already; bucket must run first, once")
        costs = Costs.of(step)
        groups = _by_layer(step, costs)
        if self.resize and groups:
            groups = [piece for g in _merged(groups, costs) for piece in _split(g)]
        buckets: dict[Value, Value] = {}
        made = []
        for group in groups:
            first, last = group.weights[0], group.weights[-1]
            names = (each.fqn if each.layer is None else each.layer for each in (first, last))
            label = " to ".join(dict.fromkeys(names))
            shards = [weight.result for weight in group.weights]
            made.append(op := step.create("fsdp.bucket", shards, SHARD, like=first, label=label))
            buckets |= dict.fromkeys(shards, op.result)
        for ops in step.segments():
            for index, op in enumerate(ops):
                if isinstance(op, SiteOp):
                    reads, writes = (
                        list(dict.fromkeys(buckets.get(shard, shard) for shard in shards))
                        for shards in (op.reads, op.writes)
                    )
                    ops[index] = step.site(op.name, reads, writes, like=op)
        end = max((i for i, op in enumerate(step.before) if isinstance(op, WeightOp)), default=0)
        step.before[end + 1 : end + 1] = made
        step.commit()


def _even(link: Link) -> float:
    rate = link.gather_seconds_per_byte
    return link.gather_latency / rate if rate else math.inf


def _by_layer(step: Step, costs: Costs) -> list[_Group]:
    sites: dict[WeightOp, list[int]] = {}
    for index, site in enumerate(step.find(SiteOp, step.body)):
        for shard in site.operands:
            uses = sites.setdefault(dialect.settings_of(shard), [])
            if isinstance(site, ForwardOp):
                uses.append(index)
    read_again = {shard.op for site in step.find(BackwardOp, step.body) for shard in site.reads}
    again = {tuple(sites[weight]) for weight in sites if weight in read_again}
    pieces = {shard.op: op for op in step.find(ProductsOp, step.body) for shard in op.writes}
    groups: dict[object, _Group] = {}
    for weight, uses in sites.items():
        settings = [getattr(weight, name) for name in ("constant", *dialect.BUCKET_SETTINGS)]
        owners = (weight.group, weight.model, None if weight.group else pieces.get(weight))
        dtypes = (*owners, weight.dtype, weight.reduce_dtype, weight.link, weight.parts, *settings)
        even = _even(costs.link(weight.link))
        # A large weight that backward does not read, such as an embedding, is not gathered again.
        apart = tuple(uses) in again and weight not in read_again and weight.bytes > 4 * even
        key = (tuple(uses), dtypes, apart) if weight.group is None else dtypes
        groups.setdefault(key, _Group([], tuple(uses), dtypes, even)).weights.append(weight)
    return list(groups.values())


def _merged(groups: list[_Group], costs: Costs) -> list[_Group]:
    limit = 1.25 * max(group.bytes for group in groups)
    if costs.goal == "auto":
        # Speed comes first here, but overlap still needs several buckets.
        limit = max(limit, sum(group.bytes for group in groups) / 8)
    result: list[_Group] = []
    open_groups: dict[object, tuple[_Group, int]] = {}
    for group in groups:
        previous, site = open_groups.get(group.dtypes, (None, 0))
        if len(group.sites) != 1 or group.by_hand:
            result.append(group)
            continue
        if (
            previous is not None
            and group.sites[0] == site + 1
            and min(previous.bytes, group.bytes) < group.even
            and previous.bytes + group.bytes <= limit
        ):
            previous.weights += group.weights
        else:
            result.append(previous := group)
        open_groups[group.dtypes] = (previous, group.sites[0])
    return result


def _split(group: _Group) -> list[_Group]:
    count = min(int(group.bytes / max(_PIECE_LATENCIES * group.even, 1)), _MOST_PIECES) or 1
    if group.by_hand:
        return [group]
    pieces = [_Group([], group.sites, group.dtypes, group.even) for _ in range(count)]
    total, passed = max(group.bytes, 1), 0
    for weight in group.weights:
        middle = passed + weight.bytes / 2
        pieces[min(int(middle / total * count), count - 1)].weights.append(weight)
        passed += weight.bytes
    return [piece for piece in pieces if piece.weights]
