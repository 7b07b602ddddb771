"""How far a step's microbatches may be interleaved. See Note [Orders]."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

WRITTEN_ORDER, BACKWARDS_ONLY, ANY_ORDER = range(3)
RETURN = "return"  # from a call of a model; it is watched as the sites are
_MEMORY = 16  # watched steps, after which a change that has not come again is forgotten


class Order(NamedTuple):
    """Of several, the least one counts."""

    level: int = WRITTEN_ORDER
    reason: str = ""  # for no higher level
    is_pure: bool = True  # they change and draw nothing, so any rank may run them
    is_silent: bool = True  # they begin no collective of the script's
    loss_is_silent: bool = True  # after the model has returned
    calls: int = 1  # of a model, after which a microbatch reaches no more layers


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
        orders = [self.thorough, *self.recent]
        return min(orders)._replace(
            is_silent=self.thorough.is_silent,
            loss_is_silent=self.thorough.loss_is_silent,
            calls=max(each.calls for each in orders),
        )
