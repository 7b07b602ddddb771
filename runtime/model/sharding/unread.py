"""A parameter whose values are still in its checkpoint, so that each rank can read its own rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fsdpc.runtime.execution.coordinator import Coordinator

Reader = Callable[[Tensor], None]  # fills a whole tensor, or this rank's part of a DTensor
READER = "fsdpc_reader"  # the attribute of a parameter on `meta` that fills its shard


class Unread(Tensor):
    """`fsdpc.pretrained.deferred` makes them. One that has been read is a plain tensor."""

    def is_unread(self) -> bool:
        """False once an alias of it has been read, and so may have been written to."""
        raise NotImplementedError

    def read_whole(self) -> None:
        raise NotImplementedError

    def leave_reader(self) -> None:
        """Turns it into a plain parameter on `meta` that has a `READER`."""
        raise NotImplementedError


def unread_everywhere(coordinator: Coordinator[Any], params: Sequence[Tensor]) -> set[int]:
    """Their places. Any other is read whole, since the first rank's values count for all."""
    own = [at for at, each in enumerate(params) if isinstance(each, Unread) and each.is_unread()]
    found = set(coordinator.share("sharding a model", own, lambda a, b: sorted({*a} & {*b})))
    for at, each in enumerate(params):
        if isinstance(each, Unread) and at not in found:
            each.read_whole()
    return found
