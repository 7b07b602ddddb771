"""Compares unsharded weights with their shards on the device, and reads the answers later.

The host would otherwise wait for the device once for each weight. See Note [Writes through data].
"""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Peers
from fsdpc.runtime.comm.streams import Event, Turn
from fsdpc.runtime.params.weight import Weight


def lost_write(layer: str, weight: Weight) -> RuntimeError:
    return RuntimeError(
        f"The forward of {layer!r} changed the parameter {weight.name} in place, but it only has "
        "a gathered copy. Register the tensor as a buffer, or change it outside forward, under "
        "torch.no_grad()."
    )


class Comparisons:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.started: list[tuple[str, Weight, Tensor]] = []  # each with its flag on the device
        self.sent: deque[tuple[list[tuple[str, Weight]], Tensor, Event]] = deque()

    def start(self, layer: str, weight: Weight, flags: list[Tensor]) -> None:
        self.started += [(layer, weight, flag) for flag in flags]

    def send(self) -> None:
        """Starts one copy to the host of all the flags so far."""
        if not self.started:
            return
        with compat.no_dispatch_modes():
            flags = torch.stack([flag for *_, flag in self.started])
            on_host = self.peers.platform.empty_on_host(flags.shape, flags.dtype, pinned=True)

            def job(_: Turn) -> None:
                on_host.copy_(flags, non_blocking=True)

            copied = self.peers.streams.submit("copy-out", job, on_link=False)
        self.sent.append(([(layer, weight) for layer, weight, _ in self.started], on_host, copied))
        self.started = []

    def first_error(self, but_latest: bool) -> RuntimeError | None:
        """Waits for the comparisons, and returns an error for the first copy that differs.

        `but_latest` leaves the newest batch unread, since the device may still be computing it.
        After a backward, every result has long been on the host.
        """
        self.send()
        errors = []
        while len(self.sent) > but_latest:
            compared, flags, copied = self.sent.popleft()
            copied.synchronize()
            pairs = zip(compared, flags.tolist(), strict=True)
            errors += [lost_write(*each) for each, differs in pairs if differs]
        return next(iter(errors), None)

    def forget(self) -> None:
        self.started = []
        self.sent.clear()
