"""From an agreed trace to programs: import, passes and emitter."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import sympy

from fsdpc.compiler.capture.frames import Capture
from fsdpc.compiler.options import Options
from fsdpc.compiler.schedule import emitter, spill
from fsdpc.compiler.schedule.importer import declare, declare_codes, import_step, source_of
from fsdpc.compiler.schedule.lowering import MARGIN, MOST_JAMMED, Lowering, Price, Stage
from fsdpc.compiler.schedule.store import FileStore, describe_job, digest
from fsdpc.passes.analysis.levels import LayerLevel, layer_levels
from fsdpc.passes.analysis.links import LinkUse, link_uses
from fsdpc.passes.analysis.memory import UNCHANGED, WEIGHTS
from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.analysis.verify import Verify
from fsdpc.passes.ir.costs import Costs, Forecast, Link
from fsdpc.passes.ir.dialect import name_of, settings_of, weights_of
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.formulas import MICROBATCHES, symbolic
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import OFF
from fsdpc.passes.pipeline import PIPELINE, run_passes
from fsdpc.runtime.comm.memory.buffers import LEAST_BYTES
from fsdpc.runtime.execution.activations import Room
from fsdpc.runtime.execution.plan_cache import PlanKey, RunnablePlan
from fsdpc.runtime.execution.program import Program
from fsdpc.runtime.loss import kernel
from fsdpc.runtime.model.boundary import head_candidates
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.params import codes
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.trace import BACKWARD, Baseline, Trace

# A loop is planned for few microbatches and for many. Their costs say which serves which count.
_PLANNED_COUNTS = (2, 64)
_SURE_SHARE = 0.8
_PLANNED_PARTS = (UNCHANGED, "gathered weights", "whole gradients", "communication buffers")
_STATE_PARTS = ("shards", "optimizer state", "other", "gradients")


@dataclass(frozen=True)
class Decision:
    layer: str
    bytes: int
    link: int
    decision: str
    reason: str


@dataclass(frozen=True)
class Compiled:
    program: Program
    forecast: Forecast
    decisions: list[Decision]
    lowering: Lowering
    levels: list[LayerLevel]
    links: list[LinkUse]
    off: dict[str, str]  # why it does without each speed-up that it lacks
    reusable: int  # bytes; see Note [Buffer reuse]
    price: Price

    @property
    def group(self) -> int:
        """See Note [Jamming]."""
        return self.price.group


class CompiledPlan:
    """The programs for one trace and plan key. `serves` pairs each program with the least
    microbatch count at which it is used.
    """

    def __init__(self, options: Sequence[Compiled], limit: int, goal: str) -> None:
        self.limit, self.automatic, self.is_leanest = limit, goal != "bytes", goal == "min"
        self.serves = _thresholds(options)

    def select(self, count: int) -> Compiled:
        return [each for least, each in self.serves if least <= max(count, 1)][-1]

    def program(self, count: int) -> Program:
        return self.select(count).program

    def may_gain_by_jamming(self, count: int) -> bool:
        return not self.is_leanest and self.select(count).price.may_gain_by_jamming(count)

    def beats(self, other: RunnablePlan, count: int) -> bool:
        assert isinstance(other, CompiledPlan)
        return self.select(count).price.beats(other.select(count).price, count)

    def fits(self, growth: float = 1.0, copies: int = 1) -> bool:
        return self.room(growth, copies) >= 0

    def room(self, growth: float = 1.0, copies: int = 1) -> int:
        forecasts = [each.forecast for _, each in self.serves]
        return self.limit - max(
            copies * _peak(each, growth) - (copies - 1) * each.parts.get(UNCHANGED, 0)
            for each in forecasts
        )

    def holds(self, growth: float) -> int:
        forecast = self.serves[0][1].forecast
        return _peak(forecast, growth) - sum(forecast.parts.get(part, 0) for part in _STATE_PARTS)

    def reusable(self, count: int) -> int:
        return 0 if self.is_leanest else self.select(count).reusable

    def leaner_budget(self) -> int | None:
        """A budget that frees half of the memory that the plan chose to hold at its peak, or None
        if the budget is fixed or the plan cannot shrink.
        """
        forecast = max((each.forecast for _, each in self.serves), key=lambda each: each.peak)
        chosen = sum(forecast.parts.get(part, 0) for part in _PLANNED_PARTS)
        # A plan that is over its budget is the leanest there is.
        can_give = self.automatic and chosen and forecast.peak <= self.limit
        return forecast.peak - chosen // 2 if can_give else None


def _peak(forecast: Forecast, growth: float) -> int:
    return forecast.peak + math.ceil((growth - 1) * forecast.activations)


def _half_of_room(baseline: Baseline, budget: int) -> int:
    """Half of the budget that the model's state leaves free, for resident weights. The other half
    is for memory that has not been measured, such as a KV cache.
    """
    return max(budget - baseline.shards - baseline.optimizer - baseline.other, 0) // 2


def _thresholds(options: Sequence[Compiled]) -> list[tuple[int, Compiled]]:
    few, many = options[0], options[-1]
    gain = symbolic(few.forecast.seconds) - symbolic(many.forecast.seconds)
    slope, at_zero = sympy.diff(gain, MICROBATCHES), gain.subs(MICROBATCHES, 0)
    if few.program.id == many.program.id or slope <= 0:
        return [(1, few)]
    least = math.ceil(-at_zero / slope)
    return [(1, many)] if least <= _PLANNED_COUNTS[0] else [(1, few), (least, many)]


class PlanDump(Protocol):
    """Is told of each plan's stages."""

    def plan(
        self, cause: str, stages: Sequence[Stage], source: str, title: str, count: int
    ) -> Path | None:
        """Returns the file to run the program from."""

    def failure(self, cause: str, stages: Sequence[Stage], error: Exception) -> None: ...


class StepCompiler:
    def __init__(
        self,
        model_state: ModelState,
        options: Options,
        capture: Capture,
        captures: bool,
        dump: PlanDump | None,
    ) -> None:
        self.model_state, self.options, self.dump = model_state, options, dump
        self.capture, self.captures = capture, captures
        self.store = FileStore(self._describe, model_state.peers.channel.rank == 0)
        self.gather_dtype = codes.DTYPES.get(options.gather_dtype or "")
        candidates = head_candidates(model_state.boundaries, model_state.weights)
        model_state.heads.candidates = candidates if options.recompute else []
        if captures:
            capture.install(model_state.boundaries)
            # On a CPU the loss's products take nearly all of its time, and compiling gains nothing.
            platform = model_state.peers.platform
            is_gpu = platform.is_accelerator or platform.device.type == "meta"
            if is_gpu and capture.regions.inductor is not None:
                model_state.heads.fused = capture.fuse(kernel.fusible)

    def _describe(self) -> object:
        options = replace(self.options, mesh=None, dump=None, layers=None, passes=())
        kernels = self.captures, self.capture.regions.inductor, self.capture.dynamic
        return describe_job(self.model_state), options, kernels

    def copy_for(self, model_state: ModelState) -> StepCompiler:
        return StepCompiler(model_state, self.options, self.capture, self.captures, self.dump)

    def capturing(self) -> AbstractContextManager[None]:
        return self.capture.capturing()

    def empty_loop(self) -> Program:
        return _empty_loop()

    def spare(self, baseline: Baseline, generating: bool) -> int:
        """The bytes that resident weights may take in a call that has not been measured.

        An explicit budget must hold in a first call too, so it allows none. The exception is
        `generate`, whose forwards are all one call.
        """
        budget = self.options.budget_on(baseline.total)
        if isinstance(budget, int):
            return generating * _half_of_room(baseline, budget)
        return (budget == "auto") * _half_of_room(baseline, baseline.usable)

    def host_budget(self, baseline: Baseline) -> int:
        """A CPU has no second memory, and "min" is the least that the device alone can do."""
        given, platform = self.options.host_budget, self.model_state.peers.platform
        if not platform.is_accelerator or (given is None and self.options.memory_budget == "min"):
            return 0
        return max((baseline.host if given is None else given) - self.spilled_bytes(), 0)

    def spilled_bytes(self) -> int:
        spilled = (weight for weight in self.model_state.weights if weight.group.is_spilled)
        return sum(
            spill.host_bytes(w.layout.widest * w.dtype.itemsize, w.trainable) for w in spilled
        )

    def limit(self, baseline: Baseline) -> int:
        budget = self.options.budget_on(baseline.total)
        return budget if isinstance(budget, int) else baseline.usable

    def unplanned_host_state(self, baseline: Baseline) -> int:
        """With no plan, all state goes to the host if it would nearly fill the budget."""
        is_short = 2 * baseline.shards + baseline.optimizer > _SURE_SHARE * self.limit(baseline)
        return is_short * min(baseline.movable, self.host_budget(baseline))

    def room(self) -> Room:
        """What a step with no program has for its activations."""
        baseline, boundaries = self.model_state.baseline(), self.model_state.boundaries
        host, layers = self.host_budget(baseline), [b for b in boundaries if b.unit.role == "layer"]
        unmade = min(baseline.optimizer - baseline.existing, baseline.movable, host)
        gradients = sum(w.shard_bytes for w in self.model_state.weights if w.trainable)
        taken = baseline.shards + gradients + baseline.optimizer - unmade + baseline.other
        taken += 2 * max((each.unsharded_bytes for each in layers), default=0)
        named = self.options.budget_on(baseline.total)
        budget = named if isinstance(named, int) else 0
        return Room(self.limit(baseline) - taken, host, len(layers), budget)

    def plan(self, trace: Trace, baseline: Baseline, key: PlanKey, cause: str) -> CompiledPlan:
        costs = self._costs(trace, baseline, key)
        asked = costs.goal
        if key.generating:
            costs = replace(costs, spare=_half_of_room(baseline, costs.budget))
        # Exceeding the budget must not raise: `reserved` is only a bound, and jamming is optional.
        if key.reserved or key.jams:
            goal = "auto" if asked == "bytes" else asked
            costs = replace(costs, other=costs.other + key.reserved, goal=goal)
        counts: Sequence[int] = _PLANNED_COUNTS if key.looped else (1,)
        if key.jams:
            counts, threads = [key.jams], self.model_state.peers.platform.thread_bytes
            costs = replace(costs, most_jammed=MOST_JAMMED, member_bytes=threads)
            costs = replace(costs, jams_forward=key.jams_forward)
        options = [
            self._compile(trace, replace(costs, microbatches=count), key, cause) for count in counts
        ]
        return CompiledPlan(options, int(costs.budget * (1 - MARGIN / 2)), asked)

    def check(self, trace: Trace, baseline: Baseline, key: PlanKey) -> None:
        costs = self._costs(trace, baseline, key)
        if costs.goal == "bytes":
            if trace.growth > 1 and self.model_state.heads.may_chunk():
                trace = trace.without_head()
            count = _PLANNED_COUNTS[0] if key.looped else 1
            lowering, _ = self._import(trace, replace(costs, microbatches=count), key)
            lowering.within_budget()

    def _costs(self, trace: Trace, baseline: Baseline, key: PlanKey) -> Costs:
        model_state, budget = self.model_state, self.options.budget_on(baseline.total)
        assert model_state.measurements.links is not None
        (comm, _), main = next(iter(model_state.measurements.links.items()))
        trainable = [weight for weight in model_state.weights if weight.trainable]
        return Costs(
            ranks=comm.size,
            elements=math.ceil(trace.size.elements * trace.growth),
            rows=trace.size.rows,
            budget=self.limit(baseline),
            margin=MARGIN,
            goal="bytes" if isinstance(budget, int) else budget,
            sync=key.sync,
            holding=key.holding,
            other_calls=key.other_calls,
            **main._asdict(),
            launch_seconds=comm.platform.launch_seconds,
            shards=baseline.shards,
            gradients=key.has_grads * sum(weight.shard_bytes for weight in trainable),
            optimizer=baseline.optimizer,
            optimizer_step=baseline.optimizer_step,
            other=baseline.other,
            optimizer_seconds=trace.optimizer_seconds,
            host_budget=self.host_budget(baseline),
            movable=baseline.movable,
            staging=baseline.staging,
        )

    def _import(
        self, trace: Trace, costs: Costs, key: PlanKey
    ) -> tuple[Lowering, dict[str, Weight]]:
        """Returns the lowering for `trace`, and its weights by their names in the step."""
        model_state = self.model_state
        used = sorted({each for site in trace.sites for each in site.reads | site.writes})
        found = [model_state.coordinator.weights[each] for each in used]
        weights = {model_state.params.label(weight.model, weight.name): weight for weight in found}
        given = {
            group: dict(dict(key.constraints).get(group.name, ()))
            for group in model_state.params.groups
        }
        links = dict(model_state.measurements.links or {})
        for weight in found:  # another model's may be on a link that this one does not use
            if (link := weight.comms.link) not in links:
                other = model_state.coordinator.models.get(weight.model)
                measured = (
                    other.measurements.links if isinstance(other, ModelState) else None
                ) or {}
                links[link] = measured.get(link, next(iter(links.values())))
        costs = replace(costs, links=tuple(Link(*each) for each in links.values())[1:])
        numbers, ranks = list(links), len(model_state.peers.ranks)
        declared = {
            w.id: declare(name, w, numbers.index(w.comms.link), ranks)
            | given.get(w.group, {"model": f"{w.model}: {w.group.name}"})
            for name, w in weights.items()
        }
        # A call with no backward stays exact, so that it sees the weights that a checkpoint has.
        trains = any(site.kind == BACKWARD for site in trace.sites)
        name, coding = self.options.gather_dtype, model_state.measurements.coding
        if name and coding and trains and not model_state.params.is_written_in_steps:
            for weight in (each for each in found if each.model == model_state.id):
                if declared[weight.id].keys().isdisjoint(("retain", "retained", "reshard_to")):
                    declared[weight.id] |= declare_codes(weight, name, coding)
        sources = {
            b.name: line for b in model_state.boundaries if (line := source_of(b.unit.module))
        }
        widened = {weight.id for weight in found if weight.gradient.widens}
        given_to_import = trace, declared, costs, sources, key.repeats, widened
        imported = functools.partial(import_step, *given_to_import)
        return Lowering(imported, self.options.passes), weights

    def _compile(self, trace: Trace, costs: Costs, key: PlanKey, cause: str) -> Compiled:
        lowering, weights = self._import(trace, costs, key)
        dump, stages, path = self.dump, list[Stage](), None
        try:
            lowering, step = self._lower(lowering, stages if dump else None)
        except Exception as error:
            if dump:
                dump.failure(cause, stages, error)
            raise
        source = emitter.emit(step)
        if dump:
            title, count = type(self.model_state.model).__name__, costs.microbatches
            path = dump.plan(cause, stages, source, title, count)
        forecast = Forecast.of(step) if self.options.passes is PIPELINE else _forecast_again(step)
        resident, deferred = emitter.resident_buckets(step), emitter.deferred_weights(step)
        early = emitter.early_buckets(step)
        program = emitter.load(source, weights, path, resident, deferred, early)
        levels, links = layer_levels(step), link_uses(step)
        reusable, off = self._reusable(step), step.get(OFF)
        described = _decisions(step), lowering, levels, links, off
        return Compiled(program, forecast, *described, reusable, Price.of(step))

    def _lower(self, lowering: Lowering, stages: list[Stage] | None) -> tuple[Lowering, Step]:
        """Takes the last run's module for the same inputs, if that verifies."""
        is_in_use = self.store.path is not None or self.store.last_run
        if stages is not None or lowering.passes is not PIPELINE or not is_in_use:
            return lowering.within_budget(stages)
        key = digest(lowering.imported().text())
        if found := self.store.get("plans", key):
            with contextlib.suppress(InvalidIR):
                step = run_passes(Step.parse(found["module"]), [Verify()])
                self.store.put("plans", key, found)
                return lowering.plain() if found["is_plain"] else lowering, step
        chosen, step = lowering.within_budget()
        found = {"module": step.text(locations=True), "is_plain": chosen is not lowering}
        self.store.put("plans", key, found)
        return chosen, step

    def _reusable(self, step: Step) -> int:
        """The bytes that the buffer pool may hold without raising the step's peak.

        That is the peak, less the most that the step ever holds besides gathered weights, and less
        the weights that never use the pool. See Note [Buffer reuse].
        """
        weights = self.model_state.weights
        large = {w for w in weights if w.is_gathered_in_place and w.unsharded_bytes >= LEAST_BYTES}
        if not (large and self.model_state.peers.platform.reuses_buffers):
            return 0
        timeline = simulate(step, len(step.segments()))
        others = max(sample.total - sample.parts[WEIGHTS] for sample in timeline.memory)
        never_lent = sum(weight.unsharded_bytes for weight in weights if weight not in large)
        return max(timeline.peak_bytes - others - never_lent, 0)


def _forecast_again(step: Step) -> Forecast:
    """Simulates the step for a new forecast, since the planner's assumes the default passes."""
    low, group = len(step.segments()), step.group
    first, second = simulate(step, low * group), simulate(step, (low + 1) * group)

    def line(a: float, b: float) -> str:
        return f"{a - low * (b - a)!r} + {(b - a) / group!r}*M"

    return replace(
        Forecast.of(step),
        peak=first.peak_bytes,
        seconds=line(first.seconds, second.seconds),
        wire=line(first.wire_bytes, second.wire_bytes),
    )


def _decisions(step: Step) -> list[Decision]:
    return [
        Decision(
            name_of(op.result),
            sum(weight.attrs["bytes"] for weight in weights_of(op.result)),
            settings_of(op.result).link,
            op.attrs["decision"],
            op.attrs["reason"],
        )
        for op in step.before
        if "decision" in op.attrs
    ]


@functools.cache
def _empty_loop() -> Program:
    return emitter.load(emitter.emit(Step.parse()), {})
