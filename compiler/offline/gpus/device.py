"""How long a kernel takes on a GPU, and how much of the GPU's memory tensors can have.

Sources:
  [1] Azure/AI-benchmarking-guide: products by size on an A100; an add reaches 0.83, 0.89 and 0.86
      of the memory's bandwidth on an A100, an H100 and an H200
  [2] NVIDIA's aiconfigurator: 3 us for each kernel
  [3] NVIDIA/cudnn-frontend, benchmark/: attention by the length of its rows
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.gpus.links import LAYER, PCIE, Links, Ring
from fsdpc.compiler.offline.gpus.roofline import Kernel
from fsdpc.runtime.comm.memory.headroom import most_of_usable, usable_of_total
from fsdpc.runtime.profiling.calibrate import LinkCosts

# FlashAttention 2; cuDNN's or FlashAttention 3; and the Triton kernel of 2023.
FLASH2, CUDNN, TRITON = ATTENTIONS = ("flash2", "cudnn", "triton")
_TILE = 128  # rows and columns of a product that one multiprocessor makes at a time
_SPLIT = 4096  # a longer sum can be divided among multiprocessors
_PIPELINE = 128  # terms of a sum that a tile's start and end cost as much as; assumed
_HALF_RATE_KEYS = 700  # attention over so many keys reaches half of its best rate [3]


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int  # as CUDA reports it
    memory_bytes_per_second: float
    flops_per_second: Mapping[str, float]  # that a large product sustains in training, by dtype
    # By kernel, the shares of that rate that long rows reach in forward and in backward.
    attention_shares: Mapping[str, tuple[float, float]]
    links: Links
    multiprocessors: int  # 0 where shapes are taken not to matter
    watts: float
    host_bytes_per_second: float  # of a copy from or to pinned memory
    attention: str | None = None  # the job's kernel, if it is known
    memory_share: float = 0.85  # of the bandwidth, which a kernel reaches [1]
    launch_seconds: float = 3e-6  # [2]
    # Each collective waits for the slowest rank. This share of compute is lost for each doubling
    # of the nodes. It is fitted, by `python -m benchmarks.published --fit`.
    lag: float = 0.014
    # A calibration's: a running collective's buffer, as a multiple of its large, plain weights.
    gather_scratch: float = 0.0
    reduce_scratch: float = 0.0
    measured_usable: int | None = None
    peak_flops: float = 0.0  # the maker's, of dense 16-bit products; 0 if it is not known

    @property
    def usable_bytes(self) -> int:
        if self.measured_usable is None:
            return usable_of_total(self.memory_bytes)
        return self.measured_usable

    @property
    def most_bytes(self) -> int:
        """What a job that has no budget can fill before the allocator fails."""
        return most_of_usable(self.usable_bytes)

    @property
    def moved_bytes_per_second(self) -> float:
        return self.memory_share * self.memory_bytes_per_second

    def seconds(self, kernel: Kernel) -> float:
        """A kernel is bound by its arithmetic or by memory, whichever takes longer."""
        if not kernel.bytes and not kernel.flops:
            return 0.0
        moving = kernel.bytes / self.moved_bytes_per_second
        if not kernel.flops:
            return self.launch_seconds + moving
        if kernel.dtype not in self.flops_per_second:
            raise PlanError(
                f"The model multiplies matrices in {kernel.dtype}, but {self.name} has rates "
                f"only for {', '.join(self.flops_per_second)}. Compute in one of those."
            )
        share = self._attention(kernel) if kernel.is_attention else self._product(kernel)
        rate = share * self.flops_per_second[kernel.dtype]
        return self.launch_seconds + max(moving, kernel.flops / rate)

    def _product(self, kernel: Kernel) -> float:
        """Tiles run in waves, and on average half of the last wave is idle. [1]"""
        if not (kernel.shape and self.multiprocessors):
            return 1.0
        count, rows, columns, terms = kernel.shape
        tiles = count * math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
        tiles *= math.ceil(terms / _SPLIT)
        return tiles / (tiles + self.multiprocessors / 2) * terms / (terms + _PIPELINE)

    def _attention(self, kernel: Kernel) -> float:
        """An unknown kernel takes the mean time of those that published runs have used."""
        names = [self.attention] if self.attention else {FLASH2, TRITON} & {*self.attention_shares}
        shares = [self.attention_shares[name][kernel.is_backward] for name in sorted(names)]
        keys = kernel.shape[2]
        ramp = keys / (keys + _HALF_RATE_KEYS) if self.multiprocessors else 1.0
        return len(shares) / math.fsum(1 / share for share in shares) * ramp

    def link(self, ring: Ring, replicas: int, size: int = LAYER) -> LinkCosts:
        """Gathers and reductions of about `size` bytes over `ring`, and all-reduces between
        `replicas` such groups.
        """
        within = self.links.line(ring, size)
        latency, rate = self.links.line(Ring(replicas, ring.span), size // ring.ranks)
        return LinkCosts(*within, *within, 2 * latency, 2 * rate)

    def at_rate(self, share: float) -> Device:
        rates = {dtype: share * rate for dtype, rate in self.flops_per_second.items()}
        return replace(self, flops_per_second=rates)

    def limited_to(self, watts: float) -> Device:
        """Power goes with the clock times the voltage squared, and so with the clock cubed."""
        if not self.watts / 4 <= watts <= self.watts:
            raise PlanError(
                f"The power limit is {watts:g} W, but {self.name} runs between "
                f"{self.watts / 4:g} and {self.watts:g} W. Give a limit in that range."
            )
        return replace(self.at_rate((watts / self.watts) ** (1 / 3)), watts=watts)

    def attending(self, kernel: str) -> Device:
        if kernel not in self.attention_shares:
            raise PlanError(
                f"{self.name} has no rate for {kernel!r} attention. Give "
                f"{' or '.join(self.attention_shares)}."
            )
        return replace(self, attention=kernel)

    def on_pcie(self) -> Device:
        if self.links.fabric == PCIE:
            return self
        return replace(self, links=replace(self.links, fabric=PCIE, node_bandwidth=0))
