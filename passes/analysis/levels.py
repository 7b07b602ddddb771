"""Which layers recompute their activations, with like layers taken together, for people to read."""

import itertools
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import LEVELS, ForwardOp
from fsdpc.passes.ir.formulas import aligned, show_bytes, show_seconds
from fsdpc.passes.ir.step import Step

HEADS = ("layers", "calls", "level", "each frees", "each takes", "reason")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)
_MOST_RUNS = 4
TILED = "it runs in tiles"


class LayerLevel(NamedTuple):
    """Calls of layers whose names differ in one number, and that are treated alike."""

    layers: str  # such as "model.layers.0-29"
    calls: int  # in one trip through the loop
    level: int
    freed_bytes: int  # by each call
    seconds: float  # that each call's recomputation takes, on average
    reason: str  # for recomputing nothing
    host_bytes: int = 0  # of each call's inputs, which wait on the host

    def cells(self) -> tuple[str, ...]:
        """Under HEADS."""
        costs = (show_bytes(self.freed_bytes), show_seconds(self.seconds))
        level = f"{self.level}, keeps {LEVELS[self.level]}"
        level = f"tiles, keeps {LEVELS[-1]}" if self.reason.startswith(TILED) else level
        level += f", with {show_bytes(self.host_bytes)} on the host" * bool(self.host_bytes)
        return self.layers, str(self.calls), level, *(costs if self.level else "--"), self.reason


def layer_levels(step: Step) -> list[LayerLevel]:
    """Leaves out a forward that has neither levels nor a reason for having none."""
    costs = Costs.of(step)
    groups: dict[tuple[str, str, int, int, str, int], list[tuple[str, ForwardOp]]] = {}
    for op in step.find(ForwardOp, step.body):
        if op.frees or op.reason:
            match = _NUMBERED.fullmatch(op.layer or "")
            start, number, end = match.groups() if match else (op.layer or "", "", "")
            reason = "" if op.level else op.reason
            key = (start, end, op.level, costs.freed_by(op), reason, costs.offloaded_by(op))
            groups.setdefault(key, []).append((number, op))
    rows = []
    for (start, end, level, freed, reason, hosted), calls in groups.items():
        times = [costs.at_size(op.recompute_seconds[level - 1]) for _, op in calls if level]
        names = start + _ranges([number for number, _ in calls if number]) + end
        seconds = statistics.fmean(times or [0.0])
        rows.append(LayerLevel(names, len(calls), level, freed, seconds, reason, hosted))
    return rows


def in_all(rows: Sequence[LayerLevel], group: int = 1) -> str:
    if not (calls := sum(row.calls for row in rows if row.level)):
        tiled = sum(row.calls for row in rows if row.reason.startswith(TILED))
        return f"{tiled} layer calls run again, in tiles" if tiled else "nothing is recomputed"
    freed = show_bytes(sum(row.calls * row.freed_bytes for row in rows))
    seconds = show_seconds(sum(row.calls * row.seconds for row in rows))
    layers = f"{calls} layer call{'s' * (calls > 1)}"
    trip = f"group of {group}" if group > 1 else "microbatch"
    return f"recomputing {layers} frees {freed}, for {seconds} in each {trip}"


def as_table(rows: Sequence[LayerLevel], group: int = 1) -> list[str]:
    """Lines of text, or none if there are no rows."""
    table = aligned([HEADS, *(row.cells() for row in rows)], "<><>><")
    return [f"Activations: {in_all(rows, group)}.", *table] if rows else []


def _ranges(numbers: Sequence[str]) -> str:
    runs, ordered = [], sorted(dict.fromkeys(numbers), key=int)
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: int(pair[1]) - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}-{rest[-1]}" if rest else first)
    return ",".join(runs if len(runs) <= _MOST_RUNS else [*runs[: _MOST_RUNS - 1], "...", runs[-1]])
