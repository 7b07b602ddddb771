"""Runs an emitted program. It is a generator, suspended wherever the model computes.

The model's own forward and autograd's backward do the computing. At each layer boundary they
move a cursor on to that layer's site, and the program issues the collectives on the way. A site
that a rank does not reach is passed with no compute, so all ranks issue the same collectives.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch

from fsdpc.runtime.comm.backlog import Backlog
from fsdpc.runtime.execution.activations import NOWHERE, Place
from fsdpc.runtime.params.collectives import AllReduce, Bucket, Gather, Reduce, Reduction, Reuse
from fsdpc.runtime.params.copies import Copies
from fsdpc.runtime.params.gradients import Gradients
from fsdpc.runtime.params.rounded import Rounding, new_gather
from fsdpc.runtime.params.weight import Copy, Weight
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, LOSS

MICROBATCH, END = "microbatch", "end"


class Stop(NamedTuple):
    kind: str
    label: str = ""
    gathered: tuple[Gather, ...] = ()
    level: int = 0  # of recomputation
    member: int = 0  # of the group; see Note [Jamming]
    place: Place = NOWHERE


class Turns(Protocol):
    """Moves the cursor for a group, in which each member must wait for its own sites."""

    def seek(self, kind: str, label: str) -> bool: ...

    def leave(self) -> None: ...


@dataclass(eq=False)
class Program:
    id: str  # a digest of the source, which ranks compare before they run it
    step: Callable[[Machine, int], Iterator[Stop]]
    weights: Mapping[str, Weight]
    resident: Sequence[Bucket] = ()  # that stay unsharded between calls, in the order of use
    deferred: frozenset[tuple[str, Weight]] = frozenset()  # by layer; see Note [Products]
    early: Sequence[Bucket] = ()  # that an optimizer's step may gather; see Note [Early gathers]
    buckets: dict[tuple[str, ...], Bucket] = field(default_factory=dict)
    rounding: Rounding = field(default_factory=dict)  # see Note [Rounded gathers]
    chunk: int = 0  # the tokens that a chunked loss takes at a time, if the plan says
    host_state: int = 0  # bytes; see Note [Hosted state]

    @cached_property
    def resident_weights(self) -> frozenset[Weight]:
        return frozenset(weight for bucket in self.resident for weight in bucket)

    @cached_property
    def reused(self) -> frozenset[Weight]:
        """The weights whose copies it takes from the table, and counts in its own memory."""
        return self.resident_weights.union(*self.early)


class Machine:
    """The `rt` that emitted code calls: `shards`, and a method for each op that runs."""

    def __init__(
        self, program: Program, copies: Copies, gradients: Gradients, backlog: Backlog
    ) -> None:
        """The ranks must have just compared their tables. See Note [Copies]."""
        self.program, self.copies, self.gradients = program, copies, gradients
        self.backlog = backlog
        self.live: dict[Gather, None] = {}
        self.parts: dict[int, list[Copy]] = {}  # left on fewer ranks, by bucket
        self.microbatches: deque[range] = deque()  # each is a group
        self.parked: dict[tuple[str, int], list[list[Any]]] = {}  # see Note [Parked inputs]
        self.dry = False  # pass over ops without running them
        # Each by its bucket's first weight: the early gathers that have run, the program's reuse of
        # each, and the resident weights that the table lacks.
        self.early = {each[0] for each in program.early if all(w.copy for w in each)}
        self.consuming: set[Gather] = set()
        self.missing = {
            bucket[0]: missing
            for bucket in program.resident
            if (missing := [weight for weight in bucket if weight.copy is None])
        }

    def run(self, op: Callable[[], object]) -> None:
        if not self.dry:
            self.backlog.run(op)

    def shards(self, *names: str) -> Bucket:
        if names not in self.program.buckets:
            self.program.buckets[names] = [self.program.weights[name] for name in names]
        return self.program.buckets[names]

    def all_gather(
        self,
        bucket: Bucket,
        ranks: int = 0,
        retained: bool = False,
        early: bool = False,
        **streams: str,
    ) -> Gather:
        gather: Gather
        if early and bucket[0] in self.early:
            self.early.remove(bucket[0])
            self.consuming.add(gather := Reuse(bucket, **streams))
        elif retained:
            gather = Reuse(bucket, **streams)
        else:
            gather = new_gather(bucket, self.program.rounding, **streams)
            # A program that was skipped to its loss has no parts, on any rank.
            parts = self.parts.pop(id(bucket), [])
            self.run(lambda: gather.start_from(parts) if ranks and parts else gather.start())
        self.live[gather] = None
        return gather

    def reduce_scatter(self, bucket: Bucket, **streams: str) -> Reduction:
        self.run((reduction := Reduce(bucket, **streams)).start)
        return reduction

    def all_reduce(self, bucket: Bucket, **streams: str) -> Reduction:
        self.run((reduction := AllReduce(bucket, **streams)).start)
        return reduction

    def wait(self, pending: Gather | Reduction) -> Gather | Reduction:
        if isinstance(pending, Gather):
            self.fill(pending)
            self.run(pending.wait)
        else:
            self.run(lambda: self.gradients.receive(pending))
        return pending

    def fill(self, due: Gather) -> None:
        """Gathers the missing residents of `due`, waits, and then starts the next missing bucket.

        So only one such gather has buffers at a time.
        """
        if self.missing and isinstance(due, Reuse) and not self.dry:
            self._start_fill(due.bucket[0], due)
            self.run(due.arrived)
            self._start_fill(next(iter(self.missing), due.bucket[0]), due)

    def _start_fill(self, first: Weight, like: Gather) -> None:
        if missing := self.missing.pop(first, None):
            gather = Gather(missing, like.stream, like.copy_stream)
            self.run(lambda: start_and_keep(gather, self.copies))

    def reshard(self, unsharded: Gather, ranks: int = 0, retain: bool = False) -> None:
        del self.live[unsharded]
        # An early gather's copies leave the table here. They may be among the parts, or be kept.
        is_consumed = unsharded in self.consuming
        self.consuming.discard(unsharded)
        if ranks:
            parts = self.parts[id(unsharded.bucket)] = []
            self.run(lambda: parts.extend(unsharded.narrow()))
        if retain:
            self.run(lambda: self.copies.keep(unsharded.arrived().values(), pinned=True))
        if is_consumed:
            self.copies.evict(unsharded.bucket)
        self.run(unsharded.release)

    def microbatch(self, index: int, jam: int = 1) -> Stop:
        self.microbatches.append(range(index, index + jam))
        return Stop(MICROBATCH, member=-1)

    def forward(
        self, label: str, *gathered: Gather, level: int = 0, member: int = 0, **settings: int
    ) -> Stop:
        place = NOWHERE
        if settings:
            place = Place([] if settings.pop("offload", False) else None, **settings)
        if place.parked is not None:
            self.parked.setdefault((label, member), []).append(place.parked)
        return Stop(FORWARD, label, gathered, level, member, place)

    def reload(self, label: str, member: int = 0) -> None:
        """An input that this does not reach comes back when backward first reads it."""
        for reference in self.parked[label, member].pop():
            if not (self.dry or self.backlog.ops) and (parked := reference()) is not None:
                parked.reload()

    def recompute(self, label: str, *gathered: Gather, level: int, member: int = 0) -> None:
        """Does nothing. The backward that follows rebuilds the activations at its first read."""

    def loss(self, *gathered: Gather, member: int = 0) -> Stop:
        return Stop(LOSS, LOSS, gathered, member=member)

    def backward(self, label: str, *gathered: Gather, member: int = 0) -> Stop:
        return Stop(BACKWARD, label, gathered, member=member)

    def products(self, *buckets: Bucket) -> None:
        for weight in (weight for bucket in buckets for weight in bucket):
            self.run(weight.gradient.run_deferred)


def start_and_keep(gather: Gather, copies: Copies, pinned: bool = False) -> None:
    # A copy made in inference mode could not serve a later call that trains.
    with torch.inference_mode(False), torch.no_grad():
        gather.start()
    copies.keep(gather.copies.values(), pinned)


class Cursor:
    """One execution of a program. The next agreement comes at a stop of the kind `until`."""

    def __init__(
        self, machine: Machine, count: int, until: str, give_up: Callable[[BaseException], None]
    ) -> None:
        self.machine, self.until, self.give_up = machine, until, give_up
        self.stops = machine.program.step(machine, count)
        self.stop = Stop(MICROBATCH)
        self.entered = False
        self.turns: Turns | None = None
        self.on_pass: Callable[[Stop], None] | None = None  # before it moves on from a stop

    @property
    def finished(self) -> bool:
        return self.stop.kind in (self.until, END)

    def advance(self) -> None:
        try:
            if self.on_pass is not None:
                self.on_pass(self.stop)
            self.stop, self.entered = next(self.stops, Stop(END)), False
        except BaseException as error:
            self.give_up(error)
            raise
        self.machine.backlog.raise_error()

    def finish(self) -> None:
        self.machine.backlog.flush()
        while not self.finished:
            self.advance()

    def is_between_groups(self) -> bool:
        """Whether the program has no more sites for the microbatches that are running."""
        is_next_due = self.stop.kind == MICROBATCH and bool(self.machine.microbatches)
        return is_next_due or self.finished or bool(self.machine.backlog.ops)

    def offers(self, site: tuple[str, str] | None) -> bool:
        """Whether the stop is this site. With None, any site will do."""
        # Each entry of a layer has its own forward site, but a backward site serves many reads.
        is_spent = self.entered and self.stop.kind == FORWARD
        return site in (None, self.stop[:2]) and not is_spent

    def seek(self, kind: str, label: str) -> bool:
        """Moves to the next such site of this microbatch. False if there is none."""
        if self.turns is not None:
            found = self.turns.seek(kind, label)
        else:
            while not (self.offers((kind, label)) or self.is_between_groups()):
                self.advance()
            found = self.offers((kind, label)) and not self.machine.backlog.ops
        self.entered |= found
        return found

    def leave(self) -> None:
        """Ends the site that `seek` has found."""
        self.advance() if self.turns is None else self.turns.leave()

    def next_group(self) -> range | None:
        """The indices of the next microbatches, even if their collectives have already run."""
        while not self.machine.microbatches and not self.finished:
            self.advance()
        return self.machine.microbatches.popleft() if self.machine.microbatches else None

    def copies(self) -> dict[Weight, Copy]:
        """The copies that the program has for this site."""
        found: dict[Weight, Copy] = {}
        for gather in self.stop.gathered:
            found |= gather.arrived()
        return found

    def skip_forward(self) -> None:
        """Moves to the loss without running ops, then gathers what the program holds there."""
        self.machine.dry = True
        self.finish()
        self.machine.dry = False
        for gather in self.machine.live:
            self.machine.fill(gather)
            self.machine.run(gather.start)
