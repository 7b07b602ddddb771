"""The table of unsharded copies that outlive the call which gathered them.

Note [Copies]
A copy is in the table because a plan keeps it between calls, because the optimizer's step gathered
it early, or because the script asked for it. Only the last kind is pinned. To drop any other costs
one gather, so no plan leaves room for another call's copies, and they are evicted as needed.

A rank sees only writes to its own shards, and evicts by itself. So where a scope opens, each rank
drops the copies that it finds stale, and the ranks compare a digest of the rest. If they differ,
all ranks drop all. Every rank then lacks the same ones, and the program gathers those.

A shard may also be written inside a scope. If one rank finds its copy stale there, and another has
used its own and has not written, that one computed on old values. Every rank then gets an error.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Collection, Iterable, Mapping

from fsdpc.runtime import compat
from fsdpc.runtime.comm.errors import RanksDisagree
from fsdpc.runtime.params import exposed
from fsdpc.runtime.params.weight import Copy, Stamp, Weight


class Copies:
    """The copies of all models that share these ranks. Each hangs on its weight, as `copy`."""

    def __init__(self) -> None:
        self.held: weakref.WeakKeyDictionary[Weight, None] = weakref.WeakKeyDictionary()  # by age
        # These three last until the outermost scope ends.
        self.wanted: Collection[Weight] = ()  # to keep once a call with no plan gathers them
        self.stale: set[int] = set()  # ids of weights
        self.used: dict[Weight, Stamp] = {}

    def keep(self, copies: Iterable[Copy], pinned: bool = False) -> None:
        for copy in copies:
            weight, earlier = copy.weight, copy.weight.copy
            if earlier is not copy and (pinned or not weight.is_pinned):
                self.drop([weight])
                weight.copy, self.held[weight] = copy, None
            copy.is_pinned |= pinned

    def drop(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if (copy := weight.copy) is not None:
                weight.copy = None
                del self.held[weight]
                exposed.hide(copy)

    def evict(self, weights: Iterable[Weight]) -> None:
        """Drops those that are not pinned."""
        self.drop([weight for weight in weights if not weight.is_pinned])

    def make_room(self, needed: Collection[Weight], room: int) -> None:
        """Evicts copies that are not `needed`, newest first, until they fit in `room` bytes."""
        others = [weight for weight in self.held if weight not in needed and not weight.is_pinned]
        excess = sum(weight.unsharded_bytes for weight in others) - room
        while excess > 0 and others:
            excess -= others[-1].unsharded_bytes
            self.drop([others.pop()])

    def digest(self) -> int:
        """Drops the stale copies, and describes the rest. 0 if there are none."""
        if not self.held:
            return 0
        with compat.no_torch_function():
            self.drop([w for w in self.held if w.copy is not None and not w.copy.is_reusable()])
        ids = sorted(2 * weight.id + weight.is_pinned for weight in self.held)
        return zlib.crc32(repr(ids).encode()) if ids else 0

    def current(
        self, copies: Mapping[Weight, Copy | None], weights: Iterable[Weight]
    ) -> dict[Weight, Copy]:
        """Returns the up-to-date copies of `weights`, and records which copies were stale."""
        found = {}
        with compat.no_torch_function():
            for weight in weights:
                if (copy := copies.get(weight)) is None:
                    continue
                if copy.is_current():
                    found[weight], self.used[weight] = copy, copy.stamp
                else:
                    self.stale.add(weight.id)
        return found

    def missed(self, stale_anywhere: Collection[int]) -> RanksDisagree | None:
        """An error, if this rank used a copy that another found stale, and wrote nothing itself."""
        with compat.no_torch_function():
            for weight, stamp in self.used.items():
                unseen = weight.id in stale_anywhere and weight.id not in self.stale
                if unseen and stamp == weight.stamp():
                    return RanksDisagree(
                        f"Another rank changed its shard of {weight.name} during the step, and "
                        "this one went on with the old values. Write to the parameter itself, on "
                        "every rank, or write between steps."
                    )
        return None

    def end_scope(self) -> None:
        self.wanted, self.stale, self.used = (), set(), {}
