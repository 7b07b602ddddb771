"""Has Dynamo capture the model in graphs that are cut at the layer boundaries.

Each boundary starts a frame of its own, and like layers share that frame's code. The layer and
its weights are run-time inputs, so Dynamo traces one layer and its guards accept the others.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.fx import GraphModule

from fsdpc.compiler.capture.caches import with_cache_entry
from fsdpc.compiler.capture.collectors import with_collector
from fsdpc.compiler.capture.hub_kernels import with_own_code
from fsdpc.compiler.capture.masks import attention_with_aligned_mask
from fsdpc.compiler.capture.regions import Region, Regions
from fsdpc.runtime import compat
from fsdpc.runtime.calls.unit_call import UnitCall
from fsdpc.runtime.model.boundary import Body, Boundary

logger = logging.getLogger(__name__)

# A lone module below this share of a layer's size, such as a final norm, runs eagerly.
NEGLIGIBLE = 0.05
# A lone norm is not worth compiling, until its uncompiled temporaries would set the peak.
_LARGE_INPUT = 1 << 30
_FEWEST_CALLS = 3


def _enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_module(module, *args, **kwargs)


_call_module = compat.call_module


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps each backend and each result of one for good, so it must not own them."""
    reference: Any = weakref.WeakMethod(method)

    def fsdpc(*args: Any) -> Any:
        return reference()(*args)

    return fsdpc


class _OneGraph:
    """A graph that covers a whole unit call. Each run of it has the same side effects."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.hides_weights = False  # its first run left the script no reference to a weight

    def run(self, *args: Any) -> Any:
        iteration = self.region.coordinator.iteration
        call = iteration.calls.stack[-1] if iteration and iteration.calls.stack else None
        if not isinstance(call, UnitCall):
            return self.region.run(*args)
        call.is_one_graph = True
        if not self.hides_weights:
            call.on_close = functools.partial(setattr, self, "hides_weights")
        is_direct = self.hides_weights and call.iteration.meter.profiler is None
        return self.region.run(*args, call=call if is_direct else None)


class Capture:
    def __init__(self, regions: Regions, fullgraph: bool, dynamic: bool | None) -> None:
        self.regions, self.fullgraph, self.dynamic = regions, fullgraph, dynamic
        self.most_alike = 1
        self.told_of_break = False
        self.entries: list[types.CodeType] = []  # of the frames that boundaries start
        self.captured: list[Callable[..., Any]] = []  # what Dynamo's code calls
        kinds = {True: self._layer_backend, False: self._shell_backend, None: self._own_backend}
        self.backends = {kind: _weakly(backend) for kind, backend in kinds.items()}
        weakref.finalize(self, compat.forget_guards, [*self.backends.values()]).atexit = False

    def install(self, boundaries: Sequence[Boundary]) -> None:
        layers = [each for each in boundaries if each.unit.role == "layer"] or boundaries
        layer = max(each.unsharded_bytes for each in layers)
        bodies: dict[object, Body] = {}
        for boundary in boundaries:
            unit = boundary.unit
            # Dynamo gives up on a loop with a break in it, so it need not try the trunk.
            if unit.role == "trunk" or boundary.own_call is not None:
                continue
            small = boundary.unsharded_bytes < NEGLIGIBLE * layer
            if unit.role == "part" and small and len(unit.owners) == 1:
                if self.regions.room is None:
                    continue
                boundary.least_bytes = _LARGE_INPUT
            kind = (type(unit.module), tuple(weight.shape for weight in boundary.weights))
            if kind not in bodies:
                bodies[kind] = self._frame(
                    f"{kind[0].__name__}_{len(bodies)}", unit.role != "shell"
                )
            body = bodies[kind]
            if unit.role != "shell":
                body = with_collector(with_cache_entry(body, unit.owners), unit.owners)
            if self.regions.inductor is not None:
                body = with_own_code(body, unit.owners)
            boundary.compiled = body
        self.most_alike = max(Counter(type(each.unit.module) for each in boundaries).values())

    def _frame(self, name: str, whole: bool) -> Body:
        """Compiles a copy of `_enter` that has its own code object, because Dynamo keeps its cache,
        and its record of which sizes vary, per code object.
        """
        code = _enter.__code__.replace(co_name=name, co_qualname=name)
        function = types.FunctionType(code, globals(), name)
        self.entries.append(code)
        return torch.compile(
            function,
            backend=self.backends[whole],
            fullgraph=self.fullgraph and whole,
            dynamic=self.dynamic,
        )

    def fuse(self, function: Any) -> Callable[..., Any]:
        """Compiles one of the runtime's own functions, with a cache that is this model's alone."""
        own = types.FunctionType(function.__code__.replace(), function.__globals__)
        return torch.compile(own, backend=self.backends[None], dynamic=self.dynamic)

    def _lend(self, method: Callable[..., Any]) -> Callable[..., Any]:
        self.captured.append(method)
        return _weakly(method)

    def _own_backend(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        return self._lend(self.regions.region_for(graph, inputs).run)

    def _shell_backend(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        """The backend for modules above the layers. It leaves tiny or integer-only graphs eager:
        between two boundaries there is often just a slice, a sum or the shifting of labels.
        """
        calls = sum(node.op.startswith("call") for node in graph.graph.nodes)
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        numeric = any(isinstance(v, torch.Tensor) and v.is_floating_point() for v in values)
        if numeric and calls >= _FEWEST_CALLS:
            return self._own_backend(graph, inputs)
        return self._lend(graph.__call__)

    def _layer_backend(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        """The backend for layers and parts. It warns of the first graph break, because a break here
        comes from the model's own code and not from a boundary.
        """
        reason = getattr(graph, "compile_subgraph_reason", None)
        if reason and reason.graph_break and reason.user_stack and not self.told_of_break:
            self.told_of_break, frame = True, reason.user_stack[-1]
            if dist.get_rank() == 0:
                logger.warning(
                    f"fsdpc: a layer's graph breaks at {frame.filename}:{frame.lineno} "
                    f"({reason.reason.strip().splitlines()[0]}). Gathers are still prefetched, but "
                    "kernels do not fuse across the break. TORCH_LOGS=graph_breaks lists them all."
                )
        region = self.regions.region_for(graph, inputs)
        is_whole = reason and not reason.graph_break and compat.traced_code() in self.entries
        # A write by a Triton kernel of the script's moves no version.
        if is_whole and not (compat.has_triton_kernel(graph) and region.may_write_weights):
            return self._lend(_OneGraph(region).run)
        return self._lend(region.run)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        graphs = self.regions.graphs
        with self._settings(), self._aligning_masks():
            yield
        if self.regions.graphs != graphs and self.regions.inductor is not None:
            gc.collect()  # Inductor may leave its example inputs, unsharded weights too, in cycles

    def _aligning_masks(self) -> AbstractContextManager[None]:
        if self.regions.coordinator.peers.device.type != "cuda":
            return contextlib.nullcontext()
        attention = nn.functional.scaled_dot_product_attention
        return compat.tracing_instead(attention, attention_with_aligned_mask)

    def _settings(self) -> AbstractContextManager[None]:
        # A layer that computes with its own index is traced once per layer.
        limit = compat.dynamo_setting("recompile_limit")
        limit = max(limit, 8 * (self.most_alike + 1))
        return compat.dynamo_settings(
            recompile_limit=limit,
            accumulated_recompile_limit=max(
                limit, compat.dynamo_setting("accumulated_recompile_limit")
            ),
            # Layers share code, so a hook on one of them has to fail a guard.
            skip_nnmodule_hook_guards=False,
            # Otherwise a checkpointed layer that sets any attribute runs uncompiled.
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        )
