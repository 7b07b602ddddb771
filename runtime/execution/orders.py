"""How far a step's microbatches may be interleaved. See Note [Orders]."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

WRITTEN_ORDER, BACKWARDS_ONLY, ANY_ORDER = range(3)
_MEMORY = 16  # watched steps, after which a change that has not come again is forgotten


class Order(NamedTuple):
    """Of several, the least one counts."""

    level: int = WRITTEN_ORDER
    reason: str = ""  # for no higher level
    is_pure: bool = True  # they change and draw nothing, so any rank may run them
    is_silent: bool = True  # they begin no collective of the script's


class Orders:
    """The orders that one kind of step has allowed lately, on this rank."""

    def __init__(self) -> None:
        self.thorough = Order(WRITTEN_ORDER, "no step has been watched", False)
        self.recent = deque[Order](maxlen=_MEMORY)
        self.watched = 0

    def learn(self, order: Order, is_thorough: bool) -> None:
        """Other steps cannot see all that a thorough one does, and so never overrule it."""
        self.watched += 1
        if is_thorough:  # a first step also fills caches and installs hooks, so the last one counts
            self.thorough = order
        else:
            self.recent.append(order)

    @property
    def allowed(self) -> Order:
        return min([self.thorough, *self.recent])
