"""Lowers an automatic budget when the device's memory runs short, and lifts it again.

An allocator that has to empty its cache stalls the device, and a plan that makes it do so in every
step is too large. But one such retry is usual early in a run, when the cache holds blocks of the
first steps' sizes. So the budget comes back after some calm steps. It stays low after a real
`OutOfMemoryError`, because another try could cost the script a step.
"""

from __future__ import annotations

import enum

_NO_CAP = 1 << 62
_FIRST_PATIENCE, _BACK_OFF = 8, 4


class Shortage(enum.IntEnum):
    """What a rank's allocator met during a scope. The worst over the ranks counts."""

    NONE = 0
    RETRIED = 1
    FAILED = 2


class MemoryCap:
    """`bytes` changes only with reports that all ranks see. Each rank counts calm steps itself."""

    def __init__(self) -> None:
        self.bytes = self.lasting = _NO_CAP
        self.patience = _FIRST_PATIENCE
        self.calm_steps: int | None = None  # since the cap last changed, if it ever has

    def lower(self, budget: int, shortage: Shortage) -> None:
        if self.bytes == self.lasting and self.calm_steps is not None:
            # A shortage soon after the cap was lifted shows that the larger plan is the cause.
            is_relapse = self.calm_steps < self.patience
            self.patience = self.patience * _BACK_OFF if is_relapse else _FIRST_PATIENCE
        self.bytes, self.calm_steps = budget, 0
        if shortage is Shortage.FAILED:
            self.lasting = budget

    def count_calm_step(self) -> bool:
        """True if it is time to lift the cap."""
        if self.calm_steps is None:
            return False
        self.calm_steps += 1
        return self.bytes < self.lasting and self.calm_steps >= self.patience

    def lift(self) -> None:
        self.bytes, self.calm_steps = self.lasting, 0
