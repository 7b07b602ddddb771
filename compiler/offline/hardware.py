"""The costs of a job's links, from a preset, a calibration and the user's own figures."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fsdpc.compiler.offline.calibration import Calibration
from fsdpc.compiler.offline.devices import Device, Ring, ring_share
from fsdpc.compiler.offline.gpus.links import LAYER
from fsdpc.compiler.offline.parallel.exchanges import ALL_REDUCE, ALL_TO_ALL, Exchange
from fsdpc.runtime.profiling.calibrate import LinkCosts


@dataclass(frozen=True)
class Hardware:
    device: Device
    calibration: Calibration | None = None
    bandwidth: float | None = None  # of gathers and reductions, if the user gave it
    latency: float | None = None

    def link(self, ring: Ring, replicas: int, size: int = LAYER) -> tuple[LinkCosts, str]:
        """Of a shard group. Also a note, if measured figures had to be changed."""
        ring = ring._replace(node=self.device.links.node)
        link, note = self.device.link(ring, replicas, size), ""
        if self.calibration is not None:
            link, note = self.calibration.link(ring, link)
        if self.bandwidth is not None:
            rate = ring_share(ring.ranks) / self.bandwidth
            link = link._replace(gather_seconds_per_byte=rate, reduce_seconds_per_byte=rate)
        if self.latency is not None and ring.ranks > 1:
            link = link._replace(gather_latency=self.latency, reduce_latency=self.latency)
        return link, note

    def slowdown(self, ring: Ring, world_size: int, sent: float, compute: float) -> float:
        """Seconds that `compute` loses to slower ranks, and to collectives that run beside it, in
        which each rank sends `sent` bytes.
        """
        link, links = self.link(ring, 1)[0], self.device.links
        lag = compute * self.device.lag * max(math.log2(world_size / links.node), 0)
        if not (rate := link.gather_seconds_per_byte) or ring.ranks == 1:
            return lag
        busy = sent * rate / ring_share(ring.ranks)
        share = link.lost_seconds_per_byte / rate or links.contention(ring)
        # Where compute waits for the link anyway, slowing it costs nothing.
        return lag + min(share * busy, max(compute * (1 + share) - busy, 0))

    def exchange(self, exchange: Exchange, ranks: int, span: int) -> tuple[float, float]:
        """Its time among `ranks` neighbours, and the bytes that each sends. A shard group of the
        job spans `span` ranks.
        """
        node, size = self.device.links.node, exchange.bytes
        ring, known = Ring(ranks, node=node), self
        if span > node and not ring.crosses_nodes:  # the user's figures are for the network
            known = Hardware(self.device, self.calibration)
        link = known.link(ring, 1, size)[0]
        seconds, sent = size * link.gather_seconds_per_byte, size * ring_share(ranks)
        if exchange.kind == ALL_REDUCE:  # a reduce-scatter and an all-gather
            seconds += link.reduce_latency + size * link.reduce_seconds_per_byte
            sent *= 2
        elif exchange.kind == ALL_TO_ALL and ring.crosses_nodes:
            # A ring's bytes leave a node once. Here each GPU sends its own to the other nodes.
            seconds *= node * (ranks - node) / (ranks - 1)
        return link.gather_latency + seconds, sent
