"""Deals a step's microbatches across the ranks by size, so that none has much more work.

Each rank keeps its count, since the script's own collectives need that. Each also gets its largest
microbatch first, so that those which run side by side are alike.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpc.runtime.comm.channel import each_key
from fsdpc.runtime.model.state import ModelState

_BLOCK = 16  # ranks that deal among themselves, so that the work does not grow with the job
_LEAST_GAIN = 0.02
_ALIGNMENT = 16  # bytes
_JSON = (type(None), bool, int, float, str)
_MAPPINGS = ("dict", "BatchEncoding", "BatchFeature")

Place = tuple[int, int]  # a rank, and an index among its microbatches


class Dealt(NamedTuple):
    microbatches: list[Any]
    weights: list[float]


def deal(sizes: Mapping[int, Sequence[float]]) -> dict[int, list[Place]]:
    """For each rank, the microbatches that it is to run."""

    def size(place: Place) -> float:
        return sizes[place[0]][place[1]]

    own = {rank: [(rank, at) for at in range(len(each))] for rank, each in sizes.items()}
    hands: dict[int, list[Place]] = {rank: [] for rank in sizes}
    work = dict.fromkeys(sizes, 0.0)
    for place in sorted(itertools.chain(*own.values()), key=size, reverse=True):
        rank = min((r for r in hands if len(hands[r]) < len(own[r])), key=work.__getitem__)
        hands[rank].append(place)
        work[rank] += size(place)
    for _ in range(4 * len(hands)):  # the busiest rank swaps one, for as long as that helps
        top = max(work, key=work.__getitem__)
        swaps = (
            (max(work[top] - gap, work[rank] + gap), rank, mine, theirs, gap)
            for rank, hand in hands.items()
            for (mine, a), (theirs, b) in itertools.product(enumerate(hands[top]), enumerate(hand))
            if (gap := size(a) - size(b)) > 0
        )
        busiest, rank, mine, theirs, gap = min(swaps, default=(math.inf, 0, 0, 0, 0))
        if busiest >= work[top]:
            break
        hands[top][mine], hands[rank][theirs] = hands[rank][theirs], hands[top][mine]
        work[top], work[rank] = work[top] - gap, work[rank] + gap
    if max(work.values()) > (1 - _LEAST_GAIN) * max(map(sum, sizes.values())):
        return own
    return {rank: sorted(hand, key=size, reverse=True) for rank, hand in hands.items()}


def _describe(value: Any, tensors: list[Tensor]) -> Any:
    """The microbatch as JSON, with its tensors moved to `tensors`. Raises TypeError if it has
    anything else than tensors, numbers, text, and plain containers of those.
    """
    if type(value) is Tensor and value.layout is torch.strided and not value.requires_grad:
        tensors.append(value)
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
    if type(value) in (list, tuple):
        return [type(value).__name__, *(_describe(each, tensors) for each in value)]
    is_plain = type(value).__name__ in _MAPPINGS
    if is_plain and all(type(key) is str for key in value):
        return [
            type(value).__name__,
            {key: _describe(each, tensors) for key, each in value.items()},
        ]
    if type(value) in _JSON:
        return ["value", value]
    raise TypeError(f"a microbatch holds a {type(value).__name__}")


def _specs(described: Any) -> list[tuple[torch.dtype, list[int]]]:
    kind, *parts = described
    if kind in ("tensor", "value"):
        return [(getattr(torch, parts[0]), parts[1])] if kind == "tensor" else []
    inner = parts[0].values() if kind in _MAPPINGS else parts
    return [spec for each in inner for spec in _specs(each)]


def _rebuild(described: Any, tensors: list[Tensor]) -> Any:
    kind, *parts = described
    if kind in ("tensor", "value"):
        return tensors.pop(0) if kind == "tensor" else parts[0]
    if kind in _MAPPINGS:
        items = {key: _rebuild(each, tensors) for key, each in parts[0].items()}
        return items if kind == "dict" else getattr(sys.modules["transformers"], kind)(items)
    return {"list": list, "tuple": tuple}[kind](_rebuild(each, tensors) for each in parts)


def _padded(dtype: torch.dtype, shape: Sequence[int]) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def balance(
    model_state: ModelState, microbatches: Sequence[Any], weights: Sequence[float], obstacle: str
) -> Dealt | str:
    """This rank's share, or why some rank has ruled dealing out. All ranks call it together."""
    peers, tensors = model_state.peers, [list[Tensor]() for _ in microbatches]
    if model_state.params.is_partitioned:
        obstacle = "tensor or expert parallelism ties each rank to its data"
    try:
        own: Any = obstacle or [*zip(map(_describe, microbatches, tensors), weights, strict=True)]
    except TypeError as error:
        own = str(error)
    rank, merge = peers.channel.rank, each_key(lambda a, _: a)
    shared = model_state.coordinator.share("dealing the microbatches", {str(rank): own}, merge)
    if reason := next((each for each in shared.values() if isinstance(each, str)), ""):
        return reason
    specs = {int(r): [_specs(each) for each, _ in hand] for r, hand in shared.items()}
    sizes = {
        r: [sum(math.prod(shape) for _, shape in each) for each in hand]
        for r, hand in specs.items()
    }
    if peers.alone or len({tuple(sorted(each)) for each in sizes.values()}) == 1:
        return Dealt(list(microbatches), list(weights))
    hands = deal({r: sizes[r] for r in sorted(sizes) if r // _BLOCK == rank // _BLOCK})
    ranks = range(len(peers.ranks))
    sent = [[at for source, at in hands.get(r, ()) if source == rank != r] for r in ranks]
    due = [[at for source, at in hands[rank] if source == r != rank] for r in ranks]

    def count(source: int, indices: list[int]) -> int:
        return sum(_padded(*spec) for at in indices for spec in specs[source][at])

    def carve(buffer: Tensor, places: list[Place]) -> dict[Place, list[Tensor]]:
        found, start = {place: list[Tensor]() for place in places}, 0
        for source, at in places:
            for dtype, shape in specs[source][at]:
                part = buffer[start : start + math.prod(shape) * dtype.itemsize]
                found[source, at].append(part.view(dtype).view(shape))
                start += _padded(dtype, shape)
        return found

    out_sizes, in_sizes = [count(rank, each) for each in sent], list(map(count, ranks, due))
    outbox, inbox = (
        torch.empty(sum(each), dtype=torch.uint8, device=peers.device)
        for each in (out_sizes, in_sizes)
    )
    for (_, at), parts in carve(outbox, [(rank, at) for each in sent for at in each]).items():
        for part, tensor in zip(parts, tensors[at], strict=True):
            part.copy_(peers.platform.to_device(tensor))
    dist.all_to_all_single(inbox, outbox, in_sizes, out_sizes, group=peers.group)
    arrived = carve(inbox, [(r, at) for r in ranks for at in due[r]])
    dealt = [
        microbatches[at]
        if source == rank
        else _rebuild(shared[str(source)][at][0], [each.clone() for each in arrived[source, at]])
        for source, at in hands[rank]
    ]
    return Dealt(dealt, [shared[str(source)][at][1] for source, at in hands[rank]])
