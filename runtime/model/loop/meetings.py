"""Keeps a rank that leaves a jammed program from deadlocking with the loss's own collectives.

Note [Meetings]
A rank that leaves the program asks its peers for weights, and they serve it at their next
agreement. A peer that waits in a collective of the script's would never get there. So where the
loss has collectives, the ranks tell each other whether any has left, at each member's last forward
site. Every rank passes every such site, if only with no compute, so the messages pair up. Once one
has left, each microbatch's loss begins with an agreement.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection
from typing import Any

from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.program import MICROBATCH, Cursor, Stop
from fsdpc.runtime.profiling.trace import FORWARD, Trace


class Meetings:
    def __init__(self, coordinator: Coordinator[Any], cursor: Cursor, trace: Trace) -> None:
        self.coordinator, self.cursor = coordinator, cursor
        self.forwards = sum(site.kind == FORWARD for site in trace.sites)
        self.passed = Counter[int]()  # each member's forward sites, in this group
        self.members: Collection[int] = ()  # that this rank runs
        self.has_met = False  # at the cursor's stop
        self.any_left = False
        cursor.on_pass = self._pass

    def is_ahead(self, member: int) -> bool:
        """Whether the cursor has yet to reach this member's last forward site."""
        stop = self.cursor.stop
        is_at_own = stop.kind == FORWARD and stop.member == member
        return self.passed[member] + is_at_own < self.forwards

    def before_loss(self, member: int, is_on_program: bool) -> bool:
        """Returns whether the program goes on."""
        if is_on_program and self._is_due(stop := self.cursor.stop) and stop.member == member:
            self.has_met = True
            with self.coordinator.or_give_up():
                self._meet(False)
        if is_on_program and not self.any_left:
            return True
        self.coordinator.share("the loss of a microbatch")
        return False

    def _is_due(self, stop: Stop) -> bool:
        is_last = stop.kind == FORWARD and self.passed[stop.member] == self.forwards - 1
        return is_last and not self.has_met

    def _pass(self, stop: Stop) -> None:
        if self._is_due(stop):
            self.cursor.machine.run(functools.partial(self._meet, stop.member in self.members))
        self.has_met = False
        if stop.kind == FORWARD:
            self.passed[stop.member] += 1
        elif stop.kind == MICROBATCH:
            self.passed.clear()

    def _meet(self, has_left: bool) -> None:
        if not self.any_left:
            with (channel := self.coordinator.peers.channel).waits.on(
                "to reach a microbatch's loss"
            ):
                self.any_left = channel.reduce(has_left, max)
