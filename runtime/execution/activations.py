"""Follows what one forward saves for backward, and says at which level its next layer runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# The recomputation level that keeps only a layer's inputs. Backward runs the forward's own kernels
# again, so nothing has to compile.
RERUN = -1
# Saving this much more than expected is not noise.
_TOLERANCE = 1.01
# This much more than was profiled is worth a new plan, even if the old one fits.
REPLAN_GROWTH = 1.25


class Room(NamedTuple):
    """The bytes that a step with no program may fill with activations."""

    device: int
    host: int
    layers: int
    budget: int = 0  # that the script named, if it did


class Place(NamedTuple):
    """What the program says of one forward, beside its level."""

    parked: list[Any] | None = None  # if it offloads, weak references to what is to be reloaded
    tile: int = 0
    room: int = 0


NOWHERE = Place()


class Activations:
    def __init__(
        self,
        expected: Mapping[str, float] | None = None,
        total: float = 0.0,
        fits: Callable[[float], bool] = lambda growth: True,
    ) -> None:
        """`expected` has the bytes that the plan counts on for each layer, and `total` for all."""
        self.by_layer, self.total, self.fits = expected or {}, total, fits
        self.saved = self.expected = 0.0  # bytes so far, as if nothing were dropped
        self.planned: int | None = None  # the program's level for this site
        self.place: Place | None = None  # likewise
        self.room: Room | None = None
        self.on_host = 0  # bytes, with no program
        self.parked: dict[int | None, Any] = {}  # the running region's inputs, by storage
        self.at_loss: list[Callable[[], None]] = []
        self.counts = True  # False once a forward saves in another way than the one that is planned
        self.outgrown = False
        self.allowed: int | None = None
        self.dropping: dict[Any, object] = {}  # what is saved in place of a tensor, by its memory
        self.copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def enter(self, label: str) -> None:
        """Records that the layer `label` starts its forward.

        A forward may save more than planned even if its inputs are no larger. If that growth would
        break the budget, the remaining layers run at the level `RERUN` to make up for it.
        """
        if self._is_growing() and not self.outgrown:
            self.outgrown = not self.fits(self.saved / self.expected)
        self.expected += self.by_layer.get(label, 0)
        self.planned = self.place = None

    def leave_region(self) -> None:
        self.dropping.clear()
        while self.parked:
            self.parked.popitem()[1].leave()

    def excess(self) -> int:
        """The bytes that the forward will save beyond the plan, if it goes on as it has begun."""
        return int(self.total * (self.saved / self.expected - 1)) if self._is_growing() else 0

    def _is_growing(self) -> bool:
        return self.counts and self.saved > _TOLERANCE * self.expected > 0

    def has_grown(self) -> bool:
        """Whether the whole forward has saved so much that it calls for a new plan."""
        growth = self.saved / self.total if self.total and self.counts else 0.0
        return growth > REPLAN_GROWTH or (growth > _TOLERANCE and not self.fits(growth))

    def level(self, allowance: Callable[[], int]) -> int:
        if self.outgrown:
            return RERUN
        if self.planned is not None:
            return self.planned
        if self.allowed is None:
            self.allowed = allowance()
        return 0 if self.saved < self.allowed else RERUN
