"""torch's Muon on shards. The momentum stays sharded, and each matrix is orthogonalised once.

Matrices are dealt out to the ranks by their cost. In each round one all-to-all brings every rank
its next matrices, and another takes the results back. They travel in bfloat16, which is what the
iteration rounds them to anyway. The replicas of HSDP each do this for themselves. So do the
ranks of tensor parallelism, which first give each other their parts of a matrix.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.shards import Entry, State, by_mesh
from fsdpc.runtime.tensors.pieces import part_of

_WIRE = torch.bfloat16
_ROUND_ELEMENTS = 1 << 24  # for one rank, unless a single matrix is larger

Round = Sequence[Sequence[Entry]]  # the matrices of each rank


class Muon:
    def new_state(self, entry: Entry) -> State:
        return {"momentum_buffer": entry.wrap(torch.zeros_like(entry.shard), entry.dims)}

    def conform(self, entry: Entry, state: State) -> None:
        if len(entry.shape) != 2:  # `add_param_group` does not check
            raise ValueError(
                f"Muon takes only matrices, but {entry.weight.name} has the shape "
                f"{list(entry.shape)}. Give it to another optimizer, such as AdamW."
            )
        state["momentum_buffer"] = entry.conformed(state["momentum_buffer"], entry.dims)

    def saved(self, entry: Entry, state: State) -> State:
        return state

    def step(self, entries: Sequence[Entry]) -> None:
        for each in _rounds(entries):
            _run(each)

    def footprint(self, entries: Sequence[Entry]) -> tuple[int, int]:
        matrices = [entry for entry in entries if len(entry.shape) == 2]
        rounds = [each for part in by_mesh(matrices) for each in _rounds(part)]
        return sum(e.weight.shard_bytes for e in entries), max(map(_peak, rounds), default=0)


def _cost(entry: Entry) -> int:
    short, long = sorted(entry.shape)
    return entry.settings["ns_steps"] * short * short * (2 * long + short)


def _rounds(entries: Sequence[Entry]) -> list[Round]:
    """Assigns matrices to ranks and rounds: the costliest first, each to the least loaded rank."""
    ranks = range(entries[0].weight.comm.size)
    work, room = [0 for _ in ranks], [0 for _ in ranks]
    batches: list[list[list[Entry]]] = [[] for _ in ranks]
    for entry in sorted(entries, key=_cost, reverse=True):
        rank = min(ranks, key=work.__getitem__)
        if not batches[rank] or entry.shape.numel() > room[rank]:
            batches[rank].append([])
            room[rank] = _ROUND_ELEMENTS
        batches[rank][-1].append(entry)
        work[rank] += _cost(entry)
        room[rank] -= entry.shape.numel()
    return list(itertools.zip_longest(*batches, fillvalue=[]))


def _peak(batches: Round) -> int:
    """Returns the peak bytes of one round's temporaries, on the rank that needs most."""
    entries = [entry for batch in batches for entry in batch]
    shards = sum(entry.weight.layout.widest for entry in entries)
    owned = max(sum(entry.shape.numel() for entry in batch) for batch in batches)
    # A matrix, two iterates and a copy for the kernel, and three of its Gram matrices.
    iteration = max(4 * entry.shape.numel() + 3 * min(entry.shape) ** 2 for entry in entries)
    blend = max(entry.weight.shard_bytes for entry in entries)
    return shards * _WIRE.itemsize + max((owned + iteration) * _WIRE.itemsize, blend)


def _run(batches: Round) -> None:
    entries = [entry for batch in batches for entry in batch]
    weight = entries[0].weight
    sizes = [entry.shard.numel() for entry in entries]
    shards = torch.empty(sum(sizes), dtype=_WIRE, device=weight.comm.device)
    parts = [p.view(e.shard.shape) for p, e in zip(shards.split(sizes), entries, strict=True)]
    for entry, part in zip(entries, parts, strict=True):
        momentum, grad = entry.settings["momentum"], entry.grad
        buffer = compat.local(entry.state["momentum_buffer"]).lerp_(grad, 1 - momentum)
        part.copy_(grad.lerp(buffer, momentum) if entry.settings["nesterov"] else buffer)
    _orthogonalise(batches, shards)
    for entry, part in zip(entries, parts, strict=True):
        lr = float(entry.settings["lr"])
        entry.shard.mul_(1 - lr * entry.settings["weight_decay"])
        rate = compat.muon_rate(lr, entry.settings["adjust_lr_fn"], entry.shape)
        entry.shard.add_(part.to(entry.shard.device), alpha=-rate)


def _orthogonalise(batches: Round, shards: Tensor) -> None:
    """Orthogonalises a round's matrices in place. `shards` has this rank's parts, in order."""
    first = next(entry for batch in batches for entry in batch)
    comm, mine = first.weight.comm, batches[first.weight.comm.rank]
    shapes = [[_shard_shape(entry, rank) for entry in mine] for rank in range(comm.size)]
    sent = [sum(entry.shard.numel() for entry in batch) for batch in batches]
    received = [sum(shape.numel() for shape in row) for row in shapes]
    owned = shards.new_empty(sum(received))
    _exchange(first, "the shards of Muon's matrices", owned, shards, received, sent)
    pieces = owned.split([shape.numel() for row in shapes for shape in row]) if mine else ()
    for index, entry in enumerate(mine):
        assert entry.dim is not None
        parts = [
            p.view(row[index]) for p, row in zip(pieces[index :: len(mine)], shapes, strict=True)
        ]
        result = _iterate(entry, torch.cat(parts, entry.dim))
        for rank, part in enumerate(parts):
            part.copy_(result.narrow(entry.dim, *entry.span(rank)))
        del result  # before the next one is made
    _exchange(first, "Muon's orthogonalised matrices", shards, owned, sent, received)


def _exchange(entry: Entry, what: str, target: Tensor, source: Tensor, *sizes: list[int]) -> None:
    """Runs an all-to-all for one round.

    It uses the mesh's group, as `clip_grad_norm_` does: fsdpc's own groups belong to its streams.
    """
    if entry.weight.comm.size == 1:  # the mesh's axis may be one of replicas
        target.copy_(source)
        return
    with entry.weight.comm.waiting_for(what):
        dist.all_to_all_single(target, source, sizes[0], sizes[1], entry.mesh.get_group(entry.axis))


def _iterate(entry: Entry, unsharded: Tensor) -> Tensor:
    """Orthogonalises one matrix, first gathering its tensor-parallel parts if it has any.

    The ranks that hold the other parts make the same call, since all ranks assign matrices alike.
    """
    settings = (entry.settings[name] for name in ("ns_coefficients", "ns_steps", "eps"))
    if not entry.own_axes:
        return compat.orthogonalise(unsharded, *settings)
    part: Any = entry.weight.layout.present(unsharded)
    whole = compat.orthogonalise(compat.arrived(entry.weight.layout.whole(part)), *settings)
    return part_of(whole, part.device_mesh, part.placements)


def _shard_shape(entry: Entry, rank: int) -> torch.Size:
    length, shape = entry.span(rank)[1], entry.weight.shape
    return torch.Size(length if dim == entry.dim else n for dim, n in enumerate(shape))
