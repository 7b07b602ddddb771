"""One column of a forecast."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from fsdpc.passes.analysis.levels import LayerLevel


@dataclass(frozen=True)
class Outcome:
    """Forecasts for one step. The names are keys of the JSON."""

    fits: bool  # within the budget
    fits_device: bool  # with no budget, before the allocator fails
    peak_bytes: int
    peak_bytes_by_kind: dict[str, int]
    wire_bytes: int
    step_seconds: float
    compute_seconds: float
    exposed_communication_seconds: float
    tensor_parallel_seconds: float  # these two are parts of the exposed communication
    expert_parallel_seconds: float
    reference_seconds: float  # part of the compute and of the exposed communication
    optimizer_seconds: float
    tokens_per_second: float
    tokens_per_second_per_rank: float
    model_flops: float  # of all ranks
    host_bytes: int  # offloaded by one rank
    checkpointing: str
    jammed_microbatches: int  # in one group
    activations: list[LayerLevel]
    reserved_bytes: int  # by the allocator, with `peak_bytes` in it
    context_bytes: int  # these two are outside the allocator
    nccl_bytes: int

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"activations": [each._asdict() for each in self.activations]}
