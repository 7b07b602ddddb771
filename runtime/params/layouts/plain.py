"""A dense tensor that no other parallelism has cut."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Communicator


def width_of(shape: torch.Size, dim: int, ranks: int) -> int:
    return -(-shape[dim] // ranks) * math.prod(shape[:dim] + shape[dim + 1 :]) if shape else 1


class PlainLayout:
    """A dense tensor, cut along `dim` as FSDP2 cuts it. Every rank has all of a 0-dim one."""

    is_plain, is_quantized = True, False

    def __init__(self, shape: torch.Size, dim: int, mesh: DeviceMesh, comm: Communicator) -> None:
        self.shape = self.param_shape = shape
        self.dim, self.mesh, self.ranks = dim, mesh, comm.size
        self.placements: list[Placement] = [Replicate()] * mesh.ndim
        if shape and mesh.size(-1) == comm.size:  # else the mesh only replicates
            self.placements[-1] = Shard(dim)
        length, rest = (shape[dim], shape[:dim] + shape[dim + 1 :]) if shape else (comm.size, ())
        chunk = -(-length // comm.size)
        self.width = self.widest = width_of(shape, dim, comm.size)
        self.start = min(chunk * comm.rank, length)
        # These two have the sharded dimension first.
        self.padded_shape = torch.Size((chunk * comm.size, *rest))
        self.own_shape = torch.Size((min(chunk, length - self.start), *rest) if shape else ())
        self.strides = torch.empty(shape, device="meta").stride()
        self.own_strides = torch.empty(self.own_shape, device="meta").stride()
        self.copies_gather = dim != 0
        self.copies_gradient = dim != 0 or length % comm.size != 0

    def cut(self, unsharded: Tensor) -> Tensor:
        if not self.shape:
            return unsharded
        return unsharded.narrow(self.dim, self.start, self.own_shape[0])

    def wrap(self, part: Tensor) -> DTensor:
        return compat.make_dtensor(part, self.mesh, self.placements, self.param_shape)

    def row(self, part: Tensor) -> Tensor:
        return compat.flat(part.detach().movedim(self.dim, 0) if self.dim else part)

    def rebuild(self, rows: Tensor) -> tuple[Tensor, Callable[[], object] | None]:
        if not self.dim:
            return compat.alias(rows, self.shape, self.strides, 0), None
        target = rows.new_empty(self.shape)
        source = rows.view(self.padded_shape)[: self.shape[self.dim]].movedim(0, self.dim)
        return target.data, lambda: target.copy_(source)

    def present(self, unsharded: Tensor) -> Tensor:
        return unsharded

    def plain_gradient(self, gradient: Tensor) -> Tensor:
        return gradient

    def whole(self, presented: Tensor) -> Tensor:
        return presented

    def gradient_rows(self, gradient: Tensor) -> Tensor:
        if not self.shape:
            return gradient.expand(self.ranks)
        return gradient.movedim(self.dim, 0) if self.dim else gradient

    def gradient_part(self, rows: Tensor, start: int) -> Tensor:
        part = compat.alias(rows, self.own_shape, self.own_strides, start)
        return part.movedim(0, self.dim).contiguous() if self.dim else part
