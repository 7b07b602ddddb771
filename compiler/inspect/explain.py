"""The plan in force, as a table and as numbers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import cast

from torch import nn

from fsdpc.compiler.schedule.planning import Compiled, CompiledPlan, Decision
from fsdpc.passes.analysis import levels, links
from fsdpc.passes.ir.formulas import aligned, evaluate, show_bytes, show_seconds
from fsdpc.passes.ir.structure import JAMMING
from fsdpc.passes.pipeline import pass_name
from fsdpc.runtime.execution.orders import ANY_ORDER, WRITTEN_ORDER
from fsdpc.runtime.execution.program import Program
from fsdpc.runtime.model.interceptor import require_model_state
from fsdpc.runtime.model.state import ModelState

_OPTIONAL = {"defer-products": "deferred products", "gather-early": "early gathers", "jam": JAMMING}


@dataclass(frozen=True)
class Explanation:
    """Forecasts for one step of the latest kind, with its number of microbatches."""

    peak_bytes: int  # live tensors on one rank
    wire_bytes: int  # sent by all ranks together
    step_seconds: float  # forward, backward, and the optimizer once it has been timed
    host_bytes: int  # of one rank, beside what an offload policy puts there
    _table: str = field(repr=False)

    def __str__(self) -> str:
        return self._table

    __repr__ = __str__


def latest_plan(model_state: ModelState, caller: str) -> tuple[CompiledPlan, int]:
    """Also the latest step's number of microbatches."""
    plan_cache = model_state.scheduler.latest
    if plan_cache is None or plan_cache.trace is None:
        raise RuntimeError(
            f"This {type(model_state.model).__name__} has no plan yet, because fsdpc plans from "
            f"the first step. Run one forward and backward, then call {caller}."
        )
    plan = plan_cache.plan(plan_cache.key)
    assert isinstance(plan, CompiledPlan)
    return plan, plan_cache.count


def explain(model: nn.Module) -> Explanation:
    """The plan for `model`'s latest training step. It prints as a table, and never communicates."""
    model_state = require_model_state(model, "fsdpc.explain")
    plan, count = latest_plan(model_state, "fsdpc.explain(model)")
    chosen = plan.select(count)
    calls = _calls_of_step(model_state) or [(chosen, count)]
    seconds, compute, wire = (
        sum(evaluate(getattr(each.forecast, name), M=count) for each, count in calls)
        for name in ("seconds", "compute_seconds", "wire")
    )
    count = sum(count for _, count in calls)
    forecast = max((each.forecast for each, _ in calls), key=lambda each: each.peak)
    # The optimizer's step drops the resident weights that it changes, and a call gathers them.
    for weight in {w for each, _ in calls for w in each.program.resident_weights if w.trainable}:
        wire += weight.unsharded_bytes * (weight.comm.size - 1) * weight.comms.replicas
    optimizer = model_state.measurements.optimizer_seconds()
    parts = sorted(forecast.parts.items(), key=lambda part: -part[1])
    ranks, peak, budget = len(model_state.peers.ranks), forecast.peak, forecast.budget
    lines = [
        *_weights(chosen.decisions),
        "",
        *([*levels.as_table(chosen.levels, chosen.group), ""] if chosen.levels else []),
        *links.as_table(chosen.links),
        "",
        f"Forecast for {count} microbatch{'es' * (count != 1)} on {ranks} rank(s):",
        f"  peak memory            {show_bytes(peak)} of a budget of {show_bytes(budget)}",
        *(f"    {name:<20} {show_bytes(size)}" for name, size in parts if size),
        *[f"  on the host            {_hosted(calls)}"] * any(c.price.host_bytes for c, _ in calls),
        f"  bytes on the wire      {show_bytes(wire)}",
        f"  exposed communication  {show_seconds(max(seconds - compute, 0))}",
        f"  step time              {show_seconds(seconds + optimizer)}"
        + (f", with {show_seconds(optimizer)} in the optimizer" if optimizer else ""),
    ]
    if spilled := [group.name for group in model_state.params.groups if group.is_spilled]:
        lines.append(f"  shards on the host     {spilled[0]} to {spilled[-1]}, which do not fit")
    if model_state.compiler.gather_dtype is not None or chosen.program.rounding:
        lines.append(f"  rounded gathers        {_rounded(model_state, chosen.program)}")
    if loss := model_state.heads.describe():
        lines.append(f"  the loss               {loss}")
    if chosen.group > 1:
        lines.append(f"  microbatches           {_jammed(model_state, chosen)}")
    elif count > len(calls):
        lines.append(f"  for M microbatches     {_show_line(forecast.seconds)}")
        lines += [
            f"  another plan serves M >= {least}" for least, each in plan.serves if least > count
        ]
    if off := _features_off(model_state, chosen):
        lines += ["", "Off in this plan:", *(f"  {name:<22} {why}" for name, why in off.items())]
    hosted = max(each.price.host_bytes for each, _ in calls)
    return Explanation(forecast.peak, int(wire), seconds + optimizer, hosted, "\n".join(lines))


def _calls_of_step(model_state: ModelState) -> list[tuple[Compiled, int]]:
    """The plan and the microbatches of each call, if the latest optimizer step followed several."""
    calls, found = model_state.scheduler.last_step, []
    for cache, key, count in calls if len(calls) > 1 else ():
        if cache.trace is not None and any(site.writes for site in cache.trace.sites):
            plan = cache.plan(key)
            assert isinstance(plan, CompiledPlan)
            found.append((plan.select(count), count))
    return found


def _hosted(calls: list[tuple[Compiled, int]]) -> str:
    plan = max((each for each, _ in calls), key=lambda each: each.price.host_bytes)
    total, state = plan.price.host_bytes, plan.program.host_state
    return f"{show_bytes(state)} of optimizer state, {show_bytes(total - state)} of layer inputs"


def _jammed(model_state: ModelState, chosen: Compiled) -> str:
    order, groups = model_state.scheduler.order, f"layer by layer, in groups of {chosen.group}"
    return groups if order.level == ANY_ORDER else f"backward alone {groups}: {order.reason}"


def _why_not_jammed(model_state: ModelState) -> str:
    cache, order = model_state.scheduler.latest, model_state.scheduler.order
    assert cache is not None
    if not cache.key.looped:
        return "fsdpc sees them one at a time; forward_backward and the trainers show it all"
    if order.level == WRITTEN_ORDER:
        return order.reason
    tried = (plan for key, plan in cache.plans.items() if key.jams)
    reasons = (cast(CompiledPlan, plan).select(cache.count).off.get(JAMMING) for plan in tried)
    if cache.plan(cache.key).is_leanest:
        return "a group's activations take memory"
    return next(filter(None, reasons), "they would gain under 3%")


def _features_off(model_state: ModelState, chosen: Compiled) -> dict[str, str]:
    off, names = dict(chosen.off), set(map(pass_name, chosen.lowering.passes))
    scheduler = model_state.scheduler
    is_loop = len(scheduler.last_step) > 1 or (scheduler.latest and scheduler.latest.key.looped)
    if is_loop and chosen.group == 1 and "jam" in names:
        off[JAMMING] = _why_not_jammed(model_state)
    if scheduler.unbalanced:
        off["dealt microbatches"] = scheduler.unbalanced
    if "early gathers" in off:
        off["early gathers"] = model_state.early_obstacle() or off["early gathers"]
    for name, feature in _OPTIONAL.items():
        if name not in names:
            off.setdefault(feature, f"options['passes'] leaves out {name}")
    return off


def _weights(decisions: list[Decision]) -> list[str]:
    rows = [("layer", "size", "decision", "reason")]
    for each in decisions:
        name = links.on_link(each.layer, each.link)
        rows.append((name, show_bytes(each.bytes), each.decision, each.reason))
    return aligned(rows, "<><<")


def _rounded(model_state: ModelState, program: Program) -> str:
    if model_state.params.is_written_in_steps and not program.rounding:
        return "none, because the script writes to a parameter inside the step"
    part, total = (
        sum(w.unsharded_bytes for w in each)
        for each in (program.rounding, program.weights.values())
    )
    return f"{part / total:.0%} of the weights' bytes, {show_bytes(part)}" if part else "none"


def _show_line(formula: str) -> str:
    fixed = evaluate(formula, M=0)
    return f"{show_seconds(fixed)} + M x {show_seconds(evaluate(formula, M=1) - fixed)}"
