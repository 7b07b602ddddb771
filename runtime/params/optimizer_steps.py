"""Notices ranks whose optimizers stepped at different times.

Note [Optimizer steps]
A step changes only this rank's shards, so ranks that step apart gather a mix of old and new ones.
A digest of the steps travels where a scope closes. That exchange is blocking anyway, and no result
has left the scope yet.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable

from fsdpc.runtime.comm.channel import Channel
from fsdpc.runtime.comm.errors import RanksDisagree
from fsdpc.runtime.params.weight import Weight

_MOST_LINES = 16


class OptimizerSteps:
    """The optimizer steps that this rank has taken since the ranks last compared theirs."""

    def __init__(self) -> None:
        # An optimizer has no name that ranks share, so a step is known by the weights it changed.
        self.taken: Counter[tuple[int, ...]] = Counter()
        self.total = 0  # all steps, including those already compared
        self.edits = 0  # by the script, between steps; see Note [Lone ranks]

    def note(self, changed: Iterable[Weight]) -> None:
        self.taken[tuple(sorted(weight.id for weight in changed))] += 1
        self.total += 1

    def digest(self) -> int:
        return zlib.crc32(repr(sorted(self.taken.items())).encode()) if self.taken else 0

    def forget(self) -> None:
        self.taken.clear()

    def difference(self, channel: Channel, what: str) -> RanksDisagree | None:
        """Returns an error that lists each rank's steps, or None if all took the same.

        This costs an extra exchange, so call it only when an error is due. The steps are then
        forgotten, so each mismatch is reported once.
        """
        changed = len({each for ids in self.taken for each in ids})
        tally = channel.tally([self.taken.total(), changed, self.digest()])
        self.forget()
        if len(tally) == 1:
            return None
        lines = [
            f"  {ranks} took {count} step(s)" + f", on {changed} parameter(s)" * (count > 0)
            for (count, changed, _), ranks in tally[:_MOST_LINES]
        ]
        advice = (
            "The model is now a mix of shards from different steps. Every rank must step the same "
            "optimizers between the same forwards and backwards, so skip a step on all ranks or "
            "on none. For unequal numbers of microbatches, use fsdpc.forward_backward."
        )
        title = f"The ranks disagree on optimizer.step(). Before {what} could finish:"
        return RanksDisagree("\n".join([title, *lines, advice]))
