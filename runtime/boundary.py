"""Stands in for a module's call: whole weights on the way in, shards again on the way out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fsdpc.runtime import private
from fsdpc.runtime.layers import Cut
from fsdpc.runtime.nested import tensors_in
from fsdpc.runtime.run import Run
from fsdpc.runtime.visit import SavedTensors, Visit
from fsdpc.runtime.weight import Weight

if TYPE_CHECKING:
    from fsdpc.runtime.engine import Engine

Body = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class Boundary:
    def __init__(
        self, engine: Engine, cut: Cut, slots: Sequence[tuple[dict[str, Any], str, Weight]]
    ) -> None:
        self.engine, self.cut, self.slots = engine, cut, slots
        self.name = cut.name or type(cut.module).__name__
        self.weights = list(dict.fromkeys(weight for _, _, weight in slots))
        self.compiled: Body | None = None
        # What an earlier `module.compile()` installed still does the computing.
        self.own_call = private.intercept_calls(cut.module, functools.partial(_call, self))

    def visit(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine, module = self.engine, self.cut.module
        engine.refresh()
        visit = Visit(run, engine, self.name, self.weights)
        shards = [table[name] for table, name, _ in self.slots]
        for table, name, weight in self.slots:
            table[name] = private.pose_as_parameter(visit.wholes[weight])
        run.visits.append(visit)
        pushed = torch.is_grad_enabled() and SavedTensors.push(run, visit)
        try:
            if self.own_call is not None:
                output = self.own_call(*args, **kwargs)
            elif self.compiled is not None and engine.runs_compiled():
                output = self.compiled(module, args, kwargs)
            else:
                output = private.call_module(module, *args, **kwargs)
            visit.check_unchanged()
        finally:
            if pushed:
                private.pop_saved_tensor_hooks()
            run.visits.pop()
            for (table, name, _), shard in zip(self.slots, shards, strict=True):
                table[name] = shard
            visit.close()
        if (profiler := run.profiler) is not None:
            for tensor in tensors_in(output):
                profiler.watch(tensor)
        return output


@torch.compiler.disable
def _call(boundary: Boundary, /, *args: Any, **kwargs: Any) -> Any:
    engine = boundary.engine
    run: Run | None
    if private.in_backward():  # a checkpoint recomputes the module
        run = engine.backward_run()
        with engine.compiler.capturing() if not run.visits else contextlib.nullcontext():
            return boundary.visit(run, args, kwargs)
    run = engine.coordinator.run
    if run is None or run.scope is None or run.scope.is_backward:
        return engine.forward(boundary, args, kwargs)
    if any(visit.engine is engine for visit in run.visits):
        return boundary.visit(run, args, kwargs)
    # The model is called by a loss function, or by another sharded model.
    args, kwargs = engine.to_device((args, kwargs))
    with engine.compiler.capturing():
        return boundary.visit(run, args, kwargs)
