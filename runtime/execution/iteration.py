"""One forward and its backward, or one accumulation step, following a program where it can."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.channel import each_field, if_equal
from fsdpc.runtime.execution import scopes
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.meter import Meter
from fsdpc.runtime.execution.phases import Phase, transition
from fsdpc.runtime.execution.plan_cache import Choice
from fsdpc.runtime.execution.program import END, Cursor, Machine, Program
from fsdpc.runtime.params.collectives import Gather, Reduce
from fsdpc.runtime.params.group import with_retained
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.rounded import EXACT, Rounding, usable, with_rounding
from fsdpc.runtime.params.weight import Copy, Weight
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.shortages import Shortage
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, LOSS

_merge_backwards = each_field(if_equal, min)

_OVERWRITTEN = (
    "fsdpc: a layer's input was changed between its forward and backward, which still needs it. "
    "Change a clone of it."
)


class Call(Protocol):
    """One call of a unit, as its iteration knows it."""

    params: ParamSet
    label: str
    copies: dict[Weight, Copy]
    shown: dict[Weight, Tensor]
    saved: dict[Weight, None]
    rebuilds_from_weights: bool

    def read_again(self) -> dict[Weight, Copy]: ...

    def renew(self, weight: Weight, values: Tensor) -> None: ...

    def holds(self, weight: Weight) -> bool: ...

    def has_changed(self, weight: Weight) -> bool: ...

    def check_unchanged(self, suspects: Collection[Weight] = ()) -> None: ...

    def close(self) -> None: ...


@dataclass
class Calls:
    """The unit calls that one microbatch is inside, and the weights that they have been given."""

    stack: list[Call] = field(default_factory=list)  # entered and not left, outermost first
    unplanned: Call | None = None  # for a weight that is read outside its unit
    tokens: dict[ParamSet, Tensor] = field(default_factory=dict)  # what each unit's node takes
    open: dict[int | None, tuple[Call, Weight]] = field(default_factory=dict)  # by storage
    fetched: dict[Weight, Copy] = field(default_factory=dict)  # for the current backward site
    fetched_for: object = None  # a call that has all of its saved weights there
    # Each slot of a module that holds an unsharded weight, and the value that it does not hold.
    swapped: list[list[Any]] = field(default_factory=list)
    # Each gives an input's checksums from its forward and from now. See Note [Exposed inputs].
    checks: list[Callable[[], tuple[Tensor, Tensor] | None]] = field(default_factory=list)
    may_penalise: bool = False  # the script may ask for a second derivative; see second_order.py

    def note_inputs(self, inputs: Sequence[Tensor]) -> None:
        """A gradient penalty starts by making one of the model's inputs require a gradient."""
        plain = (each for each in inputs if type(each) is Tensor)
        self.may_penalise |= any(each.requires_grad and each.is_leaf for each in plain)

    def check_inputs(self, may_wait: bool) -> None:
        checks, self.checks = self.checks, []
        if sums := [pair for check in checks if (pair := check())]:
            then, now = map(torch.cat, zip(*sums, strict=True))
            if not may_wait:
                compat.assert_later((then == now).all(), _OVERWRITTEN)
            elif not torch.equal(then, now):
                raise RuntimeError(_OVERWRITTEN)

    def note_rebuilding(self) -> None:
        """The running calls' backward will make again, from their weights, what forward made."""
        for call in self.stack:
            call.rebuilds_from_weights = True

    def suspend(self) -> None:
        """Puts the shards back on the modules, while another microbatch runs."""
        for each in reversed(self.swapped):
            table, name, other = each
            table[name], each[2] = other, table[name]

    def resume(self) -> None:
        for each in self.swapped:
            table, name, other = each
            table[name], each[2] = other, table[name]

    def leave_site(self) -> None:
        self.fetched, self.fetched_for = {}, None

    def end_unplanned(self, check: bool = True) -> None:
        call, self.unplanned = self.unplanned, None
        if call is not None:
            with contextlib.closing(call):
                if check:
                    call.check_unchanged()


class Iteration:
    """The state of one forward and its backward, or of one accumulation step.

    The forward's autograd graph owns this object, so what it keeps is freed with that graph.
    """

    def __init__(
        self, params: ParamSet, coordinator: Coordinator[Iteration], choice: Choice | None = None
    ) -> None:
        self.params, self.coordinator, self.choice = params, coordinator, choice or Choice()
        self.phase, self.sync = Phase.IDLE, params.sync
        self.closed_from = Phase.IDLE  # the phase before the latest close
        self.has_graph = False  # its forward has returned something to differentiate
        self.cursor: Cursor | None = None
        self.is_at_loss = False  # and so is its cursor
        self.calls = Calls()
        self.meter = Meter(self.choice, coordinator.peers.streams, self.calls.open)
        # Weights that it fetched outside a program, and keeps under `reshard_after_forward=False`.
        self.kept: set[Weight] = set()
        # `rounding` is this iteration's own. `rounding_again` is that of the forward whose graph
        # autograd is running. See Note [Rounded gathers].
        self.rounding = self.rounding_again = self.program.rounding if self.program else EXACT

    @property
    def program(self) -> Program | None:
        return self.choice.program

    def move_to(self, phase: Phase) -> None:
        if phase is Phase.CLOSING:
            self.closed_from = self.phase
        self.phase = transition(self.phase, phase)
        if phase is Phase.AT_LOSS:
            self.coordinator.at_loss[self] = None
        else:
            self.coordinator.at_loss.pop(self, None)

    def _join_scope(self, phase: Phase) -> None:
        self.move_to(phase)
        self.coordinator.scopes[-1].iterations.append(self)
        self.coordinator.iteration = self

    def start_forward(self) -> None:
        self._join_scope(Phase.FORWARD)
        if self.program is not None:
            self._start_program(self.program, 1, LOSS)

    def start_accumulation(self, count: int, empty_loop: Callable[[], Program]) -> None:
        self._join_scope(Phase.FORWARD)
        if torch.is_grad_enabled():
            self.coordinator.gradients.begin(
                self.params.id, self.sync, self.params.is_last_backward
            )
        self._start_program(self.program or empty_loop(), count, END)

    def _start_program(self, program: Program, count: int, until: str) -> Cursor:
        coordinator = self.coordinator
        machine = Machine(program, coordinator.copies, coordinator.gradients, coordinator.backlog)
        self.cursor = Cursor(machine, count, until, coordinator.give_up)
        self.cursor.advance()
        return self.cursor

    def finish_program(self) -> None:
        if self.cursor is not None:
            self.cursor.finish()

    def paused(self) -> AbstractContextManager[None]:
        return self.meter.paused()

    @property
    def reused(self) -> frozenset[Weight]:
        """The weights whose copies it needs in the table."""
        return self.program.reused.union(self.kept) if self.program else frozenset(self.kept)

    def holding(self) -> int:
        """A bound on the bytes that this iteration holds at its loss, as far as that is known."""
        profiler = self.meter.profiler
        return self.choice.holds if self.program or not profiler else profiler.live

    def held_copies(self) -> Iterator[Copy]:
        for gather in list(self.cursor.machine.live) if self.cursor else ():
            yield from gather.copies.values()

    def make_room(self, excess: int = 0) -> None:
        """Evicts cached weights until they fit in the plan's room, less `excess` bytes.

        Weights that this call or a pending backward needs are neither evicted nor counted.
        """
        if (copies := self.coordinator.copies).held:
            waiting = (e.reused if e.cursor else e.kept for e in self.coordinator.at_loss)
            copies.make_room(self.reused.union(copies.wanted, *waiting), self.choice.room - excess)

    def enter(self, label: str, weights: Collection[Weight]) -> dict[Weight, Copy]:
        """A layer begins its forward. Returns its unsharded weights."""
        calls, recorder, activations = self.calls, self.meter.recorder, self.meter.activations
        calls.end_unplanned()
        calls.leave_site()
        self.rounding_again = self.rounding
        recorder.pause()
        if self.meter.on_site is not None:
            self.meter.on_site(FORWARD)
        recorder.begin(FORWARD, label)
        if excess := activations.excess():
            self.make_room(excess)
            self.coordinator.peers.platform.buffers.set_room(0)
        activations.enter(label)
        recorder.site.reads.update([weight.id for weight in weights])
        recorder.site.reads.update([weight.id for call in calls.stack for weight in call.copies])
        return self._fetch(FORWARD, label, weights)

    def read_again(self, label: str, weights: Collection[Weight]) -> dict[Weight, Copy]:
        """A layer's backward, or its recomputation, needs unsharded weights."""
        calls, recorder = self.calls, self.meter.recorder
        site = recorder.site
        if recorder.reach_backward(label) is not site:
            calls.leave_site()
        if missing := [weight for weight in weights if weight not in calls.fetched]:
            recorder.site.reads.update([weight.id for weight in weights])
            calls.fetched |= self._fetch(BACKWARD, label, missing)
        return calls.fetched

    def _fetch(self, kind: str, label: str, weights: Collection[Weight]) -> dict[Weight, Copy]:
        meter, cursor, found = self.meter, self.cursor, dict[Weight, Copy]()
        meter.recorder.pause()
        if cursor is not None and cursor.seek(kind, label):
            found = self.coordinator.copies.current(cursor.copies(), weights)
            if cursor.machine.program.rounding:
                found = usable(found, self.rounding_again)
            if kind == FORWARD:
                meter.activations.planned = cursor.stop.level
                meter.activations.place = cursor.stop.place
        if len(found) < len(weights):
            meter.left_plan = True
            found |= self._fetch_unplanned(kind, [w for w in weights if w not in found])
        if self.rounding_again:
            found = with_rounding(found, self.rounding_again)
        meter.recorder.resume()
        return found

    def repeat(self, rounding: Rounding) -> Iteration:
        """Switches to `rounding`, that of the forward whose graph autograd has reached."""
        if rounding is not self.rounding_again and rounding != self.rounding_again:
            self.calls.leave_site()
            self.rounding_again = rounding
        return self

    def _fetch_unplanned(self, kind: str, weights: list[Weight]) -> dict[Weight, Copy]:
        """Fetches weights that the program did not provide, from the table or by request.

        Outside a scope the ranks have not compared their tables, so only pinned copies serve.
        """
        coordinator, copies = self.coordinator, self.coordinator.copies
        held = {w: w.copy for w in weights if coordinator.scopes or w.is_pinned}
        found = copies.current(held, weights)
        if missing := [weight for weight in weights if weight not in found]:
            for gather in coordinator.request(Gather.kind, missing):
                found |= gather.copies
        for copy in found.values():
            copy.arrival.wait()
        if kind == FORWARD and coordinator.scopes and not torch.is_inference_mode_enabled():
            stay = [w for w in missing if w.group.reshard_after_forward is False]
            copies.keep(found[weight] for weight in stay)
            self.kept.update(stay)
        return found

    def deposit(self, label: str, weights: Sequence[Weight], grads: list[Tensor | None]) -> None:
        """A layer's backward has ended with these gradients of its unsharded weights."""
        self.calls.end_unplanned()
        self.calls.leave_site()
        self.coordinator.gradients.add(weights, grads, self.sync)
        if self.kept:
            self.coordinator.copies.evict(self.kept.intersection(weights))
            self.kept.difference_update(weights)
        self.meter.recorder.wrote(label, weights)

    def move_on(self, label: str, weights: Sequence[Weight]) -> None:
        """Starts the collectives that follow a `deposit`."""
        scope = self.coordinator.gradients.scope
        with self.meter.paused():
            if self.cursor is not None and self.cursor.seek(BACKWARD, label):
                self.cursor.leave()
            elif due := [weight for weight in weights if weight in scope.due]:
                self.meter.left_plan = True
                if not scope.reduces_at_close:
                    self.coordinator.request(Reduce.kind, due)

    def reach_loss(self) -> None:
        self.calls.end_unplanned()
        self.meter.recorder.pause()
        if self.meter.on_site is not None:
            self.meter.on_site(LOSS)
        while self.meter.activations.at_loss:
            self.meter.activations.at_loss.pop()()
        self.meter.recorder.begin(LOSS, LOSS)
        self.coordinator.comparisons.send()
        self.is_at_loss = self.cursor is not None and self.cursor.seek(LOSS, LOSS)

    def leave_loss(self) -> None:
        self.meter.recorder.begin(BACKWARD)
        cursor = self.cursor
        if (
            cursor is not None
            and cursor.stop.kind == LOSS
            and (self.is_at_loss or not cursor.turns)
        ):
            cursor.leave()
        self.meter.recorder.resume()
        self.calls.check_inputs(may_wait=not self.coordinator.peers.streams.runs_behind)

    def for_backward(self) -> Iteration:
        """The iteration that a backward event belongs to. The first event starts the backward."""
        coordinator = self.coordinator
        current = coordinator.iteration
        if current is self:
            return self
        # An accumulation step, or a forward that differentiates, has one iteration throughout.
        if current and (
            coordinator.gradients.scope.selective or not coordinator.scopes[-1].is_backward
        ):
            return current.repeat(self.rounding)
        if self.phase is Phase.BACKWARD:
            # Autograd went back and forth between two forwards. This one's program has ended.
            if current is not None:
                current.finish_program()
            coordinator.iteration = self
        elif compat.in_backward():
            # `autograd.grad` may want no weight's gradient, and leaves the real backward to come.
            selective = compat.backward_is_selective()
            iteration = Iteration(self.params, coordinator) if selective else self
            iteration.sync |= selective
            iteration.calls.checks = list(self.calls.checks)
            iteration.repeat(self.rounding).start_backward(selective)
            return iteration
        return self

    def start_backward(self, selective: bool) -> None:
        coordinator = self.coordinator
        subject = {"what": "a backward", "only_some_inputs": selective}
        self._follow_settings()
        program = self.program
        detail = [program and f"{self.params.id} {program.id}", int(self.cursor is not None)]
        if not (coordinator.scopes and coordinator.scopes[-1].is_backward):
            coordinator.gradients.forget_zeroed()
            scope = scopes.open_scope(coordinator, subject, detail, _merge_backwards, True)
            merged = scope.detail if scope.joint else None
            coordinator.gradients.scope.selective = selective
            compat.after_backward(_BackwardEnd(coordinator))
        else:
            agreed = coordinator.agree_on_copies(subject, detail, _merge_backwards)
            merged = agreed and agreed.detail
        self._join_scope(Phase.BACKWARD)
        if not selective:
            coordinator.gradients.begin(self.params.id, self.sync, self.params.is_last_backward)
        is_intact = all(weight.copy for weight in program.resident_weights) if program else False
        self.make_room()
        if program is None or not (merged and merged[0]):
            self.cursor = None
        else:
            if not (merged[1] and is_intact):
                self._start_program(program, 1, LOSS).skip_forward()
            assert self.cursor is not None
            self.cursor.until = END
        self.leave_loss()

    def _follow_settings(self) -> None:
        """Switches plans if the script changed a setting since the forward, as FSDP2 allows."""
        cache, key = self.meter.cache, self.choice.key
        if self.program is None:
            return
        constraints = with_retained(self.params.constraints(), key.constraints)
        if constraints != key.constraints:
            key = key._replace(constraints=constraints)
            program = cache.plan(key).program(1) if cache and cache.trace else None
            self.choice = self.meter.choice = replace(self.choice, program=program, key=key)
            self.cursor = None

    def drop_weights(self) -> None:
        """Frees the unsharded weights that the forward kept. Backward will gather them again."""
        self.cursor, self.kept = None, set()

    def take_reports(self, shortage: Shortage, failed: bool) -> list[tuple[str, Report]]:
        return self.meter.take_reports(shortage, not (failed or self.awaits_backward()))

    def awaits_backward(self) -> bool:
        return self.has_graph and self.closed_from is Phase.FORWARD

    def leave(self, succeeded: bool) -> None:
        """Cleans up after the scope closes. The cursor is kept only if a backward may follow."""
        self.calls.end_unplanned(check=False)
        self.calls.leave_site()
        self.calls.tokens = {}
        if not self.coordinator.scopes:  # all forwards inside `generate` count as one call
            self.params.end_call()
        if succeeded and self.awaits_backward():
            self.move_to(Phase.AT_LOSS)
        else:
            self.move_to(Phase.IDLE if succeeded else Phase.FAILED)
            self.meter.cache = None
            self.coordinator.copies.evict(self.kept)
            self.drop_weights()


def at_loss(params: ParamSet, coordinator: Coordinator[Iteration]) -> list[Iteration]:
    """A model's forwards that await their backward, oldest first."""
    return [each for each in coordinator.at_loss if each.params is params]


def backward_iteration(params: ParamSet, coordinator: Coordinator[Iteration]) -> Iteration:
    """The iteration for a recomputation, which does not say which forward it repeats."""
    latest = coordinator.iteration or next(reversed(at_loss(params, coordinator)), None)
    return (latest or Iteration(params, coordinator)).for_backward()


class _BackwardEnd:
    """The callback that closes a backward's scope.

    Autograd has no hook for a failed backward, but it does drop this callback uncalled. A finalizer
    then closes the scope with an error.
    """

    def __init__(self, coordinator: Coordinator[Iteration]) -> None:
        self.coordinator = coordinator
        self.on_drop = weakref.finalize(self, scopes.abandon, coordinator, coordinator.scopes[-1])
        self.on_drop.atexit = False

    @compat.untraced
    def __call__(self) -> None:
        self.on_drop.detach()
        scopes.close_scope(self.coordinator)
