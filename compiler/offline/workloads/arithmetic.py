"""Counts a model's own FLOPs: its products and attention, with nothing that is computed twice."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fsdpc.compiler.offline.gpus.ops import ATTENTION
from fsdpc.compiler.offline.gpus.roofline import kernel_of
from fsdpc.runtime import compat
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.profiling.trace import Site

StandIn = Callable[[GraphModule], Callable[..., Any]]


class Arithmetic:
    def __init__(self, coordinator: Coordinator[Iteration]) -> None:
        self.coordinator = coordinator
        self.flops: list[tuple[Site, float]] = []

    def of_ops(self) -> AbstractContextManager[Any]:
        """Counts those that run uncompiled."""

        def run(op: Any, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            if not op.is_view:
                self._add(_flops(op, args, result))
            return result

        return compat.DeviceMode(run)

    def of_graphs(self, stand_in: StandIn) -> StandIn:
        def counting(half: GraphModule) -> Callable[..., Any]:
            kernels, flops = stand_in(half), _flops_of_graph(half)

            def run(*args: Any) -> Any:
                count, outputs = len(self.flops), kernels(*args)
                del self.flops[count:]
                self._add(flops)
                return outputs

            return run

        return counting

    def _add(self, flops: float) -> None:
        iteration = self.coordinator.iteration or next(iter(self.coordinator.at_loss), None)
        # Autograd turns gradients off, and a checkpoint turns them on to recompute.
        is_again = compat.in_backward() and torch.is_grad_enabled()
        if flops and iteration and iteration.meter.profiler and not is_again:
            self.flops.append((iteration.meter.profiler.site, flops))


def _flops_of_graph(half: GraphModule) -> float:
    """In a backward, what does not depend on a gradient repeats the forward."""
    inputs = half.graph.find_nodes(op="placeholder")
    new: set[Node] = {node for node in inputs if node.name.startswith("tangents")} or set(inputs)
    total = 0.0
    for node in half.graph.nodes:
        if node.op == "call_function" and not new.isdisjoint(node.all_input_nodes):
            new.add(node)
            args = map_arg(node.args, lambda each: each.meta.get("val"))
            total += _flops(node.target, args, node.meta.get("val"))
    return total


def _flops(op: Any, args: Any, result: Any) -> float:
    """One of the five products of attention's backward makes the scores again."""
    kernel = kernel_of(op, args, result)
    return kernel.flops * 4 / 5 if kernel.is_attention and op is not ATTENTION else kernel.flops
