"""Checks gathered copies before they are used. See Note [Stale copies] in params/weight.py.

A rank sees only writes to its own shard. If one rank finds a copy stale, and another has used its
copy and has not written, that one may have computed on old values. Every rank then gets an error.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.errors import RanksDisagree
from fsdpc.runtime.params.weight import Copies, Weight


class Staleness:
    """What this rank has found since the outermost scope opened."""

    def __init__(self) -> None:
        self.stale: set[int] = set()  # ids of weights
        self.used: dict[Weight, object] = {}  # with the shard's version at the latest use

    def current(
        self, copies: Mapping[Weight, Copies], weights: Collection[Weight]
    ) -> dict[Weight, Tensor]:
        """Returns the up-to-date copies of `weights`, and records which copies were stale."""
        found = {}
        with compat.no_torch_function():
            for weight in weights:
                if (source := copies.get(weight)) is None:
                    continue
                unsharded, stamp = source.tensors[weight], source.stamps[weight]
                if weight.is_current(unsharded, stamp):
                    found[weight], self.used[weight] = unsharded, stamp[0]
                else:
                    self.stale.add(weight.id)
        return found

    def missed(self, stale_anywhere: Collection[int]) -> RanksDisagree | None:
        with compat.no_torch_function():
            for weight, version in self.used.items():
                unseen = weight.id in stale_anywhere and weight.id not in self.stale
                if unseen and version == compat.dtensor_version(weight.param):
                    return RanksDisagree(
                        f"Another rank changed its shard of {weight.name} during the step, and "
                        "this one went on with the old values. Write to the parameter itself, on "
                        "every rank, or write between steps."
                    )
        return None
