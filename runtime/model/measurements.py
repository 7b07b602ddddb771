"""Measures what a plan needs besides the trace: links, lasting memory and the optimizer's time."""

from __future__ import annotations

import gc
import statistics
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast

import torch
from torch import nn

from fsdpc.runtime import compat
from fsdpc.runtime.comm.agreement import OPEN
from fsdpc.runtime.comm.channel import each_field
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.execution.restarts import Store
from fsdpc.runtime.model.boundary import Boundary
from fsdpc.runtime.model.optimizers.footprint import footprint, movable_state
from fsdpc.runtime.model.optimizers.hosting import staging_bytes
from fsdpc.runtime.params.meshes import Link
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.rounded import is_worth_rounding
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.calibrate import LinkCosts, prepare_probes, typical_loads
from fsdpc.runtime.profiling.coding import CodingCosts, measure_coding
from fsdpc.runtime.profiling.recorder import Profiler
from fsdpc.runtime.profiling.trace import Baseline
from fsdpc.runtime.profiling.usage import Usage


class Sharded(Protocol):
    model: nn.Module
    params: ParamSet
    weights: list[Weight]
    boundaries: list[Boundary]
    coordinator: Coordinator[Iteration]


class Measurements:
    def __init__(self, own: Sharded) -> None:
        self.own, self.coordinator, self.peers = own, own.coordinator, own.coordinator.peers
        self.links: dict[Link, LinkCosts] | None = None  # the main link's first
        self.coding: CodingCosts | None = None  # of the option `gather_dtype`
        # The latest steps of each optimizer. The one that stepped last is last.
        self.steps = weakref.WeakKeyDictionary[object, deque[tuple[Any, Any]]]()
        self.usage = Usage(self.peers)

    def calibrate(self, code: torch.dtype | None, store: Store) -> bool:
        """Measures the links and the time to encode as `code`. False if some rank did not come."""
        weights = self.own.weights
        if self.links is None and weights:
            layers = [each.weights for each in self.own.boundaries] + [[w] for w in weights]
            offloading = {weight.comms.link for weight in weights if weight.group.offloads}
            loads = typical_loads(layers)
            probes = {link: prepare_probes(link, loads[link], link in offloading) for link in loads}
            subject = {"what": "measuring the link"}
            if (agreed := self.coordinator.agree(OPEN, subject, store.read())) is not None:
                store.adopt(agreed.detail)
                found = {link: probe(self.peers.channel) for link, probe in probes.items()}
                for number, (link, costs) in enumerate(found.items()):
                    # Plans of the last run apply only if they were made from the very same costs.
                    known = store.get("links", str(number))
                    if known and costs.is_like(LinkCosts(*known), loads[link]):
                        found[link] = LinkCosts(*known)
                    store.put("links", str(number), found[link])
                self.links = found
        if code is not None and self.coding is None:
            own = list(measure_coding(list(filter(is_worth_rounding, weights)), code))
            subject = {"what": "timing the codes"}
            if (agreed := self.coordinator.agree(OPEN, subject, own, each_field(max))) is None:
                return False
            self.coding = CodingCosts(*store.get("coding", "") or agreed.detail)
            store.put("coding", "", self.coding)
        return self.links is not None

    def baseline(self, profiler: Profiler | None = None) -> Baseline:
        """The memory that stays allocated between steps. `profiler` knows the call's own."""
        own, platform, other = self.own, self.peers.platform, 0
        shards = _model_bytes(own)
        state, step, existing = footprint(own.weights)
        if len(self.coordinator.models) > 1:
            gc.collect()  # a model that was dropped lingers in reference cycles
        for each in cast(list[Sharded], list(self.coordinator.models.values())):
            if each is not own:
                trainable = [weight for weight in each.weights if weight.trainable]
                other += _model_bytes(each) + sum(weight.shard_bytes for weight in trainable)
                other += footprint(trainable, assume_one=False)[0]
        gradients = sum(weight.gradient_bytes() for weight in own.weights)
        accounted = shards + existing + gradients + self._planned_bytes(profiler)
        other = max(other, platform.allocated_bytes() - accounted)
        usable = platform.usable_bytes(accounted + other)
        found = Baseline(usable, shards, state, step, other, platform.total_bytes())
        if not platform.is_accelerator:
            return found._replace(existing=existing)
        sizes = [size for each in movable_state(own.weights).values() for size in each.values()]
        return Baseline(*found[:6], platform.host_bytes, sum(sizes), staging_bytes(sizes), existing)

    def _planned_bytes(self, profiler: Profiler | None) -> int:
        """The live bytes that plans count by themselves: unsharded copies, what other calls hold
        at their loss or left unreduced, and this call's activations.
        """
        coordinator, params = self.coordinator, self.own.params
        running = [each for scope in coordinator.scopes for each in scope.iterations]
        copies = [copy for each in (*running, *coordinator.at_loss) for copy in each.held_copies()]
        # A pinned copy is counted only by a plan of the same model.
        is_planning = profiler is not None
        copies += [
            weight.copy
            for weight in coordinator.copies.held
            if weight.copy and (not weight.is_pinned or (is_planning and weight.model == params.id))
        ]
        storages = [copy.tensor.untyped_storage() for copy in copies]
        sizes = {compat.id_of_storage(each): each.nbytes() for each in storages}
        waiting = [each for each in coordinator.at_loss if each.params is not params]
        planned = max(sum(sizes.values()), sum(each.holding() for each in waiting))
        if (reduction := coordinator.gradients.in_flight) is not None:
            planned += sum(weight.reduced_bytes for weight in reduction.bucket)
        others = (w.gradient.local for w in coordinator.gradients.pending if w.model != params.id)
        planned += is_planning * sum(each.nbytes for each in others if each is not None)
        return planned + (profiler.live_besides(sizes) if profiler is not None else 0)

    def time_step(self, optimizer: object, start: Any) -> Sequence[tuple[Any, Any]]:
        """Records that `optimizer` has stepped since `start`. Returns its latest steps' marks."""
        spans = self.steps[optimizer] = self.steps.pop(optimizer, deque(maxlen=4))
        spans.append((start, self.peers.streams.mark()))
        if (tape := self.peers.streams.tape) is not None:
            tape.marked.append(("compute", "optimizer", type(optimizer).__name__, *spans[-1]))
        return spans

    def optimizer_seconds(self, only_last: bool = False) -> float:
        """The typical time of all the model's optimizers, or of the one that stepped last."""
        steps = list(self.steps.values())
        return sum(map(self._typical_seconds, steps[-1:] if only_last else steps))

    def _typical_seconds(self, spans: Iterable[tuple[Any, Any]]) -> float:
        return statistics.median_low(self.peers.streams.seconds(*span) for span in spans)


def _model_bytes(sharded: Sharded) -> int:
    buffers = sum(buffer.nbytes for buffer in sharded.model.buffers() if not buffer.is_sparse)
    return buffers + sum(weight.shard_bytes for weight in sharded.weights)
