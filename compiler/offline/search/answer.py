"""What every search gives, and the flags that lead from one job to another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.job import Job
from fsdpc.compiler.offline.planning.outcome import Outcome
from fsdpc.compiler.offline.planning.planner import Planner

Flags = dict[str, Any]  # by the name of a `Job`'s field
LAYOUT = ("replicas", "tensor_parallel", "expert_parallel", "batch", "microbatches", "offload")
_CHANGEABLE = ("world_size", *LAYOUT, "seq", "checkpointing")


class Candidate(NamedTuple):
    job: Job
    outcome: Outcome


@dataclass(frozen=True)
class Answer:
    """The first candidate is the answer or, if it does not fit, what came closest."""

    candidates: list[Candidate]
    varied: tuple[str, ...]  # fields of their jobs
    note: str = ""


def candidate(planner: Planner, job: Job) -> Candidate:
    return Candidate(job, planner.plan(job)[0])


def fits(planner: Planner, job: Job) -> bool:
    """By its real plan. A model may refuse a size, and then that does not fit."""
    try:
        return planner.allows(job) and planner.may_fit(job) and planner.plan(job)[0].fits
    except PlanError:
        return False


def changed(job: Job, **fields: Any) -> Job:
    """`replace`, for fields whose names are not known until it runs."""
    return replace(job, **fields)


def changes(old: Job, new: Job) -> Flags:
    values = {name: getattr(new, name) for name in _CHANGEABLE}
    return {name: value for name, value in values.items() if value != getattr(old, name)}


def as_flags(values: Mapping[str, Any]) -> str:
    """Without those that say that the ranks are not split."""
    plain = [(name, 1) for name in ("tensor_parallel", "expert_parallel")]
    shown = [each for each in values.items() if each[1] and each not in plain]
    flags = ((f"--{name.replace('_', '-')}", value) for name, value in shown)
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in flags)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
