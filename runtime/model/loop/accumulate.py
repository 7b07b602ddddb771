"""Runs a whole accumulation step inside the emitted microbatch loop."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime.comm.errors import PeerFailed
from fsdpc.runtime.compat.nested import tensors_in
from fsdpc.runtime.execution.meter import Meter
from fsdpc.runtime.execution.orders import WRITTEN_ORDER, Order
from fsdpc.runtime.execution.phases import Phase
from fsdpc.runtime.execution.scheduler import Microbatches
from fsdpc.runtime.model.loop.group import Group
from fsdpc.runtime.model.loop.meetings import Meetings
from fsdpc.runtime.model.loop.reach import Reach
from fsdpc.runtime.model.loop.snapshots import SharedState
from fsdpc.runtime.model.loop.watch import Progress, Watch
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.trace import BACKWARD, LOSS, Size, Trace


class DataEnded(Exception):
    """Some rank has fewer microbatches than are due. Raised on every rank."""


class _Refusal(NamedTuple):
    """Why a rank cannot take the step. An error sorts first, and then the shortest data."""

    data_ended: bool
    microbatches: int
    rank: int
    message: str


def refuse(model_state: ModelState, name: str, error: Exception) -> None:
    """Stands in for `accumulate` on a rank that has `error` to raise. The others raise too."""
    if model_state.coordinator.scopes:  # closing the open scope will tell the other ranks
        return
    rank = dist.get_rank()
    message = (
        f"Reading the microbatches or their weights failed on rank {rank}, "
        f"with {type(error).__name__}: {error!s:.300}"
    )
    own = Microbatches(0, _Refusal(False, 0, rank, message), 0, 0.0)
    with contextlib.suppress(PeerFailed), model_state.iteration(name, Size(), own, _check):
        pass


def accumulate(
    model_state: ModelState,
    name: str,
    loss_of: Callable[[Any], Tensor],
    microbatches: Sequence[Any],
    weights: Sequence[float],
    due: int = 0,
    code: Sequence[Any] = (),
) -> Tensor:
    """Adds the gradients of the weighted mean loss over all ranks to `.grad`, and returns it.

    If any rank has fewer microbatches than are `due`, it raises DataEnded. `code` has the
    script's functions that each microbatch runs.
    """
    peers = model_state.peers
    total: Tensor
    own = Microbatches(len(weights), _shortage(len(weights), due), len(weights), sum(weights))
    everyone = own
    if has_experts := model_state.params.has_experts:
        own = own._replace(total=sum(map(bool, weights)))

    def check(merged: Microbatches) -> None:
        nonlocal everyone
        _check(everyone := merged)
        if has_experts and merged.total != merged.most * len(peers.ranks):
            raise ValueError(
                f"{len(peers.ranks)} ranks have {merged.total} microbatches of positive weight, "
                f"and one has {merged.most}. Under expert parallelism a rank must be there for "
                "its peers' tokens, so give every rank as many."
            )

    def begin() -> None:
        nonlocal total
        total = torch.zeros((), dtype=torch.float32, device=peers.device)

    def fresh(index: int) -> Any:
        """A loss function may pop from its microbatch, and a cancelled one runs again."""
        given = microbatches[index]
        return copy.copy(given) if isinstance(given, MutableMapping) else given

    def run(index: int) -> None:
        loss = _checked(loss_of(model_state.to_device(fresh(index))))
        share = weights[index] / everyone.weight
        with microbatch_backward(model_state):
            total.add_(loss.detach().float() * share)
            if loss.requires_grad:
                # The reduce-scatter divides by the number of ranks.
                (loss * (share * len(peers.ranks))).backward()

    # A microbatch of weight zero may have a loss of NaN, as when all its labels are masked.
    skipped = {index for index, weight in enumerate(weights) if not weight}
    run_microbatches(model_state, name, microbatches, run, skipped, own, check, begin, code=code)
    if not peers.alone:
        dist.all_reduce(total, group=peers.group)
    return total


def run_microbatches(
    model_state: ModelState,
    name: str,
    microbatches: Sequence[Any],
    run: Callable[[int], None],
    skipped: Collection[int] = (),
    own: Microbatches | None = None,
    check: Callable[[Microbatches], None] | None = None,
    begin: Callable[[], None] = lambda: None,
    may_hold: bool = False,
    code: Sequence[Any] = (),
    flags: Sequence[tuple[object, str]] = (),
) -> None:
    """`run(index)` is one microbatch's forward, and its backward under `microbatch_backward`.

    `begin` is for allocations: if one fails there, the other ranks hear of it and raise too.
    With `may_hold`, a step that has no plan yet keeps small gradients local until its end.
    `flags` are attributes that `run` sets for its own microbatch.
    """
    if scopes := model_state.coordinator.scopes:
        raise RuntimeError(f"{name} was called inside {scopes[-1].what}. Call it outside.")
    sizes, count = [Size.of(microbatch) for microbatch in microbatches], len(microbatches)
    # Profile the last of the largest microbatches, because the first may compile kernels.
    largest = max(range(count), key=lambda index: (sizes[index], index), default=None)
    size = functools.reduce(Size.union, sizes, Size())
    mean = sum(each.elements for each in sizes) / count if count > 1 else 0.0
    orders = model_state.scheduler.orders[name]
    own = own or Microbatches(count, None, count, count)
    own = own._replace(order=_unless_lent(orders.allowed, model_state.weights))
    with model_state.iteration(name, size, own, check) as (iteration, profile):
        cursor = iteration.cursor
        assert cursor is not None
        if may_hold and iteration.choice.cache and iteration.choice.cache.trace is None:
            scope = model_state.coordinator.gradients.scope
            scope.reduces_at_close = model_state.scheduler.can_hold_gradients()
        begin()
        cache, is_jammed = iteration.choice.cache, bool(iteration.choice.key.jams)
        is_first = profile and cache is not None and (cache.profiles_left > 0 or orders.watched < 2)
        watch, peers = None, model_state.peers
        if (is_jammed or is_first) and count and torch.is_grad_enabled():
            by_value = is_first or not peers.streams.runs_behind
            shared = Reach(model_state.model, code), model_state.weights, tensors_in(microbatches)
            state, params = SharedState(*shared, peers.device, by_value), model_state.params
            peers_match = params.is_partitioned and not params.has_experts
            watch = Watch(state, peers.platform, is_first, peers_match)
        order, meetings = model_state.scheduler.order, None
        if is_jammed and cache and cache.trace:
            if _differentiates_before_loss(cache.trace):
                order = order._replace(calls=0)  # no return from a model is the last of its sites
            if order.calls == 1 and not order.loss_is_silent:
                meetings = Meetings(model_state.coordinator, cursor, cache.trace)

        def one(index: int) -> None:
            iteration.meter.start(size, profile if index == largest else None, mean)
            run(index)
            iteration.calls.tokens = {}
            iteration.meter.finish()

        try:
            while (group := cursor.next_group()) is not None:
                # A rank with fewer microbatches joins the remaining collectives with no compute.
                due = [index for index in group if index < count and index not in skipped]
                jobs = {index - group[0]: functools.partial(one, index) for index in due}
                if meetings is not None:
                    meetings.members = set(jobs)
                if len(group) > 1 and watch is not None:
                    swapped = [*_flags(model_state), *flags]
                    with model_state.compiler.capturing():
                        Group(iteration, jobs, watch, swapped, order.calls, meetings).run()
                    continue
                for job in jobs.values():
                    with _watching(iteration.meter, watch):
                        job()
        finally:
            if watch is not None:
                orders.learn(watch.finish(), watch.is_thorough)


@contextlib.contextmanager
def _watching(meter: Meter, watch: Watch | None) -> Iterator[None]:
    """Watches one microbatch that runs in the written order."""
    if watch is None:
        yield
        return
    meter.on_site = functools.partial(watch.follow, Progress())
    try:
        yield
    finally:
        meter.on_site = None
    watch.check(BACKWARD)


def _unless_lent(order: Order, weights: Sequence[Weight]) -> Order:
    """No watch would see a write through a plain alias of a shard. See Note [Stamps]."""
    lent = next((each for each in weights if each.loans.is_out), None)
    reason = lent and f"the script holds the shard of {lent.name}, as from to_local()"
    return order._replace(level=WRITTEN_ORDER, reason=reason, is_pure=False) if reason else order


def _differentiates_before_loss(trace: Trace) -> bool:
    kinds = [site.kind for site in trace.sites]
    return (BACKWARD, LOSS) in itertools.pairwise(kinds)


def _flags(model_state: ModelState) -> list[tuple[object, str]]:
    models: Any = list(model_state.coordinator.models.values())
    of_heads = [(each.heads, name) for each in models for name in ("suspects", "multiplied")]
    return [*of_heads, *((each, "compiling") for each in models)]


def reduce_held_gradients(model_state: ModelState) -> None:
    """Reduces the gradients left by `no_sync`, in a step of no microbatches. All ranks call it."""
    if any(weight.model == model_state.id for weight in model_state.coordinator.gradients.pending):
        with model_state.params.syncing(True), torch.enable_grad():
            run_microbatches(model_state, "reducing held gradients", (), lambda _: None)


@contextlib.contextmanager
def microbatch_backward(model_state: ModelState) -> Iterator[None]:
    iteration = model_state.coordinator.iteration
    assert iteration is not None
    iteration.reach_loss()
    iteration.move_to(Phase.BACKWARD)
    iteration.leave_loss()
    yield
    iteration.move_to(Phase.FORWARD)


def _shortage(count: int, due: int) -> _Refusal | None:
    if count >= due:
        return None
    rank = dist.get_rank()
    message = (
        f"The data ended: {due} microbatches are due, but rank {rank} has {count}. "
        "They are kept for the next call."
    )
    return _Refusal(True, count, rank, message)


def _check(everyone: Microbatches) -> None:
    if everyone.refusal is not None:
        refusal = _Refusal(*everyone.refusal)
        raise (DataEnded if refusal.data_ended else PeerFailed)(refusal.message)
    if everyone.weight <= 0:
        raise ValueError(
            f"The ranks gave {everyone.total} microbatches of total weight {everyone.weight}, "
            "so there is no mean. Some rank needs one of positive weight."
        )


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"loss_fn must return one number as a tensor, but it returned {found}. "
            "Return the microbatch's mean loss, such as model(**batch).loss."
        )
    return (loss.full_tensor() if isinstance(loss, DTensor) else loss).reshape(())
