"""How far a forecast can be trusted, from the runs that `python -m benchmarks.published` checks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fsdpc.compiler.offline.gpus.device import CUDNN
from fsdpc.compiler.offline.gpus.links import NVLINK
from fsdpc.compiler.offline.job import Job
from fsdpc.compiler.offline.planning.outcome import Outcome
from fsdpc.compiler.offline.planning.planner import Planner

# Nine in ten of the runs that were kept out of the fit are within these.
_SPEED_ERROR, _MEMORY_ERROR = 0.10, 0.10
_DEVICES = ("a100", "a100-40gb", "h100")
_RANKS, _PARAMETERS, _LONGEST = (8, 512), (1e8, 7.1e10), 65_536
_HOST_SECONDS = 30e-6  # with shorter kernels on average, Python may not keep the GPU busy
_EXPOSED = 0.25  # of a step


@dataclass(frozen=True)
class Accuracy:
    """Errors are shares of the forecast, either way. The names are keys of the JSON."""

    tokens_per_second_error: float
    reserved_bytes_error: float
    # By attention kernel, if the job names none.
    tokens_per_second_by_attention: dict[str, float]
    # How the job differs from all that was checked. The errors may then be larger.
    outside: list[str]

    def sentences(self) -> Iterator[str]:
        yield (
            f"Expect tokens/s within {self.tokens_per_second_error:.0%}, and reserved memory "
            f"within {self.reserved_bytes_error:.0%}. That is from published FSDP runs; none was "
            "fsdpc's."
        )
        rates = self.tokens_per_second_by_attention
        if rates and max(rates.values()) > 1.05 * min(rates.values()):
            shown = ", ".join(f"{rate:,.0f} with {name}" for name, rate in rates.items())
            yield f"Tokens/s depends on --attention: about {shown}."
        if self.outside:
            yield f"The error may be larger: no checked run had {'; '.join(self.outside)}."


def accuracy_of(planner: Planner, job: Job, outcome: Outcome) -> Accuracy:
    device, step = planner.hardware.device, outcome.step_seconds
    kernels = Counter(kernel for _, kernel in planner.rehearsal(job).kernels if kernel.is_attention)
    steps = {}
    for name in device.attention_shares if kernels and not device.attention else ():
        other = device.attending(name)
        more = sum((other.seconds(k) - device.seconds(k)) * count for k, count in kernels.items())
        # Where the step waits for its links, quicker kernels gain less than this.
        steps[name] = step + more * job.microbatches
    doubt = max((abs(step / each - 1) for name, each in steps.items() if name != CUDNN), default=0)
    return Accuracy(
        round(_SPEED_ERROR + doubt, 2),
        _MEMORY_ERROR,
        {name: outcome.tokens_per_second * step / each for name, each in steps.items()},
        [words for words, holds in _differences(planner, job, outcome).items() if holds],
    )


def _differences(planner: Planner, job: Job, outcome: Outcome) -> dict[str, bool]:
    hardware, rehearsal = planner.hardware, planner.rehearsal(job)
    device, kernels = hardware.device, [kernel for _, kernel in rehearsal.kernels if kernel.bytes]
    keys = [kernel.shape[2] for kernel in kernels if kernel.is_attention]
    parameters, launches = rehearsal.plans.parameters, len(kernels) * job.microbatches
    return {
        f"this device ({device.name})": device.name not in _DEVICES,
        "nodes without NVLink": device.links.fabric != NVLINK,
        f"fewer than {_RANKS[0]} ranks": job.world_size < _RANKS[0],
        f"more than {_RANKS[1]} ranks": job.world_size > _RANKS[1],
        "so small a model": parameters < _PARAMETERS[0],
        "so large a model": parameters > _PARAMETERS[1],
        "eager attention, or none, which --attention does not change": not keys,
        "a sliding window, whose dense mask FlashAttention would not need": (
            0 < _window(rehearsal.model_state.model) < max(keys, default=0)
        ),
        f"rows of over {_LONGEST:,} tokens": max(keys, default=0) > _LONGEST,
        "cuDNN's attention": device.attention == CUDNN,
        "experts": bool(rehearsal.plans.experts),
        "tensor parallelism": job.tensor_parallel > 1,
        "adapters": bool(job.lora),
        "4-bit weights": job.four_bit,
        "offload": job.offload,
        "a reference model": job.reference,
        "images": bool(planner.source.images.number),
        f"this optimizer ({job.optimizer})": job.optimizer not in ("adamw", "adamw-fused"),
        f"compute in {job.param_dtype}": job.param_dtype != "bfloat16",
        "kernels so short that the host may set the pace": (
            outcome.compute_seconds < _HOST_SECONDS * launches
        ),
        "so much exposed communication": (
            outcome.exposed_communication_seconds > _EXPOSED * outcome.step_seconds
        ),
    }


def _window(model: object) -> int:
    return getattr(getattr(model, "config", None), "sliding_window", None) or 0
