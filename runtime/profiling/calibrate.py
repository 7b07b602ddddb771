"""Measures links with the collectives that training will use. It touches no model and no RNG."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from fsdpc.runtime.comm.channel import Channel, each_field
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.comm.streams import Job
from fsdpc.runtime.comm.transport import Scales
from fsdpc.runtime.params.meshes import Link
from fsdpc.runtime.params.weight import Weight

_REPEATS = 4
# The first round warms up, and absorbs the ranks' different times of arrival.
_ROUNDS = (1, _REPEATS, _REPEATS)
_NOISE = 1.25
_FASTEST_COPY = 1e-11  # seconds per byte, for a clock too coarse to see a small probe
_HOST_PROBE = 16 << 20  # bytes; enough to hide the latency of a copy


class LinkCosts(NamedTuple):
    """A collective takes its latency, plus its seconds per byte times the whole bucket's bytes."""

    gather_latency: float
    gather_seconds_per_byte: float
    reduce_latency: float
    reduce_seconds_per_byte: float
    all_reduce_latency: float = 0.0
    all_reduce_seconds_per_byte: float = 0.0  # of a shard
    copy_seconds_per_byte: float = 0.0  # between the host and the device
    lost_seconds_per_byte: float = 0.0  # of compute, where the same cores move the bytes

    def is_like(self, other: LinkCosts, size: int) -> bool:
        """Whether they differ by no more than noise, for collectives and copies of `size` bytes."""

        def seconds(costs: LinkCosts) -> list[float]:
            rates = zip(costs[0:6:2], costs[1:6:2], strict=True)
            return [*(fixed + rate * size for fixed, rate in rates), costs[6] * size]

        pairs = zip(seconds(self), seconds(other), strict=True)
        return all(max(pair) <= _NOISE * min(pair) for pair in pairs)


def typical_loads(layers: Iterable[Sequence[Weight]]) -> dict[Link, int]:
    """The most bytes that one layer has on each link. The link with the most ranks is first."""
    loads = Counter[Link]()
    for weights in layers:
        own = Counter[Link]()
        for weight in weights:
            own[weight.comms.link] += max(weight.unsharded_bytes, 1)
        loads |= own

    def order(link: Link) -> tuple[int, int]:
        return -math.prod(comm.size for comm in link if comm), -loads[link]

    return {link: loads[link] for link in sorted(loads, key=order)}


def prepare_probes(
    link: Link, typical_bytes: int, offloads: bool
) -> Callable[[Channel], LinkCosts]:
    """Allocates what measuring a link needs, and returns the measurement.

    So a rank that lacks the memory finds out before its peers wait for it in a collective.
    """
    comm, replica_comm = link
    shard_bytes = typical_bytes // comm.size
    within = _link_probe(comm, typical_bytes)
    across = _link_probe(replica_comm, shard_bytes) if replica_comm else None
    copied = shard_bytes if offloads else min(typical_bytes, _HOST_PROBE)
    copy = _copy_probe(comm, copied) if offloads or comm.platform.is_accelerator else None

    def measure(channel: Channel) -> LinkCosts:
        costs = within(channel)
        if across is not None:
            # An all-reduce is a reduce-scatter and an all-gather.
            halves = across(channel)
            costs = costs._replace(
                all_reduce_latency=halves.gather_latency + halves.reduce_latency,
                all_reduce_seconds_per_byte=halves.gather_seconds_per_byte
                + halves.reduce_seconds_per_byte,
            )
        if copy is not None:
            costs = costs._replace(copy_seconds_per_byte=channel.reduce(copy(), max))
        return costs

    return measure


def _copy_probe(comm: Communicator, size: int) -> Callable[[], float]:
    size = max(min(size, comm.platform.largest_probe), 1)
    on_host = comm.platform.empty_on_host([size], torch.uint8, pinned=True).zero_()
    on_device = on_host.to(comm.device, copy=True)

    def seconds_per_byte() -> float:
        start = comm.streams.mark()
        on_device.copy_(on_host, non_blocking=True)
        return comm.streams.seconds(start, comm.streams.mark()) / size

    return seconds_per_byte


def _link_probe(comm: Communicator, typical_bytes: int) -> Callable[[Channel], LinkCosts]:
    """Allocates buffers, and returns a function that times gathers and reductions on `comm`.

    The probe needs no more memory than gathering and reducing a layer of `typical_bytes` would.
    """
    width = max(min(typical_bytes, comm.platform.largest_probe) // (4 * comm.size), 2)
    unsharded = torch.zeros(comm.size, width, dtype=torch.float32, device=comm.device)
    shard = torch.zeros(width, dtype=torch.float32, device=comm.device)
    small = unsharded.view(-1)[: comm.size].view(comm.size, 1)
    transport, streams = comm.transport, comm.streams
    jobs = [
        transport.gather([shard[:1]], [small]),
        transport.reduce([small], shard[:1], Scales()),
        transport.gather([shard], [unsharded]),
        transport.reduce([unsharded], shard, Scales()),
    ]

    def timed(job: Job) -> float:
        best = float("inf")
        for repeats in _ROUNDS:
            start = streams.mark()
            for event in [streams.submit("gather", job) for _ in range(repeats)]:
                event.wait()
            if repeats > 1:
                best = min(best, streams.seconds(start, streams.mark()) / repeats)
        return best

    def measure(channel: Channel) -> LinkCosts:
        latencies, began = list(map(timed, jobs[:2])), time.process_time()
        large = list(map(timed, jobs[2:]))
        # Threads that work at once can use more CPU time than the collectives take.
        busy = min((time.process_time() - began) / sum(_ROUNDS), sum(large))
        slowest = channel.reduce([*latencies, *large, busy], each_field(max))
        gather_small, reduce_small, gather_large, reduce_large, busy = slowest
        lost = max(busy / (2 * unsharded.nbytes), _FASTEST_COPY)
        return LinkCosts(
            gather_small,
            max(gather_large - gather_small, gather_large / 100) / unsharded.nbytes,
            reduce_small,
            max(reduce_large - reduce_small, reduce_large / 100) / unsharded.nbytes,
            lost_seconds_per_byte=lost if comm.device.type == "cpu" else 0.0,
        )

    return measure


class DeviceRates(NamedTuple):
    name: str
    dtype: torch.dtype
    flops_per_second: float
    bytes_per_second: float  # read and written


def measure_device(comm: Communicator, dtype: torch.dtype, typical_bytes: int) -> DeviceRates:
    """Times a matrix product and a copy, on matrices no larger than a weight of `typical_bytes`."""
    device, streams = comm.device, comm.streams
    dtype = dtype if dtype.is_floating_point else torch.float32
    side = math.isqrt(min(typical_bytes, comm.platform.largest_probe) // dtype.itemsize)
    side = max(side // 256 * 256, 256)
    # Not random, which would move the RNG, and not constant, on which a GPU runs too fast.
    matrix = torch.arange(side * side, device=device).float().sin_().to(dtype).view(side, side)
    out = torch.empty_like(matrix)

    def timed(work: Callable[[], object]) -> float:
        work()
        start = streams.mark()
        for _ in range(_REPEATS):
            work()
        return streams.seconds(start, streams.mark()) / _REPEATS

    return DeviceRates(
        comm.platform.name(),
        dtype,
        2 * side**3 / timed(lambda: torch.mm(matrix, matrix, out=out)),
        2 * matrix.nbytes / timed(lambda: out.copy_(matrix)),
    )
