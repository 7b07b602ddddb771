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
from typing import NamedTuple

import torch
from torch import Tensor

from fsdpc.runtime.comm.backlog import Backlog
from fsdpc.runtime.params.collectives import AllReduce, Bucket, Gather, Reduce, Reduction
from fsdpc.runtime.params.residents import ResidentGather, Residents
from fsdpc.runtime.params.rounded import Rounding, new_gather
from fsdpc.runtime.params.weight import Copies, Weight
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, LOSS

MICROBATCH, END = "microbatch", "end"


class Stop(NamedTuple):
    kind: str
    label: str = ""
    gathered: tuple[Gather, ...] = ()
    level: int = 0  # of recomputation


@dataclass(eq=False)
class Program:
    id: str  # a digest of the source, which ranks compare before they run it
    step: Callable[[Machine, int], Iterator[Stop]]
    weights: Mapping[str, Weight]
    resident: Sequence[Bucket] = ()  # that stay unsharded between calls, in the order of use
    deferred: frozenset[Weight] = frozenset()  # whose products wait; see Note [Products]
    early: Sequence[Bucket] = ()  # that an optimizer's step may gather; see Note [Early gathers]
    buckets: dict[tuple[str, ...], Bucket] = field(default_factory=dict)
    rounding: Rounding = field(default_factory=dict)  # see Note [Rounded gathers]

    @cached_property
    def resident_weights(self) -> frozenset[Weight]:
        return frozenset(weight for bucket in self.resident for weight in bucket)


class Machine:
    """The `rt` that emitted code calls: `shards`, and a method for each op that runs."""

    def __init__(
        self,
        program: Program,
        receive: Callable[[Reduction], None],
        backlog: Backlog,
        sends_zeros: bool = False,
        residents: Residents | None = None,
    ) -> None:
        """If `residents` is given, the machine gathers the program's missing resident weights.

        The same weights must be missing on every rank.
        """
        self.program, self.receive, self.backlog = program, receive, backlog
        self.sends_zeros = sends_zeros  # in place of this rank's gradients
        self.live: dict[Gather, None] = {}
        self.parts: dict[int, tuple[list[Tensor], Gather]] = {}  # left on fewer ranks, by bucket
        self.microbatches: deque[int] = deque()
        self.dry = False  # pass over ops without running them
        self.residents = residents
        self.early: dict[Weight, Gather] = {}  # finished early gathers, by their first weight
        self.missing: dict[Weight, Bucket] = {}  # by the first weight of their bucket
        for bucket in program.resident if residents else ():
            if missing := [weight for weight in bucket if weight.resident is None]:
                self.missing[bucket[0]] = missing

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
        if early and (finished := self.early.pop(bucket[0], None)):
            self.live[finished] = None
            return finished
        if bucket[0] in self.program.resident_weights:
            self.live[stand_in := ResidentGather(bucket, **streams)] = None
            return stand_in
        gather = new_gather(bucket, self.program.rounding, **streams)
        self.live[gather] = None
        parts, earlier = self.parts.pop(id(bucket), ([], gather))
        if retained:
            self.run(gather.start_retained)
        else:
            # A program that was skipped to its loss has no parts, on any rank.
            self.run(
                lambda: (
                    gather.start_from(parts, earlier.stamps) if ranks and parts else gather.start()
                )
            )
        return gather

    def reduce_scatter(self, bucket: Bucket, **streams: str) -> Reduction:
        reduction = Reduce(bucket, **streams)
        reduction.sends_zeros = self.sends_zeros
        self.run(reduction.start)
        return reduction

    def all_reduce(self, bucket: Bucket, **streams: str) -> Reduction:
        reduction = AllReduce(bucket, **streams)
        self.run(reduction.start)
        return reduction

    def wait(self, pending: Gather | Reduction) -> Gather | Reduction:
        if isinstance(pending, Gather):
            self.fill(pending)
        self.run(pending.wait if isinstance(pending, Gather) else lambda: self.receive(pending))
        return pending

    def fill(self, due: Gather) -> None:
        """Gathers the missing residents of `due`, waits, and then starts the next missing bucket.

        So only one such gather has buffers at a time.
        """
        if self.dry or not self.missing or not isinstance(due, ResidentGather):
            return
        self._start_fill(due.bucket[0], due)
        self.run(due.copies)
        self._start_fill(next(iter(self.missing), due.bucket[0]), due)

    def _start_fill(self, first: Weight, like: Gather) -> None:
        if (residents := self.residents) and (missing := self.missing.pop(first, None)):
            gather = Gather(missing, like.stream, like.copy_stream)
            self.run(lambda: residents.fill(gather))

    def reshard(self, unsharded: Gather, ranks: int = 0, retain: bool = False) -> None:
        del self.live[unsharded]
        if ranks:
            parts, _ = self.parts[id(unsharded.bucket)] = [], unsharded
            self.run(lambda: parts.extend(unsharded.narrow()))
        self.run(unsharded.retain if retain else unsharded.release)

    def microbatch(self, index: int) -> Stop:
        self.microbatches.append(index)
        return Stop(MICROBATCH)

    def forward(self, label: str, *gathered: Gather, level: int = 0) -> Stop:
        return Stop(FORWARD, label, gathered, level)

    def recompute(self, label: str, *gathered: Gather, level: int) -> None:
        """Does nothing. The backward that follows rebuilds the activations at its first read."""

    def loss(self, *gathered: Gather) -> Stop:
        return Stop(LOSS, LOSS, gathered)

    def backward(self, label: str, *gathered: Gather) -> Stop:
        return Stop(BACKWARD, label, gathered)

    def products(self, *buckets: Bucket) -> None:
        for weight in (weight for bucket in buckets for weight in bucket):
            self.run(weight.catch_up)


class Cursor:
    """One execution of a program. The next agreement comes at a stop of the kind `until`."""

    def __init__(
        self, machine: Machine, count: int, until: str, give_up: Callable[[BaseException], None]
    ) -> None:
        self.machine, self.until, self.give_up = machine, until, give_up
        self.stops = machine.program.step(machine, count)
        self.stop = Stop(MICROBATCH)
        self.entered = False

    @property
    def finished(self) -> bool:
        return self.stop.kind in (self.until, END)

    def advance(self) -> None:
        try:
            self.stop, self.entered = next(self.stops, Stop(END)), False
        except BaseException as error:
            self.give_up(error)
            raise
        self.machine.backlog.raise_error()

    def finish(self) -> None:
        self.machine.backlog.flush()
        while not self.finished:
            self.advance()

    def finish_despite_errors(self) -> None:
        """Finishes the program, with one retry if memory runs out.

        The backlog remembers that error, and will fail the scope.
        """
        try:
            self.finish()
        except torch.OutOfMemoryError:
            self.finish()

    def seek(self, kind: str, label: str) -> bool:
        """Moves to the next such site of this microbatch. False if there is none."""
        if self.machine.backlog.ops or (self.stop.kind == MICROBATCH and self.machine.microbatches):
            return False
        # Each entry of a layer has its own forward site, but a backward site serves many reads.
        fresh = not (self.entered and kind == FORWARD)
        while not (fresh and self.stop[:2] == (kind, label)):
            if self.finished:
                return False
            self.advance()
            if self.stop.kind == MICROBATCH:
                return False
            fresh = True
        self.entered = True
        return True

    def next_microbatch(self) -> int | None:
        """The index of the next microbatch, even if its collectives have already run."""
        while not self.machine.microbatches and not self.finished:
            self.advance()
        return self.machine.microbatches.popleft() if self.machine.microbatches else None

    def copies(self) -> dict[Weight, Copies]:
        """The gather that has each weight of this site."""
        found: dict[Weight, Copies] = {}
        for gather in self.stop.gathered:
            found |= gather.copies()
        return found

    def skip_forward(self) -> None:
        """Moves to the loss without running ops, then gathers what the program holds there."""
        self.machine.dry = True
        self.finish()
        self.machine.dry = False
        for gather in self.machine.live:
            self.machine.fill(gather)
            self.machine.run(gather.start)
