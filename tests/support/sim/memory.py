"""The caching allocator's rule, and who last touched which bytes.

A block belongs to the stream that allocated it. Once freed it may go to that stream's next
allocation at once, whatever other streams still have queued.
"""

import enum
import weakref
from typing import NamedTuple

import torch

from fsdpc.runtime.compat import untraced
from tests.support.places import here

_GRAIN = 512  # bytes


class Kind(enum.Enum):
    DEVICE = enum.auto()
    PAGEABLE = enum.auto()
    PINNED = enum.auto()


class Access(NamedTuple):
    stream: object  # None for the host
    start: int
    end: int
    writes: bool

    def describe(self, place):
        who = self.stream.name if self.stream else "the host"
        return f"{'written' if self.writes else 'read'} by {who} at {place}"


class Block:
    def __init__(self, kind, size, owner, place):
        self.kind, self.size, self.owner, self.place = kind, size, owner, place
        # Until the owner gets this far, the memory may still be in its previous use.
        self.born = owner.tick() if kind is Kind.DEVICE else 0
        self.accesses = {}  # to the operation's number on its stream, and its place
        self.recorded = set()  # the streams that the allocator waits for, by `record_stream`


def _extent(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    start = tensor.storage_offset()
    return start * tensor.itemsize, (start + span) * tensor.itemsize


class Memory:
    def __init__(self, host, hazards):
        self.host, self.hazards, self.blocks = host, hazards, {}
        self.capacity = 16 << 30
        self.allocated = self.peak = self.reserved = 0
        self.allocations = self.retries = self.failures = 0
        self.failing = range(0)

    def fail_allocation(self, n, times=1):
        """Fails the device allocation that follows `n` more good ones."""
        self.failing = range(self.allocations + n, self.allocations + n + times)

    def stop_failing(self):
        self.failing = range(0)

    def find(self, tensor):
        return self.blocks.get(tensor.untyped_storage()._cdata)

    def allocate(self, tensor, kind, stream, place):
        if kind is Kind.DEVICE:
            size, self.allocations = tensor.untyped_storage().nbytes(), self.allocations + 1
            if self.allocations - 1 in self.failing or self.allocated + size > self.capacity:
                # The real allocator empties its cache and tries again before it gives up.
                self.retries, self.failures = self.retries + 1, self.failures + 1
                self.reserved = self.allocated
                raise torch.OutOfMemoryError(f"Simulated out of memory: {size} bytes at {place}")
        return self.adopt(tensor, kind, stream, place)

    def adopt(self, tensor, kind, stream, place):
        """Follows memory that exists already."""
        storage = tensor.untyped_storage()
        key, size = storage._cdata, -(-storage.nbytes() // _GRAIN) * _GRAIN
        block = self.blocks[key] = Block(kind, size * (kind is Kind.DEVICE), stream, place)
        block.watcher = weakref.ref(storage, untraced(lambda _: self._free(key)))
        self.allocated += block.size
        self.peak = max(self.peak, self.allocated)
        self.reserved = max(self.reserved, self.allocated)
        return block

    def _free(self, key):
        block = self.blocks.pop(key)
        self.allocated -= block.size
        if block.kind is not Kind.DEVICE:
            return  # torch keeps pinned memory until the copies that use it are done
        for access, (count, place) in block.accesses.items():
            clocks = (block.owner.clock, self.host.clock)
            is_over = any(clock.covers(access.stream, count) for clock in clocks)
            if not is_over and access.stream not in block.recorded:
                self.hazards.add(
                    "a buffer freed while another stream uses it",
                    access.describe(place),
                    f"freed to {block.owner.name} at {here()}",
                )

    def touch(self, block, tensor, writes, stream, place):
        """By the latest operation of `stream`, or by the host if that is None."""
        access, clock = Access(stream, *_extent(tensor), writes), (stream or self.host).clock
        if not clock.covers(block.owner, block.born):
            self.hazards.add(
                "a race with the memory's previous use",
                f"allocated by {block.owner.name} at {block.place}",
                access.describe(place),
            )
        for earlier, (count, earlier_place) in list(block.accesses.items()):
            if earlier.end <= access.start or access.end <= earlier.start:
                continue
            if (writes or earlier.writes) and not clock.covers(earlier.stream, count):
                self.hazards.add("a race", earlier.describe(earlier_place), access.describe(place))
            if writes and access.start <= earlier.start and earlier.end <= access.end:
                del block.accesses[earlier]
        # What the host does is finished before anything that it queues later.
        if stream is not None:
            block.accesses[access] = (clock[stream], place)
