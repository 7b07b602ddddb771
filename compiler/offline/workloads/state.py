"""What lasts from step to step on one rank: on its device, or offloaded to its host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fsdpc.compiler.offline.workloads.optimizers import Update
from fsdpc.runtime.params.weight import Weight

HOST_MEMORY = 25e9  # bytes a second for one rank's optimizer; assumed, as an eighth of a host's


@dataclass(frozen=True)
class State:
    """Bytes on the device, but for the last two."""

    shards: int
    gradients: int
    reference: int  # the shards of a frozen copy
    update: Update
    host: int = 0
    moved_on_host: int = 0  # by the update

    @staticmethod
    def of(weights: Sequence[Weight], reference: Sequence[Weight], update: Update) -> State:
        groups = weights, [weight for weight in weights if weight.trainable], reference
        shards, gradients, copy = (sum(w.shard_bytes for w in each) for each in groups)
        return State(shards, gradients, copy, update)

    def with_offloaded(self, other: State) -> State:
        """An update that has products still runs those on the device."""
        own, its = self.update, other.update
        left = its.temporaries * bool(its.flops)
        host = other.shards + other.gradients + other.reference + its.state + its.temporaries - left
        update = own._replace(
            temporaries=max(own.temporaries, left),
            flops=own.flops + its.flops,
            swapped=own.swapped + its.swapped,
        )
        return replace(self, update=update, host=host, moved_on_host=its.moved)

    def with_buffers(self, size: int, has_reference: bool) -> State:
        """A model's buffers are neither sharded nor offloaded."""
        reference = self.reference + size * has_reference
        return replace(self, shards=self.shards + size, reference=reference)
