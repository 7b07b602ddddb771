"""What ran on each stream and when, for `fsdpc.record`, and names for `torch.profiler`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from fsdpc.runtime import compat

_NOTHING = contextlib.nullcontext()


def named(what: str, layer: str) -> AbstractContextManager[Any]:
    return compat.profiler_range(f"fsdpc::{what} ({layer})") if compat.is_profiling() else _NOTHING


class Tape:
    """Records timed spans. Marks go on the current stream, so a job is timed on its own stream."""

    def __init__(self, mark: Callable[[], Any], seconds: Callable[[Any, Any], float]) -> None:
        self.mark, self.seconds, self.zero = mark, seconds, mark()
        self.marked: list[tuple[str, str, str, Any, Any]] = []
        self.sites: list[tuple[Any, Any, Any]] = []  # whole sites: a backward one is named late

    @contextlib.contextmanager
    def span(
        self, stream: str, kind: str, label: str, inside: AbstractContextManager[None] = _NOTHING
    ) -> Iterator[None]:
        with inside:
            start = self.mark()
            yield
            self.marked.append((stream, kind, label, start, self.mark()))

    def spans(self) -> list[tuple[str, str, str, float, float]]:
        """Stream, kind, label, start and end, in seconds from the first start."""
        sites = [("compute", s.kind, s.label, a, b) for s, a, b in self.sites if s.label]
        timed = [
            (stream, kind, label, self.seconds(self.zero, start), self.seconds(self.zero, end))
            for stream, kind, label, start, end in (*self.marked, *sites)
        ]
        timed.sort(key=lambda span: span[3])
        first = timed[0][3] if timed else 0.0
        return [(*span[:3], span[3] - first, span[4] - first) for span in timed]
