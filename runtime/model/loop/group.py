"""Runs a group of microbatches in the order of a jammed program. See Note [Jamming].

Each member runs the script's own code on a thread of its own. Where it reaches a site that is not
due, it passes the baton to the member whose site is. Off the program, members run one after
another, the lowest first.

A member may change shared state although no earlier step did; see Note [Orders]. The group then
leaves the program. Members whose forward has begun too early are cancelled, and start again later.
They have changed nothing, or their change is undone, so the step is that of the written order.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fsdpc.runtime.execution.iteration import Calls, Iteration
from fsdpc.runtime.execution.orders import RETURN
from fsdpc.runtime.execution.program import Cursor
from fsdpc.runtime.model.loop.meetings import Meetings
from fsdpc.runtime.model.loop.reach import ABSENT
from fsdpc.runtime.model.loop.snapshots import FIXED, RANDOM, TRAINABLE, Key, Snapshot
from fsdpc.runtime.model.loop.threads import Threads
from fsdpc.runtime.model.loop.watch import Progress, Watch
from fsdpc.runtime.profiling.trace import BACKWARD, LOSS

_OF_A_MICROBATCH = ("calls", "meter", "phase", "rounding_again")  # an iteration's attributes


class _Cancelled(BaseException):
    """Unwinds a member's thread. The script's `except Exception` must not catch it."""


class _Member:
    def __init__(self, number: int, job: Callable[[], None]) -> None:
        self.number, self.job, self.baton = number, job, threading.Lock()
        self.baton.acquire()  # a semaphore would be slow Python code
        self.is_running = self.is_done = self.is_cancelled = self.is_past_loss = False
        self.progress, self.has_returned = Progress(), False  # and waits to run its loss
        self.undo: Snapshot | None = None  # the state to put back once it is cancelled
        self.wants: tuple[str, str] | None = None  # a site, or None for its next one
        self.own: list[Any] = []  # its values of the attributes that are swapped
        self.began: Snapshot = {}
        self.sees: Snapshot | None = None  # in backward
        self.hidden: Snapshot = {}  # the present values that its view has replaced


class Group:
    def __init__(
        self,
        iteration: Iteration,
        jobs: Mapping[int, Callable[[], None]],
        watch: Watch,
        flags: Sequence[tuple[object, str]],
        calls: int,
        meetings: Meetings | None,
    ) -> None:
        """`flags` are the attributes that a call of a model sets while it lasts. After so many
        `calls`, a member runs its loss.
        """
        assert iteration.cursor is not None
        self.iteration, self.watch, self.state = iteration, watch, watch.state
        self.cursor: Cursor = iteration.cursor
        self.calls, self.meetings = calls, meetings
        self.members = {number: _Member(number, job) for number, job in jobs.items()}
        self.swapped = [*flags, *((iteration, name) for name in _OF_A_MICROBATCH)]
        self.caller = self.current = _Member(-1, lambda: None)
        self.threads = Threads(iteration.coordinator.peers.platform)
        self.jams_forward = iteration.choice.key.jams_forward
        self.has_left = False  # the program
        self.writer: _Member | None = None  # it changed state in backward, and so finishes first
        self.shared: set[Key] = set()  # what backward has changed, which is never hidden
        self.errors: dict[int, BaseException] = {}

    def run(self) -> None:
        """Raises the error of the lowest member that had one."""
        self.cursor.turns = self
        try:
            while self._unfinished():
                try:
                    if (due := self._due()) is not None:
                        self._switch(due)
                except BaseException as error:
                    self._fail(self.caller, error)
        finally:
            self.cursor.turns = None
        if self.errors:
            try:
                raise self.errors[min(self.errors)]
            finally:
                self.errors.clear()  # they would hold their frames in a cycle

    # What the cursor calls, on a member's thread

    def seek(self, kind: str, label: str) -> bool:
        self.current.wants = kind, label
        return self._await_turn()

    def leave(self) -> None:
        self.current.wants = None
        self.cursor.advance()
        self._await_turn()

    def _await_turn(self) -> bool:
        own = self.current
        while (due := self._due()) is not own:
            assert due is not None
            if own.is_past_loss and self._check_backward(own):
                continue
            self._switch(due)
        if own.is_cancelled:
            raise _Cancelled
        return not self._is_off_program()

    # Who runs next

    def _unfinished(self) -> list[_Member]:
        return [each for each in self.members.values() if not each.is_done]

    def _is_off_program(self) -> bool:
        return self.has_left or self.cursor.is_between_groups()

    def _due(self) -> _Member | None:
        """Moves the program on to a site that its member is waiting for, and returns that."""
        cursor, left = self.cursor, self._unfinished()
        while not self._is_off_program():
            member = self.members.get(cursor.stop.member)
            if member in left and self._may_go_on(member):
                return member
            cursor.advance()
        first = (each for each in left if each.is_cancelled or each is self.writer)
        return min(first, key=lambda each: not each.is_cancelled, default=left[0] if left else None)

    def _may_go_on(self, member: _Member) -> bool:
        """A member may skip its last sites, as with one head of two. Its loss keeps its turn."""
        if not member.has_returned:
            return self.cursor.offers(member.wants)
        lower = (each for each in self._unfinished() if each.number < member.number)
        is_early = self.meetings is not None and self.meetings.is_ahead(member.number)
        return not is_early and all(each.is_past_loss for each in lower)

    def _await_loss(self, member: _Member) -> None:
        with self.iteration.paused():
            member.has_returned = True
            try:
                is_on_program = self._await_turn()
            finally:
                member.has_returned = False
            if self.meetings and not self.meetings.before_loss(member.number, is_on_program):
                self.has_left = True

    def _switch(self, due: _Member) -> None:
        """Passes the baton, and returns when it comes back."""
        own = self.current
        self._hand_over(own, due)
        while True:
            try:
                own.baton.acquire()
                return
            except BaseException as error:  # a signal's, to the caller, while a member is running
                self._fail(own, error)

    def _hand_over(self, own: _Member, due: _Member) -> None:
        self.iteration.coordinator.peers.platform.pause_thread()
        own.own = [getattr(*each) for each in self.swapped]
        self.iteration.calls.suspend()
        self.state.put(own.hidden, own.hidden)
        self.current, is_new = due, not (due.is_running or due is self.caller)
        for (owner, name), value in zip(
            self.swapped, (self.caller if is_new else due).own, strict=True
        ):
            setattr(owner, name, value)
        self.iteration.calls.resume()
        self._show_view(due)
        if is_new:
            due.is_running = True
            self.threads.start(due.number, functools.partial(self._work, due))
        else:
            due.baton.release()

    def _work(self, member: _Member) -> None:
        iteration, shared = self.iteration, self.iteration.meter
        try:
            iteration.calls = Calls()
            iteration.meter = shared.for_member(iteration.calls.open)
            iteration.meter.on_site = functools.partial(self._check_forward, member)
            member.began, member.progress, member.is_past_loss = self.watch.known, Progress(), False
            with self.threads.inherited():
                member.job()
            shared.absorb(iteration.meter)
            self._check_backward(member)
            member.is_done = True
        except _Cancelled:
            member.is_done = any(number < member.number for number in self.errors)
            self._undo(member)
        except BaseException as error:
            self._fail(member, error)
            member.is_done = True
        member.is_running = member.is_cancelled = False
        member.wants = member.sees = member.undo = None
        self._hand_over(member, self.caller)

    def _undo(self, member: _Member) -> None:
        """Runs once the member has unwound, since the script's `finally` blocks may undo some."""
        try:
            self.iteration.calls.end_unplanned(check=False)
            if member.undo is not None:
                present = self.state.look(anew=not self.state.by_value)
                self.state.put(member.undo, self.state.to_restore(member.undo, present))
        except BaseException as error:  # the thread must live to pass the baton on
            self._fail(member, error)
            member.is_done = True

    def _fail(self, member: _Member, error: BaseException) -> None:
        """Lower members go on, since in the written order their errors would have come first."""
        self.errors.setdefault(member.number, error)
        self._cancel(each for each in self._unfinished() if each.number > member.number)
        for each in self._unfinished():
            each.is_done = each.number > member.number and not each.is_running

    def _cancel(self, members: Iterable[_Member]) -> None:
        self.has_left = True
        for each in members:
            each.is_cancelled = each.is_running

    # Shared state

    def _check_forward(self, member: _Member, kind: str) -> None:
        before = self.watch.known
        if changes := self.watch.follow(member.progress, kind):
            self._recover(member, before, changes, kind)
        if kind == RETURN and (member.progress.returns == self.calls or member.is_cancelled):
            self._await_loss(member)
        if kind == LOSS:
            member.is_past_loss = True
            # A GPU's small tensors are not compared by value, so all of them are taken to change.
            is_unsure = not (self.jams_forward or self.state.by_value)
            member.sees = self.watch.known = self.state.look(anew=is_unsure)

    def _recover(
        self, member: _Member, before: Snapshot, changes: Sequence[Key], kind: str
    ) -> None:
        others = [each for each in self._unfinished() if each.is_running and each is not member]
        early = [each for each in others if not each.is_past_loss]
        lower = [each for each in others if each.number < member.number]
        fixed = next((key for key in changes if key.kind == FIXED), None)
        # Only a forward reads a long container, such as a cache, and only an early one too late.
        readers = lower if fixed and fixed.owner not in self.state.reach.opaque else early
        if fixed and any(each in readers for each in lower):
            raise RuntimeError(
                f"Microbatch {member.number} of a group {self.state.describe(fixed)}, which no "
                "earlier one did, while the microbatches before it were still running. Change it "
                "between steps, or in every microbatch. The next step runs them one by one."
            )
        is_lasting = any(key.ends_jamming for key in changes)
        if not (early or is_lasting) and (kind in (LOSS, RETURN) or not self.jams_forward):
            return  # the forwards run whole, in their order
        if any(each in early for each in lower):
            member.undo = before
            early = [member, *(each for each in early if each.number > member.number)]
        self._cancel(early)
        for first in sorted(early, key=lambda each: each.number)[:1]:
            drawn = self.state.changes(first.began, self.state.look())
            own = [] if member in early else changes
            self.state.put(first.began, [k for k in drawn if k.kind == RANDOM and k not in own])
        self.watch.known = self.state.look()

    def _check_backward(self, member: _Member) -> bool:
        """Returns whether backward has changed something, and so the order must change."""
        if not (changes := self.watch.check(BACKWARD)):
            return False
        later = (each for each in self._unfinished() if each.number > member.number)
        if any(each.is_past_loss for each in later):
            self._check_unread([key for key in changes if key not in self.shared])
        self.shared.update(changes)
        member.hidden = {k: v for k, v in member.hidden.items() if k not in self.shared}
        self._cancel(each for each in self._unfinished() if not each.is_past_loss)
        self.writer = member
        return True

    def _check_unread(self, changes: Sequence[Key]) -> None:
        """Later members have made gradients already, so their forwards cannot run again."""
        for key in changes:
            is_weight = (key.kind == FIXED and not key.owner) or key.item == TRAINABLE
            if is_weight or self.state.reach.forward_may_read(key.owner, key.item):
                raise RuntimeError(
                    f"A backward {self.state.describe(key)}, which no earlier one did, after the "
                    "forwards of later microbatches that may read it. Change it between steps, or "
                    "in every step. The next step runs the microbatches one by one."
                )

    def _show_view(self, member: _Member) -> None:
        """Gives a member's backward the state as its own forward left it."""
        member.hidden, present, sees = {}, self.state.snapshot, member.sees
        if sees is not None and sees is not present:
            keys = set(self.state.to_restore(sees, present)) - self.shared
            member.hidden = {key: present.get(key, ABSENT) for key in keys}
            self.state.put(sees, keys)
        self.watch.known = self.state.snapshot
