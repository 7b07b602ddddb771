"""Hooks every optimizer's step, and points those built before sharding at the shards."""

from __future__ import annotations

import functools
import gc
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers import hosting
from fsdpc.runtime.model.optimizers.algorithms import algorithm_of, check_possible
from fsdpc.runtime.model.optimizers.blockwise import check_not_sharded_state
from fsdpc.runtime.model.optimizers.elementwise import is_elementwise
from fsdpc.runtime.model.optimizers.saving import complete_state_dicts, take_stray_values
from fsdpc.runtime.model.optimizers.shards import Entry, Place, as_weight_is
from fsdpc.runtime.model.optimizers.view import View, mark_written
from fsdpc.runtime.model.parameter import successor
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import weight_of


class _Seen:
    """Installs the global step hooks, and tracks the optimizers of this process."""

    def __init__(self) -> None:
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.views: weakref.WeakKeyDictionary[Optimizer, View] = weakref.WeakKeyDictionary()
        compat.watch_optimizer_steps(_before_step, _after_step)


watch_steps = functools.cache(_Seen)


def has_sharded() -> bool:
    """Whether this process has ever sharded a model, which starts the watching."""
    return watch_steps.cache_info().currsize > 0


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
    optimizer: Optimizer, state: dict[str, Any], weight: Weight, place: Place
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


def _view_of(optimizer: Optimizer) -> View | None:
    """None for an optimizer that has no sharded parameter."""
    seen = watch_steps()
    if (view := seen.views.get(optimizer)) is None or not view.is_current(optimizer):
        rebind(optimizer)
        seen.views.pop(optimizer, None)
        if not (view := View(optimizer)).weights:
            return None
        if not compat.has_optimizer_load_hook(optimizer, before_load):
            optimizer.register_load_state_dict_pre_hook(before_load)
            optimizer.register_load_state_dict_post_hook(_after_load, prepend=True)
        seen.known.add(optimizer)
        complete_state_dicts(optimizer)
        seen.views[optimizer] = view
    return view


def before_load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if (view := _view_of(optimizer)) is not None:
        hosting.load_around(optimizer, saved, view.hosted(optimizer))


def _after_load(optimizer: Optimizer) -> None:
    hosting.put_back(optimizer)
    if (view := _view_of(optimizer)) is not None:
        view.adopt_state(optimizer)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """May return other arguments for the step. See Note [Optimizer views]."""
    if (view := _view_of(optimizer)) is None:
        check_not_sharded_state(optimizer)
        return None
    check_possible(optimizer)
    take_stray_values(optimizer)
    view.adopt_state(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if algorithm_of(optimizer) is None and not is_elementwise(optimizer):
        view.begin(awaits_closure=callable(closure))
        return None
    others = {name: value for name, value in kwargs.items() if name != "closure"}
    return (*view.stand_in(optimizer, closure), *args[2:]), others


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """Ends a step that the optimizer's own code has taken."""
    if (view := watch_steps().views.get(optimizer)) is not None and view.start is not None:
        mark_written(view.with_gradients())
        view.end(optimizer)
        view.check_reduced()
