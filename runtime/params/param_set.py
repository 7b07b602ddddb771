"""One model's weights, by group, and what the script has set for them."""

from __future__ import annotations

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.exposed import ExposedParameter, presented
from fsdpc.runtime.params.group import Group, Settings
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.layouts.partitioned import PartitionedLayout
from fsdpc.runtime.params.weight import Weight


class ParamSet:
    def __init__(self, number: int, inner: Sequence[ParamSet]) -> None:
        """Starts with the weights of the `inner` sets, which are not used again."""
        self.id = number  # the same on every rank
        self.weights: list[Weight] = [weight for each in inner for weight in each.weights]
        self.groups: dict[Group, list[Weight]] = {
            group: members for each in inner for group, members in each.groups.items()
        }
        # True if tensor or expert parallelism has cut a weight, so layers run collectives too.
        self.is_partitioned: bool = any(each.is_partitioned for each in inner)
        self.sync = True  # False under `no_sync`
        self.is_last_backward = True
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
            (group.name, group.constraints(bool(members) and all(w.retained for w in members)))
            for group, members in self.groups.items()
            if group.by_hand
        )
        return tuple(sorted(each for each in found if each[1]))

    def summary(self) -> tuple[int, int]:
        """How many weights train, and a digest of which do and of all dtypes."""
        state = [(weight.trainable, weight.dtype) for weight in self.weights]
        if state != self.summarised[0]:
            digest = zlib.crc32(repr(state).encode())
            self.summarised = state, (sum(trainable for trainable, _ in state), digest)
        return self.summarised[1]

    def retained_digest(self) -> int:
        """A digest of which weights are retained unsharded between calls, or 0 if none is."""
        ids = [weight.id for weight in self.weights if weight.retained is not None]
        return zlib.crc32(repr(ids).encode()) if ids else 0

    def expose(
        self, gathered: dict[Weight, Tensor], deposit: Callable[[Weight, Tensor], None]
    ) -> None:
        """Puts unsharded weights on the modules, until `hide`. `deposit` takes their gradients."""
        for weight, unsharded in gathered.items():
            take = functools.partial(deposit, weight)
            values = shaped = unsharded.data
            if isinstance(weight, HookedWeight):  # its bytes can take no gradient
                shaped = values.new_zeros((), dtype=weight.compute_dtype).expand(weight.shape)
            weight.exposed = ExposedParameter.of(weight.param, shaped, take)
            weight.register(presented(weight.exposed, values, weight.layout))

    def hide(self, group: Group) -> None:
        for weight in self.groups[group]:
            if (exposed := weight.exposed) is not None:
                weight.exposed = None
                weight.register(weight.param)
                _keep_edits(weight, exposed)

    def end_call(self) -> None:
        """Frees what `unshard()` gathered, unless its group stays unsharded after backward."""
        for group in self.groups:
            if group.by_hand and group.reshard_after_backward:
                self.reshard(group)

    def reshard(self, *groups: Group) -> None:
        """Frees what stays unsharded between calls, in these groups or else in all."""
        for group in groups or self.groups:
            if group.by_hand:
                self.hide(group)
                for weight in self.groups[group]:
                    weight.retained = None


def _keep_edits(weight: Weight, exposed: Tensor) -> None:
    """What the script wrote to an unsharded weight goes to the shard."""
    assert weight.retained is not None
    if isinstance(weight, HookedWeight):
        exposed = weight.retained.tensors[weight]
    with compat.no_torch_function():
        if weight.retained.stamps[weight][0] != compat.dtensor_version(weight.param):
            if compat.version(exposed):
                raise RuntimeError(
                    f"{weight.name} was changed both while unsharded and through its shard, so "
                    "one edit is lost. Call reshard() between the two."
                )
        elif compat.version(exposed) or not weight.matches(exposed):
            weight.take_edits(exposed)
