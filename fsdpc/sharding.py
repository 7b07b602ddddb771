"""FSDP2's `fully_shard`, on fsdpc's passes and runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from fsdpc.compiler.backend import attach_compiler
from fsdpc.compiler.options import Options, check_mesh, check_offload, check_policy
from fsdpc.module import FSDPModule, sharded_class
from fsdpc.runtime import compat
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.model import assembly
from fsdpc.runtime.model.interceptor import LOOPING_METHODS, boundary_of, interceptor_of
from fsdpc.runtime.model.sharding.cuts import DataMesh
from fsdpc.runtime.model.units import NEVER_CALLED, Unit
from fsdpc.runtime.params.group import Group

_NO_CASTS, _NO_OFFLOAD = MixedPrecisionPolicy(), OffloadPolicy()


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = _NO_CASTS,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Any:
    """Shards, in place and as one group, the parameters of `module` that no earlier call took.

    `module` may be a list of modules. Call it bottom-up, and last on the root. What is set here is
    a constraint on the planner, and `reshard_after_forward=None` leaves that choice to it.
    """
    modules = _checked_modules(module)
    check_policy(mp_policy, "mp_policy")
    check_offload(offload_policy, "offload_policy")
    ignored = [] if ignored_params is None else list(ignored_params)
    if isinstance(ignored_params, torch.Tensor) or not all(
        isinstance(p, nn.Parameter) for p in ignored
    ):
        raise TypeError(
            f"ignored_params is a {type(ignored_params).__name__} that holds something other than "
            "parameters. Give a set of them, such as set(model.head.parameters())."
        )
    root = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    cuts = assembly.asked_cuts(assembly.not_yet_sharded(root, ignored), shard_placement_fn)
    if dp_mesh_dims is not None:
        data = _named_axes(mesh, dp_mesh_dims)
    else:
        data = DataMesh(world.default_mesh(root) if mesh is None else check_mesh(mesh, "mesh"))
    reshard = _checked_reshard(reshard_after_forward, len(data.table[0]))
    group = Group(data.mesh, mp_policy, offload_policy, True, reshard)
    units, settings = [_unit(each) for each in modules], {"reshard_after_forward": reshard}
    model_state = assembly.shard(root, units, group, settings, cuts, data)
    attach_compiler(model_state, Options.parse({}))
    for each in modules:
        each.__class__ = sharded_class(cast(Any, type(each)))
        each.register_state_dict_pre_hook(_reshard)
        each.register_load_state_dict_pre_hook(_reshard)
    return module


def _named_axes(mesh: DeviceMesh | None, dims: Any) -> DataMesh:
    if not hasattr(dims, "shard_names"):
        raise TypeError(f"dp_mesh_dims is {dims!r}. Give torch's DataParallelMeshDims.")
    shard, replicate = dims.shard_names, dims.replicate_names
    if mesh is None or not {*shard, *replicate} <= set(mesh.mesh_dim_names or ()):
        raise ValueError(
            f"dp_mesh_dims is {dims!r}, but the mesh is {mesh!r}. Give the whole mesh, with "
            "dimensions of those names."
        )
    parts = [compat.flatten_mesh(mesh, names) for names in (replicate, shard) if names]
    joined = parts[0] if len(parts) == 1 else compat.concatenate_meshes(parts)
    return DataMesh(check_mesh(joined, "The mesh of dp_mesh_dims"), shard, replicate)


def _state(module: nn.Module) -> Any:
    """The group that `fully_shard` made for `module`, or None. Its fields are not promised."""
    boundary = boundary_of(module)
    return boundary.group if boundary and boundary.group.by_hand else None


fully_shard.state = _state  # type: ignore[attr-defined]


def _reshard(module: nn.Module, *_: Any) -> None:
    if (call := interceptor_of(module)) is not None:
        call.model_state.reshard(call.boundary.group)


def _checked_modules(given: Any) -> list[nn.Module]:
    modules = list(given) if isinstance(given, (list, tuple)) else [given]
    if not modules or not all(isinstance(each, nn.Module) for each in modules):
        raise TypeError(f"fully_shard got {given!r}. Give an nn.Module, or a list of them.")
    for each in modules:
        name = type(each).__name__
        if isinstance(each, NEVER_CALLED) and type(each).forward is nn.Module.forward:
            raise ValueError(
                f"fully_shard got a {name}, a container with no forward to gather its weights for. "
                "Shard each module in it, or pass list(container) to make one group of them."
            )
        if boundary_of(each) is not None or isinstance(each, FSDPModule):
            raise ValueError(
                f"This {name} is already sharded. Call fully_shard once on each module."
            )
        if any(model_state.is_compiled for model_state in assembly.inner_model_states(each)):
            raise ValueError(
                f"A part of this {name} is compiled by fsdpc. Shard first, then compile."
            )
        if assembly.lies_inside_a_group(each):
            raise ValueError(
                f"This {name} is inside a module that is already sharded. Call fully_shard "
                "bottom-up: on the layers first, and on the root last."
            )
    # A module inside another of the list is a part of that one.
    inside = {inner for each in modules for inner in each.modules() if inner is not each}
    return [each for each in dict.fromkeys(modules) if each not in inside]


def _checked_reshard(value: Any, ranks: int) -> bool | int | None:
    if value is None or isinstance(value, bool):
        return value
    if not isinstance(value, int) or value < 1 or ranks % value:
        divisors = ", ".join(str(each) for each in range(1, ranks + 1) if ranks % each == 0)
        raise ValueError(
            f"reshard_after_forward is {value!r}. Give True, False, None, or a number of ranks "
            f"that divides the shard size {ranks}: {divisors}."
        )
    return True if value == ranks else False if value == 1 else value


def _unit(module: nn.Module) -> Unit:
    inner = [each for each in module.modules() if boundary_of(each)]
    taken = {owner for each in inner for owner in each.modules()}
    owners = [each for each in module.modules() if each not in taken]
    return Unit("", module, "shell" if inner else "layer", owners)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Has `module.<method_name>` gather the module's weights as its forward does.

    As in FSDP2 it does nothing to a module that is not sharded.
    """
    if (boundary := boundary_of(module)) is None:
        return
    if not callable(method := getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r} to register.")
    if method_name in ("forward", *LOOPING_METHODS) and boundary.unit.role != "layer":
        return  # each forward inside it gathers by itself, and ranks may loop unequally
    call = functools.partial(_call_as_forward, module, method)
    vars(module)[method_name] = functools.update_wrapper(call, method)


@torch.compiler.disable
def _call_as_forward(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if (call := interceptor_of(module)) is None:
        return method(*args, **kwargs)
    return call.model_state.call(call.boundary, args, kwargs, method)
