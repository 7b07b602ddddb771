"""Checks each parameter, and finds the dimension and the ranks that it is sharded over.

Note [Data ranks]
The ranks of a group's mesh have different data, and a gradient is the mean over them. A DTensor on
other ranks is tensor-parallel, and is sharded over the whole mesh. Experts lie across the mesh
itself, so they are sharded only over the ranks that hold the same ones. Tokens from all of the
mesh reach them, so their gradients are divided by its size all the same.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fsdpc.runtime import compat
from fsdpc.runtime.params.layouts.four_bit import four_bit_problem, is_four_bit
from fsdpc.runtime.params.layouts.hooked import has_hooks
from fsdpc.runtime.params.layouts.partitioned import largest_part
from fsdpc.runtime.tensors.unread import Unread

Table = list[list[int]]

_MOST_PADDING = 1.03
# A matrix keeps FSDP2's dimension, which needs no copy, unless it would waste this many elements.
_NOTICEABLE = 1 << 14
_EXPERT_AXIS = re.compile(r"(^|_)(ep|experts?|moe)(_|$)", re.IGNORECASE)
_TENSOR_AXIS = re.compile(r"(^|_)(tp|etp|sp|tensor|model)(_|$)", re.IGNORECASE)


@dataclass(frozen=True)
class DataMesh:
    """The data-parallel mesh. `shard` and `replicate` are axis names from any `dp_mesh_dims`."""

    mesh: DeviceMesh
    shard: tuple[str, ...] = ()
    replicate: tuple[str, ...] = ()

    @property
    def table(self) -> Table:
        only_replicates = self.replicate and not self.shard
        return self.mesh.mesh.reshape(-1, 1 if only_replicates else self.mesh.size(-1)).tolist()


@dataclass(frozen=True)
class Cut:
    """What the script has asked for one parameter. `settled` fills in the rest."""

    name: str
    dim: int | None = None
    over: DataMesh | None = None  # None once it is settled: there is no mesh of `table` yet
    table: tuple[tuple[int, ...], ...] = ()
    data_axes: tuple[int, ...] = ()  # of its own mesh
    expert_axes: tuple[int, ...] = ()


def asked_cut(name: str, param: Tensor, choose: Callable[[Any], Any] | None) -> Cut:
    if (problem := _problem(param)) is not None:
        raise ValueError(f"The parameter {name} {problem}.")
    placement, over = choose and choose(param), None
    if hasattr(placement, "mesh_info"):  # FSDP2's ShardPlacementResult
        placement, info = placement.placement, placement.mesh_info  # type: ignore[union-attr]
        dims = getattr(info, "dp_mesh_dims", None)
        over = DataMesh(info.mesh, *((dims.shard_names, dims.replicate_names) if dims else ()))
    if placement is None:
        return Cut(name, None, over)
    if type(placement) is Shard and -param.dim() <= placement.dim < max(param.dim(), 1):
        return Cut(name, placement.dim % max(param.dim(), 1), over)
    raise ValueError(
        f"The parameter {name} of shape {list(param.shape)} got {placement!r} from "
        "shard_placement_fn. Return None, Shard with one of its dimensions, or FSDP2's "
        "ShardPlacementResult."
    )


def _problem(param: Tensor) -> str | None:
    if isinstance(param, nn.UninitializedParameter):
        return "belongs to a lazy module. Run one forward first, to give it a shape"
    if isinstance(param, DTensor) and any(each.is_partial() for each in param.placements):
        return f"is a DTensor with the placements {param.placements}. Give it Shard or Replicate"
    if is_four_bit(param):
        return four_bit_problem(param)
    if has_hooks(param):
        return None
    values = compat.local(param) if type(param) is DTensor else param
    if type(values) not in (nn.Parameter, Tensor) and not isinstance(values, Unread):
        return (
            f"is a {type(values).__name__}, whose behaviour a shard would lose. "
            "Make it a plain nn.Parameter, or a buffer if it is frozen"
        )
    if values.layout != torch.strided or values.is_quantized:
        return "is not a dense tensor. Make it dense, or a buffer if it is frozen"
    return None


def choose_dim(shape: Sequence[int], ranks: int, barred: Sequence[int] = ()) -> int:
    """The first dimension, as in FSDP2, unless padding it would waste much and another not."""

    def padding(dim: int) -> float:
        return -(-shape[dim] // ranks) * ranks / shape[dim]

    dims = [dim for dim in range(len(shape)) if dim not in barred]
    if not dims or not math.prod(shape):
        return 0
    if len(shape) < 3 and (padding(dims[0]) - 1) * math.prod(shape) < _NOTICEABLE:
        return dims[0]
    first, best = dims[0], min(dims, key=lambda dim: max(padding(dim), _MOST_PADDING))
    return best if padding(best) == 1 or padding(best) * _MOST_PADDING < padding(first) else first


def settled(cut: Cut, param: Tensor, data: DataMesh) -> Cut:
    """Returns `cut` with its dimension and ranks filled in, or raises if a mesh does not fit.

    It has no side effects. See Note [Data ranks].
    """
    over: DataMesh | None = cut.over or data
    assert over is not None
    table, shape, barred = over.table, param.shape, []
    if not isinstance(param, DTensor):
        if ranks_of(over.mesh) != ranks_of(data.mesh):
            raise ValueError(
                f"The parameter {cut.name} was given the mesh {over.mesh}, with other ranks than "
                f"its group's, {data.mesh}. Only experts can be: make them a DTensor on the "
                "expert axis first."
            )
    else:
        cut = _with_axes(cut, param, over, data)
        if cut.expert_axes:
            steps = offsets(param.device_mesh, cut.expert_axes).flatten().tolist()
            holders = in_same_place(steps, range(dist.get_world_size()))
            needed = [kept for row in data.table if (kept := [r for r in row if r in holders])]
            if cut.over is None and not cut.data_axes:
                table, over = needed, None
            if len(set(map(len, needed))) > 1 or _flat(needed) != _flat(table):
                raise misfit(cut, param, over or data, f"Shard it over the ranks {_flat(needed)}")
        elif ranks_of(over.mesh) != ranks_of(data.mesh):
            raise misfit(cut, param, over, f"Give it its group's mesh, {data.mesh}")
        shape = largest_part(param)
        barred = [d for d in range(param.dim()) if not _can_cut_again(param, d, len(table[0]))]
    if has_hooks(param):
        cut = _in_even_rows(cut, param, len(table[0]))
    dim = choose_dim(shape, len(table[0]), barred) if cut.dim is None else cut.dim
    if dim in barred:
        raise ValueError(
            f"The parameter {cut.name} of shape {list(param.shape)} is cut along dimension {dim} "
            "already, packed or unevenly, and DTensor cannot describe a cut of that over "
            f"{len(table[0])} more ranks. Have shard_placement_fn return another dimension, or "
            "pad this one to a multiple of the tensor-parallel size."
        )
    return replace(cut, dim=dim, over=over, table=tuple(map(tuple, table)))


def _in_even_rows(cut: Cut, param: Tensor, ranks: int) -> Cut:
    """Returns a cut along dimension 0, or raises unless it is even, as gather hooks assume.

    The subclass's own `chunk` checks whatever else must divide, such as NF4's blocks.
    """
    try:
        if cut.dim or not param.dim() or len(param) % ranks:
            raise ValueError("it can only be cut evenly, along its first dimension")
        torch.chunk(param.detach(), ranks)
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise ValueError(
            f"The parameter {cut.name} is a {type(param).__name__} of shape {list(param.shape)}, "
            f"which cannot be sharded over {ranks} ranks: {error}. Use a number of ranks or a "
            "block size that divides it, or leave it a plain tensor."
        ) from error
    return replace(cut, dim=0)


def _can_cut_again(param: DTensor, dim: int, ranks: int) -> bool:
    """True if a DTensor can describe sharding `param` along `dim` over `ranks` more ranks.

    A strided shard takes each rank's rows of all parts together, and then cuts those evenly.
    """
    axes = zip(param.placements, param.device_mesh.shape, strict=True)
    own = [(each, size) for each, size in axes if compat.sharded_dim(each) == dim]
    if any(compat.split_factor(each) > 1 for each, _ in own):
        return False

    def chunks(length: int, count: int) -> list[int]:
        step = -(-length // count)
        return [len(range(length)[step * at : step * (at + 1)]) for at in range(count)]

    parts = chunks(param.shape[dim], math.prod(size for _, size in own))
    by_rank = zip(*(chunks(part, ranks) for part in parts), strict=True)
    return all(list(each) == chunks(sum(each), len(parts)) for each in by_rank)


def _with_axes(cut: Cut, param: DTensor, over: DataMesh, data: DataMesh) -> Cut:
    mesh, me = param.device_mesh, dist.get_rank()
    if mesh.get_coordinate() is None or mesh.device_type != data.mesh.device_type:
        raise misfit(cut, param, over, "Both must hold this rank, on one kind of device")
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    named = [axis for axis, name in enumerate(names) if name in (*over.shard, *over.replicate)]
    if any(not param.placements[axis].is_replicate() for axis in named):
        raise misfit(cut, param, over, "It must be Replicate() on the axes of dp_mesh_dims")
    others = ranks_of(data.mesh) - {me}
    across = [a for a in range(mesh.ndim) if a not in named and others & _line(mesh, a)]
    if not all(is_expert_axis(param, axis) for axis in across):
        raise misfit(
            cut,
            param,
            over,
            "They overlap, which only an axis of experts may: one that is named 'ep', and on "
            "which the parameter is sharded. Under tensor parallelism give the data-parallel "
            "slice as the mesh, as in mesh['dp']. A model that FSDP2 has sharded cannot be "
            "sharded again",
        )
    return replace(cut, data_axes=tuple(named), expert_axes=tuple(across))


def is_expert_axis(param: DTensor, axis: int) -> bool:
    """Guesses whether a mesh axis is expert-parallel, from its name and the parameter's sharding.

    Nothing else in a DTensor says whether the ranks along an axis have the same data.
    """
    names, dim = param.device_mesh.mesh_dim_names, compat.sharded_dim(param.placements[axis])
    name = names[axis] if names else ""
    is_stacked = param.dim() >= 3 and dim == 0 and not _TENSOR_AXIS.search(name)
    return dim is not None and bool(is_stacked or _EXPERT_AXIS.search(name))


def misfit(cut: Cut, param: DTensor, data: DataMesh, fix: str) -> ValueError:
    return ValueError(
        f"The parameter {cut.name} is a DTensor on {param.device_mesh}, which does not fit the "
        f"data-parallel mesh {data.mesh}. {fix}."
    )


def ranks_of(mesh: DeviceMesh) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _flat(table: Table) -> list[int]:
    return sorted(rank for row in table for rank in row)


def offsets(mesh: DeviceMesh, axes: Sequence[int]) -> Tensor:
    """Returns the ranks along `axes`, minus this rank. Every slice of a mesh has that pattern."""
    own = mesh.get_coordinate() or ()
    index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(own))
    return mesh.mesh[index] - dist.get_rank()


def _line(mesh: DeviceMesh, axis: int) -> set[int]:
    return set((offsets(mesh, [axis]) + dist.get_rank()).tolist())


def in_same_place(steps: Sequence[int], ranks: Sequence[int]) -> set[int]:
    """Splits `ranks` into like slices, and returns the rank at this rank's position in each.

    `steps` are the offsets from this rank to the members of its own slice.
    """
    taken, holders = set[int](), set[int]()
    for first in ranks:
        if first not in taken:
            holders.add(holder := first - min(steps))
            taken.update(holder + step for step in steps)
    return holders


def own_axes(cut: Cut, param: Tensor) -> list[int]:
    """Returns the axes of the parameter's own mesh that are not data-parallel."""
    count = param.device_mesh.ndim if isinstance(param, DTensor) else 0
    return [axis for axis in range(count) if axis not in cut.data_axes]


def joined_ranks(cut: Cut, param: Tensor) -> Tensor:
    """Returns all ranks that hold part of `param`: `cut.table`, with a dimension per own axis."""
    table = torch.tensor(cut.table, device="cpu")
    if not isinstance(param, DTensor):
        return table
    steps = offsets(param.device_mesh, own_axes(cut, param))
    return table.view(*table.shape, *[1] * steps.dim()) + steps
