"""Builds a model's state.

Each `fully_shard` or `torch.compile` call takes over the states of submodules sharded earlier.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdpc.runtime import compat
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.model import parameter
from fsdpc.runtime.model.boundary import Boundary
from fsdpc.runtime.model.checks.aliases import check_no_aliases
from fsdpc.runtime.model.checks.watch import registrations
from fsdpc.runtime.model.checks.wrappers import check_accelerate
from fsdpc.runtime.model.interceptor import intercept, interceptor_of, model_state_for
from fsdpc.runtime.model.optimizers import steps
from fsdpc.runtime.model.optimizers.clipping import clip_on_shards
from fsdpc.runtime.model.sharding import ranks, replace
from fsdpc.runtime.model.sharding.cuts import Cut, DataMesh, asked_cut, settled
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.model.state_dicts.checkpoints import guard_checkpoints
from fsdpc.runtime.model.units import Unit, slots_of
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.layouts.hooked import has_hooks
from fsdpc.runtime.params.meshes import MeshComms
from fsdpc.runtime.support import check_torch
from fsdpc.runtime.tensors.owners import owner_of, weight_of


def inner_model_states(model: nn.Module) -> list[ModelState]:
    interceptors = filter(None, map(interceptor_of, model.modules()))
    return list(dict.fromkeys(each.model_state for each in interceptors))


def shard(
    model: nn.Module,
    units: Sequence[Unit],
    group: Group,
    settings: dict[str, Any],
    cuts: dict[Tensor, Cut],
    data: DataMesh | None = None,
) -> ModelState:
    """Shards the parameters in `cuts`, and gives each unit a boundary.

    The ranks first check that they agree on the model and on `settings`. `data` is the group's
    mesh, where `dp_mesh_dims` has named its axes.
    """
    check_torch()
    world.check_backends()
    mesh, inner, data = group.mesh, inner_model_states(model), data or DataMesh(group.mesh)
    cuts |= {param: settled(cut, param, data) for param, cut in cuts.items()}
    _check_reshard(group, cuts)
    everyone = ranks.all_ranks(group, cuts, inner)
    coordinator = ranks.coordinator_for(everyone, world.device_for(mesh.device_type))
    _check_ties(units, group)
    check_no_aliases(model)
    settings = settings | {
        "mesh": (mesh.mesh - mesh.mesh.min() + everyone[0]).tolist(),  # alike in each slice
        "mp_policy": repr(group.policy),
        "offload_policy": repr(group.offload_policy),
        "shard_dims": sorted({cut.dim or 0 for cut in cuts.values()}),
    }
    replace.check_same_on_all_ranks(coordinator, model, settings)
    with torch.inference_mode(False):
        peers = coordinator.peers
        own = MeshComms(data.table, mesh.size()).connect(peers, group.reshard_after_forward)
        group.meshes.append(own)
        known = {w for other in inner if other.coordinator is coordinator for w in other.weights}
        for other in inner:
            if other.coordinator is not coordinator:
                ranks.move(other, coordinator)
        model_state = ModelState(model, coordinator, inner)
        replaced = replace.shard_parameters(model_state, group, cuts)
        with compat.no_torch_function():
            ranks.match_slices([w for w in model_state.weights if w not in known], peers)
        replace.move_buffers(model, own, peers, [other.model for other in inner])
    _install(model_state, [(unit, group) for unit in units])
    ranks.count_data_ranks(model_state)
    if any(old() is not None for old in replaced):  # only then can an optimizer hold one
        for optimizer in steps.find_live():
            steps.rebind(optimizer)
    steps.watch_steps()
    clip_on_shards()
    guard_checkpoints()
    registrations()
    compat.before_accelerate_prepares(check_accelerate)
    return model_state


def set_precision(model_state: ModelState, policy: MixedPrecisionPolicy) -> None:
    """Gives a trainer's `policy` to the groups that have none, and drops the plans made so far.

    Layers and single modules cast their inputs. Any other may take labels or timesteps. A CPU's
    autocast leaves norms out, so there the parts that may hold one cast too.
    """
    groups = [each for each in model_state.params.groups if each.policy == MixedPrecisionPolicy()]
    casting = ("layer", "part") if model_state.peers.device.type == "cpu" else ("layer",)
    for each in model_state.boundaries:
        if each.group in groups and any(True for _ in each.unit.module.children()):
            each.leaves_casts_to_autocast = each.unit.role not in casting or not each.unit.name
    for group in groups:
        model_state.reshard(group)
        group.policy = policy
        with compat.no_torch_function():
            for weight in model_state.params.groups[group]:
                weight.bind(weight.param)
        model_state.scheduler.forget_plans()


def _check_reshard(group: Group, cuts: dict[Tensor, Cut]) -> None:
    size = group.reshard_after_forward
    for param, cut in cuts.items() if size and size is not True else ():
        if has_hooks(param):
            raise ValueError(
                f"reshard_after_forward is {size}, but {cut.name} is a {type(param).__name__}, "
                "which cannot be resharded to fewer ranks. Give True or False."
            )
        if len(cut.table[0]) % int(size or 1):
            raise ValueError(
                f"reshard_after_forward is {size}, but {cut.name} is sharded over "
                f"{len(cut.table[0])} ranks. Give a number that divides that, True or False."
            )


def _check_ties(units: Sequence[Unit], group: Group) -> None:
    """Raises if a tied weight is already sharded with other policies, which it would keep."""
    for table, name in slots_of([owner for unit in units for owner in unit.owners]):
        weight = weight_of(parameter.successor(table[name]))
        if weight is None or not group.by_hand:
            continue
        for setting in ("policy", "offload_policy"):
            if (theirs := getattr(weight.group, setting)) != getattr(group, setting):
                raise ValueError(
                    f"The parameter {name} is tied to {weight.name}, which is sharded with "
                    f"{theirs}. Give both the same, or shard them together: fully_shard([a, b])."
                )


def _install(model_state: ModelState, units: Sequence[tuple[Unit, Group]]) -> None:
    def slots(unit: Unit) -> list[Any]:
        found = [(t, name, weight_of(t[name])) for t, name in slots_of(unit.owners)]
        return [slot for slot in found if slot[2] is not None]

    layers = [slots(unit) for unit, _ in units if unit.role == "layer"]
    largest = max((sum(w.unsharded_bytes for *_, w in each) for each in layers), default=None)
    for unit, group in units:
        owned = slots(unit)
        if unit.role in ("trunk", "shell") and largest and not group.by_hand:
            # These stay unsharded in every layer, so large ones are gathered where they are read.
            owned = [slot for slot in owned if slot[2].unsharded_bytes <= largest / 4]
        model_state.boundaries.append(Boundary(unit, group, owned))
        model_state.params.groups.setdefault(group, [])
    intercept(model_state)
    vars(model_state.model)["__deepcopy__"] = functools.partial(_copy_model, model_state.model)
    model_state.take_names()


def _copy_model(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Implements `deepcopy`: returns an independent model, sharded alike, with no collective."""
    source = model_state_for(model)
    if source is not None and source.model is model:
        source.reshard()
        source.adopt_changes()
    twin = memo[id(model)] = type(model).__new__(type(model))
    twin.__setstate__(copy.deepcopy(model.__getstate__(), memo))
    if source is None or source.model is not model:
        return twin
    model_state = ModelState(twin, source.coordinator, [])
    groups = {old: copy.copy(old) for old in source.params.groups}
    comms = {each: copy.copy(each) for old in groups for each in old.meshes}
    for old, group in groups.items():
        group.meshes = [comms[each] for each in old.meshes]
        group.forward_prefetch = [groups[each] for each in old.forward_prefetch]
        group.backward_prefetch = [groups[each] for each in old.backward_prefetch]
    for old_weight in source.weights:
        slots = [(memo[id(table)], name) for table, name in old_weight.slots]
        settings = groups[old_weight.group], comms[old_weight.comms], old_weight.is_cast
        weight = type(old_weight)(old_weight.layout, slots, *settings)
        if isinstance(weight, HookedWeight) and isinstance(old_weight, HookedWeight):
            weight.module, weight.packed_bytes = (
                memo[id(old_weight.module)],
                old_weight.packed_bytes,
            )
        model_state.add_weight(weight, slots[0][0][slots[0][1]])
    model_state.ignored = {
        (id(memo[table]), name) for table, name in source.ignored if table in memo
    }

    def copied(unit: Unit) -> Unit:
        owners = [memo[id(each)] for each in unit.owners]
        return dataclasses.replace(unit, module=memo[id(unit.module)], owners=owners)

    units = [(copied(each.unit), groups[each.group]) for each in source.boundaries]
    _install(model_state, units)
    for boundary, its_twin in zip(source.boundaries, model_state.boundaries, strict=True):
        its_twin.unit.module.__class__ = type(boundary.unit.module)
        its_twin.hooks.checkpoint = boundary.hooks.checkpoint
        its_twin.leaves_casts_to_autocast = boundary.leaves_casts_to_autocast
    model_state.is_compiled = source.is_compiled
    model_state.compiler = source.compiler.copy_for(model_state)
    return twin


def not_yet_sharded(model: nn.Module, ignored: Collection[Tensor] = ()) -> list[tuple[str, Tensor]]:
    """The parameters that no earlier call has sharded or ignored."""
    skipped = {id(param) for param in ignored}
    for model_state in inner_model_states(model):
        model_state.reshard()
        model_state.adopt_changes()
        tables = {id(t): t for t in map(compat.parameter_table, model_state.model.modules())}
        skipped |= {id(tables[table][name]) for table, name in model_state.ignored}
    return [
        (name, param)
        for name, param in model.named_parameters()
        if id(param) not in skipped and not _is_ours(param)
    ]


def lies_inside_a_group(module: nn.Module) -> bool:
    weights = filter(None, map(weight_of, module.parameters()))
    owners = filter(None, set(map(owner_of, weights)))
    return any(module in set(owner.model.modules()) for owner in owners)


def _is_ours(param: Tensor) -> bool:
    weight = weight_of(parameter.successor(param))
    return weight is not None and owner_of(weight) is not None


def asked_cuts(
    params: Sequence[tuple[str, Tensor]], choose: Callable[[Any], Any] | None = None
) -> dict[Tensor, Cut]:
    """Validates each parameter and returns the cut requested for it. Nothing is changed yet."""
    return {param: asked_cut(name, param, choose) for name, param in params}
