"""Starts a model's iterations: the ranks agree on the call, and then on its program."""

from __future__ import annotations

import contextlib
import json
import logging
import operator
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fsdpc.runtime import compat
from fsdpc.runtime.comm.agreement import MAY_GO_ALONE, OPEN, Subject
from fsdpc.runtime.comm.channel import each_field, optional
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration, at_loss
from fsdpc.runtime.execution.orders import Order, Orders, merge_orders
from fsdpc.runtime.execution.plan_cache import Choice, PlanCache, PlanKey, Planner
from fsdpc.runtime.execution.program import Program
from fsdpc.runtime.execution.restarts import Restart
from fsdpc.runtime.execution.scopes import closing, open_scope
from fsdpc.runtime.params.group import with_retained
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.shortages import MemoryCap, Shortage
from fsdpc.runtime.profiling.trace import Size, Trace

logger = logging.getLogger(__name__)

# Gradients of this size vanish in an automatic budget's headroom. A first step that holds them
# sums in the order of later steps, so a resumed job repeats the first one bit for bit.
_HELD_WITHOUT_PLAN = 256 << 20
_MOST_CALLS = 4096  # that are remembered of one optimizer step


class Microbatches(NamedTuple):
    """A summary of one accumulation step's microbatches, on one rank or merged over all."""

    most: int
    refusal: Any  # why a rank cannot take the step, or None; the least one counts
    total: int
    weight: float
    order: Any = Order()


class Call(NamedTuple):
    cache: PlanCache
    key: PlanKey
    microbatches: int


class Opening(NamedTuple):
    """The detail of the agreement that starts a call. Merged, it is the worst over the ranks."""

    has_grads: int
    holding: int
    other_calls: int
    reserved: int  # bytes that calls of other kinds hold meanwhile
    growth: float
    microbatches: Any  # None for a plain forward
    outdated: int  # the plan's memory is known to be too low
    repeats: int  # the latest optimizer step followed several training calls


_merge_openings = each_field(
    *(max, max, max, max, max),
    optional(each_field(max, optional(min), operator.add, operator.add, merge_orders)),
    *(max, max),
)


class Scheduler:
    """Owns a model's plans. There is a cache of them for each kind of call."""

    def __init__(
        self, params: ParamSet, coordinator: Coordinator[Iteration], planner: Planner
    ) -> None:
        self.params, self.coordinator, self.planner = params, coordinator, planner
        self.plan_caches: dict[str, PlanCache] = {}
        self.latest: PlanCache | None = None  # of training, once there has been any
        self.memory_cap = MemoryCap(coordinator.steps)
        # The copies that the latest training call reused, and its room for others.
        self.training: tuple[frozenset[Weight], int] | None = None
        # The training calls since the latest optimizer step, and those that led to that step.
        self.calls: deque[Call] = deque()
        self.last_step: deque[Call] = deque()
        self.repeats = False  # the script makes several such calls for each step
        self.orders: defaultdict[str, Orders] = defaultdict(Orders)  # by the kind of step
        self.unbalanced = ""  # why a trainer's latest microbatches were not dealt
        self.order = Order()  # that the ranks allowed in the latest accumulation step
        # Optimizer steps that were to gather early, since a call last used such copies.
        self.unused_early_steps = 0
        self.early_obstacle = "no optimizer has stepped yet"  # that fsdpc steps bucket by bucket

    def plan_cache(self, kind: str) -> PlanCache:
        if kind not in self.plan_caches:
            name, ranks = f"{self.params.id} {kind}", len(self.coordinator.peers.ranks)
            restart = Restart(kind, min((weight.id for weight in self.params.weights), default=0))
            self.plan_caches[kind] = PlanCache(name, self.planner, ranks, self.memory_cap, restart)
        return self.plan_caches[kind]

    def forget_plans(self) -> None:
        self.plan_caches.clear()
        self.latest, self.calls, self.last_step = None, deque(), deque()

    def measure_again(self) -> None:
        """Makes the next call of each kind run with no program, and be profiled for a new plan."""
        for cache in self.plan_caches.values():
            cache.outdated = cache.trace is not None

    def note_step(self) -> None:
        if self.calls:
            # One step that a loss scaler skipped is no sign of accumulation.
            self.repeats = len(self.calls) > 1 and len(self.last_step) != 1
            self.calls, self.last_step = deque(), self.calls

    def is_final(self) -> bool:
        """Whether the plans of the latest step stay, unless the script changes its ways."""
        return bool(self.last_step) and all(call.cache.is_final for call in self.last_step)

    def host_state(self) -> int | None:
        """The most that the latest step's calls want on the host, or None if none has a plan."""
        plans = ((cache.plans.get(key), count) for cache, key, count in self.last_step)
        return max((p.program(count).host_state for p, count in plans if p), default=None)

    def first_plan(self) -> tuple[Program, int] | None:
        """The program for a step's first call, if it has one, and the bytes that it leaves.

        An optimizer's step gathers for it; see Note [Early gathers].
        """
        if not self.last_step:
            return None
        cache, key, count = self.last_step[0]
        plan = cache.plans.get(key)
        return None if plan is None else (plan.program(count), plan.room())

    def can_hold_gradients(self) -> bool:
        """Whether there is room for all unsharded gradients, on all ranks or on none."""
        trainable = (weight for weight in self.params.weights if weight.trainable)
        size = sum(weight.reduced_bytes for weight in trainable)
        if (cache := self.latest) is None or cache.trace is None:
            return size <= _HELD_WITHOUT_PLAN and self._spare(False) > 0
        plan = cache.plan(PlanKey(has_grads=True, constraints=cache.key.constraints))
        return not plan.is_leanest and plan.room() >= size

    def _spare(self, generating: bool) -> int:
        return self.planner.compiler.spare(self.planner.baseline(), generating)

    @contextlib.contextmanager
    def iteration(
        self,
        subject: Subject,
        size: Size,
        microbatches: Microbatches | None = None,
        check: Callable[[Microbatches], None] | None = None,
    ) -> Iterator[tuple[Iteration, bool]]:
        """Opens a scope with all ranks, and starts a forward or an accumulation step in it. Also
        yields whether to profile it.

        `check` may refuse the microbatches of all ranks, before anything has changed.
        """
        params, coordinator, grad = self.params, self.coordinator, torch.is_grad_enabled()
        coordinator.gradients.forget_zeroed()
        subject = self._describe(subject)
        cache = self.plan_cache(json.dumps(list(subject.values())))
        with compat.no_torch_function():
            has_grads = any(compat.grad_of(weight.param) is not None for weight in params.weights)
        holding = any(weight.model == params.id for weight in coordinator.gradients.pending)
        waiting, settings = at_loss(params, coordinator), with_retained(params.constraints(), ())
        state = int(has_grads), int(holding), len(waiting), self._reserved_for_others(cache)
        repeats = grad and self.repeats
        own = Opening(*state, cache.growth(size), microbatches, int(cache.outdated), int(repeats))
        subject |= {"model": params.id, "no_sync": not params.sync}
        subject["digest_of_settings"] = zlib.crc32(repr(settings).encode())
        scope = open_scope(coordinator, self._if_alone(subject, grad), list(own), _merge_openings)
        with closing(coordinator):
            merged = Opening(*scope.detail)
            everyone = merged.microbatches and Microbatches(*merged.microbatches)
            can_plan = scope.joint and self.planner.calibrate()
            if check is not None:
                check(everyone)
            choice = self._choose(cache, merged) if can_plan else Choice()
            choice.cache, choice.key = cache, cache.key
            if can_plan and choice.program is None:
                cache.check(size)
            coordinator.peers.platform.buffers.set_room(choice.reusable)
            if not choice.all_fit:
                for earlier in waiting:
                    earlier.drop_weights()
            if grad or self.latest is None or self.latest.trace is None:
                self.latest = cache
            iteration = Iteration(params, coordinator, choice)
            if grad:
                self._note_call(cache, choice.program)
            if choice.program and any(bucket[0].copy for bucket in choice.program.early):
                self.unused_early_steps = 0
            if scope.joint:
                self._share_room(iteration, cache, merged.reserved)
            if everyone:
                iteration.start_accumulation(everyone.most, self.planner.compiler.empty_loop)
            else:
                iteration.start_forward()
            yield iteration, choice.profile

    @contextlib.contextmanager
    def looping(self, subject: Subject) -> Iterator[None]:
        """Opens a scope with all ranks, in which each may call the model any number of times."""
        open_scope(self.coordinator, self._if_alone(subject, False))
        # No backward will run to reshard these groups, so they stay unsharded until the scope ends.
        staying = [
            group
            for group in self.params.groups
            if group.reshard_after_forward is False and group.reshard_after_backward
        ]
        try:
            with closing(self.coordinator):
                for group in staying:
                    group.reshard_after_backward = False
                yield
        finally:
            for group in staying:
                group.reshard_after_backward = True
            self.params.end_call()

    def _if_alone(self, subject: Subject, trains: bool) -> Subject:
        """A layer with collectives of its own needs its peers."""
        may = self.params.serves_lone_ranks and not (trains or self.params.is_partitioned)
        return subject | {MAY_GO_ALONE: True} if may else subject

    def _note_call(self, cache: PlanCache, program: Program | None) -> None:
        if not self.calls:
            wanted_by = self.coordinator.ballots.wanted_by
            (wanted_by.add if program and program.early else wanted_by.discard)(self.params)
        if len(self.calls) < _MOST_CALLS:
            self.calls.append(Call(cache, cache.key, cache.count))

    def _reserved_for_others(self, cache: PlanCache) -> int:
        """The bytes that this call must leave for calls of other kinds.

        They cover what such calls hold at their loss, the gradients that they left unreduced, and
        what a `no_grad` call may need while this one waits for its backward. The sum is rounded up,
        so that few distinct plans are needed.
        """
        at_loss, no_grad_peaks = self.coordinator.at_loss, self.coordinator.no_grad_peaks
        size = sum(each.holding() for each in at_loss if each.choice.cache is not cache)
        pending = self.coordinator.gradients.pending
        if pending and (cache.trace or not torch.is_grad_enabled()):
            sites = cache.trace.sites if cache.trace else ()
            counted = set[int]().union(*(site.writes for site in sites))  # by the plan itself
            size += sum(weight.reduced_bytes for weight in pending if weight.id not in counted)
        if torch.is_grad_enabled():
            size += max(no_grad_peaks.values(), default=0)
        unit = 1 << max(size.bit_length() - 6, 0)
        return -(-size // unit) * unit

    def _share_room(self, iteration: Iteration, cache: PlanCache, reserved: int) -> None:
        """Settles which copies stay in the table during a call."""
        copies, grad = self.coordinator.copies, torch.is_grad_enabled()
        copies.wanted = ()
        if not grad and reserved and self.coordinator.at_loss:
            self.coordinator.no_grad_peaks.setdefault(cache, 0)
        if not grad and cache.trace is None:
            # Keep this unplanned call's gathers if they fit, or the next call would repeat them.
            weights = {w for w in self.params.weights if w.may_be_resident and not w.is_pinned}
            spare = self._spare(len(self.coordinator.scopes) > 1) - reserved
            if (room := spare - sum(weight.unsharded_bytes for weight in weights)) >= 0:
                iteration.choice.room, copies.wanted = room, weights
        iteration.make_room()
        if grad:
            self.training = iteration.reused, iteration.choice.room

    def _describe(self, subject: Subject) -> Subject:
        """Adds to `subject` the fields that identify a kind of call. All ranks must match them."""
        trainable, digest = self.params.summary()
        return subject | {
            "grad_enabled": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled(next(iter(self.params.groups)).mesh.device_type),
            "trainable_parameters": trainable,
            "digest_of_requires_grad_and_dtypes": digest,
        }

    def _choose(self, cache: PlanCache, merged: Opening) -> Choice:
        coordinator, constraints = self.coordinator, self.params.constraints()
        if merged.outdated:
            return Choice(profile=True)
        count = merged.microbatches[0] if merged.microbatches else 1
        # Rounded up, so that a script that leaks graphs is not planned for at every step.
        calls = merged.other_calls
        calls = calls if calls < 4 else 1 << (calls - 1).bit_length()
        # The first of several forwards must leave room for those that will follow it.
        calls = cache.most_calls = max(calls, cache.most_calls)
        # With two forwards to a step, the first one's backward finds the second one's gradients.
        has_grads, holding = bool(merged.has_grads or calls), bool(merged.holding)
        key = PlanKey(self.params.sync, has_grads, holding, calls, count > 1, constraints)
        key = key._replace(reserved=merged.reserved, generating=len(coordinator.scopes) > 1)
        order = Order(*merged.microbatches[4]) if merged.microbatches else Order()
        self.order = order if merged.microbatches else self.order
        choice = cache.choose(
            key._replace(repeats=bool(merged.repeats)), merged.growth, count, order
        )
        if (program := choice.program) is not None and program.id not in cache.agreed:
            if coordinator.agree(OPEN, {"what": "a new plan", "program": program.id}) is None:
                return Choice()
            cache.agreed.add(program.id)
        return choice

    def learn(self, kind: str, report: Report, failed: bool) -> None:
        """Applies the merged report of all ranks. Every rank calls this at the same agreement."""
        cache = self.plan_cache(kind)
        if report.shortage:
            self._lower_cap(cache, Shortage(report.shortage))
        elif report.is_calm:
            self.memory_cap.lift()
            self._drop_all_plans("Memory has not run short for a while.")
        if not failed:
            cache.learn(report)
        if cache in self.coordinator.no_grad_peaks and cache.trace is not None:
            self.coordinator.no_grad_peaks[cache] = self._least_bytes(cache.trace)

    def _lower_cap(self, cache: PlanCache, shortage: Shortage) -> None:
        budget = cache.plan(cache.key).leaner_budget() if cache.trace else None
        if not self.memory_cap.lower(budget, shortage):
            return
        self._drop_all_plans("A rank ran short of memory.")
        if self.coordinator.peers.channel.rank == 0:
            steps = f" for {self.memory_cap.patience} steps" * (shortage is Shortage.RETRIED)
            logger.warning(
                "fsdpc: a rank ran short of memory, so all ranks move to a leaner plan, "
                f"of at most {self.memory_cap.bytes / 2**30:.3g} GiB{steps}."
            )

    def _drop_all_plans(self, why: str) -> None:
        for cache in self.plan_caches.values():
            cache.drop_plans(why)

    def _least_bytes(self, trace: Trace) -> int:
        """About what a call needs with the leanest plan. A gather's buffers count as a copy."""
        sizes = {number: w.unsharded_bytes for number, w in self.coordinator.weights.items()}
        return max(s.peak + 2 * sum(sizes.get(each, 0) for each in s.reads) for s in trace.sites)
