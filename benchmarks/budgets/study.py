"""What has been measured so far, and what is still to measure. It is saved after every part."""

import json
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

from benchmarks.contenders.names import is_fsdpc
from benchmarks.harness.jobs import Job
from benchmarks.harness.link import Link
from benchmarks.harness.results import Forecast, Peak, Result

ENDS = ("fsdpc-min", "fsdpc")
_HEADROOM = 1.04  # plans leave 3% of a budget, so a plan's own peak is too small a budget for it


@dataclass(frozen=True, kw_only=True)
class StudyJob(Job):
    """`contenders` are those that need no other's peak. `warmup` is fsdpc's metered steps."""

    file: Path
    budgets: int

    worker: ClassVar[str] = "benchmarks.budgets.worker"


@dataclass
class Study:
    setup: dict[str, Any]  # results can be added only under the same
    link: Link
    machine: dict[str, Any]
    results: dict[str, Result] = field(default_factory=dict)

    @classmethod
    def load(cls, file: Path) -> Self:
        saved = json.loads(file.read_text())
        study = cls(saved["setup"], Link(**saved["link"]), saved["machine"])
        for name, fields in saved["results"].items():
            result = study.results[name] = Result(**fields)
            result.peak = fields["peak"] and Peak(**fields["peak"])
            result.forecast = fields["forecast"] and Forecast(**fields["forecast"])
        return study

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(file.name + ".part")  # an interruption must not leave half a file
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(file)

    def peak(self, name: str) -> int | None:
        result = self.results.get(name)
        return result.peak.all_steps if result and result.peak else None

    def names(self, job: StudyJob) -> list[str]:
        """All contenders. The budgets come from the others' peaks, so they join after those."""
        if any(name not in self.results for name in job.contenders):
            return list(job.contenders)
        settings = [name for name in job.contenders if name != "floor" and not is_fsdpc(name)]
        least, most = (round(self.results[name].peak.all_steps * _HEADROOM) for name in ENDS)
        sizes = spread_budgets([*filter(None, map(self.peak, settings))], least, most, job.budgets)
        return [*job.contenders, *(f"fsdpc:{size}" for size in sizes)]

    def unmetered(self, job: StudyJob) -> list[str]:
        return [name for name in self.names(job) if name not in self.results]

    def racers(self, job: StudyJob) -> list[str]:
        return [n for n in self.names(job) if n in self.results and not self.results[n].refusal]

    def rounds(self, job: StudyJob) -> int:
        return min((len(self.results[name].seconds) for name in self.racers(job)), default=0)

    def is_complete(self, job: StudyJob) -> bool:
        return not self.unmetered(job) and self.rounds(job) >= job.steps

    def forget_times(self) -> None:
        for result in self.results.values():
            result.seconds, result.host_seconds, result.wire_bytes = [], [], []
            result.late_graphs = 0

    def forget_fsdpc(self) -> None:
        self.results = {name: each for name, each in self.results.items() if not is_fsdpc(name)}


def setup_of(job: Job) -> dict[str, Any]:
    return asdict(job.workload) | {
        "ranks": job.cluster.world,
        "device": job.cluster.device,
        "eager": job.eager,
        "compiled_loss": job.compiled_loss,
    }


def spread_budgets(given: list[int], least: int, most: int, count: int) -> list[int]:
    """The given budgets, then both ends, then the middles of the widest gaps, up to `count`.

    Every budget costs half a minute, so the given ones serve as points of the curve too.
    """
    sizes = set(given)
    if len(sizes) < count:
        sizes.add(least)
    if len(sizes) < count and most > max(sizes):
        sizes.add(most)
    while len(sizes) < count:
        # Below `least` a budget is refused, and above `most` it changes nothing.
        useful = sorted({size for size in sizes if least <= size <= most} | {least, most})
        low, high = max(pairwise(useful), key=lambda gap: gap[1] - gap[0], default=(0, 0))
        if high - low < 2:
            break
        sizes.add((low + high) // 2)
    return sorted(sizes)
