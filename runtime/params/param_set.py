"""One model's weights, by group, and what the script has set for them."""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fsdpc.runtime.params.copies import Copies
from fsdpc.runtime.params.group import Group, Settings
from fsdpc.runtime.params.layouts.partitioned import PartitionedLayout
from fsdpc.runtime.params.weight import Weight


class ParamSet:
    def __init__(self, number: int, inner: Sequence[ParamSet], copies: Copies) -> None:
        """Starts with the weights of the `inner` sets, which are not used again."""
        self.id = number  # the same on every rank
        self.copies = copies
        self.weights: list[Weight] = [weight for each in inner for weight in each.weights]
        self.groups: dict[Group, list[Weight]] = {
            group: members for each in inner for group, members in each.groups.items()
        }
        # True if tensor or expert parallelism has cut a weight, so layers run collectives too.
        self.is_partitioned: bool = any(each.is_partitioned for each in inner)
        self.sync = True  # False under `no_sync`
        # Set where a library keeps gradients local for the script, which may still read them.
        self.reduce_on_demand: Callable[[], None] | None = None
        self.is_last_backward = True
        self.serves_lone_ranks = False  # see Note [Lone ranks]
        self.summarised: tuple[object, tuple[int, int]] = None, (0, 0)
        self.is_written_in_steps = False  # the script writes to a parameter inside a step
        # Storages of unsharded weights that a selective checkpoint may replay views of.
        self.cacheable: weakref.WeakKeyDictionary[Any, int] | None = None

    def add(self, weight: Weight) -> None:
        self.weights.append(weight)
        self.is_partitioned |= isinstance(weight.layout, PartitionedLayout)
        self.groups.setdefault(weight.group, []).append(weight)

    @contextlib.contextmanager
    def syncing(self, sync: bool) -> Iterator[None]:
        before, self.sync = self.sync, sync
        try:
            yield
        finally:
            self.sync = before

    @property
    def has_experts(self) -> bool:
        return self.is_partitioned and any(weight.has_experts for weight in self.weights)

    def label(self, model: int, name: str) -> str:
        """What this model's plans call a layer or weight. It may be another model's."""
        return name if model == self.id else f"model {model}: {name}"

    def constraints(self) -> Settings:
        found = (
            (group.name, group.constraints(bool(members) and all(w.is_pinned for w in members)))
            for group, members in self.groups.items()
            if group.by_hand or not group.sync
        )
        return tuple(sorted(each for each in found if each[1]))

    def summary(self) -> tuple[int, int]:
        """How many weights train, and a digest of which do and of all dtypes."""
        state = [(weight.trainable, weight.dtype) for weight in self.weights]
        if state != self.summarised[0]:
            digest = zlib.crc32(repr(state).encode())
            self.summarised = state, (sum(trainable for trainable, _ in state), digest)
        return self.summarised[1]

    def end_call(self) -> None:
        """Frees what `unshard()` gathered, unless its group stays unsharded after backward."""
        for group in self.groups:
            if group.by_hand and group.reshard_after_backward:
                self.reshard(group)

    def reshard(self, *groups: Group) -> None:
        """Frees what the script has kept unsharded, in these groups or else in all."""
        for group in groups or self.groups:
            if group.by_hand:
                self.copies.drop([weight for weight in self.groups[group] if weight.is_pinned])
