"""Lets a job that starts again take the times and the plans of its last run.

Note [Restarts]
A first start needs some seven steps to time its layers. A later one still profiles its first step,
which must compile anyway. If that step has the recorded layers, weights and sizes, the recorded
trace takes its place, and so the second step runs the final plan. The second step is
profiled too, and so is the first that is about as large as the recorded trace. They change the plan
only if they take other memory than was recorded.

Only the first rank reads and writes the cache. It sends the entry to the others, so all plan alike.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

from fsdpc.runtime.profiling.trace import Baseline, Trace

FAR_BELOW = 0.8  # of the planned size
# After so many calls far below the recorded size, the job's inputs are taken to have shrunk.
_PATIENCE = 64
_NOISE = 1.01
# Shares of the usable memory. Recorded memory stands for today's if that is so little worse, which
# the budget's margin covers, or so little better.
_WORSE, _BETTER = 0.005, 0.05


class Store(Protocol):
    """One job's entry in the cache. Its values are JSON."""

    def read(self) -> Any:
        """On the first rank, what the last run wrote, if that is whole."""

    def adopt(self, entry: Any) -> None: ...

    def get(self, table: str, key: str) -> Any:
        """What the last run had there, or None."""

    def put(self, table: str, key: str, value: Any) -> None: ...

    def write(self) -> None: ...


class Restart:
    """What one kind of call takes from the last run, and leaves for the next."""

    def __init__(self, kind: str, first_weight: int) -> None:
        self.kind, self.first_weight = kind, first_weight
        self.first: Any = None  # the outline of this run's first profile
        self.is_ragged = False
        self.is_confirming = False  # the next profile only checks the recalled trace
        # Calls left for one about as large as the recalled trace. At 0 the record is stale.
        self.patience: int | None = None

    def recall(self, store: Store, new: Trace, memory: Baseline) -> tuple[Trace, Baseline] | None:
        """The final trace and memory of the last run, if its first step was like `new`."""
        self.first, found = (
            _outline(_shifted(new, -self.first_weight)),
            store.get("calls", self.kind),
        )
        if found is None or found["first"] != self.first or self.patience == 0:
            return None
        trace = _shifted(Trace.from_json(found["trace"]), self.first_weight)
        trace.optimizer_seconds = found["optimizer_seconds"]
        if new.size == trace.size:
            is_alike = covers(trace, new) and trace.saved <= _NOISE * new.saved
        else:
            is_alike = found["is_ragged"] and new.size.rows == trace.size.rows
        if not is_alike:
            return None
        self.is_ragged, self.is_confirming, self.patience = found["is_ragged"], True, _PATIENCE
        # A first step has not yet made all that the script keeps from step to step.
        recorded = Baseline(*found["memory"])
        later = {name: max(getattr(recorded, name), getattr(memory, name)) for name in _MADE_LATER}
        return with_memory_of(trace, new), settled(recorded, memory._replace(**later))

    def record(self, store: Store, trace: Trace, memory: Baseline) -> None:
        value = {
            "first": self.first,
            "trace": _shifted(trace, -self.first_weight).to_json(),
            "optimizer_seconds": trace.optimizer_seconds,
            "memory": memory,
            "is_ragged": self.is_ragged,
        }
        store.put("calls", self.kind, value)
        store.write()

    def has_shrunk(self, growth: float) -> bool:
        """Is told of each call. `growth` is 0 if all ranks' inputs are far below the plan's."""
        self.is_ragged |= growth != 1
        if not self.patience:
            return False
        self.patience = None if growth else self.patience - 1
        self.is_confirming |= bool(growth)  # short inputs say little of a long one's memory
        self.is_ragged &= self.patience != 0
        return self.patience == 0


_MADE_LATER = ("optimizer", "optimizer_step", "other", "movable", "staging")


def covers(known: Trace, new: Trace) -> bool:
    """Whether no site of `new` took more memory than it did in `known`."""
    joined = known.join(new)
    pairs = zip(known.sites, joined.sites, strict=False)
    is_inside = len(joined.sites) == len(known.sites) and joined.size == known.size
    return is_inside and all(
        (a.reads, a.writes) == (b.reads, b.writes)
        and max(b.peak - _NOISE * a.peak, b.live - _NOISE * a.live) <= 0
        for a, b in pairs
    )


def with_memory_of(known: Trace, new: Trace) -> Trace:
    """`known` itself if it covers `new`, and else both joined, with the times of `known`."""
    untimed = replace(new, sites=[replace(site, seconds=0.0) for site in new.sites])
    return known if covers(known, new) else known.updated(untimed)


def settled(recorded: Baseline, measured: Baseline) -> Baseline:
    """`recorded` if it is near enough, because the plans made from it then still apply."""
    scale = measured.usable
    fixed = ("shards", "optimizer", "optimizer_step", "total", "movable", "staging")
    is_near = (
        all(getattr(recorded, name) == getattr(measured, name) for name in fixed)
        and -_WORSE * scale <= measured.usable - recorded.usable <= _BETTER * scale
        and abs(measured.other - recorded.other) <= _WORSE * (recorded.shards + recorded.other)
        # The default takes only half of the free host memory, so it has room for this error.
        and abs(measured.host - recorded.host) <= 2 * _BETTER * measured.host
    )
    return recorded if is_near else measured


def _shifted(trace: Trace, by: int) -> Trace:
    """A weight's id counts the weights of all earlier models of its process."""
    sites = [
        replace(
            site,
            reads={each + by for each in site.reads},
            writes={each + by for each in site.writes},
            lookups=[each + by for each in site.lookups],
        )
        for site in trace.sites
    ]
    return replace(trace, sites=sites)


def _outline(trace: Trace) -> Any:
    return [
        [site.kind, site.label, sorted(site.writes), site.levels.obstacle, bool(site.chunk)]
        for site in trace.sites
    ]
