"""What one step did, as plain data: the order of its layers, and what each cost."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from fsdpc.runtime.compat.nested import tensors_in

FORWARD, LOSS, BACKWARD = "forward", "loss", "backward"


class Size(NamedTuple):
    """How large a call's inputs are."""

    elements: int = 1
    longest: int = 1  # the longest dimension after the first, such as the sequence
    rows: int = 0  # the first input's first dimension

    @staticmethod
    def of(inputs: Any) -> Size:
        shapes = [tensor.shape for tensor in tensors_in(inputs) if not tensor.is_nested]
        return Size(
            max(sum(shape.numel() for shape in shapes), 1),
            max([1, *(length for shape in shapes for length in shape[1:])]),
            next((shape[0] for shape in shapes if shape), 0),
        )

    def growth_over(self, known: Size) -> float:
        """A bound on how activations grow. Attention may grow with the length squared."""
        return self.elements / known.elements * max(self.longest / known.longest, 1.0)

    def least_growth_over(self, known: Size) -> float:
        """What activations grow by at least. A mask, say, adds elements and no work."""
        tokens = self.rows * self.longest / max(known.rows * known.longest, 1)
        return min(self.elements / known.elements, tokens)

    def union(self, other: Size) -> Size:
        return Size(*map(max, self, other))


class Baseline(NamedTuple):
    """What one rank holds between its calls, and what it may fill, in bytes."""

    usable: int = 0  # what `memory_budget="auto"` may fill
    shards: int = 0  # with the model's buffers
    optimizer: int = 0  # its state, even before that exists
    optimizer_step: int = 0  # temporaries of its step
    other: int = 0  # other sharded models and, on a GPU, whatever else is allocated
    total: int = 0  # the device's memory, of which a budget such as "80%" is a share
    host: int = 0  # what a plan may fill of the host's memory by default
    movable: int = 0  # of `optimizer`; see Note [Hosted state]
    staging: int = 0
    existing: int = 0  # of `optimizer`, which is on the device already

    def worst(self, other: Baseline) -> Baseline:
        usable, total = min(self.usable, other.usable), min(self.total, other.total)
        host = min(self.host, other.host)
        return Baseline(*map(max, self, other))._replace(usable=usable, total=total, host=host)


class Deferrable(NamedTuple):
    """A backward's products, with times as shares of its site's. See Note [Products]."""

    shares: tuple[float, ...] = ()  # for each of the site's sorted `writes`, if any has a product
    operand_share: float = 0.0  # to copy what they read
    operand_bytes: int = 0


class Droppable(NamedTuple):
    """What a forward could drop for backward to recompute, at each level from 1 on."""

    frees: Sequence[int] = ()  # bytes
    shares: Sequence[float] = ()  # of its site's time, to rebuild them
    obstacle: str = ""  # why it has no levels

    def join(self, other: Droppable) -> Droppable:
        return Droppable(
            tuple(map(max, zip_longest(self.frees, other.frees, fillvalue=0))),
            tuple(map(max, zip_longest(self.shares, other.shares, fillvalue=0.0))),
            max(self.obstacle, other.obstacle),
        )


class Tiles(NamedTuple):
    tokens: int = 0  # of a tile, if the site ran in tiles
    room: int = 0  # the bytes that it then took
    are_possible: bool = False  # it ran whole, but has enough tokens for tiles

    def join(self, other: Tiles) -> Tiles:
        return Tiles._make(map(max, self, other))


@dataclass
class Site:
    """The compute between one layer boundary and the next."""

    kind: str
    label: str
    reads: set[int] = field(default_factory=set)  # ids of weights that must be unsharded
    writes: set[int] = field(default_factory=set)  # ids of weights that get a gradient
    seconds: float = 0.0
    peak: int = 0  # most bytes of activations, temporaries and new gradients at once
    live: int = 0  # bytes of activations when it ends
    regions: list[str] = field(default_factory=list)
    saved: int = 0  # bytes of the tensors that it saves for backward
    levels: Droppable = Droppable()
    products: Deferrable = Deferrable()
    lookups: list[int] = field(default_factory=list)  # embeddings whose gradient adds in place
    chunk: int = 0  # the tokens that its loss took at a time, if that ran in chunks
    input_bytes: int = 0  # that the host could take; see Note [Parked inputs]
    tiles: Tiles = Tiles()

    @property
    def product_shares(self) -> dict[int, float]:
        """The weights whose gradient is a product in this site, with their shares of its time."""
        shares = zip(sorted(self.writes), self.products.shares, strict=False)
        return {number: share for number, share in shares if share}

    def join(self, other: Site) -> Site:
        writes, mine, theirs = self.writes | other.writes, self.product_shares, other.product_shares
        shares = [max(mine.get(each, 0.0), theirs.get(each, 0.0)) for each in sorted(writes)]
        return Site(
            self.kind,
            self.label,
            self.reads | other.reads,
            writes,
            max(self.seconds, other.seconds),
            max(self.peak, other.peak),
            max(self.live, other.live),
            self.regions or other.regions,
            max(self.saved, other.saved),
            self.levels.join(other.levels),
            Deferrable(
                tuple(shares) if mine or theirs else (),
                max(self.products.operand_share, other.products.operand_share),
                max(self.products.operand_bytes, other.products.operand_bytes),
            ),
            sorted({*self.lookups, *other.lookups}),
            max(self.chunk, other.chunk),
            max(self.input_bytes, other.input_bytes),
            self.tiles.join(other.tiles),
        )


@dataclass
class Trace:
    """The sites of a step, in order, with their time and memory.

    Memory is counted as if every layer kept everything, whatever level it ran at.
    """

    sites: list[Site]
    size: Size
    growth: float = 1.0  # the work to plan for, over the work that was measured
    optimizer_seconds: float = 0.0  # that gathers can hide behind, once a step of it has been timed

    @property
    def saved(self) -> int:
        return sum(site.saved for site in self.sites)

    def join(self, other: Trace) -> Trace:
        """A trace in which both fit: each one's sites, in its order, at the larger cost.

        Tiles are for larger inputs, and count memory in another way, so their trace's memory wins.
        """
        if self.is_tiled != other.is_tiled:
            tiled, plain = (self, other) if self.is_tiled else (other, self)
            unmeasured = dict[str, Any](peak=0, live=0, saved=0, input_bytes=0)
            sites = [
                replace(site, levels=Droppable(obstacle=site.levels.obstacle), **unmeasured)
                for site in plain.sites
            ]
            joined = _joined(tiled, replace(plain, sites=sites, size=tiled.size))
            return replace(joined, optimizer_seconds=self.optimizer_seconds)
        return _joined(self, other)

    @property
    def is_tiled(self) -> bool:
        return any(site.tiles.tokens for site in self.sites)

    def without_head(self) -> Trace:
        """Returns the trace without the memory of the sites around the loss, or of held outputs.

        Held outputs are those that the script kept. A chunked loss takes the same memory for any
        number of tokens, so that memory must not be scaled up.
        """
        at = next((i for i, site in enumerate(self.sites) if site.kind == LOSS), len(self.sites))
        sites, held = list(self.sites), self.sites[-1].live
        start = max(at - 1, 0)
        most = (sites[start - 1].live if start else 0) + max([0, *sites[start].levels.frees])
        for index, site in enumerate(sites[start:], start):
            if index <= at + 1:
                peak, live = min(site.peak, most), min(site.live, most)
            else:
                peak, live = max(site.peak - held, 0), max(site.live - held, 0)
            sites[index] = replace(site, peak=peak, live=live)
        return replace(self, sites=sites)

    def updated(self, profile: Trace) -> Trace:
        """Joins a later profile. Its times replace these, if it has any."""
        is_timed = any(site.seconds for site in profile.sites)
        elements = max(self.size.elements, profile.size.elements)

        def timed_for_larger(trace: Trace, counts: bool) -> Trace:
            scale = counts * elements / trace.size.elements
            return replace(
                trace, sites=[replace(s, seconds=s.seconds * scale) for s in trace.sites]
            )

        return timed_for_larger(self, not is_timed).join(timed_for_larger(profile, is_timed))

    def to_json(self) -> Any:
        sites = [
            {**vars(site), "reads": sorted(site.reads), "writes": sorted(site.writes)}
            for site in self.sites
        ]
        return [sites, self.size]

    @staticmethod
    def from_json(data: Any) -> Trace:
        sites = [Site(**each) for each in data[0]]
        for site in sites:
            site.reads, site.writes = set(site.reads), set(site.writes)
            shares, *operands = site.products
            site.products = Deferrable._make([tuple(shares), *operands])
            frees, times, obstacle = site.levels
            site.levels = Droppable(tuple(frees), tuple(times), obstacle)
            site.tiles = Tiles(*site.tiles)
        return Trace(sites, Size(*data[1]))


def _joined(first: Trace, other: Trace) -> Trace:
    labels = [[(site.kind, site.label) for site in trace.sites] for trace in (first, other)]
    matcher = difflib.SequenceMatcher(None, labels[0], labels[1], autojunk=False)
    sites: list[Site] = []
    for tag, start, end, other_start, other_end in matcher.get_opcodes():
        mine, theirs = first.sites[start:end], other.sites[other_start:other_end]
        sites += map(Site.join, mine, theirs) if tag == "equal" else mine + theirs
    size, seconds = first.size.union(other.size), first.optimizer_seconds
    return Trace(_around_one_loss(sites), size, optimizer_seconds=seconds)


def _around_one_loss(sites: list[Site]) -> list[Site]:
    """Merges the loss sites into one, with forward sites before it and backward sites after.

    `Trace.join` may fail to pair the losses of traces that differ a lot.
    """
    losses = [index for index, site in enumerate(sites) if site.kind == LOSS]
    if len(losses) < 2:
        return sites
    first, last = losses[0], losses[-1]
    between = sites[first:last]
    return [
        *sites[:first],
        *(site for site in between if site.kind == FORWARD),
        sites[first].join(sites[last]),
        *(site for site in between if site.kind == BACKWARD),
        *sites[last + 1 :],
    ]
