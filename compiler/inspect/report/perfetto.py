"""A step as Chrome trace events, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fsdpc.compiler.inspect.report.files import write_whole
from fsdpc.compiler.inspect.report.lanes import lanes
from fsdpc.passes.analysis.clock import Span


def write_trace(path: Path, forecast: Sequence[Span], measured: Sequence[Span]) -> None:
    """Two processes, with a track for each stream."""
    events = [*_process(1, "forecast", forecast), *_process(2, "measured", measured)]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, json.dumps({"displayTimeUnit": "ms", "traceEvents": events}))


def _process(pid: int, name: str, spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    if not spans:
        return
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    for number, (stream, lane) in enumerate(lanes(spans), 1):
        track = {"pid": pid, "tid": 1000 * pid + number}
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": stream}}
        for span in lane:
            # Whole nanoseconds, so that rounding never makes neighbours overlap.
            start, end = round(span.start * 1e9), round(span.end * 1e9)
            title = span.kind if span.label in ("", span.kind) else f"{span.kind} {span.label}"
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            yield {"ph": "X", "name": title, "cat": span.kind, **track, **times}
