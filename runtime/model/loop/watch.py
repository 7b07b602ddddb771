"""Watches a step's microbatches, to learn in which orders the script cannot tell them apart.

Note [Orders]
Forwards may be interleaved if none changes any shared state. Random draws before the first layer
do not count, since they keep their order. Nor do collectives after a microbatch's only call of a
model. Otherwise each forward runs whole, and the backwards may still be interleaved if they change
nothing: each then sees the state as its own forward left it.

The first steps are watched in the written order. Every jammed step is watched too, because code may
change its ways. `group.py` says what happens then.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fsdpc.runtime import compat
from fsdpc.runtime.comm.platform import Platform
from fsdpc.runtime.execution.orders import ANY_ORDER, BACKWARDS_ONLY, RETURN, WRITTEN_ORDER, Order
from fsdpc.runtime.model.loop.snapshots import RANDOM, Key, SharedState
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, LOSS

_STATELESS_HOOKS = ("torch.", "fsdpc.")  # the modules of saved-tensor hooks


@dataclass
class Progress:
    """How far one microbatch's forward has come."""

    sites: int = 0
    returns: int = 0


class Watch:
    """What one step has shown so far."""

    def __init__(
        self, state: SharedState, platform: Platform, is_thorough: bool, peers_match: bool
    ) -> None:
        """A thorough watch also looks for what a script does in every step or in none.

        With `peers_match`, collectives in a forward are among ranks that run the same data.
        """
        self.state, self.known, self.order = state, state.look(), Order(ANY_ORDER)
        self.platform, self.is_thorough, self.peers_match = platform, is_thorough, peers_match
        self.stream, self.hooks = platform.current_stream(), compat.nested_saved_tensor_hooks()
        self.collectives = _collectives() if is_thorough else None
        self.checksums = state.checksums() if is_thorough else {}
        if name := state.reach.thread_local:
            self._allow(WRITTEN_ORDER, f"the script keeps {name} for each thread")
        if name := state.reach.iterator:  # a cancelled forward could not give back what it took
            self._allow(BACKWARDS_ONLY, f"forward may advance {name}")

    def _allow(self, level: int, reason: str) -> None:
        if level < self.order.level:
            self.order = self.order._replace(level=level, reason=reason, is_pure=False)

    def follow(self, progress: Progress, site: str) -> Sequence[Key]:
        """As `check`, for a forward that has reached `site`."""
        if site == RETURN:
            progress.returns += 1
            return self.check(site, is_first=not progress.sites)
        if site == FORWARD and progress.returns >= self.order.calls:
            self.order = self.order._replace(calls=progress.returns + 1)
        progress.sites += 1
        return self.check(site, is_first=progress.sites == 1)

    def check(self, site: str, is_first: bool = False) -> Sequence[Key]:
        """Returns what has changed since the last check, unless the change suits any order."""
        before, self.known = self.known, self.state.look()
        changes, in_backward = self.state.changes(before, self.known), site == BACKWARD
        if is_first and any(key.kind == RANDOM for key in changes):
            self.order = self.order._replace(is_pure=False)
            changes = [key for key in changes if key.kind != RANDOM]
        for key in changes:
            level = WRITTEN_ORDER if in_backward or key.ends_jamming else BACKWARDS_ONLY
            self._allow(level, f"{BACKWARD if in_backward else FORWARD} {self.state.describe(key)}")
        self._check_habits(site)
        return changes

    def _check_habits(self, site: str) -> None:
        if not self.is_thorough:
            return
        if self.collectives != (now := _collectives()):
            self.collectives, self.order = now, self.order._replace(is_silent=False)
            # One rank alone may cancel a forward, and would then repeat its collectives.
            if site in (FORWARD, RETURN) and not self.peers_match:
                self._allow(BACKWARDS_ONLY, "forward has collectives of its own")
            if site == LOSS:
                self.order = self.order._replace(loss_is_silent=False)
        if self.platform.current_stream() != self.stream:
            self._allow(WRITTEN_ORDER, "the script runs a microbatch on a stream of its own")
        for hooks in compat.nested_saved_tensor_hooks():  # a checkpoint's may hide the script's
            module = str(getattr(hooks[0], "__module__", ""))
            if hooks not in self.hooks and not module.startswith(_STATELESS_HOOKS):
                self._allow(WRITTEN_ORDER, f"{module} keeps the tensors that forward saves")

    def finish(self) -> Order:
        # A microbatch that left out such a use would reach the collectives before its turn.
        if self.order.calls > 1 and not self.order.loss_is_silent:
            self._allow(
                BACKWARDS_ONLY, "the loss has collectives, and uses weights after a model returns"
            )
        if self.is_thorough:
            for name, _ in self.checksums.items() - self.state.checksums().items():
                self._allow(WRITTEN_ORDER, f"the step changes {name}")
        return self.order


def _collectives() -> list[dict[str, int]]:
    return list(map(compat.collectives_begun, ("cpu:gloo", "cuda:nccl")))
