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


class Orders:
    """The orders that one kind of step has allowed lately, on this rank."""

    def __init__(self) -> None:
        self.recent = deque([Order(WRITTEN_ORDER, "no step has been watched", False)], _MEMORY)
        self.watched = 0

    def learn(self, order: Order) -> None:
        if self.watched < 2:  # a first step also fills caches and installs hooks
            self.recent.clear()
        self.watched += 1
        self.recent.append(order)

    @property
    def allowed(self) -> Order:
        return min(self.recent)
