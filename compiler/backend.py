"""What `torch.compile(model, backend="fsdpc")` does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fsdpc.compiler.capture import Capture
from fsdpc.compiler.options import Options, inductor_settings
from fsdpc.compiler.planning import StepCompiler
from fsdpc.runtime import layers, private, sharding, world
from fsdpc.runtime.engine import Engine, engine_for

_RIGHT_LINE = 'model = torch.compile(model, backend="fsdpc")'


def backend(graph: Any, inputs: Any, **_: Any) -> Any:
    """The entry point. `torch.compile` goes to `_take_over`, so Dynamo should never get here."""
    raise RuntimeError(f"fsdpc shards a model when torch.compile is called on it: {_RIGHT_LINE}")


class ShardedModule(private.CompiledModule):
    def make_forward(self, module: nn.Module) -> Callable[..., Any]:
        return functools.partial(_call_compiled, module, module)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As in DDP: a forward in this block keeps its gradients local, until one outside it."""
        engine = engine_for(self)
        assert engine is not None
        before, engine.sync = engine.sync, False
        try:
            yield
        finally:
            engine.sync = before


@torch.compiler.disable
def _call_compiled(
    module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Only this way in uses compiled kernels, as with any backend. `generate` does not."""
    engine = engine_for(module)
    assert engine is not None
    before, engine.compiling = engine.compiling, True
    try:
        return call(*args, **kwargs)
    finally:
        engine.compiling = before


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
    in_place = private.module_behind(target)
    model = in_place if in_place is not None else private.unwrap(target)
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
    sharding.check_shardable(model)
    cuts = layers.find_cuts(model, parsed.layers)
    mesh = parsed.mesh or world.default_mesh(any(param.is_cuda for param in model.parameters()))
    agreed = {
        "layers": [cut.name for cut in cuts if cut.role == "layer"],
        "memory_budget": parsed.memory_budget,
        "mp_policy": repr(parsed.mp_policy),
    }
    with torch.inference_mode(False):
        engine = Engine(model, cuts, mesh, parsed.mp_policy, agreed)
    capture = Capture(inductor if parsed.kernels == "inductor" else None, fullgraph, dynamic)
    if not disable:
        capture.install(engine.boundaries)
    engine.compiler = StepCompiler(engine, parsed, capture)
    if in_place is None:
        return ShardedModule(model)
    call = private.interceptor(model)
    # `Module.compile` puts this where our interceptor is, so it must lead to the engine too.
    return functools.partial(_call_in_place, *call.args, call)


def _call_in_place(boundary: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call_compiled(boundary.cut.module, call, *args, **kwargs)


private.register_backend("fsdpc", backend, _take_over)
