"""Fits the cost model's five fitted constants, by least squares on the logarithm of a step's time.

Only compute is priced again. What a run's forecast has beside it is held as it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from benchmarks.published.forecasts import Forecasts
from benchmarks.published.runs import Run
from fsdpc.compiler.offline.devices import NODE
from fsdpc.compiler.offline.gpus.roofline import Kernel

# Far from any answer, so that the result owes nothing to the presets.
_START = {
    "h100 products, TFLOP/s": 800.0,
    "h100 Triton attention, TFLOP/s": 300.0,
    "a100 products, TFLOP/s": 300.0,
    "a100 Triton attention, TFLOP/s": 150.0,
    "lag for each doubling of the nodes, %": 2.0,
}


def fit(runs: Sequence[Run], forecasts: Forecasts) -> dict[str, float]:
    def errors(logs: torch.Tensor) -> torch.Tensor:
        constants = logs.exp().tolist()
        found = [_error(run, forecasts, constants) for run in runs]
        return torch.tensor(found, dtype=torch.float64)

    logs = torch.tensor(list(_START.values()), dtype=torch.float64).log()
    for _ in range(6):  # Gauss-Newton
        here = errors(logs)
        slopes = [(errors(logs + 1e-4 * unit) - here) / 1e-4 for unit in torch.eye(len(logs))]
        logs -= (torch.stack(slopes, 1).pinverse() @ here).clamp(-1, 1)
    return dict(zip(_START, logs.exp().tolist(), strict=True))


def _error(run: Run, forecasts: Forecasts, constants: Sequence[float]) -> float:
    known, card = forecasts.of(run, told=True), run.card(told=True)
    product, attention = constants[:2] if run.device == "h100" else constants[2:4]
    other = replace(
        card.at_rate(product * 1e12 / card.flops_per_second["bfloat16"]),
        attention_shares={"triton": (attention / product, attention / product)},
    )
    compute = sum(other.seconds(Kernel(*kernel)) * count for kernel, count in known["kernels"])
    doublings = math.log2(run.gpus / NODE)
    seconds = known["step_seconds"] - known["compute_seconds"] * (1 + card.lag * doublings)
    seconds += compute * run.microbatches * (1 + constants[4] / 100 * doublings)
    return math.log(seconds * run.tokens_per_second / (run.batch * run.seq * run.microbatches))
