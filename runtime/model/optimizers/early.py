"""Gathers the next step's first weights during `optimizer.step()`, as their shards are updated.

Note [Early gathers]
The plan says which buckets. They are gathered only if every rank has come to the step, and can do
so; see Note [Ballots]. The step ends by waiting for them. So no collective of ours is in flight
while the script runs: none reads a shard that the script writes, and none meets its collectives.

Until the next call the copies are residents, and are checked, compared and dropped as those are.
A program takes what is left of them in place of its `early` gathers, and gathers the rest itself.
"""

from __future__ import annotations

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.comm.backlog import Backlog
from fsdpc.runtime.comm.ballots import Ballot
from fsdpc.runtime.execution.scheduler import Scheduler
from fsdpc.runtime.model.optimizers.elementwise import in_parts
from fsdpc.runtime.params.collectives import Bucket, Gather
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight

# While no call takes the copies, they are gathered ever more rarely, down to once in so many steps.
_RAREST = 64
_LEAST_BYTES = 1 << 20  # a smaller model is gathered in the time of a few messages


def may_gain(params: ParamSet) -> bool:
    """Whether early gathers are worth a plan."""
    trained = [weight for weight in params.weights if weight.trainable]
    is_large = sum(weight.unsharded_bytes for weight in trained) >= _LEAST_BYTES
    with compat.no_torch_function():
        return is_large and not params.is_partitioned and all(map(_is_simple, trained))


def _is_simple(weight: Weight) -> bool:
    """Whether its gather reads nothing but its shard, and runs none of the script's code."""
    return (
        weight.layout.is_plain
        and not isinstance(weight, HookedWeight)
        and not weight.group.offloads
        and weight.comms.gather_comm is weight.comm
        and compat.local(weight.param).device == weight.home
    )


def step_and_gather(
    scheduler: Scheduler, weights: Sequence[Weight], twin: Optimizer | None, end: Callable[[], None]
) -> None:
    """Takes the twin's step and calls `end`, if the plan has early gathers and this rank is ready
    for them. Otherwise it leaves the twin as it is. `weights` are the optimizer's.
    """
    ballots = scheduler.coordinator.ballots
    if not (ballots.is_open and scheduler.params in ballots.wanted_by):
        return
    if not _is_last(scheduler, weights):
        return
    buckets = _due(scheduler) if twin is not None and _is_ordinary(twin) else ()
    named = [(bucket[0].gather_dtype, [weight.id for weight in bucket]) for bucket in buckets]
    ballot = ballots.cast(zlib.crc32(repr(named).encode()) if buckets else None)
    if ballot is None or twin is None or not buckets:
        return
    with _gathering(scheduler, ballot, buckets) as start_next:
        for part in in_parts(twin, [[weight.param for weight in each] for each in buckets]):
            compat.without_step_hooks(type(part).step)(part)
            start_next()
        end()


def _is_last(scheduler: Scheduler, weights: Sequence[Weight]) -> bool:
    """Whether no other optimizer of the model has yet to step."""
    done = {weight.id for weight in weights}.union(*scheduler.coordinator.steps.taken)
    others = (w for w in scheduler.params.weights if w.trainable and w.id not in done)
    return all(weight.param.grad is None for weight in others)


def _is_ordinary(twin: Optimizer) -> bool:
    """False for a capturable optimizer, and in inference mode, where early gathers are unsafe.

    A CUDA graph would replay the step with no vote, and copies made in inference mode cannot train.
    """
    capturable = any(group.get("capturable") for group in twin.param_groups)
    return not (capturable or torch.is_inference_mode_enabled())


def _due(scheduler: Scheduler) -> Sequence[Bucket]:
    coordinator, planned = scheduler.coordinator, scheduler.first_plan()
    if planned is None or coordinator.scopes or coordinator.failure is not None:
        return ()
    program, room = planned
    unused = scheduler.unused_early_steps = scheduler.unused_early_steps + 1
    if unused.bit_count() > 1 and unused % _RAREST:
        return ()
    weights = [weight for bucket in program.early for weight in bucket]
    if scheduler.params.is_partitioned or not all(map(_is_simple, weights)):
        return ()
    coordinator.residents.drop(weights)
    coordinator.residents.make_room(program.resident_weights, room)
    return program.early


@contextlib.contextmanager
def _gathering(
    scheduler: Scheduler, ballot: Ballot, buckets: Sequence[Bucket]
) -> Iterator[Callable[[], None]]:
    """Yields a function that starts the next bucket's gather, and waits for all of them on exit.

    If the ballot passes, this rank must run every gather, even if its step fails or leaves the
    gathers no memory.
    """
    coordinator, backlog = scheduler.coordinator, Backlog()
    owed, gathers = deque(buckets), list[Gather]()

    def start_next() -> None:
        if owed and ballot.is_carried():
            gathers.append(gather := Gather(owed.popleft(), "gather"))
            backlog.run(gather.start)

    try:
        yield start_next
    finally:
        with coordinator.or_give_up():
            for _ in buckets:
                start_next()
            backlog.flush()
            for gather in gathers:
                gather.wait()
    for gather in gathers:
        with compat.no_torch_function():  # the step's end has changed the versions
            gather.stamps = {weight: weight.stamp() for weight in gather.bucket}
        coordinator.residents.keep(gather)
