"""The ranks that shard a model together, and the communicators among them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fsdpc.runtime import compat
from fsdpc.runtime.comm.channel import Channel
from fsdpc.runtime.comm.platform import PLATFORMS, Platform
from fsdpc.runtime.comm.startup.process_groups import device_group, host_group
from fsdpc.runtime.comm.streams import Streams
from fsdpc.runtime.comm.transport import Transport
from fsdpc.runtime.comm.waits import Waits


@dataclass(eq=False)
class Communicator:
    """Some ranks, and the streams that reach them."""

    transport: Transport
    streams: Streams
    platform: Platform
    waits: Waits
    own_queue: bool = False  # its collectives do not take turns with the others'

    def __post_init__(self) -> None:
        self.rank, self.size = self.transport.rank, self.transport.size
        self.device = self.platform.device
        self.ranks = dist.get_process_group_ranks(self.transport.group)

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Wraps a collective of these ranks that is not fsdpc's, so that a long wait is logged.

        `what` is a noun phrase, and must be the same on all of the ranks. See Note [Long waits] in
        waits.py.
        """
        with (wait := self.waits.on(f"for {what}", self.ranks)):
            yield
        # NCCL returns at once, and the host is stuck only where it reads the result.
        if self.size > 1 and (has_ended := self.platform.queued_work()) is not None:
            self.waits.queued.append((wait, has_ended))


class Peers:
    def __init__(self, ranks: Sequence[int], device: torch.device) -> None:
        self.platform = PLATFORMS[device.type](device)
        self.ranks, self.device = list(ranks), self.platform.device
        # torch's "fake" backend stands for many ranks in one process.
        self.alone = len(ranks) == 1 or dist.get_backend() == "fake"
        self.streams = self.platform.new_streams(self.alone)
        self.channel = Channel(None if self.alone else host_group(ranks, device), len(ranks))
        if (hosts := self.channel.group) is not None:
            store = dist.PrefixStore(f"{hosts.group_name}/waits", compat.default_store())
            self.channel.waits.watch(store, ranks, dist.get_rank())
        self.group = device_group(ranks, device, len(ranks) == dist.get_world_size())
        self.comms: dict[object, Communicator] = {}

    def comm_over(self, parts: list[list[int]], own_queue: bool = False) -> Communicator:
        """The communicator of the part that has this rank. Every rank asks together."""
        key = (repr(parts), own_queue)
        if key not in self.comms:
            group = self.group
            if own_queue or parts != [self.ranks]:
                everyone = sum(map(len, parts)) == dist.get_world_size()
                for part in parts:
                    mine = dist.get_rank() in part
                    if mine or everyone:
                        made = device_group(part, self.device, everyone)
                        group = made if mine else group
            transport = self.platform.transport(group)
            self.comms[key] = Communicator(
                transport, self.streams, self.platform, self.channel.waits, own_queue
            )
        return self.comms[key]
