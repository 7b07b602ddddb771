"""A GPU that is not there, for the runtime to train on: its tensors are on `meta`, its clock is
the roofline, and its collectives move nothing.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fsdpc.compiler.capture.footprint import is_alias
from fsdpc.compiler.capture.regions import current_layer
from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.gpus.ops import as_on_a_gpu
from fsdpc.compiler.offline.gpus.roofline import Kernel, kernel_of, kernels_of
from fsdpc.compiler.offline.parallel.exchanges import Exchange, exchanges_of
from fsdpc.compiler.offline.values import WEIGHTS, UnknownValue, Values
from fsdpc.runtime import compat
from fsdpc.runtime.comm.platform import PLATFORMS, CudaPlatform, Platform
from fsdpc.runtime.comm.streams import CpuStreams, Event, Job
from fsdpc.runtime.comm.transport import CoalescedTransport, Scales
from fsdpc.runtime.compat.nested import tensors_in
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.profiling.trace import Site


class IdleTransport(CoalescedTransport):
    """Declares the buffers that NCCL's would need, and sends nothing."""

    def __init__(self, group: dist.ProcessGroup, values: Values) -> None:
        super().__init__(group)
        self.values = values

    def gather(self, shards: Sequence[Tensor], gathered: Sequence[Tensor]) -> Job:
        for weight in gathered:
            self.values.hide(weight, WEIGHTS)
        return lambda _: None

    def reduce(self, gradients: Sequence[Tensor], out: Tensor, scales: Scales) -> Job:
        return lambda _: None


class _Done:
    def wait(self) -> None: ...

    def synchronize(self) -> None: ...


class RooflineStreams(CpuStreams):
    """Time passes only by what kernels would take, and jobs are done at once."""

    is_modelled = True
    now = 0.0

    def submit(
        self, stream: str, job: Job, after: Sequence[Any] = (), on_link: bool = True
    ) -> Event:
        return _Done()

    def mark(self) -> float:
        return self.now

    def launch_clock(self) -> float:
        return 0.0


class OfflinePlatform(Platform):
    flops_per_byte = CudaPlatform.flops_per_byte
    reuses_buffers = False

    def __init__(self, seconds: Callable[[Kernel], float]) -> None:
        super().__init__(torch.device("meta"))
        self.seconds, self.streams, self.values = seconds, RooflineStreams(), Values()
        # Storages that ops have made, and that the profiler does not count as activations.
        self.temporaries = weakref.WeakValueDictionary[int | None, torch.UntypedStorage]()
        # The model's own collectives. The clock leaves them out, since it knows no links.
        self.exchanges: list[tuple[Site, Exchange]] = []
        self.launched: list[tuple[Site, Kernel]] = []
        self.coordinator: Coordinator[Iteration] | None = None

    def new_streams(self, alone: bool = False) -> RooflineStreams:
        return self.streams

    def transport(self, group: dist.ProcessGroup) -> IdleTransport:
        return IdleTransport(group, self.values)

    def each_of(self, starts: range) -> Iterator[int]:
        began, launched = self.streams.now, len(self.launched)
        yield from starts[:1]
        if starts:
            self.streams.now = began + (self.streams.now - began) * starts.stop / starts.step
            self.launched += self.launched[launched:] * (len(starts) - 1)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """In the block this process is the only rank, and a CPU mesh computes on this platform."""
        with contextlib.ExitStack() as stack:
            compat.start_fake_world()
            stack.callback(dist.destroy_process_group)
            stack.callback(PLATFORMS.update, dict(PLATFORMS))
            PLATFORMS["cpu"] = lambda _: self
            # Dynamo stops compiling a frame that it has too many graphs of.
            stack.callback(torch.compiler.reset)
            # A first step collects garbage several times, and need not search what is older.
            stack.callback(gc.unfreeze)
            gc.freeze()
            # Dynamo's warnings and ours are advice for a run that trains.
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
            yield

    @contextlib.contextmanager
    def computing(self, coordinator: Coordinator[Iteration]) -> Iterator[None]:
        self.coordinator = coordinator
        mode = compat.DeviceMode(functools.partial(self._run_op, coordinator))
        with as_on_a_gpu(), compat.compiling_on_meta(), compat.compiling_in_haste(), mode:
            yield

    def _run_op(self, coordinator: Coordinator[Iteration], op: Any, args: Any, kwargs: Any) -> Any:
        iteration = coordinator.iteration
        try:
            result = self.values.run(op, args, kwargs)
        except UnknownValue as cause:
            raise PlanError(
                f"{current_layer(coordinator)} takes a branch or a shape from the "
                f"values of {cause}, which a plan does not have. Give module:function, with a "
                "model whose shapes are fixed."
            ) from None
        profiler = iteration.meter.profiler if iteration else None
        made = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        is_view = op.is_view or op in compat.hidden_views
        if made and not is_view and profiler is not None and profiler.started is not None:
            self._record([kernel_of(op, args, result)], exchanges_of(op, args, result))
            self.temporaries.update((compat.storage_id(t), t.untyped_storage()) for t in made)
            for key in [key for key in self.temporaries if key in profiler.storages]:
                del self.temporaries[key]
            profiler.reach(profiler.live + sum(each.nbytes() for each in self.temporaries.values()))
        return result

    def _record(self, kernels: list[Kernel], exchanges: list[Exchange]) -> None:
        self.streams.now += sum(map(self.seconds, kernels))
        iteration = self.coordinator.iteration if self.coordinator else None
        if iteration and iteration.meter.profiler and iteration.meter.profiler.started is not None:
            self.launched += [(iteration.meter.profiler.site, each) for each in kernels]
            self.exchanges += [(iteration.meter.profiler.site, each) for each in exchanges]

    def kernels(self, half: GraphModule) -> Callable[..., Any]:
        """Stands in for Inductor's code of a region's forward or backward."""
        kernels = kernels_of(half)
        nodes = half.graph.nodes
        exchanges = [e for n in nodes for e in exchanges_of(n.target, n.args, n.meta.get("val"))]
        outline = functools.cache(functools.partial(self._outline, half))

        def run(*args: Any) -> Any:
            start, launched, exchanged = self.streams.now, len(self.launched), len(self.exchanges)
            outputs = outline(tuple(map(self.values.why_unknown, args)))(*args)
            self.streams.now = start
            del self.launched[launched:], self.exchanges[exchanged:]
            self._record(kernels, exchanges)
            return outputs

        return run

    def _outline(self, half: GraphModule, causes: tuple[str | None, ...]) -> Callable[..., Any]:
        """`half`, with a blank for each result that has no value. Meta kernels are slow."""

        def blank(shape: Any, stride: Any, dtype: torch.dtype, cause: str) -> Tensor:
            tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            return self.values.hide(tensor, cause)

        graph, copies = Graph(), dict[Node, Node]()
        unknown = dict(zip(half.graph.find_nodes(op="placeholder"), causes, strict=True))
        for node in half.graph.nodes:
            found = [cause for each in node.all_input_nodes if (cause := unknown.get(each))]
            cause, value = max(found, default=None), node.meta.get("val")
            unknown.setdefault(node, cause)
            source = node.all_input_nodes[0] if node.target is operator.getitem else node
            is_new = not is_alias(source) and node.target is not torch.ops.aten.copy_.default
            if cause and isinstance(value, Tensor) and is_new:
                layout = tuple(value.shape), value.stride(), value.dtype
                copies[node] = graph.call_function(blank, (*layout, cause))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.eliminate_dead_code()
        return GraphModule(half, graph).forward
