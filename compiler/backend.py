"""What `torch.compile(model, backend="fsdpc")` does."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fsdpc.compiler.capture.frames import Capture
from fsdpc.compiler.capture.regions import Regions
from fsdpc.compiler.inspect.dump import Dump
from fsdpc.compiler.options import Options, inductor_settings
from fsdpc.compiler.schedule.planning import StepCompiler
from fsdpc.compiler.schedule.spill import spill
from fsdpc.runtime import compat
from fsdpc.runtime.comm.platform import Platform
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.execution.activations import Room
from fsdpc.runtime.model import assembly
from fsdpc.runtime.model.interceptor import (
    Interceptor,
    boundary_of,
    interceptor_of,
    model_state_for,
    require_model_state,
)
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.model.units import find_units
from fsdpc.runtime.params.group import Group

_RIGHT_LINE = 'model = torch.compile(model, backend="fsdpc")'
_SURE_TO_FIT = 0.05  # of the device's memory


def backend(graph: Any, inputs: Any, **_: Any) -> Any:
    """The entry point. `torch.compile` goes to `_take_over`, so Dynamo should never get here."""
    raise RuntimeError(f"fsdpc shards a model when torch.compile is called on it: {_RIGHT_LINE}")


class ShardedModule(compat.CompiledModule):
    def make_forward(self, module: nn.Module) -> Callable[..., Any]:
        return functools.partial(_call_compiled, module, module)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedModule:
        return ShardedModule(copy.deepcopy(compat.unwrap(self), memo))


def _no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """As in DDP: a forward in this block keeps its gradients local, until one outside it."""
    return require_model_state(model, "no_sync").params.syncing(False)


def _set_requires_gradient_sync(model: nn.Module, requires: bool, *, recurse: bool = True) -> None:
    """As in FSDP2: gradients stay local until a backward for which this is True."""
    if requires not in (True, False):
        raise ValueError(f"requires_gradient_sync is {requires!r}. Give True or False.")
    for group in require_model_state(model, "set_requires_gradient_sync").params.groups:
        group.sync = group.all_reduce = bool(requires)


@torch.compiler.disable
def _call_compiled(
    module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Outside a checkpoint, only this way in uses compiled kernels, as with any backend.

    `generate` does not, though it comes this way after an in-place compile. Its sizes and its
    cache change from call to call, and each change would compile the layers again.
    """
    model_state = model_state_for(module)
    assert model_state is not None
    before, model_state.compiling = model_state.compiling, not model_state.generating
    try:
        return call(*args, **kwargs)
    finally:
        model_state.compiling = before


def _take_over(**settings: Any) -> Callable[[Any], Any]:
    return functools.partial(_compile, **settings)


def _compile(
    target: Any,
    *,
    fullgraph: bool,
    dynamic: bool | None,
    disable: bool,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    parsed, inductor = Options.parse(options), inductor_settings(mode)
    in_place = (
        target.boundary.unit.module
        if isinstance(target, Interceptor)
        else compat.module_behind(target)
    )
    model = (
        in_place
        if in_place is not None
        else target
        if boundary_of(target)
        else compat.unwrap(target)
    )
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"backend='fsdpc' was given {getattr(target, '__qualname__', target)!r}, but it needs "
            f"the nn.Module itself, to shard it. Write {_RIGHT_LINE}, and call that model from "
            "your uncompiled function."
        )
    if next(model.parameters(), None) is None:
        raise ValueError(
            f"{type(model).__name__} has no parameters to shard. "
            f"Compile the whole model: {_RIGHT_LINE}"
        )
    model_state = _shard(model, parsed, set(options or ()))
    kernels = inductor if parsed.kernels == "inductor" else None
    attach_compiler(model_state, parsed, not disable, kernels, fullgraph, dynamic)
    model_state.is_compiled = True
    for method in (_no_sync, _set_requires_gradient_sync):
        if not hasattr(model, name := method.__name__[1:]):
            vars(model)[name] = functools.partial(method, model)
    vars(model).setdefault("require_backward_grad_sync", True)
    if in_place is None:
        return ShardedModule(model)
    return functools.partial(_call_compiled, model, compat.interceptor(model))


def compile_in_place(model: nn.Module, options: Mapping[str, Any]) -> None:
    """As `model.compile`. A model that is compiled already must have these options."""
    model_state = model_state_for(model)
    if model_state is None or not model_state.is_compiled:
        model.compile(backend="fsdpc", options=dict(options))
        return
    has, wanted = cast(StepCompiler, model_state.compiler).options, Options.parse(options)
    for name in options:
        if getattr(has, name) != getattr(wanted, name):
            raise ValueError(
                f"options[{name!r}] is {options[name]!r}, but this {type(model).__name__} is "
                "compiled already, with another. Give the option to torch.compile."
            )
    compat.compile_calls(model, functools.partial(_call_compiled, model, compat.interceptor(model)))


def shared_options(model_state: ModelState) -> dict[str, Any]:
    """Those of a model's options that suit the other models of its job too."""
    options = cast(StepCompiler, model_state.compiler).options
    group = model_state.boundaries[-1].group
    return options.agreed | {"kernels": options.kernels, "mesh": group.mesh}


def attach_compiler(
    model_state: ModelState,
    options: Options,
    captures: bool = False,
    inductor: dict[str, Any] | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
) -> None:
    """Unless it `captures`, the model's steps are planned but its kernels stay eager."""
    regions = Regions(inductor, model_state.coordinator)
    dump = Dump(options.dump) if options.dump else None
    regions.allowance = _allowance(model_state.peers.platform, options)
    regions.dump = dump.graph if dump else None
    capture = Capture(regions, fullgraph, dynamic)
    if options.recompute and (options.memory_budget != "min" or options.host_budget):
        regions.room = functools.partial(_room, weakref.ref(model_state))
        regions.has_host = model_state.peers.platform.is_accelerator and options.host_budget != 0
    model_state.compiler = StepCompiler(model_state, options, capture, captures, dump)


def _room(model_state: Callable[[], Any]) -> Room:
    """A copy of the model shares its regions, and may outlive it."""
    found = model_state()
    return found.compiler.room() if found else Room(1 << 62, 0, 1)


def _allowance(platform: Platform, options: Options) -> Callable[[], int] | None:
    """A step with no plan has no measurements, so it keeps only what is sure to fit."""
    if not options.recompute:
        return None
    if options.memory_budget != "auto":
        return lambda: 0
    return lambda: int(_SURE_TO_FIT * platform.usable_bytes(0))


def _shard(model: nn.Module, options: Options, given: set[str]) -> ModelState:
    """Shards whatever `fully_shard` has not."""
    inner = assembly.inner_model_states(model)
    if any(model_state.is_compiled for model_state in inner):
        raise ValueError(
            f"This {type(model).__name__}, or a part of it, is already sharded by fsdpc's backend. "
            f"Compile a model once, and at its root: {_RIGHT_LINE}"
        )
    own = interceptor_of(model)
    for name in given & ({"layers", "mesh", "mp_policy", "offload_policy"} if own else {"layers"}):
        if inner:
            raise ValueError(
                f"options[{name!r}] would have no effect, because fully_shard has made this "
                "model's groups. Remove the option, and give the setting to fully_shard."
            )
    if own is not None:
        if own.model_state.model is not model:
            raise ValueError(
                f"{own.boundary.name!r} is a part of a sharded model. "
                f"Compile that model: {_RIGHT_LINE}"
            )
        own.model_state.coordinator.share({"what": "compiling a model", **options.agreed})
        own.model_state.scheduler.forget_plans()
        return own.model_state
    cuts = assembly.asked_cuts(assembly.not_yet_sharded(model))
    units = find_units(model, options.layers, [b.unit.module for e in inner for b in e.boundaries])
    meshes = [group.mesh for each in inner for group in each.params.groups]
    mesh = options.mesh or max(meshes, key=DeviceMesh.size, default=None)
    mesh = mesh or world.default_mesh(model)
    if not inner and spill(model, units, mesh, options):
        cuts = assembly.asked_cuts(assembly.not_yet_sharded(model))
        units = find_units(model, None, [unit.module for unit in units if unit.role == "layer"])
    agreed = {
        "layers": [unit.name for unit in units if unit.role == "layer"],
        **options.agreed,
    }
    group = Group(mesh, options.mp_policy, options.offload_policy)
    return assembly.shard(model, units, group, agreed, cuts)


compat.register_backend("fsdpc", backend, _take_over)
