"""What the ranks are asked to train, and what they answer."""

from dataclasses import dataclass, field
from typing import ClassVar

from benchmarks.harness.jobs import Job

EXACT = "exact"


@dataclass(frozen=True, kw_only=True)
class CurveJob(Job):
    """Its contenders are EXACT and values of `gather_dtype`. Its workload gives only the batch."""

    model: str
    learning_rate: float

    worker: ClassVar[str] = "benchmarks.curves.worker"


@dataclass
class Curve:
    gather_dtype: str
    losses: list[float] = field(default_factory=list)  # of each step, averaged over the ranks
    rounded: list[float] = field(default_factory=list)  # each step's share of the weights' bytes
    sent: list[int] = field(default_factory=list)  # bytes in each step, by all ranks
    held_out: list[float] = field(default_factory=list)  # the loss before and after training
