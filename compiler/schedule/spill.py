"""Puts the last layers' shards on the host, where all shards and gradients would not fit a device.

No step could run without that, so it is decided from sizes alone, before there is a trace. Such a
layer is a group with a `CPUOffloadPolicy`, whose copies the passes then plan like any other's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor

from fsdpc.compiler.options import Options
from fsdpc.runtime.comm.channel import each_field
from fsdpc.runtime.comm.memory import headroom
from fsdpc.runtime.comm.platform import PLATFORMS, Platform
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.model import assembly
from fsdpc.runtime.model.sharding.ranks import coordinator_for
from fsdpc.runtime.model.units import Unit
from fsdpc.runtime.params.group import Group

# Shares of the budget: shards and gradients that leave no room for a step, and what then stays.
_TOO_MUCH, _STAYS = 0.9, 0.4
_ON_HOST = 4  # times its own bytes that a shard takes if it trains, with AdamW's state


def host_bytes(shard_bytes: int, trains: bool) -> int:
    return shard_bytes * (_ON_HOST if trains else 1)


def spill(model: nn.Module, units: Sequence[Unit], mesh: DeviceMesh, options: Options) -> bool:
    """If some layers must go to the host, it shards every layer as a group of its own."""
    layers = [unit for unit in units if unit.role == "layer" and unit.module is not model]
    if not (count := _count(model, [unit.module for unit in layers], mesh, options)):
        return False
    policy = replace(options.mp_policy, output_dtype=None)
    for at, unit in enumerate(layers, start=count - len(layers)):
        offload = CPUOffloadPolicy() if at >= 0 else options.offload_policy
        group = Group(mesh, policy, offload, by_hand=True, is_spilled=at >= 0)
        cuts = assembly.asked_cuts(assembly.not_yet_sharded(unit.module))
        assembly.shard(unit.module, [replace(unit, name="")], group, options.agreed, cuts)
    return True


def _count(model: nn.Module, layers: list[nn.Module], mesh: DeviceMesh, options: Options) -> int:
    is_accelerator = PLATFORMS.get(mesh.device_type, Platform) is not Platform
    if not is_accelerator or any(isinstance(each, DTensor) for each in model.parameters()):
        return 0
    world.check_backends()
    ranks, device = sorted(mesh.mesh.flatten().tolist()), world.device_for(mesh.device_type)
    coordinator = coordinator_for(ranks, device)
    platform = coordinator.peers.platform
    sizes = [platform.total_bytes(), platform.host_bytes]
    subject = {"what": "sharding a model", **options.agreed}
    total, host = coordinator.share(subject, sizes, each_field(min))
    is_offloaded = isinstance(options.offload_policy, CPUOffloadPolicy)
    if is_offloaded or options.memory_budget == "min" or options.host_budget == 0:
        return 0
    budget = options.budget_on(total)
    limit = budget if isinstance(budget, int) else headroom.usable_of_total(total)
    return spilled_count(model, layers, mesh.size(-1), limit, options.host_budget or host)


def spilled_count(
    model: nn.Module, layers: Sequence[nn.Module], ranks: int, limit: int, host: int
) -> int:
    """How many of the last layers go to the host. `limit` and `host` are one rank's bytes."""

    def on_device(module: nn.Module) -> int:
        return sum(p.nbytes * (1 + p.requires_grad) for p in module.parameters()) // ranks

    working = 2 * max((sum(p.nbytes for p in each.parameters()) for each in layers), default=0)
    if (left := on_device(model)) + working <= _TOO_MUCH * limit or working > _STAYS * limit:
        return 0
    inside = {id(param) for layer in layers for param in layer.parameters()}
    uses = (id(param) for _, param in model.named_parameters(remove_duplicate=False))
    if sum(each in inside for each in uses) > len(inside):  # two groups cannot share a weight
        return 0
    count = 0
    for layer in reversed(layers):
        host -= sum(host_bytes(p.nbytes, p.requires_grad) for p in layer.parameters()) // ranks
        if left <= _STAYS * limit or host < 0:
            break
        count, left = count + 1, left - on_device(layer)
    return count
