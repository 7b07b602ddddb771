"""Finds all ranks of a model, which follow one plan, and brings its groups together on them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Peers
from fsdpc.runtime.comm.memory.bits import as_bytes
from fsdpc.runtime.comm.startup.process_groups import spread_over_gpus
from fsdpc.runtime.comm.transport import CustomTransport
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.model.sharding.cuts import (
    Cut,
    in_same_place,
    is_expert_axis,
    joined_ranks,
    ranks_of,
)
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.layouts.partitioned import PartitionedLayout
from fsdpc.runtime.params.layouts.plain import PlainLayout
from fsdpc.runtime.params.weight import Weight

_CUSTOMISABLE = ("gather_comm", "reduce_comm")
# Keyed weakly by the default process group, so coordinators are dropped along with it.
COORDINATORS: weakref.WeakKeyDictionary[Any, dict[Any, Coordinator[Iteration]]]
COORDINATORS = weakref.WeakKeyDictionary()


def coordinator_for(ranks: list[int], device: torch.device) -> Coordinator[Iteration]:
    known = COORDINATORS.setdefault(dist.group.WORLD, {})
    if (*ranks, device) not in known:
        device = spread_over_gpus(ranks, device)
        known[*ranks, device] = Coordinator(Peers(ranks, device))
    return known[*ranks, device]


def all_ranks(group: Group, cuts: Mapping[Tensor, Cut], inner: Sequence[ModelState]) -> list[int]:
    """Returns all ranks that hold part of the model, or raises if its groups' meshes conflict."""
    groups = [group, *(each for other in inner for each in other.params.groups)]
    widest = max(groups, key=lambda each: each.mesh.size()).mesh
    data = ranks_of(widest)
    spans = [(cut.name, group, joined_ranks(cut, param)) for param, cut in cuts.items()]
    with compat.no_torch_function():
        weights = [weight for other in inner for weight in other.weights]
        meshes = {(w.group, id(w.param.device_mesh)): w for w in weights[::-1]}  # each one's first
        spans += [(w.name, w.group, w.param.device_mesh.mesh) for w in meshes.values()]
    ranks = set(data)
    for name, owner, span in spans:
        held = set(span.flatten().tolist())
        if not held >= data or owner.mesh.device_type != widest.device_type:
            raise ValueError(
                f"The parameter {name} is sharded over {owner.mesh}, but its model has a group on "
                f"{widest}. Give meshes of the same ranks. Only experts can have fewer."
            )
        ranks |= held
    return sorted(ranks)


def move(model_state: ModelState, coordinator: Coordinator[Iteration]) -> None:
    """Moves a sharded module to `coordinator`, when its enclosing model spans more ranks."""
    model_state.reshard()
    for group, weights in model_state.params.groups.items():
        for comms in group.meshes:
            before = {each: getattr(comms, each).transport for each in _CUSTOMISABLE}
            comms.connect(coordinator.peers, group.reshard_after_forward)
            for name, transport in before.items():
                if isinstance(transport, CustomTransport):
                    setattr(comms, name, replace(comms.comm, transport=transport))
        for weight in weights:
            del model_state.coordinator.weights[weight.id]
            coordinator.add_weight(weight)
            weight.comm = weight.comms.comm


def match_slices(weights: Sequence[Weight], peers: Peers) -> None:
    """Broadcasts the plain weights' shards from the first tensor-parallel slice to the others."""
    for weight in weights if not peers.alone else ():
        if type(weight.layout) is PlainLayout and weight.comms.divisor < len(peers.ranks):
            steps = [rank - dist.get_rank() for row in weight.comms.table for rank in row]
            comm = peers.comm_over([sorted(in_same_place(steps, peers.ranks))])
            if (shard := compat.local(weight.param).detach()).numel() and not shard.is_meta:
                sent = shard.to(peers.device).contiguous()
                dist.broadcast(as_bytes(sent), group=comm.transport.group, group_src=0)
                shard.copy_(sent)


def count_data_ranks(model_state: ModelState) -> None:
    """Makes separately sharded experts divide their gradients by the largest mesh's size.

    They get tokens from all ranks of that mesh.
    """
    if not model_state.params.is_partitioned:
        return
    widest = max(group.mesh.size() for group in model_state.params.groups)
    for weight in model_state.weights:
        if weight.comms.divisor < widest and (axes := _expert_axes(weight)):
            assert isinstance(weight.layout, PartitionedLayout)
            weight.layout.expert_axes, weight.comms.divisor = axes, widest


def _expert_axes(weight: Weight) -> list[int]:
    if not isinstance(layout := weight.layout, PartitionedLayout):
        return []
    example: Any = layout.present(torch.empty(layout.shape, device="meta"))
    return [axis for axis in range(layout.own_mesh.ndim) if is_expert_axis(example, axis)]
