"""Hooks every optimizer's step, and points those built before sharding at the shards."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any, Protocol, cast

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.scheduler import Scheduler
from fsdpc.runtime.model.optimizers.algorithms import algorithm_of, check_possible, stand_in
from fsdpc.runtime.model.optimizers.early import step_and_gather
from fsdpc.runtime.model.optimizers.elementwise import grouped_twin, local_twin, takes_small_groups
from fsdpc.runtime.model.optimizers.saving import complete_state_dicts, take_stray_values
from fsdpc.runtime.model.optimizers.shards import Entry, as_weight_is
from fsdpc.runtime.model.parameter import successor
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import owner_of, weight_of
from fsdpc.runtime.tensors.sharded import ShardedTensor
from fsdpc.runtime.tensors.stepping import run_closure


class _Coordinated(Protocol):
    """A parameter's owner, as the count of steps and the early gathers know it."""

    coordinator: Coordinator[Any]
    scheduler: Scheduler
    twinned: int | None


class _Seen:
    """Installs the global step hooks, and tracks the optimizers of this process."""

    def __init__(self) -> None:
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.stepping: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        compat.watch_optimizer_steps(_before_step, _after_step)


watch_steps = functools.cache(_Seen)


def find_live() -> list[Optimizer]:
    """Finds all live optimizers through the garbage collector, since torch keeps no list."""
    kinds: set[type] = set()
    pending: list[type] = [Optimizer]
    while pending:
        kinds.add(kind := pending.pop())
        pending += kind.__subclasses__()
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    # Wrappers such as Accelerate's own no groups. The optimizer inside is found by itself.
    watch_steps().known.update(each for each in found if "param_groups" in vars(each))
    return list(watch_steps().known)


def rebind(optimizer: Optimizer) -> None:
    """Puts the sharded parameters in place of those that the optimizer was built with."""
    for number, group in enumerate(optimizer.param_groups):
        for index, old in enumerate(group["params"]):
            if successor(old) is old:
                continue
            new = group["params"][index] = successor(old)
            keys = [key for key in optimizer.state if key is old]
            if keys and (weight := weight_of(new)) is not None:
                # The old key no longer hashes as it did.
                states = {id(key): (key, state) for key, state in optimizer.state.items()}
                state = _shard_state(optimizer, states[id(old)][1], weight, (number, index))
                states[id(old)] = (new, state)
                optimizer.state.clear()
                optimizer.state.update(states.values())


def _shard_state(
    optimizer: Optimizer, state: dict[str, Any], weight: Weight, place: tuple[int, int]
) -> dict[str, Any]:
    complete_state_dicts(optimizer)
    if state and (algorithm := algorithm_of(optimizer)) is not None:
        with torch.no_grad(), compat.no_torch_function():
            algorithm.conform(Entry(optimizer, weight, place), state)
        return state

    def shard(name: str, value: Any) -> Any:
        with compat.no_torch_function():
            cut = None if name == "step" else as_weight_is(value, weight)
        return value if cut is None else cut

    return {name: shard(name, value) for name, value in state.items()}


def weights_of(optimizer: Optimizer) -> Iterator[Weight]:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (weight := weight_of(successor(param))) is not None:
                yield weight


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    # A compiled step would be compiled again for each twin.
    return _prepare(optimizer, args, kwargs, not torch.compiler.is_compiling())


@torch.compiler.disable
def _prepare(optimizer: Optimizer, args: Any, kwargs: Any, eager: bool) -> Any:
    """May return other arguments for the step, such as a twin in place of the optimizer."""
    weights = list(weights_of(optimizer))
    if not weights:
        return None
    watch_steps().known.add(optimizer)
    rebind(optimizer)
    check_possible(optimizer)
    complete_state_dicts(optimizer)
    take_stray_values(optimizer)
    for owner in filter(None, map(owner_of, {w.model: w for w in weights}.values())):
        owner.before_optimizer_step(weights)
    watch_steps().stepping[optimizer] = (weights, weights[0].comm.streams.mark())
    changed, twin = _arguments(optimizer, weights, args, kwargs, eager)
    if (first := owner_of(weights[0])) is not None:
        model, end = cast(_Coordinated, first), functools.partial(_after_step, optimizer)
        model.twinned = None if twin is None else id(optimizer)
        # If it takes the step, torch goes on with a twin that has nothing left to do.
        step_and_gather(model.scheduler, weights, twin, end)
    return changed


def _arguments(
    optimizer: Optimizer, weights: list[Weight], args: Any, kwargs: Any, eager: bool
) -> tuple[Any, Optimizer | None]:
    """Returns the step's new arguments, and the twin optimizer that steps the plain shards.

    The first is None if the arguments do not change, and the second if there is no such twin.
    """
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if (algorithm := algorithm_of(optimizer)) is not None:
        others = {name: value for name, value in kwargs.items() if name != "closure"}
        return ((*stand_in(optimizer, algorithm, closure), *args[2:]), others), None
    regroups = eager and takes_small_groups(optimizer)
    if callable(closure):
        marked: Any = functools.partial(run_closure, closure)
        stepped, marked = grouped_twin(optimizer, marked) if regroups else (args[0], marked)
        if len(args) > 1:
            return ((stepped, marked, *args[2:]), kwargs), None
        return ((stepped,), {**kwargs, "closure": marked}), None
    # torch picks its fast paths, and its foreach kernels, by a parameter's exact type. Other
    # people's code, in a closure or an optimizer, may need what our subclass adds.
    stock = type(optimizer).__module__.startswith("torch.optim.") and not any(
        (*args[1:], *kwargs.values())
    )
    # Rprop writes through masks, which a plain DTensor cannot do.
    for weight in weights if stock and not isinstance(optimizer, torch.optim.Rprop) else ():
        weight.param.__class__ = DTensor
    with compat.no_torch_function():
        twin = local_twin(optimizer) if stock and eager else None
    stepper = grouped_twin(optimizer)[0] if twin is None and regroups else twin
    return None if stepper is None else ((stepper, *args[1:]), kwargs), twin


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in watch_steps().stepping:
        return
    weights, start = watch_steps().stepping.pop(optimizer)
    # foreach kernels leave a DTensor's version as it was.
    stepped = [weight for weight in weights if weight.param.grad is not None]
    torch.autograd.graph.increment_version([weight.param for weight in stepped])
    if not _changes_nothing(optimizer):
        _note_step(weights, stepped)
    for weight in weights:
        weight.param.__class__ = ShardedTensor
    if (owner := owner_of(weights[0])) is not None:
        owner.after_optimizer_step(optimizer, start)


def _changes_nothing(optimizer: Optimizer) -> bool:
    """True if the optimizer has no state and every learning rate is zero.

    `get_state_dict` takes such a dummy step on plain SGD, possibly on one rank alone.
    """
    rates = (group.get("lr") for group in optimizer.param_groups)
    # Reading a rate that is on the device would make the host wait.
    return not optimizer.state and all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates)


def _note_step(weights: list[Weight], stepped: list[Weight]) -> None:
    """See Note [Optimizer steps]. An optimizer's models may be sharded over different ranks."""
    owners: dict[Coordinator[Any], set[object]] = {}
    for owner in filter(None, set(map(owner_of, weights))):
        owners.setdefault(cast(_Coordinated, owner).coordinator, set()).add(owner)
    for coordinator, its in owners.items():
        coordinator.steps.note(weight for weight in stepped if owner_of(weight) in its)
