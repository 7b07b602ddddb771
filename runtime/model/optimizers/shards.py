"""What the optimizers that fsdpc steps itself have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.model.parameter import successor
from fsdpc.runtime.params.layouts.partitioned import PartitionedLayout
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import weight_of
from fsdpc.runtime.tensors.pieces import part_of

State = dict[str, Any]
Place = tuple[int, int]  # the index of a parameter's group, and its index there
# For each dimension of a tensor of the state, the weight's that it runs along, if any.
Dims = Sequence[int | None]


class Entry:
    """A sharded parameter in an optimizer. Use it with `__torch_function__` off.

    `shape` is all of it. Tensor or expert parallelism may have cut that to `weight.shape`, along
    `own_axes` of its mesh. `weight.comm` shards the result along `dim`, on the mesh's `axis`.
    """

    def __init__(self, optimizer: Optimizer, weight: Weight, place: Place) -> None:
        self.optimizer, self.place, param = optimizer, place, weight.param
        cuts = [compat.sharded_dim(each) for each in param.placements]
        self._locate(weight, optimizer.param_groups[place[0]], cuts, compat.local(param).detach())

    def _locate(
        self, weight: Weight, settings: State, cuts: list[int | None], shard: Tensor
    ) -> None:
        """Sets all that `footprint` reads. `cuts` has the dimension that each mesh axis shards."""
        self.weight, self.settings, self.cuts, self.shard = weight, settings, cuts, shard
        layout = weight.layout
        self.shape, self.mesh = layout.param_shape, weight.param.device_mesh
        self.dims, self.axis = range(len(self.shape)), self.mesh.ndim - 1
        if isinstance(layout, PartitionedLayout):
            self.axis -= layout.own_mesh.ndim - len(layout.data_axes)
        self.dim = (self.cuts[self.axis] or 0) if self.shape else None
        self.own_axes = [axis for axis in self.axes(*self.dims) if axis > self.axis]

    @property
    def state(self) -> State:
        return self.optimizer.state[self.weight.param]

    @property
    def grad(self) -> Tensor:
        return compat.local(self.conformed(self.weight.param.grad, self.dims)).detach()

    @property
    def chunk(self) -> int:
        """The length of a full shard along `dim`."""
        return 1 if self.dim is None else -(-self.weight.shape[self.dim] // self.weight.comm.size)

    def span(self, rank: int | None = None) -> tuple[int, int]:
        """Where a rank's shard starts along `dim`, and its length."""
        assert self.dim is not None
        length = self.weight.shape[self.dim]
        start = min(self.chunk * (self.weight.comm.rank if rank is None else rank), length)
        return start, min(self.chunk, length - start)

    def axes(self, *dims: int) -> list[int]:
        """Returns the mesh axes that shard any of the weight's dimensions `dims`."""
        return [axis for axis, dim in enumerate(self.cuts) if dim in dims]

    def placements(self, dims: Dims) -> tuple[Placement, ...]:
        def moved(placement: Placement, dim: int | None) -> Placement:
            if dim is None or dim not in dims:
                return Replicate()
            factor, new = compat.split_factor(placement), dims.index(dim)
            return Shard(new) if factor == 1 else compat.strided_shard(new, factor)

        return tuple(map(moved, self.weight.param.placements, self.cuts))

    def wrap(self, part: Tensor, dims: Dims) -> DTensor:
        shape = [n if d is None else self.shape[d] for n, d in zip(part.shape, dims, strict=True)]
        return compat.make_dtensor(part, self.mesh, self.placements(dims), torch.Size(shape))

    def conformed(self, value: Any, dims: Dims) -> DTensor:
        """Returns `value` as a DTensor that is sharded along the same dimensions as the weight."""
        return self.placed(value, self.placements(dims))

    def placed(self, value: Any, placements: tuple[Placement, ...]) -> DTensor:
        """Returns `value` as a DTensor with `placements` on this weight's mesh.

        `value` may be a whole tensor from a one-process run, or a DTensor on an earlier mesh.
        """
        if isinstance(value, DTensor):
            mesh = value.device_mesh
            if mesh is self.mesh or mesh.mesh.tolist() == self.mesh.mesh.tolist():
                fits = tuple(value.placements) == placements
                return value if fits else DTensor.redistribute(value, placements=placements)
            if (cut := as_weight_is(value, self.weight)) is not None:
                return self.placed(cut, placements)
            value = DTensor.full_tensor(value)
        part = part_of(value, self.mesh, placements).to(self.shard.device)
        return compat.make_dtensor(part, self.mesh, placements, value.shape)


def as_weight_is(value: Any, weight: Weight) -> DTensor | None:
    """Shards a tensor that is laid out as the weight was before sharding, with no collective."""
    layout = weight.layout
    if not isinstance(value, Tensor) or value.shape != layout.param_shape:
        return None
    if isinstance(layout, PartitionedLayout) and isinstance(value, DTensor):
        if (value.device_mesh, value.placements) != (layout.own_mesh, layout.own_placements):
            return None
        value = compat.local(value)
    elif type(value) is not Tensor or value.shape != weight.shape:
        return None
    device, dense = compat.local(weight.param).device, torch.contiguous_format
    return layout.wrap(layout.cut(value).to(device, copy=True, memory_format=dense))


class Algorithm(Protocol):
    """An optimizer's update, written for shards. It keeps that optimizer's names for its state."""

    def new_state(self, entry: Entry) -> State:
        """Returns the state as it is before the first step."""

    def conform(self, entry: Entry, state: State) -> None:
        """Shards a state that was loaded, or made before the model was sharded."""

    def saved(self, entry: Entry, state: State) -> State:
        """The state as a state dict lists it."""

    def step(self, entries: Sequence[Entry]) -> None:
        """Updates `entries`, which have gradients and state, share a mesh, and are not complex."""

    def footprint(self, entries: Sequence[Entry]) -> tuple[int, int]:
        """Bytes of their state on the device, and of the step's temporaries."""


def places_of(optimizer: Optimizer) -> dict[Weight, Place]:
    return {
        weight: (number, index)
        for number, group in enumerate(optimizer.param_groups)
        for index, param in enumerate(group["params"])
        if (weight := weight_of(successor(param))) is not None
    }


def entries_of(optimizer: Optimizer) -> list[Entry]:
    with compat.no_torch_function():
        return [Entry(optimizer, *each) for each in places_of(optimizer).items()]


def by_mesh(entries: Iterable[Entry]) -> list[list[Entry]]:
    parts: dict[object, list[Entry]] = {}
    for entry in entries:
        parts.setdefault((entry.mesh, entry.axis, entry.weight.comm.size), []).append(entry)
    return list(parts.values())


def sum_over_ranks(terms: Sequence[tuple[Tensor, Sequence[int]]], entry: Entry) -> None:
    """All-reduces each term in place over its mesh axes, with one collective per axis.

    It uses the mesh's groups, as `clip_grad_norm_` does: fsdpc's own belong to its streams.
    """
    for axis in (each for each in range(entry.mesh.ndim) if entry.mesh.size(each) > 1):
        if not (due := [term for term, axes in terms if axis in axes]):
            continue
        flat = torch.cat([term.reshape(-1).to(entry.weight.comm.device) for term in due])
        with entry.weight.comm.waiting_for("the sums of optimizer.step()"):
            dist.all_reduce(flat, group=entry.mesh.get_group(axis))
        for term, total in zip(due, flat.split([term.numel() for term in due]), strict=True):
            term.copy_(total.view(term.shape))


def hollow_twin(optimizer: Optimizer) -> Any:
    """Returns a shallow copy of `optimizer`, made without calling its constructor."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    return twin
