"""Opens and closes a scope. At the close, ranks exchange errors, flags and what they measured."""

from __future__ import annotations

import contextlib
import functools
import json
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fsdpc.runtime import compat
from fsdpc.runtime.comm.agreement import CLOSE, OPEN, Subject
from fsdpc.runtime.comm.channel import Merge, Ranks, each_field, first, if_equal, optional
from fsdpc.runtime.comm.errors import PeerFailed
from fsdpc.runtime.execution.coordinator import Coordinator, P, Scope
from fsdpc.runtime.execution.phases import Phase
from fsdpc.runtime.params.collectives import AllReduce, Reduce, into_buckets
from fsdpc.runtime.params.gradients import ScopeState, merge_flags
from fsdpc.runtime.profiling.reports import Report, merge_reports
from fsdpc.runtime.profiling.shortages import Shortage
from fsdpc.runtime.profiling.usage import Tally, merge_tallies


class Closing(NamedTuple):
    """The detail of a closing agreement."""

    error: Any  # the ranks that failed and the first one's message, or None
    flags: list[str]
    reports: dict[str, Any]
    steps: int | None = 0  # the optimizer steps' digest, or None if the ranks differ
    stale: Sequence[int] = ()  # ids of weights whose copies some rank found stale
    ballot: int = 0  # 1 if all ranks open one; see Note [Ballots]
    tallies: Any = ()  # by model; see Note [Usage]


def _merge_errors(a: Any, b: Any) -> list[Any]:
    return [Ranks.merge(a[0], b[0]), min(a, b, key=lambda each: each[0][1])[1]]


_merge_closings = each_field(
    *(optional(_merge_errors), merge_flags, merge_reports, if_equal),
    lambda a, b: sorted({*a, *b}),
    min,
    merge_tallies,
)


def open_scope(
    coordinator: Coordinator[P],
    subject: Subject,
    detail: Any = None,
    merge: Merge = first,
    backward: bool = False,
) -> Scope[P]:
    with coordinator.lock:
        if coordinator.scopes and coordinator.scopes[-1].is_backward and not compat.in_backward():
            abandon(coordinator, coordinator.scopes[-1])
        return coordinator.open(subject, detail, merge, backward)


@contextlib.contextmanager
def closing(coordinator: Coordinator[P]) -> Iterator[None]:
    """Closes the innermost scope after the block, and tells the other ranks if it raised."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, torch.OutOfMemoryError):
            # Its frames hold the activations, and the remaining collectives need room.
            traceback.clear_frames(error.__traceback__)
        close_scope(coordinator, error)
        coordinator.peers.channel.waits.check(error)
        raise
    close_scope(coordinator)


def abandon(coordinator: Coordinator[P], scope: Scope[P]) -> None:
    """Closes the scope of a backward pass that raised."""
    with coordinator.lock:
        if coordinator.scopes and coordinator.scopes[-1] is scope:
            close_scope(coordinator, RuntimeError("an error in backward"))


def settle(coordinator: Coordinator[P]) -> None:
    """Completes the reductions in mid-backward, for autograd to take them."""
    _reduce_leftovers(coordinator)
    subject, flags = {"what": "handing over gradients"}, coordinator.gradients.flags()
    if (agreed := coordinator.agree(OPEN, subject, flags, merge_flags)) is not None:
        _all_reduce_leftovers(coordinator)
        coordinator.gradients.complete(agreed.detail, coordinator.weights.values())


def close_scope(coordinator: Coordinator[P], error: BaseException | None = None) -> None:
    """Raises if any rank failed, unless the caller has an `error` of its own to raise."""
    scope, gradients = coordinator.scopes[-1], coordinator.gradients
    interrupted = error is not None and not isinstance(error, Exception)
    if error is not None and (interrupted or isinstance(error, PeerFailed) and error.__cause__):
        coordinator.give_up(error)
    for iteration in scope.iterations:
        iteration.move_to(Phase.CLOSING)
    merged, succeeded = Closing(None, gradients.flags(), {}), False
    try:
        own = error
        if scope.joint and (error is None or coordinator.failure is None):
            merged, own = _agree_to_close(coordinator, error)
        if merged.ballot:
            coordinator.ballots.open()
        if error is None and own is not None:
            raise own
        if error is None and merged.error is not None:
            ranks, message = merged.error
            raise PeerFailed(f"{scope.what.capitalize()} failed on {Ranks(*ranks)}, with {message}")
        succeeded = error is None
    except PeerFailed as failure:
        if error is None:
            coordinator.peers.channel.waits.check(failure)
            raise
    finally:
        own = None  # an error in its own frame would keep that frame's tensors
        coordinator.scopes.pop()
        for iteration in scope.iterations:
            iteration.leave(succeeded)
        coordinator.iteration = None
        if not succeeded:
            coordinator.comparisons.forget()
        try:
            if gradients.scope.touched and not succeeded:
                gradients.forget_all()
            elif gradients.scope.touched and not coordinator.scopes:
                gradients.deliver(gradients.complete(merged.flags, coordinator.weights.values()))
        finally:
            if not coordinator.scopes:
                _end_outermost(coordinator, scope)
        _learn(coordinator, merged)


def _end_outermost(coordinator: Coordinator[P], scope: Scope[P]) -> None:
    coordinator.gradients.scope = ScopeState()
    coordinator.copies.end_scope()
    coordinator.backlog.cause = coordinator.backlog.error = None
    # Unless a backward follows, the host may write to offloaded shards next.
    if not any(iteration.phase is Phase.AT_LOSS for iteration in scope.iterations):
        coordinator.peers.streams.synchronize("copy-in")


def _agree_to_close(
    coordinator: Coordinator[P], error: BaseException | None
) -> tuple[Closing, BaseException | None]:
    """Runs the closing agreement. Returns its merged result and this rank's error, if any.

    That error is `error`, or one that was found while closing.
    """
    outermost = len(coordinator.scopes) == 1
    try:
        error = error or _hidden_error(coordinator)
        if error is None and outermost:
            _reduce_leftovers(coordinator)
            coordinator.gradients.hold_unsent()
        merged = _post(coordinator, error)
        # After a failure the steps are compared at the next close, so neither error is lost.
        if merged.error is None:
            error = coordinator.compare_steps(merged.steps, coordinator.scopes[-1].what)
        went_well = error is None and merged.error is None
        # A rank may run out of memory in the all-reduces, or learn now that it used a stale copy.
        if went_well and ((outermost and _all_reduce_leftovers(coordinator)) or merged.stale):
            error = coordinator.copies.missed(merged.stale)
            again = _post(coordinator, error)
            both = merged._replace(reports=merge_reports(merged.reports, again.reports))
            merged = both if again.error is None else again
        return merged, error
    except torch.OutOfMemoryError as shortage:
        traceback.clear_frames(shortage.__traceback__)
        with coordinator.or_give_up():
            return _post(coordinator, error or shortage), error or shortage


def _hidden_error(coordinator: Coordinator[P]) -> BaseException | None:
    if (cause := coordinator.backlog.cause) is not None:
        return torch.OutOfMemoryError(cause)
    # The device is still busy with a forward that has just ended, so that forward's checks for
    # writes to weights are read after its backward.
    awaits = any(iteration.awaits_backward() for iteration in coordinator.scopes[-1].iterations)
    return coordinator.comparisons.first_error(but_latest=awaits)


def _reduce_leftovers(coordinator: Coordinator[P]) -> None:
    gradients = coordinator.gradients
    if coordinator.iteration is not None:
        coordinator.iteration.finish_program()
    for weights in gradients.unreduced():
        # Serving another rank's request may have taken them since.
        if left := [weight for weight in weights if weight.gradient.local is not None]:
            coordinator.request(Reduce.kind, left)
    if gradients.scope.touched and not gradients.scope.postpones:
        gradients.receive(None)


def _all_reduce_leftovers(coordinator: Coordinator[P]) -> bool:
    """All-reduces the gradients that still need it. Returns whether there were any.

    Every rank has run the same reductions, so every rank finds the same ones here.
    """
    gradients = coordinator.gradients
    buckets = into_buckets(gradients.partial() if gradients.scope.touched else [])
    for bucket in buckets:
        coordinator.run_reduction(AllReduce(bucket, "all-reduce"))
    coordinator.backlog.raise_error()
    return bool(buckets)


def _post(coordinator: Coordinator[P], error: BaseException | None) -> Closing:
    scope, peers = coordinator.scopes[-1], coordinator.peers
    before, coordinator.retries = coordinator.retries, peers.platform.allocator_retries()
    shortage = Shortage.RETRIED if coordinator.retries > before else Shortage.NONE
    if isinstance(error, torch.OutOfMemoryError):
        shortage = Shortage.FAILED
    tables = (
        json.loads(json.dumps({name: report}))
        for iteration in scope.iterations
        for name, report in iteration.take_reports(shortage, failed=error is not None)
    )
    reports: dict[str, Any] = functools.reduce(merge_reports, tables, {})
    failure = error and [Ranks(1, [peers.channel.rank]), f"{type(error).__name__}: {error!s:.300}"]
    steps, stale = coordinator.steps.digest(), sorted(coordinator.copies.stale)
    gradients = coordinator.gradients
    may_step = gradients.scope.touched and not gradients.scope.no_sync and error is None
    ballot = int(may_step and len(coordinator.scopes) == 1 and bool(coordinator.ballots.wanted_by))
    tallies, coordinator.tallies = coordinator.tallies, {}
    own = Closing(failure, gradients.flags(), reports, steps, stale, ballot, tallies)
    return Closing(*coordinator.agree(CLOSE, scope.subject, own, _merge_closings).detail)


def _learn(coordinator: Coordinator[P], merged: Closing) -> None:
    for model, fields in dict(merged.tallies).items():
        if (found := coordinator.models.get(int(model))) is not None:
            found.take_tally(Tally(*fields))
    for name, fields in merged.reports.items():
        model, kind = name.split(" ", 1)
        coordinator.models[int(model)].learn(kind, Report(*fields), merged.error is not None)
    if merged.error is not None:
        for each in list(coordinator.models.values()):
            each.reshard()  # a gather whose result is retained may be incomplete
