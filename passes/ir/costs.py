"""The cost model: what the module says about the device, the links and each site.

All of it is data in the IR, so a plan can be made for a machine that is not there.

Note [Launches]
A GPU hides a collective, but the host must still launch it. Where the layers are short, the host is
barely ahead of the GPU, and each launch delays the kernels behind it. Launches then count in a
plan's cost, so weights are kept wherever they fit. Where the layers are long, launches are free.
"""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Annotated, NamedTuple, Self

from fsdpc.passes.ir.dialect import ForwardOp, WeightOp, settings_of, weights_of
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.ir.kinds import (
    Amount,
    Count,
    Goal,
    OfMicrobatches,
    Positive,
    Share,
    kind_of,
    list_of,
)
from fsdpc.passes.ir.op import Value
from fsdpc.passes.ir.step import Step

_COPY_SHARE = 0.02  # of a hidden copy's time, which compute is assumed to lose
# A site that takes so many launches' time lets the host run ahead. An H200 still waited at 18.
_LAUNCHES_HIDDEN = 30


class Sizes(NamedTuple):
    """Bytes of a weight or bucket, and the ranks that it is spread over."""

    unsharded: int  # what a gather allocates, so 0 for resident weights
    gradient: int  # as autograd gives it
    accumulated: int  # unsharded, in the reduce dtype
    shard_gradient: int
    staged: int  # the device's copy of offloaded shards, while they are gathered
    gather_buffer: int  # from a gather's start to its wait
    reduce_buffer: int  # likewise for a reduce-scatter
    ranks: int
    replicas: int
    parts: int = 1
    link: int = 0
    saved: int = 0  # the bytes of `unsharded` that a gather of codes does not send
    code_seconds: float = 0.0
    widened: int = 0  # by the casts that `reduce_buffer` is for

    def buffer_beside(self, local: int) -> int:
        """The reduction's buffer, when the local gradient has so many bytes.

        A sum needs no cast. A rank with one microbatch has no sum, and needs no more than this.
        """
        return self.reduce_buffer - self.widened * (local >= self.accumulated)

    @property
    def sent(self) -> int:
        """One rank's part of `accumulated`."""
        return self.accumulated // self.ranks

    @property
    def groups(self) -> int:
        """Sets of `ranks`, which each run the same gathers and reduce-scatters."""
        return self.replicas * self.parts


class Transfer(NamedTuple):
    """One collective. An offloaded shard's copy runs beside it, and the slower sets `seconds`."""

    seconds: float
    copy_seconds: float
    wire: int  # bytes sent by all ranks together


@dataclass(frozen=True)
class Record:
    """A dictionary attribute of the module, whose fields a subclass declares."""

    ATTRIBUTE = ""

    @classmethod
    def is_on(cls, step: Step) -> bool:
        return bool(step.get(cls.ATTRIBUTE))

    @classmethod
    def of(cls, step: Step) -> Self:
        return cls(**step.get(cls.ATTRIBUTE))

    def store(self, step: Step) -> None:
        step.put(self.ATTRIBUTE, asdict(self))


@dataclass(frozen=True)
class Link:
    """What a collective costs among the ranks that share some weights."""

    gather_latency: Amount = 1e-5
    gather_seconds_per_byte: Amount = 1e-9
    reduce_latency: Amount = 1e-5
    reduce_seconds_per_byte: Amount = 1e-9
    all_reduce_latency: Amount = 0.0
    all_reduce_seconds_per_byte: Amount = 0.0
    copy_seconds_per_byte: Amount = 0.0
    # Compute that a byte of a collective displaces, where the same cores do both.
    lost_seconds_per_byte: Amount = 0.0


@dataclass(frozen=True)
class Costs(Record, Link):
    """Memory is in bytes on one rank. The fields of `Link` are those of link 0."""

    ATTRIBUTE = "fsdp.costs"

    ranks: Positive = 2
    elements: Positive = 1  # the N to plan for
    rows: Count = 0  # of a microbatch of that size, for messages; 0 if unknown
    microbatches: Positive = 1  # the M to plan for
    most_jammed: Positive = 1  # of them in one group; see Note [Jamming]
    jams_forward: bool = True  # False if only their backwards may be interleaved
    member_bytes: Count = 0  # what each member's thread takes for itself
    launch_seconds: Amount = 0.0  # the host's, for each collective; see Note [Launches]
    budget: Count = 1 << 62
    margin: Share = 0.0  # the share of the budget that is left for errors of the forecast
    goal: Goal = "bytes"
    spare: Count = 1 << 62  # the most that resident weights may take
    sync: bool = True  # False under no_sync: reduce nothing
    holding: bool = False  # unsharded gradients are left from an earlier no_sync call
    other_calls: Count = 0  # forwards whose activations are alive throughout

    links: Annotated[tuple[Link, ...], list_of(kind_of(dict))] = ()  # from link 1 on

    shards: Count = 0
    gradients: Count = 0  # `.grad` that exists before the step; 0 if it is None
    optimizer: Count = 0
    optimizer_step: Count = 0
    other: Count = 0
    optimizer_seconds: Amount = 0.0  # of its step, or 0 if no gather can run behind that

    host_budget: Count = 0  # bytes of the host's memory that a plan may fill
    movable: Count = 0  # the part of `optimizer` that may go there; see Note [Hosted state]
    staging: Count = 0  # what the optimizer's step then brings back at once
    host_state: Count = 0  # the part that does, which the planner sets

    @classmethod
    def of(cls, step: Step) -> Self:
        fields = step.get(cls.ATTRIBUTE)
        return cls(links=tuple(Link(**each) for each in fields.pop("links", ())), **fields)

    def store(self, step: Step) -> None:
        unused: tuple[str, ...] = () if self.launch_seconds else ("launch_seconds",)
        unused += () if self.most_jammed > 1 else ("most_jammed", "jams_forward", "member_bytes")
        unused += () if self.host_budget else ("host_budget", "movable", "staging", "host_state")
        fields = asdict(self).items()
        step.put(self.ATTRIBUTE, {k: each for k, each in fields if each != () and k not in unused})

    def link(self, number: int) -> Link:
        return self.links[number - 1] if number else self

    @property
    def resident(self) -> dict[str, int]:
        """What is live before the step starts, by kind."""
        state = {"shards": self.shards, "optimizer state": self.optimizer - self.host_state}
        return state | {"other": self.other, "gradients": self.gradients}

    @property
    def most_hosted(self) -> int:
        return min(self.movable, self.optimizer, self.host_budget)

    @property
    def stepping(self) -> int:
        """What the optimizer's step adds."""
        return self.optimizer_step + self.staging * bool(self.host_state)

    @property
    def hosting_seconds(self) -> float:
        """What the optimizer's step waits for its state. The two directions overlap."""
        return self.host_state * self.copy_seconds_per_byte

    def offloaded_by(self, op: ForwardOp) -> int:
        return round(self.at_size(op.input_bytes)) * op.offload

    def offload_seconds(self, op: ForwardOp) -> float:
        """The copy out runs beside the forward, and the copy back beside a longer backward."""
        copy = self.at_size(op.input_bytes) * self.copy_seconds_per_byte
        forward = self.at_size(op.seconds)
        launches = 2 * self.launch_cost(1.5 * forward)  # the mean of a forward and its backward
        return max(copy - forward, 0.0) + _COPY_SHARE * copy + launches

    def launch_cost(self, site_seconds: float) -> float:
        """What compute loses to one launch, among sites of this length. See Note [Launches]."""
        return self.launch_seconds * (site_seconds < _LAUNCHES_HIDDEN * self.launch_seconds)

    def host_bytes(self, step: Step) -> int:
        offloaded = sum(map(self.offloaded_by, step.find(ForwardOp, step.body)))
        return self.host_state + offloaded * (1 + self.other_calls)

    def at_size(self, formula: str | float) -> float:
        """A site's `seconds`, `peak` or `live`, for the inputs that are planned for."""
        return evaluate(formula, N=self.elements)

    def freed_by(self, op: ForwardOp) -> int:
        return round(self.at_size(op.frees[op.level - 1])) if op.level else 0

    @cached_property
    def sizes(self) -> Callable[[Value], Sizes]:
        """Each shard is added up once, so take new costs after editing its weights."""
        ranks = self.ranks
        return cache(lambda shard: _sizes(shard, ranks))

    def gather(self, size: Sizes, among: int | None = None) -> Transfer:
        """`among` is the size of the groups, if it is not all the ranks that share the weights."""
        link = self.link(size.link)
        among, copy = among or size.ranks, size.staged * link.copy_seconds_per_byte
        sent = size.unsharded - size.saved
        seconds = link.gather_latency + sent * link.gather_seconds_per_byte
        groups = size.ranks // among * size.groups
        return Transfer(max(seconds, copy) + size.code_seconds, copy, sent * (among - 1) * groups)

    def reduce_scatter(self, size: Sizes) -> Transfer:
        link = self.link(size.link)
        copy = size.sent * link.copy_seconds_per_byte * bool(size.staged)
        seconds = link.reduce_latency + size.accumulated * link.reduce_seconds_per_byte
        wire = size.accumulated * (size.ranks - 1) * size.groups
        return Transfer(max(seconds, copy), copy, wire)

    def all_reduce(self, size: Sizes) -> Transfer:
        link = self.link(size.link)
        seconds = link.all_reduce_latency + size.sent * link.all_reduce_seconds_per_byte
        return Transfer(seconds, 0.0, 2 * (size.replicas - 1) * size.accumulated * size.parts)

    def lasting_buffers(self, gathered: Collection[Value], reduced: Collection[Value]) -> int:
        """Bytes that the collectives of these shards hold through the whole step."""
        total = max(map(_fill_buffer, gathered), default=0)
        for shard in {*gathered, *reduced}:
            size, settings = self.sizes(shard), settings_of(shard)
            total += size.unsharded // settings.reshard_to if settings.reshard_to else 0
            total += size.unsharded if settings.retain or settings.retained else 0
            total += size.sent if size.replicas > 1 else 0
        return total


def resident_bytes(step: Step) -> int:
    return sum(weight.bytes for weight in step.find(WeightOp) if weight.resident)


def _fill_buffer(shard: Value) -> int:
    """Residents that are missing are gathered during the step, one bucket at a time."""
    return sum(w.gather_buffer + (w.offloaded_bytes or 0) for w in weights_of(shard) if w.resident)


def _sizes(shard: Value, ranks: int) -> Sizes:
    weights = weights_of(shard)
    trained, ranks = [w for w in weights if not w.frozen], weights[0].ranks or ranks
    gathered = [w for w in weights if not w.resident]
    gradients = {w: w.bytes if w.gradient_bytes is None else w.gradient_bytes for w in trained}
    exact = Sizes(
        sum(w.bytes for w in gathered),
        sum(gradients.values()),
        sum(gradients[w] if w.reduce_bytes is None else w.reduce_bytes for w in trained),
        sum(gradients[w] // ranks if w.shard_bytes is None else w.shard_bytes for w in trained),
        sum(w.offloaded_bytes or 0 for w in gathered),
        sum(w.gather_buffer for w in gathered),
        sum(w.reduce_buffer for w in trained),
        ranks,
        weights[0].replicas,
        weights[0].parts,
        weights[0].link,
        widened=sum(max((w.reduce_bytes or 0) - gradients[w], 0) for w in trained if w.only_casts),
    )
    rounded = [w for w in gathered if w.rounded]
    return with_rounded(exact, rounded) if rounded else exact


def with_rounded(size: Sizes, weights: Collection[WeightOp]) -> Sizes:
    """The sizes of an exact bucket, once these of its weights are rounded."""
    return size._replace(
        gather_buffer=size.gather_buffer + sum(w.code_buffer for w in weights),
        saved=sum(w.bytes - w.code_bytes for w in weights),
        code_seconds=sum(w.code_seconds for w in weights),
    )


@dataclass(frozen=True)
class Forecast(Record):
    """What a plan is expected to cost."""

    ATTRIBUTE = "fsdp.forecast"

    budget: Count
    peak: Count
    activations: Count  # at their own peak
    seconds: OfMicrobatches
    compute_seconds: OfMicrobatches
    wire: OfMicrobatches  # bytes sent by all ranks together
    parts: dict[str, int]  # of the peak

    def plus(self, seconds: float = 0.0, wire: int = 0, wire_each: int = 0) -> Self:
        """With more time and bytes in each step, and `wire_each` in each microbatch."""
        longer, more = f"{self.seconds} + {seconds!r}", f"{self.wire} + {wire} + {wire_each}*M"
        return replace(self, seconds=longer, wire=more)
