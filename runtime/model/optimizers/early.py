"""Gathers the next step's first weights during `optimizer.step()`, as their shards are updated.

Note [Early gathers]
The plan says which buckets. They are gathered only if every rank has come to the step, and can do
so; see Note [Ballots]. The step ends by waiting for them. So no collective of ours is in flight
while the script runs: none reads a shard that the script writes, and none meets its collectives.

The copies then go in the table; see Note [Copies]. A program takes what is left of them in place of
its `early` gathers, and gathers the rest itself.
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
from fsdpc.runtime.model.optimizers.elementwise import is_elementwise
from fsdpc.runtime.params.collectives import Bucket, Gather
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight

# While no call takes the copies, they are gathered ever more rarely, down to once in so many steps.
_RAREST = 64
_LEAST_BYTES = 1 << 20  # a smaller model is gathered in the time of a few messages


def obstacle(params: ParamSet) -> str:
    """Why early gathers are not worth a plan for this model, if they are not."""
    trained = [weight for weight in params.weights if weight.trainable]
    if sum(weight.unsharded_bytes for weight in trained) < _LEAST_BYTES:
        return "the trainable weights are under 1 MiB"
    if params.is_partitioned:
        return "tensor or expert parallelism has cut the weights"
    with compat.no_torch_function():
        needy = next((weight for weight in trained if not _is_simple(weight)), None)
    return f"the gather of {needy.name} needs more than its shard" if needy else ""


def _optimizer_obstacle(optimizer: Optimizer) -> str:
    if not is_elementwise(optimizer):
        return f"{type(optimizer).__name__} cannot be stepped bucket by bucket"
    # A CUDA graph would replay the step with no vote.
    is_capturable = any(group.get("capturable") for group in optimizer.param_groups)
    return "the optimizer is capturable" if is_capturable else ""


def _is_simple(weight: Weight) -> bool:
    """Whether its gather reads nothing but its shard, and runs none of the script's code."""
    return (
        weight.layout.is_plain
        and not isinstance(weight, HookedWeight)
        and not weight.group.offloads
        and weight.comms.gather_comm is weight.comm
        and compat.local(weight.param).device == weight.home
    )


def step(
    scheduler: Scheduler,
    optimizer: Optimizer,
    weights: Sequence[Weight],
    update: Callable[[Sequence[Weight] | None], None],
) -> None:
    """Updates the optimizer's `weights`, and gathers the plan's early buckets if all ranks can.

    `update` takes some weights, or None for all that are left.
    """
    ballots, buckets, ballot = scheduler.coordinator.ballots, list[Bucket](), None
    scheduler.early_obstacle = _optimizer_obstacle(optimizer)
    if ballots.is_open and scheduler.params in ballots.wanted_by and _is_last(scheduler, weights):
        # Copies that are made in inference mode cannot train.
        if not (scheduler.early_obstacle or torch.is_inference_mode_enabled()):
            buckets += _due(scheduler)
        named = [(bucket[0].gather_dtype, [weight.id for weight in bucket]) for bucket in buckets]
        ballot = ballots.cast(zlib.crc32(repr(named).encode()) if buckets else None)
    if ballot is None or not buckets:
        return update(None)
    with _gathering(scheduler, ballot, buckets) as start_next:
        for bucket in buckets:
            update(bucket)
            start_next()
        update(None)


def _is_last(scheduler: Scheduler, weights: Sequence[Weight]) -> bool:
    """Whether no other optimizer of the model has yet to step."""
    done = {weight.id for weight in weights}.union(*scheduler.coordinator.steps.taken)
    others = (w for w in scheduler.params.weights if w.trainable and w.id not in done)
    return all(weight.param.grad is None for weight in others)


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
    coordinator.copies.evict(weights)
    coordinator.copies.make_room(program.resident_weights, room)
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
        coordinator.copies.keep(gather.copies.values())
