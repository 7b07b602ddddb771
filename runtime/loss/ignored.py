"""Leaves the tokens whose label is ignored, such as prompts and padding, out of a chunked loss.

To know their number the host must wait for a GPU. That pays only where they are many, so it goes by
an earlier call's count, which has reached the host with no wait.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fsdpc.runtime.comm.communicator import Peers

# Some milliseconds of a GPU. The first kernels after a wait take less than that to launch.
LEAST_FLOPS = 2e12


class Ignored:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.share = 0.0  # of the labels, in the latest call that the host knows of
        self.sent: tuple[Tensor, int, Callable[[], bool]] | None = None

    def kept_rows(self, counted: Tensor, chunk: int, flops_of_row: int) -> Tensor | None:
        """The places of the labels that count, if they fill fewer chunks than all do."""
        if self.peers.streams.runs_behind:
            if len(counted) * flops_of_row < LEAST_FLOPS:
                return None
            self._learn(counted)
            if self.share * len(counted) // chunk * chunk * flops_of_row < LEAST_FLOPS:
                return None
        kept = counted.nonzero()[:, 0]
        return kept if 0 < -(-len(kept) // chunk) < -(-len(counted) // chunk) else None

    def _learn(self, counted: Tensor) -> None:
        platform = self.peers.platform
        if self.sent is not None:
            count, total, has_arrived = self.sent
            if not has_arrived():
                return
            self.share = 1 - count.item() / total
        count = platform.empty_on_host((), torch.int64, pinned=True)
        count.copy_(counted.sum(), non_blocking=True)
        self.sent = count, len(counted), platform.queued_work() or bool
