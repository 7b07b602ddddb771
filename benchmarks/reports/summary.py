"""Turns measurements into the figures that are printed and saved, and checks them."""

import math
import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from statistics import median
from typing import Any, Protocol

import torch

from benchmarks.contenders.names import ROUNDED, budget_of, is_fsdpc
from benchmarks.harness.jobs import Cluster, Job
from benchmarks.harness.results import Result

Record = dict[str, Any]

# Relative. Both are well under what the loss falls by in a race.
_FP32_TOLERANCE = 1e-4
_BF16_TOLERANCE = 1e-2  # also for rounded gathers


class Learner(Protocol):
    contender: str
    losses: list[float]


def summarize(job: Job, results: list[Result]) -> list[Record]:
    """One record per link and microbatch count."""
    races = []
    for link, count in job.races():
        race = [r for r in results if (r.link, r.microbatches) == (link.name, count)]
        if race:
            races.append(
                {
                    "workload": asdict(job.workload),
                    "cluster": asdict(job.cluster),
                    "link": asdict(link),
                    "microbatches": count,
                    "contenders": [_row(job, result, race) for result in race],
                }
            )
    return races


def problems(race: Record) -> list[str]:
    found = []
    for row in race["contenders"]:
        who = f"{title(race)}: {row['contender']}"
        if row["same_losses"] is False:
            found.append(f"{who} learned other losses than {row['losses_compared_with']}")
        if row["within_budget"] is False:
            found.append(f"{who} peaked at {row['peak_bytes']} bytes, above its budget")
        if row["late_graphs"]:
            found.append(f"{who} compiled {row['late_graphs']} graph(s) during the timed steps")
    return found


def title(race: Record) -> str:
    rate = race["link"]["bits_per_second"]
    link = race["link"]["name"] + (f" ({rate / 1e9:.2f} Gbit/s)" if rate else "")
    return f"{race['workload']['name']}, {link}, M={race['microbatches']}"


def describe_machine(cluster: Cluster) -> Record:
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if cluster.device == "cuda" else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": version("transformers"),
    }


def spread(seconds: list[float]) -> float:
    return (max(seconds) - min(seconds)) / median(seconds)


def same_losses(job: Job, result: Learner, standard: Learner) -> bool:
    """Over the steps that both took."""
    rounds = result.contender in ROUNDED or standard.contender in ROUNDED
    tolerance = _BF16_TOLERANCE if job.workload.bf16 or rounds else _FP32_TOLERANCE
    pairs = zip(result.losses, standard.losses, strict=False)
    return all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)


def _row(job: Job, result: Result, race: list[Result]) -> Record:
    return asdict(result) | (
        _speed(job, result, race)
        | _wire(job, result)
        | _memory(job, result)
        | _losses(job, result, race)
    )


def _speed(job: Job, result: Result, race: list[Result]) -> Record:
    bests = {other.contender: min(other.seconds) for other in race}
    best, floor = bests[result.contender], bests.get("floor")
    fair = bests.get("fair")
    is_host_time = job.cluster.fake and floor and fair
    workload, forecast = job.workload, result.forecast
    tokens = workload.batch * workload.seq * result.microbatches
    layer_calls = workload.layers * result.microbatches
    return {
        "best_seconds": best,
        "median_seconds": median(result.seconds),
        "spread": spread(result.seconds),
        "best_host_seconds": min(result.host_seconds) if job.cluster.device == "cuda" else None,
        "tokens_per_second_per_rank": None if workload.ragged else tokens / best,
        "times_floor": _ratio(best, floor),
        "speedup_over_fsdp2": _ratio(bests.get("fsdp2"), best),
        "speedup_over_fair": _ratio(fair, best),
        # On a tiny model with a fake world, this is the host time that sharding adds to a layer.
        "seconds_over_floor_per_layer": (best - floor) / layer_calls if floor else None,
        "host_time_against_fair": _ratio(best - floor, fair - floor) if is_host_time else None,
        "first_step_seconds": result.warmup_seconds[0],
        "time_error": _error(forecast.step_seconds, best) if forecast else None,
    }


def _wire(job: Job, result: Result) -> Record:
    sent = median(result.wire_bytes) if result.wire_bytes else None
    forecast = result.forecast.wire_bytes if result.forecast else None
    one_gather = (job.cluster.world - 1) * result.weight_bytes
    return {
        "wire": _ratio(sent, one_gather),
        "forecast_wire": _ratio(forecast, one_gather),
        "wire_error": _error(forecast, sent),
    }


def _memory(job: Job, result: Result) -> Record:
    peak, budget, forecast = result.peak, budget_of(result.contender), result.forecast
    if is_fsdpc(result.contender):
        budget = budget or job.workload.budget
    timed_forecast = forecast.peak_bytes if forecast else None
    return {
        "peak_bytes": peak.all_steps if peak else None,
        "steady_peak_bytes": peak.steady if peak else None,
        "forecast_peak_bytes": peak.forecast if peak else timed_forecast,
        "peak_error": _error(peak.forecast, peak.steady) if peak else None,
        "budget_bytes": budget,
        "within_budget": peak.all_steps <= budget if peak and budget is not None else None,
    }


def _losses(job: Job, result: Result, race: list[Result]) -> Record:
    learners = [other for other in race if other.contender != "floor"]
    if job.cluster.fake or result.contender == "floor" or len(learners) < 2:
        return {"same_losses": None, "losses_compared_with": None}
    # A peer, if one ran, and else a contender whose gathers are exact.
    standard = min(learners, key=lambda o: (is_fsdpc(o.contender), o.contender in ROUNDED))
    return {
        "same_losses": same_losses(job, result, standard),
        "losses_compared_with": standard.contender,
    }


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _error(forecast: float | None, measured: float | None) -> float | None:
    """Positive where the forecast was too high."""
    ratio = _ratio(forecast, measured)
    return None if ratio is None else ratio - 1
