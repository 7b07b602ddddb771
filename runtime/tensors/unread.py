"""A parameter whose values are still in its checkpoint, so that each rank can read its own rows."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

Reader = Callable[[Tensor], None]  # fills a whole tensor, or this rank's part of a DTensor
READER = "fsdpc_reader"  # the attribute of a parameter on `meta` that fills its shard


class Unread(Tensor):
    """`fsdpc.pretrained.deferred` makes them. One that has been read is a plain tensor."""

    def is_unread(self) -> bool:
        """False once an alias of it has been read, and so may have been written to."""
        raise NotImplementedError

    def read_whole(self) -> None:
        raise NotImplementedError

    def read_once(self) -> Tensor:
        """The whole tensor, for one use. Unless it was read before, it stays unread."""
        raise NotImplementedError

    def leave_reader(self) -> None:
        """Turns it into a plain parameter on `meta` that has a `READER`."""
        raise NotImplementedError
