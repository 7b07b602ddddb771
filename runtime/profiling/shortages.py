"""Lowers an automatic budget when the device's memory runs short, and lifts it again.

An allocator that has to empty its cache stalls the device, and a plan that makes it do so in every
step is too large. But one such retry is usual early in a run, when the cache holds blocks of the
first steps' sizes. So the budget comes back after some calm steps. It stays low after a real
`OutOfMemoryError`, because another try could cost the script a step.
"""

from __future__ import annotations

import enum

from fsdpc.runtime.params.optimizer_steps import OptimizerSteps

_NO_CAP = 1 << 62
_FIRST_PATIENCE, _BACK_OFF = 8, 4


class Shortage(enum.IntEnum):
    """What a rank's allocator met during a scope. The worst over the ranks counts."""

    NONE = 0
    RETRIED = 1
    FAILED = 2


class MemoryCap:
    """An upper limit on the automatic budget. Only reports that all ranks see change it.

    Time is counted in optimizer steps. Calls would not do: the tokens of one `generate` would lift
    the cap before any training step had tried it.
    """

    def __init__(self, steps: OptimizerSteps) -> None:
        self.steps = steps
        self.bytes = self.lasting = _NO_CAP
        self.patience = _FIRST_PATIENCE
        self.since: int | None = None  # the step of the latest shortage or lift

    def lower(self, budget: int | None, shortage: Shortage) -> bool:
        """Lowers the cap to `budget`, that of a leaner plan if there is one. True if it moved."""
        if self.bytes == self.lasting and self.since is not None:
            # A shortage soon after the cap was lifted shows that the larger plan is the cause.
            self.patience = _FIRST_PATIENCE if self._is_calm() else self.patience * _BACK_OFF
        before, self.bytes = self.bytes, min(self.bytes, budget or _NO_CAP)
        if self.bytes < _NO_CAP:
            self.since = self.steps.total
        if shortage is Shortage.FAILED:
            self.lasting = self.bytes
        return self.bytes < before

    def may_lift(self) -> bool:
        return self.bytes < self.lasting and self._is_calm()

    def lift(self) -> None:
        self.bytes, self.since = self.lasting, self.steps.total

    def _is_calm(self) -> bool:
        return self.since is not None and self.steps.total - self.since >= self.patience
