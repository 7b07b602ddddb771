"""What the ranks have agreed about one kind of call, and the plans made from it.

A plan cache changes only at agreements, from messages that every rank sees. So every rank's copy is
the same, and each rank makes the same plan by itself.
"""

from __future__ import annotations

import contextlib
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from fsdpc.runtime.execution.activations import REPLAN_GROWTH, Activations
from fsdpc.runtime.execution.orders import ANY_ORDER, Order
from fsdpc.runtime.execution.program import Program
from fsdpc.runtime.execution.restarts import FAR_BELOW, Restart, Store, settled, with_memory_of
from fsdpc.runtime.params.group import Settings
from fsdpc.runtime.profiling.recorder import Profiler, Recorder, Stopwatch
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.shortages import MemoryCap
from fsdpc.runtime.profiling.timing import Timing
from fsdpc.runtime.profiling.trace import Baseline, Size, Trace

# A model whose order of layers never settles keeps its plan after this many revisions.
_MOST_REVISIONS = 8
# Profiles in a row that may be spoiled by compiling before their times are accepted.
_MOST_PROFILES = 4


class PlanKey(NamedTuple):
    """What besides the trace changes the best plan. Each field is the worst over the ranks."""

    sync: bool = True  # not under `no_sync`
    has_grads: bool = False  # `.grad` exists already
    holding: bool = False  # an earlier `no_sync` call left unsharded gradients
    other_calls: int = 0  # forwards that still await their backward
    looped: bool = False  # more than one microbatch
    constraints: Settings = ()
    reserved: int = 0  # bytes that calls of other kinds hold meanwhile
    generating: bool = False  # inside a method such as `generate`
    repeats: bool = False  # the script makes several such calls for each optimizer step
    jams: int = 0  # the microbatches to plan a jammed loop for, if any
    jams_forward: bool = False


class RunnablePlan(Protocol):
    is_leanest: bool  # the script asked for the least memory, whatever room is left
    automatic: bool  # it named no budget

    def program(self, count: int) -> Program: ...

    def may_gain_by_jamming(self, count: int) -> bool: ...

    def beats(self, other: RunnablePlan, count: int) -> bool:
        """Whether it is jammed, and clearly faster than `other`."""

    def fits(self, growth: float = 1.0, copies: int = 1) -> bool:
        """Whether the budget holds with activations `growth` times as large."""

    def room(self, growth: float = 1.0, copies: int = 1) -> int:
        """The bytes of the budget that are left with activations `growth` times as large."""

    def holds(self, growth: float) -> int:
        """The most bytes that a call adds to the model's own state."""

    def reusable(self, count: int) -> int:
        """The bytes of buffers that may stay from step to step, with no higher peak."""

    def leaner_budget(self) -> int | None:
        """An automatic budget under which a plan would hold less, or None if there is none."""


@dataclass
class Choice:
    program: Program | None = None
    profile: bool = False
    all_fit: bool = False  # an earlier forward may keep its unsharded weights
    room: int = 0  # bytes that it leaves for the residents of other calls
    holds: int = 0  # the most that it adds to the model's own state
    reusable: int = 0  # see Note [Buffer reuse]
    cache: PlanCache | None = None  # that is to learn from the call
    key: PlanKey = PlanKey()
    spare: int = 0  # of `room`, what the script's own tensors may take
    most: int = 1 << 62  # the most that they could take under any plan


class Compiler(Protocol):
    """What the runtime needs from the compiler, which it does not import."""

    gather_dtype: torch.dtype | None

    @property
    def store(self) -> Store: ...

    def capturing(self) -> contextlib.AbstractContextManager[None]: ...

    def spare(self, baseline: Baseline, generating: bool) -> int:
        """The bytes that residents may take in a call that nobody has measured."""

    def unplanned_host_state(self, baseline: Baseline) -> int: ...

    def plan(self, trace: Trace, baseline: Baseline, key: PlanKey, cause: str) -> RunnablePlan: ...

    def check(self, trace: Trace, baseline: Baseline, key: PlanKey) -> None:
        """Raises what `plan` would raise, if no plan can meet the budget."""

    def empty_loop(self) -> Program:
        """A microbatch loop with no collectives, for steps that have no plan yet."""

    def copy_for(self, model_state: Any) -> Compiler: ...


class Planner(Protocol):
    """What making plans needs of the model."""

    compiler: Compiler

    def calibrate(self) -> bool:
        """Measures the link, once. All ranks call it together. False if some rank did not come."""

    def baseline(self, profiler: Profiler | None = None) -> Baseline:
        """What stays in memory between calls. `profiler` knows the call's own activations."""

    def hiding_seconds(self) -> float:
        """How long the optimizer's step takes, if gathers can run behind it, and else 0."""


class PlanCache:
    def __init__(
        self, name: str, planner: Planner, ranks: int, memory_cap: MemoryCap, restart: Restart
    ) -> None:
        self.name, self.planner, self.ranks, self.memory_cap = name, planner, ranks, memory_cap
        self.restart = restart
        self.trace: Trace | None = None
        self.memory = Baseline()
        self.outdated = False  # this rank knows that `memory` is now too low
        self.refused: tuple[Trace, Baseline] | None = None  # the latest profile that no plan fit
        self.needs_tiles = False  # no plan fit a step that ran without them
        self.most_saved = 0  # bytes that any forward has saved, profiled or not
        self.most_calls = 0  # forwards that have awaited their backward beside another
        self.profiles_left = _MOST_PROFILES
        self.timing = Timing()
        self.revisions = 0
        self.plans: dict[PlanKey, RunnablePlan] = {}
        self.news = ""  # why the plans were last dropped
        self.agreed: set[str] = set()
        self.key, self.count = PlanKey(), 1  # of the latest call

    @property
    def is_open(self) -> bool:
        return self.revisions < _MOST_REVISIONS

    @property
    def is_final(self) -> bool:
        is_measured = not (self.outdated or self.profiles_left or self.timing.tries_left > 0)
        return self.trace is not None and is_measured

    def activations(self, key: PlanKey) -> Activations:
        """What the plan expects a forward to save."""
        if self.trace is None or key not in self.plans:
            return Activations()
        trace = self.trace
        ascending = sorted(trace.sites, key=operator.attrgetter("saved"))
        by_layer = {site.label: site.saved * trace.growth for site in ascending}
        return Activations(by_layer, trace.saved * trace.growth, self.plans[key].fits)

    def check(self, size: Size) -> None:
        """Raises if inputs of this size are known not to fit, before they take the memory."""
        known = (self.trace, self.memory) if self.trace is not None else self.refused
        if known is not None and (growth := size.least_growth_over(known[0].size)) > 0:
            grown = replace(known[0], size=known[0].size._replace(rows=size.rows), growth=growth)
            if growth > 1 or self.trace is None:
                self.planner.compiler.check(grown, known[1], self.key)

    def growth(self, size: Size) -> float:
        """How much more the activations may take than any that were profiled, or 0 if far less."""
        growth = size.growth_over(self.trace.size) if self.trace else 1.0
        return max(growth, 1.0) if growth >= FAR_BELOW else 0

    def choose(self, key: PlanKey, growth: float, count: int, order: Order) -> Choice:
        alone = key._replace(other_calls=0, reserved=0)
        self.key, self.count = alone, count
        if self.restart.has_shrunk(growth):
            self._start_over()
        if self.restart.is_confirming:
            self.profiles_left = 1
        growth = max(growth, 1.0)
        if self.trace is None:
            return Choice(profile=True)
        plan = self.plan(alone)
        if key == alone and order.level and plan.may_gain_by_jamming(count):
            # A plan for more microbatches serves fewer too.
            most = max(count, *(each.jams for each in self.plans))
            jamming = key._replace(jams=most, jams_forward=order.level == ANY_ORDER)
            if (jammed := self.plan(jamming)).beats(plan, count) and jammed.fits(growth):
                self.key, plan = jamming, jammed
        all_fit = plan.fits(growth, copies=key.other_calls + 1)
        if key.other_calls and not all_fit:
            self.key = key._replace(reserved=0)
            plan = self.plan(self.key)
        room = plan.room(growth, key.other_calls + 1 if all_fit else 1) - key.reserved
        if key.reserved and room < 0:
            # Cap `reserved` where it leaves this call no memory. More gives the same leanest plan.
            most = max(self.plan(alone).room() + self.plan(alone).holds(1.0), 0)
            self.key, all_fit = key._replace(reserved=min(key.reserved, most)), False
            plan = self.plan(self.key)
            room = plan.room(growth)
        if growth > 1 and not plan.fits(growth):
            # Nothing is leaner than having no program. The profile gives the next plan.
            return Choice(profile=True)
        profile = self.profiles_left > 0 or growth > REPLAN_GROWTH
        all_fit &= key.other_calls <= 1
        is_as_planned = not (profile or key.other_calls or key.reserved)
        reusable = min(plan.reusable(count), room) if is_as_planned else 0
        choice = Choice(plan.program(count), profile, all_fit, room, plan.holds(growth), reusable)
        choice.spare = 0 if plan.is_leanest else room
        choice.most = choice.most if plan.automatic else choice.holds + room + key.reserved
        return choice

    def plan(self, key: PlanKey) -> RunnablePlan:
        assert self.trace is not None
        if key not in self.plans:
            cause = "The step began in a new situation." if self.plans else self.news
            cause += f"\n{key}"
            baseline = self.memory._replace(usable=min(self.memory.usable, self.memory_cap.bytes))
            try:
                self.plans[key] = self.planner.compiler.plan(self.trace, baseline, key, cause)
            except ValueError:
                # Smaller inputs may fit. The next call is profiled, as a first one is.
                self.refused = self.trace, self.memory
                self._start_over()
                raise
            if self.is_final:
                self.restart.record(self.planner.compiler.store, self.trace, self.memory)
        return self.plans[key]

    def _start_over(self) -> None:
        self.trace, self.plans, self.most_saved, self.most_calls = None, {}, 0, 0
        self.restart.is_confirming = False

    def drop_plans(self, why: str) -> None:
        self.plans, self.news = {}, why

    def report(self, recorder: Recorder) -> Report:
        if not isinstance(recorder, Profiler):
            # Sizes count only where they were measured.
            sites = [replace(each, saved=0) for each in recorder.trace(timed=False).sites]
            return Report(Trace(sites, Size()).to_json())
        # Reading the times makes the host wait for a GPU. Larger inputs scale the known ones.
        trace = recorder.trace(timed=self.profiles_left > 0 or not recorder.streams.runs_behind)
        return Report(trace.to_json(), profiles=1, compiled=recorder.compiled)

    def wants_times(self, size: Size) -> bool:
        return self.trace is not None and self.timing.wants(size.elements, self.trace)

    def report_times(self, stopwatch: Stopwatch) -> Report | None:
        if self.trace is None:
            return None
        seconds = self.timing.add(stopwatch, self.trace)
        # The optimizer's first time is sent at once, and its typical one with those of the sites.
        is_due = seconds or not self.trace.optimizer_seconds
        trains = any(site.writes for site in self.trace.sites)
        optimizer = self.planner.hiding_seconds() if is_due and trains else None
        return Report(seconds=seconds, optimizer=optimizer) if seconds or optimizer else None

    def learn(self, report: Report) -> None:
        if self.trace is not None and report.optimizer is not None:
            self.trace.optimizer_seconds = report.optimizer
            if not report.seconds:
                self.drop_plans("The optimizer's step was timed.")
                self.plan(self.key)
        if self.trace is not None and report.seconds:
            self.timing.apply(report.seconds, self.trace)
            self.drop_plans("The layers were timed over several steps.")
            self.plan(self.key)  # now, while the ranks' models are known to be alike
        if self.trace is not None and report.saved > self.most_saved:
            self.most_saved, self.profiles_left = report.saved, max(self.profiles_left, 1)
            self._expect(self.trace)
            self.drop_plans("A forward saved more than the plan expected.")
            self.plan(self.key)
        if report.trace is None or not (new := Trace.from_json(report.trace)).sites:
            return
        profiled = report.profiles > 0
        if profiled and self._resumes(new, Baseline(*report.memory)):
            return
        old = self.trace
        self.restart.is_ragged |= profiled and old is not None and old.size != new.size
        self.trace = new if old is None else old.updated(new) if profiled else old.join(new)
        self._expect(self.trace)
        if old is not None and _structure(old) != _structure(self.trace):
            self.revisions += 1
            self.profiles_left = max(self.profiles_left, 1 if not profiled else 0)
        elif not profiled:
            self.revisions += 1
            return
        if profiled:
            measured = Baseline(*report.memory)
            of_all = old is None or report.profiles >= self.ranks
            self.memory = measured if of_all else self.memory.worst(measured)
            self.outdated = False
            self.timing = Timing()
            # The first profile has no program, so its times lack the cost of overlap.
            if old is None or report.compiled:
                self.profiles_left = (self.profiles_left or _MOST_PROFILES) - 1
            else:
                self.profiles_left = 0
        self.drop_plans(_news(old, self.trace))
        self._plan_or_ask_for_tiles(self.trace)

    def _resumes(self, new: Trace, measured: Baseline) -> bool:
        """True if the last run's trace serves for this profile. See Note [Restarts]."""
        restart, old = self.restart, self.trace
        if old is None and self.refused is None:
            if (found := restart.recall(self.planner.compiler.store, new, measured)) is None:
                return False
            news, self.profiles_left = "The job's last run had measured this step.", 1
        elif old is not None and restart.is_confirming:
            restart.is_confirming, self.profiles_left, self.outdated = False, 0, False
            found = with_memory_of(old, new), settled(self.memory, measured)
            news = "The step took other memory than in the job's last run."
            if found == (old, self.memory):
                restart.record(self.planner.compiler.store, old, self.memory)
                return True
        else:
            return False
        self.trace, self.memory = found
        self.timing.apply({}, self.trace)
        self._expect(self.trace)
        self.drop_plans(news)
        try:
            self.plan(self.key)
        except ValueError:  # only what this run measures may refuse it
            self.refused, self.profiles_left = None, _MOST_PROFILES
            return False
        return True

    def _plan_or_ask_for_tiles(self, trace: Trace) -> None:
        """A budget that cannot be met is reported at once, unless tiles may still meet it."""
        may_tile = not self.needs_tiles and any(site.tiles.are_possible for site in trace.sites)
        with contextlib.suppress(ValueError) if may_tile else contextlib.nullcontext():
            if self.plan(self.key).fits() or not may_tile:
                return
        self.needs_tiles, self.refused = True, None
        self._start_over()

    def _expect(self, trace: Trace) -> None:
        """Until the largest forward has been profiled, the trace is scaled up to it."""
        trace.growth = max(self.most_saved / trace.saved, 1.0) if trace.saved else 1.0


def _news(old: Trace | None, new: Trace) -> str:
    if old is None:
        return "The first step was profiled."
    if _structure(old) != _structure(new):
        return "A rank used other layers or weights than the last plan had."
    if old.size != new.size:
        return f"The inputs grew from {old.size} to {new.size}."
    return "A step that followed a plan was profiled."


def _structure(trace: Trace) -> list[Any]:
    return [(site.kind, site.label, site.reads, site.writes) for site in trace.sites]
