"""Measures one iteration, and says what its plan cache should learn from it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator
from dataclasses import replace

from fsdpc.runtime.comm.streams import Streams
from fsdpc.runtime.execution.activations import NOWHERE, Activations
from fsdpc.runtime.execution.plan_cache import Choice
from fsdpc.runtime.profiling.recorder import Profiler, Recorder, Stopwatch
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.shortages import Shortage
from fsdpc.runtime.profiling.trace import LOSS, Size

# The most off-plan microbatches that a rank reports in one step. More would teach the plan little.
_MOST_REPORTS = 3


class Meter:
    def __init__(self, choice: Choice, streams: Streams, weights: Container[int | None]) -> None:
        """`weights` holds the storages of the unsharded weights that are in use at the moment."""
        self.choice, self.streams, self.weights = choice, streams, weights
        self.cache = choice.cache  # None once the ranks have had this iteration's reports
        self.recorder = Recorder(Size())
        self.profiler: Profiler | None = None  # the recorder, if it is one
        self.profiled: Profiler | None = None  # of any microbatch, until the ranks hear of it
        self.activations = Activations()
        self.timed = False
        self.left_plan = False  # the trace needed a collective that the program did not offer
        self.reports: list[Report] = []
        # Is told of each forward site, of each return from a model, and of the loss.
        self.on_site: Callable[[str], object] | None = None

    def for_member(self, weights: Container[int | None]) -> Meter:
        """A meter for one microbatch of a group, which `absorb` then takes back."""
        return Meter(replace(self.choice, cache=self.cache), self.streams, weights)

    def absorb(self, other: Meter) -> None:
        self.profiled = other.profiled or self.profiled
        has_room = len(self.reports) < _MOST_REPORTS
        self.reports += other.reports if has_room or other.profiled else ()

    def start(self, size: Size, profile: bool | None, mean: float = 0.0) -> None:
        """Starts a microbatch's trace. With `profile=None` it measures nothing, not even times.

        `mean` has the elements of a loop's mean microbatch, whose time the plan is to have.
        """
        streams, cache = self.streams, self.cache if self.choice.program else None
        self.timed = profile is False and cache is not None and cache.wants_times(size)
        self.profiler = Profiler(size, streams, self.weights) if profile else None
        if self.profiler is not None:
            self.recorder = self.profiled = self.profiler
        elif self.timed or streams.tape is not None:
            self.recorder = Stopwatch(size, streams)
        else:
            self.recorder = Recorder(size)
        self.left_plan = False
        if mean:
            planned = self.cache.trace.size if self.cache and self.cache.trace else size
            self.recorder.share = mean / max(size.elements, planned.elements)
        self.activations = cache.activations(self.choice.key) if cache else Activations()

    def is_plain(self) -> bool:
        """Whether this site needs no decision about tiles or the host."""
        return self.profiler is None and self.activations.place is NOWHERE

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.recorder.pause()
        yield
        if self.recorder.site.kind != LOSS:
            self.recorder.resume()

    def finish(self) -> None:
        """Keeps the trace for the closing agreement, if the plan has something to learn from it."""
        if (cache := self.cache) is not None:
            is_unusual = self.left_plan and self.choice.program is not None and cache.is_open
            if self.profiler is not None or (is_unusual and len(self.reports) < _MOST_REPORTS):
                self.reports.append(cache.report(self.recorder))
            elif self.timed and not self.left_plan:
                assert isinstance(self.recorder, Stopwatch)
                self.reports += filter(None, [cache.report_times(self.recorder)])
            if self.profiler is None and self.activations.has_grown():
                self.reports.append(Report(saved=int(self.activations.saved)))
        self.start(self.recorder.size, None)

    def take_reports(self, shortage: Shortage, is_complete: bool) -> list[tuple[str, Report]]:
        """Returns the reports for the closing agreement, each with the name of its plan cache.

        The program has ended by now, so no buffer is in flight when memory is measured.
        """
        if (cache := self.cache) is None:
            return []
        reports = [Report(shortage=shortage)] * bool(shortage and self.choice.program is not None)
        if is_complete:
            self.finish()
            if self.profiled is not None:
                reports.append(Report(memory=cache.planner.baseline(self.profiled)))
            if not shortage and cache.memory_cap.may_lift():
                reports.append(Report(is_calm=True))
            reports += self.reports
            self.reports, self.cache, self.profiled = [], None, None
        return [(cache.name, report) for report in reports]
