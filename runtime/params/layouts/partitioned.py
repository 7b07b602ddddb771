"""A parameter that tensor or expert parallelism has made a DTensor already."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.params.layouts.plain import PlainLayout, width_of


def largest_part(param: DTensor) -> torch.Size:
    """The shape of the largest local part of `param`: the first rank's, if parts are uneven."""
    shape = list(param.shape)
    for placement, ranks in zip(param.placements, param.device_mesh.shape, strict=True):
        if (dim := compat.sharded_dim(placement)) is not None:
            runs = compat.split_factor(placement)
            shape[dim] = runs * -(-shape[dim] // (runs * ranks))
    return torch.Size(shape)


class PartitionedLayout(PlainLayout):
    """This rank's part is sharded as a plain tensor is. Modules see a DTensor on their own mesh."""

    is_plain = False

    def __init__(
        self,
        param: DTensor,
        dim: int,
        meshes: tuple[DeviceMesh, DeviceMesh],
        comm: Communicator,
        data_axes: Collection[int],
        expert_axes: Collection[int],
    ) -> None:
        """`meshes` are that of the shards, and the same joined with the parameter's own.

        The axes are of the parameter's mesh: those that `dp_mesh_dims` names, and those along
        which ranks have different losses.
        """
        super().__init__(compat.local(param).shape, dim, meshes[0], comm)
        self.own_mesh, self.own_placements = param.device_mesh, tuple(param.placements)
        self.param_shape, self.widest = param.shape, width_of(largest_part(param), dim, comm.size)
        self.data_axes, self.expert_axes = data_axes, expert_axes
        own = [
            (placement, self.own_mesh.size(axis))
            for axis, placement in enumerate(self.own_placements)
            if axis not in data_axes
        ]
        # The parameter's own mesh has cut first, though it comes last.
        before = math.prod(ranks for each, ranks in own if compat.sharded_dim(each) == dim)
        if before > 1 and self.placements[-1].is_shard():
            self.placements[-1] = compat.strided_shard(dim, before)
        self.mesh, self.placements = meshes[1], [*self.placements, *(each for each, _ in own)]
        self.examples: dict[torch.dtype, DTensor] = {}

    def present(self, unsharded: Tensor) -> Tensor:
        if (like := self.examples.get(unsharded.dtype)) is None:
            empty = torch.empty(self.shape, dtype=unsharded.dtype, device="meta")
            like = compat.make_dtensor(empty, self.own_mesh, self.own_placements, self.param_shape)
            self.examples[unsharded.dtype] = like
        return compat.dtensor_like(unsharded, like)

    def plain_gradient(self, gradient: Tensor) -> Tensor:
        """Returns the gradient's local tensor, redistributed first if its placements are wrong.

        For example, under sequence parallelism a replicated weight's gradient is a partial sum.
        """
        assert isinstance(gradient, DTensor)
        wanted = tuple(
            gradient.placements[axis] if axis in self.data_axes else placement
            for axis, placement in enumerate(self.own_placements)
        )
        if any(compat.sharded_dim(wanted[axis]) is not None for axis in self.data_axes):
            wanted = self.own_placements
        if wanted != gradient.placements:
            gradient = gradient.redistribute(placements=wanted)
        return compat.arrived(compat.local(gradient))

    def whole(self, presented: Tensor) -> Tensor:
        assert isinstance(presented, DTensor)
        sums: list[Placement] = [
            Partial() if axis in self.expert_axes else Replicate()
            for axis in range(self.own_mesh.ndim)
        ]
        return presented.full_tensor(grad_placements=sums)
