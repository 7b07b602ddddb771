"""Runs a job's first step as training would, with the real sharding, capture and profiler."""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.utils import checkpoint

from fsdpc.compiler.capture.frames import Capture
from fsdpc.compiler.capture.regions import Regions
from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.gpus.ops import ATTENTION
from fsdpc.compiler.offline.gpus.roofline import Kernel
from fsdpc.compiler.offline.models import Example
from fsdpc.compiler.offline.parallel.cutting import cut
from fsdpc.compiler.offline.parallel.exchanges import Exchange
from fsdpc.compiler.offline.parallel.plans import Plans
from fsdpc.compiler.offline.platform import OfflinePlatform
from fsdpc.compiler.offline.repeats import Repeats
from fsdpc.compiler.offline.values import keep_constants
from fsdpc.compiler.offline.workloads.arithmetic import Arithmetic
from fsdpc.compiler.options import Options
from fsdpc.compiler.schedule.planning import StepCompiler
from fsdpc.compiler.schedule.spill import spilled_count
from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.compat.nested import map_tensors, tensors_in
from fsdpc.runtime.execution.activations import Room
from fsdpc.runtime.loss.lazy import dense
from fsdpc.runtime.model import assembly
from fsdpc.runtime.model.sharding.cuts import choose_dim
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.model.units import find_units
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.layouts.plain import PlainLayout
from fsdpc.runtime.params.meshes import MeshComms
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.calibrate import LinkCosts
from fsdpc.runtime.profiling.trace import Site, Trace

# These of Inductor's passes run kernels, or choose them by the device.
_INDUCTOR = {"pattern_matcher": False, "joint_graph_constant_folding": False}
_NO_COSTS = LinkCosts(0, 0, 0, 0)


@dataclass(frozen=True)
class Rehearsal:
    model_state: ModelState  # on one rank; the trace is the same for any number that shard it
    trace: Trace
    tokens: int  # in one microbatch
    flops: float  # the model's own, in one microbatch
    note: str
    plans: Plans
    split: Mapping[str, bool]  # the weights that are cut, and whether they stack experts
    exchanges: list[tuple[Site, Exchange]]
    kernels: list[tuple[Site, Kernel]]

    @property
    def layers(self) -> list[str]:
        return [each.unit.name for each in self.model_state.boundaries if each.unit.role == "layer"]

    @property
    def chunks_loss(self) -> bool:
        return self.model_state.heads.gained()

    def spilled(self, ranks: int, limit: int, host: int) -> set[int]:
        """The ids of the weights that training would put on the host, for want of room."""
        model, boundaries = self.model_state.model, self.model_state.boundaries
        layers = [b for b in boundaries if b.unit.role == "layer" and b.unit.module is not model]
        with compat.no_torch_function():
            count = spilled_count(model, [b.unit.module for b in layers], ranks, limit, host)
        return {weight.id for each in layers[len(layers) - count :] for weight in each.weights}

    def weights_among(
        self, dense: int, experts: int, replicas: int, pads: bool, offloaded: Container[int]
    ) -> list[Weight]:
        """As the first rank would hold them, where so many ranks share each kind of weight.

        With `pads`, each is cut along its first dimension, as FSDP2 does unless it is told.
        `offloaded` has the ids of those whose shards are on the host.
        """
        (own,) = self.model_state.params.groups

        def comm(size: int) -> Communicator:
            wider = copy.copy(own.meshes[0].comm)
            wider.size = size
            return wider

        meshes = []
        for ranks in (dense, experts):
            meshes.append(comms := MeshComms([], 1, replica_comm=comm(replicas)))
            comms.comm = comms.gather_comm = comms.reduce_comm = comm(ranks)
        policies = OffloadPolicy(), CPUOffloadPolicy()
        groups = [replace(own, meshes=meshes, offload_policy=each) for each in policies]
        weights = []
        with compat.no_torch_function():
            for old in self.model_state.weights:
                group, comms = groups[old.id in offloaded], meshes[self.split.get(old.name, False)]
                dim = 0 if pads else choose_dim(old.shape, comms.comm.size)
                layout = PlainLayout(old.shape, dim, own.mesh, comms.comm)
                weights.append(weight := Weight(layout, [], group, comms))
                weight.id, weight.name, weight.layer = old.id, old.name, old.layer
                weight.bind(old.param)
        return weights

    def trace_with(self, seconds: Callable[[Exchange], float]) -> Trace:
        """A real trace's times include the model's own collectives too."""
        added = defaultdict[tuple[str, str], float](float)
        for site, exchange in self.exchanges:
            added[site.kind, site.label] += seconds(exchange)
        sites, calls = [], Counter((site.kind, site.label) for site in self.trace.sites)
        for site in self.trace.sites:
            if more := added[site.kind, site.label] / calls[site.kind, site.label]:
                # No level repeats a collective.
                part = site.seconds / (site.seconds + more)
                levels = site.levels._replace(shares=[each * part for each in site.levels.shares])
                site = replace(site, seconds=site.seconds + more, levels=levels)
            sites.append(site)
        return replace(self.trace, sites=sites)


class _KeepTrace(StepCompiler):
    """Takes the trace where training would plan from it."""

    trace: Trace

    def plan(self, trace: Trace, *_: Any, **__: Any) -> Any:
        self.trace = trace
        return SimpleNamespace(fits=lambda: True)  # the forecast's own planner decides on tiles


def rehearse(
    example: Example,
    layers: list[str] | None,
    platform: OfflinePlatform,
    policy: MixedPrecisionPolicy,
    checkpointing: str | None,
    compiled_loss: bool,
    chunked_loss: bool = True,
    tensor_parallel: int = 1,
    expert_parallel: int = 1,
    compiled_layers: bool = True,
    *,
    skips: bool = False,
    trains: bool = True,
    tiled: bool = False,
) -> Rehearsal:
    """A policy of `checkpointing`, even "none", stands in place of all that fsdpc would do about
    activations. The kernels are then those that FSDP2 would run too. With `skips`, it may raise
    `Unlike`. Without `trains`, the step is a forward under `no_grad`.
    """
    options = Options(recompute=checkpointing is None)
    model, plans = example.model, Plans.of(example.model)
    split = cut(model, plans, tensor_parallel, expert_parallel)
    try:
        with warnings.catch_warnings():  # a model may list classes that only its relatives have
            warnings.filterwarnings("ignore", "fsdpc skipped .*_no_split_modules")
            units = find_units(model, layers)
    except ValueError as error:
        text = str(error).replace("options={'layers': ...}", "--layers")
        raise PlanError(text.replace("options['layers']", "--layers")) from None
    for unit in units:
        if unit.role == "layer" and checkpointing in ("selective", "full"):
            _checkpoint(unit.module, checkpointing == "selective")
    with platform.installed():
        group = Group(world.default_mesh(model), policy, OffloadPolicy())
        cuts = assembly.asked_cuts(assembly.not_yet_sharded(model))
        model_state = assembly.shard(model, units, group, {}, cuts)
        regions = Regions(_INDUCTOR, model_state.coordinator)
        arithmetic = Arithmetic(model_state.coordinator)
        regions.stand_in = arithmetic.of_graphs(platform.kernels)
        if not options.recompute:
            regions.allowance = None
        else:
            regions.room, regions.has_host = lambda: Room(0 if tiled else 1 << 62, 0, 1), True
        capture = Capture(regions, fullgraph=False, dynamic=False)
        compiler = model_state.compiler = _KeepTrace(model_state, options, capture, True, None)
        model_state.compiling, model_state.measurements.links = (
            True,
            {group.meshes[0].link: _NO_COSTS},
        )
        heads = model_state.heads  # training chunks no head that is a DTensor
        heads.candidates = [w for w in heads.candidates if chunked_loss and w.name not in split]
        for boundary in model_state.boundaries:
            if not (compiled_loss if boundary.unit.role == "shell" else compiled_layers):
                boundary.compiled = None
        keep_constants(model_state.boundaries)
        repeats = Repeats(model_state.boundaries if skips else (), regions)
        with (
            platform.computing(model_state.coordinator),
            arithmetic.of_ops(),
            torch.set_grad_enabled(trains),
        ):
            _step(example)
    trace, completed = repeats.complete(compiler.trace)
    exchanges = [each for each in completed(platform.exchanges) if each[0].label]  # of its sites
    kernels = [each for each in completed(platform.launched) if each[0].label]
    about = example.tokens, sum(flops for _, flops in completed(arithmetic.flops)), example.note
    return Rehearsal(model_state, trace, *about, plans, split, exchanges, kernels)


def _step(example: Example) -> None:
    def with_values(given: Tensor) -> Tensor:
        return torch.ones_like(given, requires_grad=given.requires_grad) if given.is_meta else given

    args, kwargs = map_tensors((example.args, example.kwargs), with_values)
    if not torch.is_grad_enabled():
        example.model(*args, **kwargs)
        return
    roots = _roots(example.model, example.model(*args, **kwargs))
    # A script is taken to drop the model's output before it calls backward.
    edges, gradients = list(map(get_gradient_edge, roots)), list(map(torch.empty_like, roots))
    del roots
    torch.autograd.backward(edges, gradients)


def _roots(model: nn.Module, output: Any) -> list[Tensor]:
    """Where backward starts: at the loss or, if the model gives none, at every output."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    # The script's loss is unknown, and may need all of the logits.
    roots = [dense(t) for t in tensors_in(output if loss is None else loss) if t.requires_grad]
    if not roots:
        raise PlanError(
            f"No output of {type(model).__name__} needs a gradient, so there is no training "
            "step to plan. Return a loss that depends on a trainable parameter."
        )
    return [tensor for tensor in roots if not tensor.ndim][:1] or roots


def _checkpoint(layer: nn.Module, selective: bool) -> None:
    forward = type(layer).forward
    options: dict[str, Any] = {"context_fn": _selective} if selective else {}

    @functools.wraps(forward)
    def checkpointed(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint.checkpoint(forward, self, *args, use_reentrant=False, **options, **kwargs)

    layer.forward = checkpointed.__get__(layer)


def _selective() -> Any:
    """Keeps attention and every other matrix product, as torchtitan does."""
    linear = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, *compat.grouped_products())
    turns = [itertools.cycle((True, False)) for _ in ("forward", "recomputation")]

    def keeps(context: Any, op: Any, *_: Any, **__: Any) -> bool:
        return op is ATTENTION or (op in linear and next(turns[context.is_recompute]))

    return checkpoint.create_selective_checkpoint_contexts(keeps)
