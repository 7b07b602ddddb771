"""Unsharded copies of weights that do not change, which stay from one call to the next.

Note [Residents]
A rank sees only writes to its own shards, and frees copies by itself. So before a call uses any,
each rank drops those that it finds stale, and the ranks compare a digest of the rest where the call
opens. If they differ, all ranks drop all. Every rank then lacks the same ones, and gathers them as
the program reaches them. A forward that reads residents therefore waits for its opening agreement.

To drop a resident costs one gather, which a plan without it would have made anyway. So no plan
leaves room for the residents of other calls. They are evicted as needed when a call starts.

The weights that an optimizer's step gathers for the next call are held here too, until that call;
see Note [Early gathers].
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.collectives import Bucket, Gather
from fsdpc.runtime.params.weight import Copies, Weight


class Residents:
    """The resident weights of all models that share these ranks."""

    def __init__(self) -> None:
        # Oldest first, each with the shard that it came from: a new shard may reuse the address.
        self.held: weakref.WeakKeyDictionary[Weight, weakref.ref[Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        self.compared = False  # by all ranks, since the outermost scope opened
        self.keeps: Collection[Weight] = ()  # weights to keep once a call with no plan gathers them

    def fill(self, gather: Gather) -> None:
        # A copy made in inference mode could not serve a later call that trains.
        with torch.inference_mode(False), torch.no_grad():
            gather.start()
        self.keep(gather)

    def keep(self, gather: Gather) -> None:
        with compat.no_torch_function():
            for weight in gather.bucket:
                weight.resident, self.held[weight] = gather, weakref.ref(compat.local(weight.param))

    def hand_over(self, buckets: Iterable[Bucket]) -> dict[Weight, Gather]:
        """Turns each bucket whose weights are all resident into a finished gather, keyed by its
        first weight. Those copies stop being residents. The ranks must have just compared them.
        """
        found = {}
        for bucket in buckets:
            sources = {weight: weight.resident for weight in bucket if weight.resident is not None}
            if len(sources) == len(bucket):
                gather = found[bucket[0]] = Gather(bucket, "gather")
                gather.tensors = {weight: each.tensors[weight] for weight, each in sources.items()}
                gather.stamps = {weight: each.stamps[weight] for weight, each in sources.items()}
                gather.launched = True
                self.drop(bucket)
        return found

    def drop(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if (copies := weight.resident) is not None:
                weight.resident = None
                del self.held[weight], copies.tensors[weight]

    def clear(self) -> None:
        self.drop(list(self.held))

    def digest(self) -> int:
        """Drops the stale copies, and describes the rest. 0 if there are none."""
        if not self.held:
            return 0
        with compat.no_torch_function():
            self.drop([w for w, shard in self.held.items() if not _is_intact(w, shard)])
        ids = sorted(weight.id for weight in self.held)
        return zlib.crc32(repr(ids).encode()) if ids else 0

    def compare(self, own: int, merged: int | None) -> None:
        """Drops all residents unless the ranks' `merged` digest equals this rank's `own`.

        `merged` must come from an opening agreement that all ranks waited for.
        """
        self.compared = True
        if merged != own:
            self.clear()

    def make_room(self, needed: Collection[Weight], room: int) -> None:
        """Evicts residents that are not `needed`, newest first, until they fit in `room` bytes."""
        others = [weight for weight in self.held if weight not in needed]
        excess = sum(weight.unsharded_bytes for weight in others) - room
        while excess > 0 and others:
            excess -= others[-1].unsharded_bytes
            self.drop([others.pop()])


def _is_intact(weight: Weight, shard: weakref.ref[Tensor]) -> bool:
    """Whether the weight's resident copy is unedited, and still matches its shard.

    `shard` is a weak reference, because a strong one would look as if the script still held the
    result of `to_local()`. See Note [Stale copies] in weight.py.
    """
    copies = weight.resident
    assert copies is not None
    unsharded, stamp = copies.tensors[weight], copies.stamps[weight]
    # A model may hand its weight to the script, which may then change that copy.
    if shard() is not compat.local(weight.param) or compat.version(unsharded):
        return False
    copies.wait()
    if unsharded.dtype != weight.gather_dtype or not weight.is_current(unsharded, stamp):
        return False
    if stamp[1] != weight.loans:  # the values were compared, which need not be done again
        copies.stamps[weight] = weight.stamp()
        return weight.can_compare(unsharded)
    return True


class ResidentGather(Gather):
    """A program's gather of residents. It sends nothing, and does not keep them alive."""

    def prepare_and_submit(self) -> None:
        pass

    def copies(self) -> dict[Weight, Copies]:
        found = {weight: weight.resident for weight in self.bucket if weight.resident is not None}
        for source in found.values():
            source.wait()
        return found
