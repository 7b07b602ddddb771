"""Measures each site's typical time over a few ordinary steps.

A profiled step is a poor guide, because it runs slower and is a single sample.
"""

from __future__ import annotations

import statistics
from collections import Counter

from fsdpc.runtime.profiling.recorder import Stopwatch
from fsdpc.runtime.profiling.trace import Site, Trace

_STEPS = 4  # the number of timed steps. On a GPU the last one's times are never read.
# Steps that compile, or whose inputs are far smaller than planned for, give no sample.
_MOST_TRIES = 16


class Timing:
    """Collects samples of the sites' times. Each rank samples alone, and shares only the result."""

    def __init__(self) -> None:
        self.samples: list[dict[str, float]] = []
        self.tries_left = _MOST_TRIES
        self.unread: Stopwatch | None = None

    def wants(self, elements: int, planned: Trace) -> bool:
        self.tries_left -= 1
        return self.tries_left >= 0 and 2 * elements >= planned.size.elements

    def add(self, stopwatch: Stopwatch, planned: Trace) -> dict[str, float] | None:
        """The typical seconds at the planned size, once there are enough samples."""
        stopwatch.stop()
        # A GPU has yet to finish this step, so its times are read after the next one.
        ready, self.unread = (
            (self.unread, stopwatch) if stopwatch.streams.runs_behind else (stopwatch, None)
        )
        if ready is None or ready.compiled:
            return None
        sample = ready.trace()
        scale = planned.size.elements / sample.size.elements
        self.samples.append({key: site.seconds * scale for key, site in _keyed(sample).items()})
        if len(self.samples) + (self.unread is not None) != _STEPS:
            return None
        return {
            key: statistics.median_low(each[key] for each in self.samples if key in each)
            for key in self.samples[-1]
        }

    def apply(self, seconds: dict[str, float], planned: Trace) -> None:
        """Writes the agreed times into `planned`, and stops sampling, even if it was unfinished."""
        self.tries_left, self.unread = 0, None
        for key, site in _keyed(planned).items():
            site.seconds = seconds.get(key, site.seconds)


def _keyed(trace: Trace) -> dict[str, Site]:
    calls, result = Counter[tuple[str, str]](), {}
    for site in trace.sites:
        calls[site.kind, site.label] += 1
        result[f"{site.kind} {calls[site.kind, site.label]} {site.label}"] = site
    return result
