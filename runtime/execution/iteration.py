"""One forward and its backward, or one accumulation step, following a program where it can."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.agreement import OPEN
from fsdpc.runtime.comm.channel import each_field, if_equal
from fsdpc.runtime.execution import scopes
from fsdpc.runtime.execution.activations import Activations
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.phases import Phase, transition
from fsdpc.runtime.execution.plan_cache import PlanCache, PlanKey
from fsdpc.runtime.execution.predictions import is_predictable
from fsdpc.runtime.execution.program import END, Cursor, Machine, Program
from fsdpc.runtime.params.collectives import Gather, Reduce
from fsdpc.runtime.params.group import with_retained
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.rounded import EXACT, Rounding, usable, with_rounding
from fsdpc.runtime.params.weight import Copies, Weight
from fsdpc.runtime.profiling.recorder import Profiler, Recorder, Stopwatch
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.shortages import Shortage
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, LOSS, Size

# The most off-plan microbatches that a rank reports in one step. More would teach the plan little.
_MOST_REPORTS = 3
_merge_backwards = each_field(if_equal, min, min, min)


class Call(Protocol):
    """One call of a unit, as its iteration knows it."""

    params: ParamSet
    label: str
    gathered: dict[Weight, Tensor]
    shown: dict[Weight, Tensor]
    saved: dict[Weight, None]

    def read_again(self) -> dict[Weight, Tensor]: ...

    def holds(self, weight: Weight) -> bool: ...

    def has_changed(self, weight: Weight) -> bool: ...

    def check_unchanged(self, by_value: bool = False) -> None: ...

    def close(self) -> None: ...


class Iteration:
    """The state of one forward and its backward, or of one accumulation step.

    The forward's autograd graph owns this object, so what it keeps is freed with that graph.
    """

    def __init__(
        self,
        params: ParamSet,
        coordinator: Coordinator[Iteration],
        plan_cache: PlanCache | None = None,
        program: Program | None = None,
    ) -> None:
        self.params, self.coordinator = params, coordinator
        self.plan_cache, self.program = plan_cache, program
        self.plan_key: PlanKey | None = plan_cache.key if plan_cache else None
        self.phase, self.sync = Phase.IDLE, params.sync
        self.closed_from = Phase.IDLE  # the phase before the latest close
        self.has_graph = False  # its forward has returned something to differentiate
        self.cursor: Cursor | None = None
        self.left_plan = False  # it needed a collective that the program did not offer

        self.recorder = Recorder(Size())
        self.profiler: Profiler | None = None  # the recorder, if it is one
        self.profiled: Profiler | None = None  # of any microbatch, until the ranks hear of it
        self.activations = Activations()
        self.timed = False
        self.reports: list[Report] = []

        self.tokens: dict[ParamSet, Tensor] = {}  # the input of each unit's autograd node
        self.unit_calls: list[Call] = []  # entered and not left, outermost first
        self.unplanned_call: Call | None = None  # for a weight that is read outside its unit
        self.open: dict[int | None, tuple[Call, Weight]] = {}  # by the unsharded weight's storage
        self.borrowed: dict[Weight, Tensor] = {}  # the weights that this backward site has fetched
        self.borrower: object = None  # a call that has all of its saved weights in `borrowed`
        # Copies that were fetched outside a program, and that `reshard_after_forward=False` keeps.
        self.kept: dict[Weight, Copies] = {}
        self.early: dict[Weight, Gather] = {}  # for its program; see Note [Early gathers]
        self.reads_residents = False  # unplanned reads may use residents; see Note [Residents]
        self.reduces_at_close = False  # unplanned reductions wait until the scope closes
        self.room = self.holds = 0  # bytes; see the same fields of `Choice`
        # `rounding` is this iteration's own. `rounding_again` is that of the forward whose graph
        # autograd is running. See Note [Rounded gathers].
        self.rounding = self.rounding_again = program.rounding if program else EXACT

    def move_to(self, phase: Phase) -> None:
        if phase is Phase.CLOSING:
            self.closed_from = self.phase
        self.phase = transition(self.phase, phase)
        if phase is Phase.AT_LOSS:
            self.coordinator.at_loss[self] = None
        else:
            self.coordinator.at_loss.pop(self, None)

    def _join_scope(self, phase: Phase) -> None:
        self.move_to(phase)
        self.coordinator.scopes[-1].iterations.append(self)
        self.coordinator.iteration = self

    def start_forward(self) -> None:
        self._join_scope(Phase.FORWARD)
        if self.program is not None:
            self.start_program(1, LOSS)
        elif (ahead := self.coordinator.scopes[-1].prediction) and (others := ahead.program()):
            self.rounding = self.rounding_again = others.rounding

    def start_accumulation(self, count: int, empty_loop: Callable[[], Program]) -> None:
        self._join_scope(Phase.FORWARD)
        if torch.is_grad_enabled():
            self.coordinator.gradients.begin(
                self.params.id, self.sync, self.params.is_last_backward
            )
        self.start_program(count, END, self.program or empty_loop())

    @property
    def residents(self) -> frozenset[Weight]:
        return self.program.resident_weights if self.program else frozenset()

    def holding(self) -> int:
        """A bound on the bytes that this iteration holds at its loss, as far as that is known."""
        return self.holds if self.program or not self.profiler else self.profiler.live

    def make_room(self, excess: int = 0) -> None:
        """Evicts cached weights until they fit in `room - excess` bytes.

        Weights that this call or a pending backward needs are neither evicted nor counted.
        """
        if (residents := self.coordinator.residents).held:
            waiting = (each.residents for each in self.coordinator.at_loss if each.cursor)
            residents.make_room(self.residents.union(residents.keeps, *waiting), self.room - excess)

    def start_program(self, count: int, until: str, program: Program | None = None) -> Cursor:
        program = program or self.program
        assert program is not None
        coordinator = self.coordinator
        receive, residents = coordinator.gradients.receive, coordinator.residents
        machine = Machine(program, receive, coordinator.backlog, residents=residents)
        machine.early, self.early = self.early, {}
        self.cursor = Cursor(machine, count, until, coordinator.give_up)
        self.cursor.advance()
        return self.cursor

    def record(self, size: Size, profile: bool | None) -> None:
        """Starts a trace. With `profile=None` it measures nothing, not even times."""
        streams = self.coordinator.peers.streams
        self.timed = bool(
            profile is False
            and self.program
            and self.plan_cache
            and self.plan_cache.wants_times(size)
        )
        self.profiler = Profiler(size, streams, self.open) if profile else None
        if self.profiler is not None:
            self.recorder = self.profiled = self.profiler
        elif self.timed or streams.tape is not None:
            self.recorder = Stopwatch(size, streams)
        else:
            self.recorder = Recorder(size)
        self.left_plan = False
        cache, key = self.plan_cache, self.plan_key
        self.activations = (
            cache.activations(key) if cache and key and self.program else Activations()
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.recorder.pause()
        yield
        if self.recorder.site.kind != LOSS:
            self.recorder.resume()

    def finish_program(self) -> None:
        if self.cursor is not None:
            self.cursor.finish()

    def enter(self, label: str, weights: Collection[Weight]) -> dict[Weight, Tensor]:
        """A layer begins its forward. Returns its unsharded weights."""
        self.end_unplanned()
        self.borrowed, self.borrower, self.rounding_again = {}, None, self.rounding
        self.recorder.pause()
        self.recorder.begin(FORWARD, label)
        if excess := self.activations.excess():
            self.make_room(excess)
            self.coordinator.peers.platform.buffers.set_room(0)
        self.activations.enter(label)
        reads = self.recorder.site.reads
        reads.update(weight.id for weight in weights)
        reads.update(weight.id for unit_call in self.unit_calls for weight in unit_call.gathered)
        return self._fetch(FORWARD, label, weights)

    def read_again(self, label: str, weights: Collection[Weight]) -> dict[Weight, Tensor]:
        """A layer's backward, or its recomputation, needs unsharded weights."""
        site = self.recorder.site
        if self.recorder.reach_backward(label) is not site:
            self.borrowed, self.borrower = {}, None
        if not all(weight in self.borrowed for weight in weights):
            self.recorder.site.reads.update(weight.id for weight in weights)
            self.borrowed |= self._fetch(
                BACKWARD, label, [weight for weight in weights if weight not in self.borrowed]
            )
        return self.borrowed

    def _fetch(self, kind: str, label: str, weights: Collection[Weight]) -> dict[Weight, Tensor]:
        self.recorder.pause()
        gathered: dict[Weight, Tensor] = {}
        if self.cursor is not None and self.cursor.seek(kind, label):
            gathered = self.coordinator.staleness.current(self.cursor.copies(), weights)
            if self.cursor.machine.program.rounding:
                gathered = usable(gathered, self.rounding_again)
            if kind == FORWARD:
                self.activations.planned = self.cursor.stop.level
        if len(gathered) < len(weights):
            self.left_plan = True
            gathered |= self._fetch_unplanned(kind, [w for w in weights if w not in gathered])
        if self.rounding_again:
            gathered = with_rounding(gathered, self.rounding_again)
        self.recorder.resume()
        return gathered

    def repeat(self, rounding: Rounding) -> Iteration:
        """Switches to `rounding`, that of the forward whose graph autograd has reached."""
        if rounding is not self.rounding_again and rounding != self.rounding_again:
            self.borrowed, self.borrower, self.rounding_again = {}, None, rounding
        return self

    def _fetch_unplanned(self, kind: str, weights: list[Weight]) -> dict[Weight, Tensor]:
        """Fetches weights that the program did not provide, from existing copies or by request.

        The copies are kept for backward only under `reshard_after_forward=False`.
        """
        copies = {w: w.resident for w in weights if w.resident and self.reads_residents}
        copies |= self.kept | {w: w.retained for w in weights if w.retained is not None}
        for source in copies.values():
            source.wait()
        gathered = self.coordinator.staleness.current(copies, weights)
        if missing := [weight for weight in weights if weight not in gathered]:
            for gather in self.coordinator.request(Gather.kind, missing):
                gather.wait()
                gathered |= gather.tensors
                copies |= dict.fromkeys(gather.tensors, gather)
        if kind == FORWARD:
            stay = (w for w in weights if w.group.reshard_after_forward is False)
            self.kept |= {w: copies[w] for w in stay if copies[w] is not w.resident}
        return gathered

    def deposit(self, label: str, weights: Sequence[Weight], grads: list[Tensor | None]) -> None:
        """A layer's backward has ended with these gradients of its unsharded weights."""
        gradients = self.coordinator.gradients
        self.end_unplanned()
        self.borrowed, self.borrower = {}, None
        for weight, grad in zip(weights, grads, strict=True):
            gradients.add(weight, grad, self.sync)
            self.kept.pop(weight, None)
        self.recorder.wrote(label, weights)

    def move_on(self, label: str, weights: Sequence[Weight]) -> None:
        """Starts the collectives that follow a `deposit`."""
        gradients = self.coordinator.gradients
        with self.paused():
            if self.cursor is not None and self.cursor.seek(BACKWARD, label):
                self.cursor.advance()
            elif due := [weight for weight in weights if weight in gradients.scope.due]:
                self.left_plan = True
                if not self.reduces_at_close:
                    self.coordinator.request(Reduce.kind, due)

    def reach_loss(self) -> None:
        self.end_unplanned()
        self.recorder.pause()
        self.recorder.begin(LOSS, LOSS)
        self.coordinator.comparisons.send()
        if self.cursor is not None:
            self.cursor.seek(LOSS, LOSS)

    def leave_loss(self) -> None:
        self.recorder.begin(BACKWARD)
        if self.cursor is not None and self.cursor.stop.kind == LOSS:
            self.cursor.advance()
        self.recorder.resume()

    def end_unplanned(self, check: bool = True) -> None:
        unit_call, self.unplanned_call = self.unplanned_call, None
        if unit_call is not None:
            with contextlib.closing(unit_call):
                if check:
                    unit_call.check_unchanged()

    def for_backward(self) -> Iteration:
        """The iteration that a backward event belongs to. The first event starts the backward."""
        coordinator = self.coordinator
        current = coordinator.iteration
        if current is self:
            return self
        # An accumulation step, or a forward that differentiates, has one iteration throughout.
        if current and (
            coordinator.gradients.scope.selective or not coordinator.scopes[-1].is_backward
        ):
            return current.repeat(self.rounding)
        if self.phase is Phase.BACKWARD:
            # Autograd went back and forth between two forwards. This one's program has ended.
            if current is not None:
                current.finish_program()
            coordinator.iteration = self
        elif compat.in_backward():
            # `autograd.grad` may want no weight's gradient, and leaves the real backward to come.
            selective = compat.backward_is_selective()
            iteration = Iteration(self.params, coordinator) if selective else self
            iteration.sync |= selective
            iteration.repeat(self.rounding).start_backward(selective)
            return iteration
        return self

    def start_backward(self, selective: bool) -> None:
        coordinator = self.coordinator
        subject = {"what": "a backward", "only_some_inputs": selective}
        self._follow_settings()
        name = self.program and f"{self.params.id} {self.program.id}"
        intact = all(weight.resident is not None for weight in self.residents)
        detail = [name, *map(int, (self.cursor is not None, intact, self.params.is_last_backward))]
        opens = not (coordinator.scopes and coordinator.scopes[-1].is_backward)
        if opens:
            coordinator.gradients.forget_zeroed()
            scope = scopes.open_scope(coordinator, subject, detail, _merge_backwards, True)
            merged = scope.detail if scope.joint else None
            coordinator.gradients.scope.selective = selective
            compat.after_backward(_BackwardEnd(coordinator))
        else:
            agreed = coordinator.agree(OPEN, subject, detail, _merge_backwards)
            merged = agreed and agreed.detail
        self._join_scope(Phase.BACKWARD)
        if not selective:
            coordinator.gradients.begin(self.params.id, self.sync, self.params.is_last_backward)
        follows = not opens or coordinator.follows(self.program if detail == merged else None)
        self.make_room()
        if self.program is None or not (follows and merged and merged[0]):
            self.cursor = None
        else:
            (_, all_suspended, all_intact, is_last), key = merged, self.plan_key
            if not all_intact:  # so that every rank lacks the same ones
                coordinator.residents.drop(self.residents)
            if not (all_suspended and all_intact):
                self.start_program(1, LOSS).skip_forward()
            elif opens and is_last and key and is_predictable(self.params, key.constraints):
                coordinator.predict(self.params.id, self.program)
            assert self.cursor is not None
            self.cursor.until = END
        self.leave_loss()

    def _follow_settings(self) -> None:
        """Switches plans if the script changed a setting since the forward, as FSDP2 allows."""
        if self.program is None or self.plan_key is None:
            return
        constraints = with_retained(self.params.constraints(), self.plan_key.constraints)
        if constraints != self.plan_key.constraints:
            self.plan_key = self.plan_key._replace(constraints=constraints)
            self.program = (
                self.plan_cache.plan(self.plan_key).program(1)
                if self.plan_cache and self.plan_cache.trace
                else None
            )
            self.cursor = None

    def drop_weights(self) -> None:
        """Frees the unsharded weights that the forward kept. Backward will gather them again."""
        self.cursor, self.kept = None, {}

    def finish_trace(self) -> None:
        """Keeps the trace for the closing agreement, if the plan has something to learn from it."""
        unusual = self.left_plan and self.program is not None and len(self.reports) < _MOST_REPORTS
        if self.plan_cache is not None and (
            self.profiler is not None or unusual and self.plan_cache.is_open
        ):
            self.reports.append(self.plan_cache.report(self.recorder))
        elif self.plan_cache is not None and self.timed and not self.left_plan:
            assert isinstance(self.recorder, Stopwatch)
            self.reports += filter(None, [self.plan_cache.report_times(self.recorder)])
        if self.plan_cache is not None and self.profiler is None and self.activations.has_grown():
            self.reports.append(Report(saved=int(self.activations.saved)))
        self.record(self.recorder.size, None)

    def take_reports(self, shortage: Shortage, failed: bool) -> list[tuple[str, Report]]:
        """Returns the reports for the closing agreement, each with the name of its plan cache.

        The program has ended by now, so no buffer is in flight when memory is measured.
        """
        if (cache := self.plan_cache) is None:
            return []
        reports = [Report(shortage=shortage)] * bool(shortage and self.program is not None)
        if not (failed or self.awaits_backward()):
            self.finish_trace()
            if self.profiled is not None:
                reports.append(Report(memory=cache.planner.resident(self.profiled)))
            if not shortage and cache.memory_cap.may_lift():
                reports.append(Report(is_calm=True))
            reports += self.reports
            self.reports, self.plan_cache, self.profiled = [], None, None
        return [(cache.name, report) for report in reports]

    def awaits_backward(self) -> bool:
        return self.has_graph and self.closed_from is Phase.FORWARD

    def leave(self, succeeded: bool) -> None:
        """Cleans up after the scope closes. The cursor is kept only if a backward may follow."""
        self.end_unplanned(check=False)
        self.tokens, self.borrowed, self.borrower = {}, {}, None
        if not self.coordinator.scopes:  # all forwards inside `generate` count as one call
            self.params.end_call()
        if succeeded and self.awaits_backward():
            self.move_to(Phase.AT_LOSS)
        else:
            self.move_to(Phase.IDLE if succeeded else Phase.FAILED)
            self.plan_cache = None
            self.drop_weights()


def at_loss(params: ParamSet, coordinator: Coordinator[Iteration]) -> list[Iteration]:
    """A model's forwards that await their backward, oldest first."""
    return [each for each in coordinator.at_loss if each.params is params]


def backward_iteration(params: ParamSet, coordinator: Coordinator[Iteration]) -> Iteration:
    """The iteration for a recomputation, which does not say which forward it repeats."""
    latest = coordinator.iteration or next(reversed(at_loss(params, coordinator)), None)
    return (latest or Iteration(params, coordinator)).for_backward()


class _BackwardEnd:
    """The callback that closes a backward's scope.

    Autograd has no hook for a failed backward, but it does drop this callback uncalled. A finalizer
    then closes the scope with an error.
    """

    def __init__(self, coordinator: Coordinator[Iteration]) -> None:
        self.coordinator = coordinator
        self.on_drop = weakref.finalize(self, scopes.abandon, coordinator, coordinator.scopes[-1])
        self.on_drop.atexit = False

    @compat.untraced
    def __call__(self) -> None:
        self.on_drop.detach()
        scopes.close_scope(self.coordinator)
