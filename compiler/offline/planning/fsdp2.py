"""FSDP2's column: its default schedule, with the model's own loss and one policy for all layers."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.job import AUTO, POLICIES, Job
from fsdpc.compiler.offline.planning.outcome import Outcome
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.rehearsal import Rehearsal
from fsdpc.compiler.schedule.lowering import Lowering
from fsdpc.passes.forecast_fsdp2 import ForecastFsdp2
from fsdpc.runtime.profiling.trace import FORWARD

# By policy, a function that waits for a column that is being made elsewhere. It may give none.
Started = Mapping[str, Callable[[], Outcome | None]]


def fsdp2_of(planner: Planner, job: Job, started: Started | None = None) -> Outcome:
    """If the checkpointing is open, with the fastest policy that fits, or else the leanest."""
    if job.checkpointing != AUTO:
        return _column(planner, job)
    outcomes: list[Outcome] = []
    for policy in _hopeful_policies(planner, job):
        with contextlib.suppress(PlanError):  # not every model can be checkpointed
            made = started[policy]() if started and policy in started else None
            outcomes.append(made or _column(planner, replace(job, checkpointing=policy)))
            if outcomes[-1].fits:
                return outcomes[-1]
    outcomes = outcomes or [_column(planner, replace(job, checkpointing="none"))]
    return min(outcomes, key=lambda each: each.peak_bytes)


def _column(planner: Planner, job: Job) -> Outcome:
    if planner.rehearsal(job).chunks_loss:
        job = planner.with_dense_loss(job)
    layers = frozenset(planner.rehearsal(job).layers)
    forecast = ForecastFsdp2(layers, 1 / planner.hardware.device.moved_bytes_per_second)
    imported = (planner.importer(each, "min", pads=True) for each in job.passes)
    steps = [Lowering(each, [forecast]).run() for each in imported]
    return planner.outcome(job, steps, is_fsdp2=True)


def _hopeful_policies(planner: Planner, job: Job) -> tuple[str, ...]:
    """Each takes a trace, and that of `job` may show that some cannot fit."""
    job = replace(job, host_budget=0)  # FSDP2 has no host tier
    rehearsal, limit = planner.rehearsal(job), planner.limit(job)
    if not (layers := set(rehearsal.layers)):
        return POLICIES[:1]
    state, root = planner.state(job), (w for w in planner.weights(job) if w.layer not in layers)
    room = limit - state.shards - state.update.state - sum(w.unsharded_bytes for w in root)
    room -= state.gradients * (job.microbatches > 1)
    if planner.least_state(job) > limit or _kept_selectively(rehearsal) > room:
        return POLICIES[-1:]
    kept = max((site.live for site in rehearsal.trace.sites if site.label in layers), default=0)
    return POLICIES[kept > room :]


def _kept_selectively(rehearsal: Rehearsal) -> int:
    """At least attention's results and every other product's. A layer's last two products may only
    add to its output, and then backward needs neither.
    """
    attention, products = Counter[str](), defaultdict[str, list[int]](list)
    for site, kernel in rehearsal.kernels:
        if site.kind == FORWARD and kernel.is_attention:
            attention[site.label] += kernel.largest
        elif site.kind == FORWARD and kernel.shape[:1] == (1,):
            products[site.label].append(kernel.largest)
    trained = {site.label for site in rehearsal.trace.sites if site.writes}
    layers = trained.intersection(rehearsal.layers)
    return sum(attention[layer] + sum(products[layer][:-2:2]) for layer in layers)
