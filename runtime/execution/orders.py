"""How far a step's microbatches may be interleaved. See Note [Orders]."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any, NamedTuple

WRITTEN_ORDER, BACKWARDS_ONLY, ANY_ORDER = range(3)
RETURN = "return"  # from a call of a model; it is watched as the sites are
_MEMORY = 16  # watched steps, after which a change that has not come again is forgotten


class Order(NamedTuple):
    """What a step allows. Of several, the least level counts."""

    level: int = WRITTEN_ORDER
    reason: str = ""  # for no higher level
    is_pure: bool = True  # they change and draw nothing, so any rank may run them
    is_silent: bool = True  # they begin no collective of the script's
    loss_is_silent: bool = True  # after the model has returned
    calls: int = 1  # of a model, after which a microbatch reaches no more layers


def merge_orders(first: Any, second: Any) -> Order:
    one, other = Order(*first), Order(*second)
    return min(one, other)._replace(
        is_silent=one.is_silent and other.is_silent,
        loss_is_silent=one.loss_is_silent and other.loss_is_silent,
        calls=max(one.calls, other.calls),
    )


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
        return functools.reduce(merge_orders, self.recent, self.thorough)
