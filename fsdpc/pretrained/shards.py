"""Moves rows between unsharded tensors and shards, knowing only a DTensor's mesh and placements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory.bits import as_bytes
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.tensors.pieces import Piece, Runs, index_of, pieces_of, runs_of

SLAB_BYTES = 16 << 20


def _local(tensor: Tensor) -> Tensor:
    return torch.atleast_1d((compat.local(tensor) if isinstance(tensor, DTensor) else tensor).data)


def _runs(tensor: Tensor, coordinate: Sequence[int] | None = None) -> list[Runs]:
    """A 0-dim tensor counts as one row."""
    shape = tensor.shape or (1,)
    if not isinstance(tensor, DTensor):
        return [[range(size)] for size in shape]
    return runs_of(shape, tensor.device_mesh, tensor.placements, coordinate)


def _within(runs: list[Runs], rows: range) -> Iterator[Piece]:
    """What a shard has of these rows, with the first of them as row 0 of the whole."""
    for whole, local in pieces_of(runs):
        start, stop = max(whole[0].start, rows.start), min(whole[0].stop, rows.stop)
        if start < stop:
            own = local[0][start - whole[0].start : stop - whole[0].start]
            yield Piece(
                (range(start - rows.start, stop - rows.start), *whole[1:]), (own, *local[1:])
            )


def all_rows(tensor: Tensor) -> range:
    return range(tensor.shape[0] if tensor.dim() else 1)


def own_rows(tensor: Tensor) -> Iterator[int]:
    return itertools.chain(*_runs(tensor)[0])


def own_slabs(tensor: Tensor) -> Iterator[range]:
    return (each for rows in _runs(tensor)[0] for each in slabs(tensor, rows))


def slabs(tensor: Tensor, rows: range) -> Iterator[range]:
    row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
    step = max(SLAB_BYTES // max(row_bytes, 1), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def materialise(tensor: Tensor, device: torch.device) -> None:
    """Gives a meta tensor memory. It stays the same object, for its ties and its optimizer."""
    if isinstance(tensor, DTensor):
        shard = torch.empty_like(compat.local(tensor), device=device)
        fresh: Tensor = compat.dtensor_like(shard, tensor).requires_grad_(tensor.requires_grad)
    else:
        fresh = torch.empty_like(tensor, device=device)
        if isinstance(tensor, nn.Parameter):
            fresh = nn.Parameter(fresh, tensor.requires_grad)
    vars(fresh).update(vars(tensor))
    compat.copy_gradient_hooks(tensor, fresh)
    torch.utils.swap_tensors(tensor, fresh)


def put(tensor: Tensor, values: Tensor, first_row: int = 0) -> None:
    """Copies this rank's part of `values`, which are whole rows, into `tensor`."""
    values = torch.atleast_1d(values)
    for piece in _within(_runs(tensor), range(first_row, first_row + len(values))):
        _local(tensor)[index_of(piece.local)].copy_(values[index_of(piece.whole)])
    torch.autograd.graph.increment_version(tensor)


def gather(model_state: ModelState, tensor: Tensor, rows: range | None = None) -> Tensor:
    """Whole rows on the first rank's host. The other ranks get a meta tensor."""
    coordinator, rank = model_state.coordinator, dist.get_rank()
    first = coordinator.peers.ranks[0]
    rows = all_rows(tensor) if rows is None else rows
    shape = (len(rows), *tensor.shape[1:])
    whole = torch.empty(shape, dtype=tensor.dtype, device="cpu" if rank == first else "meta")
    owners = _owners(model_state, tensor)
    for owner, piece in ((who, each) for who, runs in owners for each in _within(runs, rows)):
        if owner == first != rank:
            continue
        place = whole[index_of(piece.whole)]
        if owner == rank:
            part = _local(tensor)[index_of(piece.local)]
        else:
            part = torch.empty(place.shape, dtype=tensor.dtype, device=coordinator.peers.device)
        if owner != first:
            # Unlike send, broadcast takes GPU tensors on gloo too.
            part = part.to(coordinator.peers.device).contiguous()
            dist.broadcast(as_bytes(part), owner, coordinator.peers.group)
        if rank == first:
            place.copy_(part)
    return whole if tensor.dim() else whole[0]


def _owners(model_state: ModelState, tensor: Tensor) -> Iterator[tuple[int, list[Runs]]]:
    """One rank for each distinct shard. All ranks name the same."""
    peers = model_state.peers.ranks
    if not isinstance(tensor, DTensor):
        yield peers[0], _runs(tensor)
        return
    mesh = tensor.device_mesh
    ranks = mesh.mesh.flatten().tolist()
    if not set(ranks) <= set(peers):
        raise ValueError(
            f"A tensor of shape {list(tensor.shape)} lies on {mesh}, but its model is sharded over "
            f"only the ranks {peers}. Shard that tensor too, or use torch.distributed.checkpoint."
        )
    if len(ranks) < len(peers):
        # As beside tensor parallelism: several meshes hold all of it, and the first rank's sends.
        ranks = model_state.coordinator.share("saving a tensor of some ranks", ranks)
    is_cut = [compat.sharded_dim(each) is not None for each in tensor.placements]
    for owner, coordinate in zip(ranks, itertools.product(*map(range, mesh.shape)), strict=True):
        if all(cut or not index for cut, index in zip(is_cut, coordinate, strict=True)):
            yield owner, _runs(tensor, coordinate)
