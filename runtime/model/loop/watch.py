"""Watches a step's microbatches, to learn in which orders the script cannot tell them apart.

Note [Orders]
Forwards may be interleaved if none changes any shared state. Random draws before the first layer
do not count, since they keep their order. Otherwise each forward runs whole, and the backwards may
still be interleaved if they change nothing: each then sees the state as its own forward left it.

The first steps are watched in the written order. Every jammed step is watched too, because code may
change its ways. `group.py` says what happens then.
"""

from __future__ import annotations

from collections.abc import Sequence

from fsdpc.runtime.execution.orders import ANY_ORDER, BACKWARDS_ONLY, WRITTEN_ORDER, Order
from fsdpc.runtime.model.loop.snapshots import FIXED, RANDOM, Key, SharedState


class Watch:
    """What one step has shown so far."""

    def __init__(self, state: SharedState) -> None:
        self.state, self.known, self.order = state, state.look(), Order(ANY_ORDER)
        if name := state.reach.thread_local:
            self.order = Order(WRITTEN_ORDER, f"the script keeps {name} for each thread")

    def check(self, in_backward: bool, is_first: bool = False) -> Sequence[Key]:
        """Returns what has changed since the last check, unless the change suits any order."""
        before, self.known = self.known, self.state.look()
        changes = self.state.changes(before, self.known)
        if is_first and any(key.kind == RANDOM for key in changes):
            self.order = self.order._replace(is_pure=False)
            changes = [key for key in changes if key.kind != RANDOM]
        for key in changes:
            level = WRITTEN_ORDER if in_backward or key.kind == FIXED else BACKWARDS_ONLY
            if level < self.order.level:
                what = f"{'backward' if in_backward else 'forward'} {self.state.describe(key)}"
                self.order = Order(level, what, False)
        return changes
