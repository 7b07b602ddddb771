"""Steps torch's elementwise optimizers on the shards themselves, with their own arithmetic.

DTensor's dispatch would cost the host more than the optimizer's own code does. The parameters also
go in small groups, so a group's temporaries are small, and on a CPU its data stays in the cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.shards import Entry, Place, State, hollow_twin, places_of
from fsdpc.runtime.params.weight import Weight

# The tensors of a parameter's size that each of torch's optimizers keeps: some always, and one more
# for each of these settings that is on. All of them update that state in place.
STATE: dict[type[optim.Optimizer], tuple[int, Sequence[str]]] = {
    optim.SGD: (0, ["momentum"]),
    **dict.fromkeys((optim.Adam, optim.AdamW), (2, ["amsgrad"])),
    optim.RMSprop: (1, ["momentum", "centered"]),
    **dict.fromkeys((optim.Adagrad, optim.ASGD), (1, [])),
    **dict.fromkeys((optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop), (2, [])),
}
_SCALARS = {"step", "mu_product", "eta", "mu"}  # the rest of that state is sharded
_GROUP_BYTES = {"cpu": 1 << 20, "cuda": 1 << 30}


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in STATE and not any(
        group.get("differentiable") for group in optimizer.param_groups
    )


def state_copies(optimizer: optim.Optimizer) -> dict[Weight, int]:
    """Each weight's state over its own size. Empty for an optimizer that is not one of torch's.

    Only a step would show such an optimizer's state, and planning must not run the script's code.
    Its state is measured once it exists; see `outgrew` in footprint.py.
    """
    groups = optimizer.param_groups
    return {
        weight: always + sum(bool(groups[number].get(name)) for name in settings)
        for kind, (always, settings) in STATE.items()
        if isinstance(optimizer, kind)
        for weight, (number, _) in places_of(optimizer).items()
    }


def largest_group(sizes: Sequence[int], is_cpu: bool) -> int:
    """Bounds the bytes of one group of these shards. Its last shard may exceed the size limit."""
    return min(sum(sizes), _GROUP_BYTES["cpu" if is_cpu else "cuda"] + max(sizes, default=0))


def step(optimizer: optim.Optimizer, places: dict[Weight, Place]) -> None:
    """Updates these weights, which have gradients. The caller has turned `__torch_function__` off.

    The aliases of the shards and of the state last only for the call. A script that moves either
    to the host between steps expects their memory to be freed.
    """
    twin, groups, room, latest = hollow_twin(optimizer), list[dict[str, Any]](), 0, -1
    twin.state, twin.param_groups = defaultdict(dict), groups
    stepped: list[tuple[DTensor, State, Tensor, State]] = []
    try:
        for weight, place in places.items():
            param = weight.param
            shard, state = compat.local(param), optimizer.state.get(param, {})
            if room <= 0 or place[0] != latest:
                groups.append({**optimizer.param_groups[place[0]], "params": []})
                room, latest = _GROUP_BYTES["cpu" if shard.is_cpu else "cuda"], place[0]
            groups[-1]["params"].append(shard)
            room -= weight.width * weight.dtype.itemsize
            given = {"": compat.grad_of(param), **state}
            if not compat.are_placed_as(param, given.values()):
                given = _conformed(Entry(optimizer, weight, place), given)
            local = {k: compat.local(v) if isinstance(v, DTensor) else v for k, v in given.items()}
            stepped.append((param, state, shard, local))
            compat.set_any_grad(shard, local.pop(""))
            twin.state[shard] = local
        if any(weight.group.offloads for weight in places):
            _bring_scalars_to_host(twin)
        if groups:
            compat.without_step_hooks(type(twin).step)(twin)
    finally:
        for param, state, shard, local in stepped:
            shard.grad = None
            if len(local) != len(state) or state.get("momentum_buffer", True) is None:
                _publish(optimizer.state[param], local, param)


def _bring_scalars_to_host(twin: Any) -> None:
    """A fused step would copy them with no wait, and its CPU kernel would read them at once."""
    on_host = [group for group in twin.param_groups if any(p.is_cpu for p in group["params"])]
    names = [(vars(twin), "grad_scale"), (vars(twin), "found_inf"), *((g, "lr") for g in on_host)]
    for table, name in names:
        if isinstance(table.get(name), Tensor):
            table[name] = table[name].cpu()


def _conformed(entry: Entry, values: State) -> State:
    """Shards a gradient or a state that the script has set or loaded in another layout."""
    for name, value in values.items():
        if name not in _SCALARS and isinstance(value, Tensor) and value.shape == entry.shape:
            values[name] = entry.conformed(value, entry.dims)
    entry.state.update((name, value) for name, value in values.items() if name)
    return values


def _publish(state: State, local: State, param: Tensor) -> None:
    """Gives the optimizer the state that its own code has just made for a shard."""
    for name, value in local.items():
        if state.get(name) is None:
            is_sharded = name not in _SCALARS and isinstance(value, Tensor)
            state[name] = compat.dtensor_like(value, param) if is_sharded else value
