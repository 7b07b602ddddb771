"""Steps torch's elementwise optimizers on the shards themselves, with the same arithmetic.

DTensor's dispatch would cost the host more than the optimizer's own code does. The parameters also
go in small groups, so a group's temporaries are small, and on a CPU its data stays in the cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat

# These update their state in place, so the real optimizer's state follows the twin's.
_ELEMENTWISE = (optim.Adam, optim.AdamW, optim.SGD)
_GROUP_BYTES = {"cpu": 1 << 20, "cuda": 1 << 30}
_SOURCES = "fsdpc_sources"  # in a twin's group: the parameter that each of its shards is of


class _Unsuitable(Exception):
    pass


def takes_small_groups(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE and not compat.has_step_hooks(optimizer)


def largest_group(sizes: Sequence[int], is_cpu: bool) -> int:
    """Bounds the bytes of one group of these shards. Its last shard may exceed the size limit."""
    return min(sum(sizes), _GROUP_BYTES["cpu" if is_cpu else "cuda"] + max(sizes, default=0))


def grouped_twin(
    optimizer: optim.Optimizer, closure: Callable[[], Any] | None = None
) -> tuple[optim.Optimizer, Callable[[], Any] | None]:
    """Returns a copy of `optimizer` with the same parameters and state, but in small groups.

    It serves steps that `local_twin` cannot take. The second result wraps `closure`, and regroups
    after it, since a closure may change the optimizer's settings.
    """
    twin = object.__new__(type(optimizer))

    def follow() -> None:
        vars(twin).update(vars(optimizer), param_groups=[])
        for group in optimizer.param_groups:
            room = 0
            for param in group["params"]:
                with compat.no_torch_function():
                    shard = compat.local(param) if isinstance(param, DTensor) else param
                room = _join(twin, group, param, shard, room)

    def closed() -> Any:
        loss = closure() if closure else None
        follow()
        return loss

    follow()
    return twin, closure and closed


def local_twin(optimizer: optim.Optimizer) -> optim.Optimizer | None:
    """Returns a copy of `optimizer` over the plain local shards, valid for one step.

    Returns None if that is not possible, as when the step has state to create. The caller has
    turned `__torch_function__` off.
    """
    if not takes_small_groups(optimizer):
        return None
    twin = _like(optimizer, state=defaultdict(dict))
    try:
        for group in optimizer.param_groups:
            _add_group(twin, group, optimizer.state)
    except _Unsuitable:
        return None
    return twin


def in_parts(twin: optim.Optimizer, first: Sequence[Sequence[Tensor]]) -> list[optim.Optimizer]:
    """Splits `twin` into one optimizer per list in `first` and one for the rest, emptying it."""
    places = {id(param): place for place, params in enumerate(first) for param in params}
    parts = [_like(twin) for _ in range(len(first) + 1)]
    for group in twin.param_groups:
        members = defaultdict(list)
        for own, param in zip(group["params"], group[_SOURCES], strict=True):
            members[places.get(id(param), -1)].append(own)
        for place, params in members.items():
            parts[place].param_groups.append({**group, "params": params})
    twin.param_groups = _no_params(twin)
    return parts


def _like(optimizer: optim.Optimizer, **changes: Any) -> optim.Optimizer:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=_no_params(optimizer), **changes)
    return twin


def _no_params(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    """Returns one empty group. With no group, torch on a GPU warns as if it were capturable."""
    return [{**optimizer.param_groups[0], "params": [], _SOURCES: []}]


def _add_group(twin: optim.Optimizer, group: dict[str, Any], states: dict[Any, Any]) -> None:
    if group.get("differentiable"):
        raise _Unsuitable
    is_sgd, room = type(twin) is optim.SGD, 0
    needed = ["momentum_buffer"] * bool(group["momentum"]) if is_sgd else ["exp_avg"]
    for param in group["params"]:
        if (grad := param.grad) is None:
            continue
        state = states.get(param) or {}
        if any(state.get(name) is None for name in needed):
            raise _Unsuitable
        own = param
        if isinstance(param, DTensor):
            placements = param.placements
            own = compat.local(param).detach()
            if grad.dtype != own.dtype:
                raise _Unsuitable
            own.grad = _shard(grad, placements)
            state = {k: v if k == "step" else _shard(v, placements) for k, v in state.items()}
        twin.state[own] = state
        room = _join(twin, group, own, own, room)
        twin.param_groups[-1].setdefault(_SOURCES, []).append(param)


def _join(twin: optim.Optimizer, like: dict[str, Any], param: Any, shard: Tensor, room: int) -> int:
    """Adds `param` to the last group if that has `room`, or else to a new one. Gives its room."""
    if room <= 0:
        twin.param_groups.append({**like, "params": []})
        room = _GROUP_BYTES["cpu" if shard.is_cpu else "cuda"]
    twin.param_groups[-1]["params"].append(param)
    return room - shard.numel() * shard.itemsize


def _shard(value: Any, placements: Any) -> Tensor:
    if not isinstance(value, DTensor) or value.placements != placements:
        raise _Unsuitable
    return compat.local(value)
