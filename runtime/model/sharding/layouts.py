"""Builds each parameter's layout, and the meshes and communicators that it needs."""

from __future__ import annotations

import weakref

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Peers
from fsdpc.runtime.comm.startup.process_groups import device_group
from fsdpc.runtime.model.sharding.cuts import Cut, joined_ranks, own_axes
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.layouts.four_bit import FourBitLayout, is_four_bit
from fsdpc.runtime.params.layouts.hooked import HookedLayout, has_hooks
from fsdpc.runtime.params.layouts.partitioned import PartitionedLayout
from fsdpc.runtime.params.layouts.plain import PlainLayout
from fsdpc.runtime.params.layouts.protocol import ShardLayout
from fsdpc.runtime.params.meshes import MeshComms

# The meshes that gather hooks receive, keyed by their ranks. See Note [Gather hooks].
_HOOK_MESHES: weakref.WeakKeyDictionary[Peers, dict[tuple[int, ...], DeviceMesh]]
_HOOK_MESHES = weakref.WeakKeyDictionary()


class Layouts:
    """Builds one group's shard layouts.

    Parameters with the same ranks share a mesh, so that optimizers can batch them.
    """

    def __init__(self, group: Group, peers: Peers) -> None:
        self.group, self.peers = group, peers
        self.meshes: dict[object, tuple[DeviceMesh, DeviceMesh]] = {}

    def comms(self, cut: Cut) -> MeshComms:
        group, table = self.group, list(map(list, cut.table))
        if not any(each.table == table for each in group.meshes):
            comms = MeshComms(table, group.mesh.size())
            group.meshes.append(comms.connect(self.peers, group.reshard_after_forward))
        return next(each for each in group.meshes if each.table == table)

    def layout(self, cut: Cut, param: Tensor) -> ShardLayout:
        assert cut.dim is not None
        comm = self.comms(cut).comm
        if not isinstance(param, DTensor):
            assert cut.over is not None
            if is_four_bit(param):
                return FourBitLayout(param, cut.dim, cut.over.mesh, comm)
            if has_hooks(param):
                return HookedLayout(param, cut.over.mesh, comm, self._mesh_for_hooks(cut))
            return PlainLayout(param.shape, cut.dim, cut.over.mesh, comm)
        if (key := (cut.over, cut.table, param.device_mesh)) not in self.meshes:
            shards = cut.over.mesh if cut.over else self._mesh_of_table(cut)
            self.meshes[key] = shards, _joined(shards, cut, param)
        meshes = self.meshes[key]
        return PartitionedLayout(param, cut.dim, meshes, comm, cut.data_axes, cut.expert_axes)

    def _mesh_for_hooks(self, cut: Cut) -> DeviceMesh:
        row = next(each for each in cut.table if dist.get_rank() in each)
        known, device = _HOOK_MESHES.setdefault(self.peers, {}), self.peers.device
        if row not in known:
            group = device_group(row, device, everyone=False)
            known[row] = DeviceMesh.from_group(group, device.type)
        return known[row]

    def _mesh_of_table(self, cut: Cut) -> DeviceMesh:
        """Builds the mesh that experts are sharded over, when the script has not given one."""
        me, device = dist.get_rank(), self.peers.device
        row = next(list(each) for each in cut.table if me in each)
        lines = {"efsdp": row}
        if len(cut.table) > 1:
            lines = {"replicate": [each[row.index(me)] for each in cut.table]} | lines
        groups = [device_group(ranks, device, everyone=False) for ranks in lines.values()]
        ranks = list(map(list, cut.table)) if len(groups) > 1 else row
        return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=tuple(lines))


def _joined(shards: DeviceMesh, cut: Cut, param: DTensor) -> DeviceMesh:
    own, axes = param.device_mesh, own_axes(cut, param)
    if not axes:
        return shards
    names = _names(shards, "dp", range(shards.ndim)) + _names(own, "mp", axes)
    if shards.mesh_dim_names and own.mesh_dim_names and compat.have_one_root(shards, own):
        rest = own[names[shards.ndim :]] if cut.data_axes else own
        return compat.concatenate_meshes([shards, rest])
    groups = shards.get_all_groups() + [own.get_group(axis) for axis in axes]
    ranks = joined_ranks(cut, param)
    ranks = ranks.view(*shards.shape, *ranks.shape[2:])
    if len(set(names)) < len(names):
        names = tuple(f"{name}_{index}" for index, name in enumerate(names))
    return DeviceMesh.from_group(groups, own.device_type, ranks, mesh_dim_names=names)


def _names(mesh: DeviceMesh, stem: str, axes: range | list[int]) -> tuple[str, ...]:
    return tuple(mesh.mesh_dim_names[axis] if mesh.mesh_dim_names else stem for axis in axes)
