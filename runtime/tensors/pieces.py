"""Says which elements of a DTensor a rank holds. A strided shard may be several blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fsdpc.runtime import compat

Runs = list[range]  # indices along one dimension, in the order that the shard has them


class Piece(NamedTuple):
    """A block, by its indices in each dimension."""

    whole: tuple[range, ...]
    local: tuple[range, ...]


def index_of(block: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop) for each in block)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Returns chunk `index` of `count` of the indices in `runs`, split as by `torch.chunk`."""
    size = -(-sum(map(len, runs)) // count)
    start, stop, kept = size * index, size * (index + 1), []
    for run in runs:
        kept.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in kept if run]


def _cut(runs: Runs, cuts: Sequence[tuple[int, int, int]]) -> Runs:
    """Returns the indices that a rank keeps. Each cut is (split factor, ranks, its own index)."""
    if not cuts:
        return runs
    (factor, ranks, index), *later = cuts
    if factor > 1 and factor == math.prod(each[1] for each in later):
        # The later axes have cut first. DTensor's own account differs for some uneven lengths.
        return _chunk(_cut(runs, later), ranks, index)
    packed = (_chunk(runs, factor, each) for each in range(factor))
    return _cut([run for each in packed for run in _chunk(each, ranks, index)], later)


def runs_of(
    shape: Sequence[int],
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    coordinate: Sequence[int] | None = None,
) -> list[Runs]:
    """Returns the indices held at `coordinate` (default: this rank's), for each dimension."""
    coordinate = mesh.get_coordinate() if coordinate is None else coordinate
    if coordinate is None:
        return [[] for _ in shape]
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for placement, ranks, index in zip(placements, mesh.shape, coordinate, strict=True):
        if (dim := compat.sharded_dim(placement)) is not None:
            cuts[dim].append((compat.split_factor(placement), ranks, index))
    return [_cut([range(size)], each) for size, each in zip(shape, cuts, strict=True)]


def pieces_of(runs: Sequence[Runs]) -> list[Piece]:
    """Returns the non-empty blocks that make up a shard, given its runs in each dimension."""
    sides = []
    for each in runs:
        ends = itertools.accumulate(map(len, each))
        pairs = zip(each, ends, strict=True)
        sides.append([(run, range(end - len(run), end)) for run, end in pairs if run])
    return [
        Piece(tuple(run for run, _ in block), tuple(place for _, place in block))
        for block in itertools.product(*sides)
    ]


def part_of(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """A copy of this rank's part, with no collective."""
    runs = runs_of(whole.shape, mesh, placements)
    part = whole.new_empty([sum(map(len, each)) for each in runs])
    for piece in pieces_of(runs):
        part[index_of(piece.local)] = whole[index_of(piece.whole)]
    return part


def put_part(whole: Tensor, part: Tensor, like: DTensor) -> None:
    """Copies this rank's part of a tensor that is sharded as `like` is into its place."""
    for piece in pieces_of(runs_of(whole.shape, like.device_mesh, like.placements)):
        whole[index_of(piece.whole)] = part[index_of(piece.local)]
