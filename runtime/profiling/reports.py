"""What a rank has learned about one kind of call, for the closing agreement."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from fsdpc.runtime.comm.channel import each_field, each_key, optional
from fsdpc.runtime.profiling.trace import Baseline, Trace


class Report(NamedTuple):
    """Plain data. Reports merge on their way, so a rank receives one, however many were made."""

    trace: Any = None  # as JSON
    memory: Any = None  # a `Baseline`, if the trace was profiled
    profiles: int = 0
    compiled: bool = False  # which spoiled the profile's times
    seconds: dict[str, float] | None = None  # of each site, over several steps
    shortage: int = 0  # a `Shortage`
    is_calm: bool = False  # memory has not run short for so long that the budget may rise again
    saved: int = 0  # bytes that a forward saved, if far more than planned for
    optimizer: float | None = None  # seconds of its step that gathers can hide behind


def _join_traces(a: Any, b: Any) -> Any:
    return Trace.from_json(a).join(Trace.from_json(b)).to_json()


def _worst_memory(a: Any, b: Any) -> Baseline:
    return Baseline(*a).worst(Baseline(*b))


# For tables of reports, by the name of their plan cache.
merge_reports = each_key(
    each_field(
        optional(_join_traces),
        optional(_worst_memory),
        operator.add,
        max,
        optional(each_key(max)),
        max,
        max,
        max,
        optional(min),
    )
)
