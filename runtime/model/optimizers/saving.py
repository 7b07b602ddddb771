"""Fits an optimizer's state dict to torch.distributed.checkpoint.

To resume, that asks for the state of every trainable weight, but an optimizer has none for a layer
that was never used. So such a weight is listed with its starting state.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import optim

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.algorithms import algorithm_of
from fsdpc.runtime.model.optimizers.shards import Algorithm, entries_of
from fsdpc.runtime.tensors.chunks import is_strided
from fsdpc.runtime.tensors.sharded import ShardedTensor

# These start every tensor of their state at zero, but for `_SCALARS`.
_FROM_ZERO = (
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.RMSprop, optim.SGD),
)
_SCALARS = {"step": 0, "mu_product": 1}
# The state that a group has only with a setting.
_OPTIONAL = {"max_exp_avg_sq": "amsgrad", "momentum_buffer": "momentum", "grad_avg": "centered"}


def complete_state_dicts(optimizer: optim.Optimizer) -> None:
    if compat.has_state_dict_hook(optimizer, _complete):
        return
    optimizer.register_state_dict_pre_hook(take_stray_values)
    optimizer.register_state_dict_post_hook(_complete)


def take_stray_values(optimizer: optim.Optimizer) -> None:
    """Moves state that was loaded under a key such as "0" to the parameter with that index.

    `dcp.load` into a plain `state_dict()` files non-tensors, such as a step count, under "0" and
    not 0. `load_state_dict` keeps that entry apart, so the count would restart.
    """
    keys = [key for key in optimizer.state if isinstance(key, str) and key.isdigit()]
    params = [p for group in optimizer.param_groups for p in group["params"]] if keys else []
    for key in keys:
        if int(key) < len(params) and isinstance(optimizer.state[key], dict):
            optimizer.state[params[int(key)]].update(optimizer.state.pop(key))


def _complete(optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    if type(optimizer) in _FROM_ZERO:
        _add_unused(optimizer, saved)
    if (algorithm := algorithm_of(optimizer)) is not None:
        _list_as_saved(optimizer, algorithm, saved)
    for index, state in saved["state"].items():
        if isinstance(state, dict) and any(map(is_strided, state.values())):
            saved["state"][index] = {name: _placed(value) for name, value in state.items()}


def _placed(value: Any) -> Any:
    """A strided shard, as a tensor that can tell a checkpoint where it lies."""
    if not is_strided(value):
        return value
    alias = compat.dtensor_like(compat.local(value), value)
    alias.__class__ = ShardedTensor
    return alias


def _list_as_saved(optimizer: optim.Optimizer, algorithm: Algorithm, saved: dict[str, Any]) -> None:
    states = saved["state"]
    with torch.no_grad(), compat.no_torch_function():
        for entry in entries_of(optimizer) if any(states.values()) else ():
            index = saved["param_groups"][entry.place[0]]["params"][entry.place[1]]
            if state := states.get(index):
                algorithm.conform(entry, state)
            elif entry.weight.param.requires_grad:
                state = algorithm.new_state(entry)
            if state:
                states[index] = algorithm.saved(entry, state)


def _add_unused(optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    states = saved["state"]
    for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        # With dampening, SGD's first step differs from a step with zero momentum.
        if group.get("dampening") or not states:
            continue
        examples = (states[index] for index in (*packed["params"], *states) if states.get(index))
        example: dict[str, Any] = next(examples, {})
        names = [name for name in example if name not in _OPTIONAL]
        names += [name for name, setting in _OPTIONAL.items() if group.get(setting)]
        for param, index in zip(group["params"], packed["params"], strict=True):
            if example and names and param.requires_grad and not states.get(index):
                with compat.no_torch_function():
                    states[index] = {
                        name: torch.full_like(example[name], _SCALARS[name])
                        if name in _SCALARS
                        else torch.zeros_like(param)
                        for name in names
                    }
