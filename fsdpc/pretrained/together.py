"""Makes one rank's error every rank's, so that none is left waiting in a collective."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fsdpc.runtime.engine import Engine

_KINDS = (FileNotFoundError, OSError, ImportError, TypeError, ValueError, RuntimeError)


@contextlib.contextmanager
def together(engine: Engine, what: str) -> Iterator[None]:
    """The block must start no collective."""
    try:
        yield
    except Exception as error:
        kind = next((i for i, each in enumerate(_KINDS) if isinstance(error, each)), -1)
        engine.coordinator.share(what, [kind, str(error) or type(error).__name__])
        raise
    for rank, failure in zip(
        engine.coordinator.ranks, engine.coordinator.share(what, None), strict=True
    ):
        if failure is not None:
            raise _KINDS[failure[0]](f"{what} failed on rank {rank}: {failure[1]}")


def listing(items: list[str], most: int = 8) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
