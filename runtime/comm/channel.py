"""Small messages between the ranks' hosts. They never touch the GPU.

The ranks form a tree. A message is merged with the others on its way to the root, and the result
comes back down. So a rank talks to five others at most, an exchange takes a number of hops that
is logarithmic in the ranks, and every rank gets the very same answer.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fsdpc.runtime.comm.waits import Waits

FAN_OUT = 4
# A steady step's messages fit one frame. A longer one's rest follows in a second send.
FRAME_BYTES = 64
_HEADER_BYTES = 5
_PLAIN, _COMPRESSED, _BROKEN = range(3)
_MOST_NAMED = 8

# Combines two ranks' messages, as JSON gives them back. It must be associative.
Merge = Callable[[Any, Any], Any]


class Ranks(NamedTuple):
    """A set of ranks as an error names it, in a size that does not grow."""

    total: int
    first: list[int]

    @staticmethod
    def merge(a: Any, b: Any) -> Ranks:
        return Ranks(a[0] + b[0], sorted([*a[1], *b[1]])[:_MOST_NAMED])

    def __str__(self) -> str:
        more = self.total - len(self.first)
        listed = ", ".join(map(str, self.first)) + f" and {more} more" * (more > 0)
        return f"rank{'s' * (self.total > 1)} {listed}"


def first(a: Any, _: Any) -> Any:
    """Gives every rank the first rank's message."""
    return a


def if_equal(a: Any, b: Any) -> Any:
    return a if a == b else None


def optional(merge: Merge) -> Merge:
    """Wraps `merge` so that it skips the ranks whose message is None."""
    return lambda a, b: b if a is None else a if b is None else merge(a, b)


def each_field(*merges: Merge) -> Merge:
    """Merges lists item by item, with one rule per item, or with a single rule for all items."""
    return lambda a, b: [merge(x, y) for x, y, merge in zip(a, b, itertools.cycle(merges))]


def each_key(merge: Merge) -> Merge:
    return lambda a, b: a | {k: merge(a[k], v) if k in a else v for k, v in b.items()}


def neighbours(index: int, size: int) -> tuple[list[int], list[int]]:
    """A rank's parent in the tree, if it has one, and its children."""
    children = range(FAN_OUT * index + 1, min(FAN_OUT * (index + 1) + 1, size))
    return [(index - 1) // FAN_OUT] * (index > 0), list(children)


class Channel:
    """`group` is a gloo group whose `tag` nothing else uses, or None if no other rank exists."""

    def __init__(self, group: dist.ProcessGroup | None, size: int, tag: int = 0) -> None:
        self.group, self.size, self.tag = group, size, tag
        self.rank = 0 if group is None else group.rank()
        self.parents, self.children = neighbours(self.rank, size)
        self.waits = Waits()
        self.waited = 0.0  # seconds so far; see Note [Usage]

    def reduce(self, message: Any, merge: Merge) -> Any:
        """All ranks' messages merged, as JSON gives the result back."""
        merged = json.loads(json.dumps(message))
        if self.group is None:
            return json.loads(json.dumps(_repeated(merged, merge, self.size)))
        start = time.perf_counter()
        try:
            for child in self.children:
                merged = merge(merged, json.loads(self._receive(child)))
            text = json.dumps(merged, separators=(",", ":")).encode()
            for parent in self.parents:
                self._send(text, [parent])
                text = self._receive(parent)
            self._send(text, self.children)
        except RuntimeError as error:
            self._pass_on(error)
            raise
        self.waited += time.perf_counter() - start
        return json.loads(text)

    def tally(self, value: Any) -> list[tuple[Any, Ranks]]:
        """The distinct values, in the order of the first rank that has each."""
        found = self.reduce({json.dumps(value): Ranks(1, [self.rank])}, each_key(Ranks.merge))
        pairs = [(json.loads(text), Ranks(*ranks)) for text, ranks in found.items()]
        return sorted(pairs, key=lambda pair: pair[1].first)

    def _send(self, text: bytes, peers: Iterable[int], form: int = _PLAIN) -> None:
        for work in self._start_sending(text, peers, form):
            work.wait()

    def _start_sending(self, text: bytes, peers: Iterable[int], form: int) -> list[dist.Work]:
        assert self.group is not None
        if form == _PLAIN and len(text) > FRAME_BYTES - _HEADER_BYTES:
            text, form = zlib.compress(text), _COMPRESSED
        data = (bytes([form]) + len(text).to_bytes(_HEADER_BYTES - 1) + text).ljust(FRAME_BYTES)
        pieces = [_tensor(bytearray(p)) for p in (data[:FRAME_BYTES], data[FRAME_BYTES:]) if p]
        return [self.group.send([piece], peer, self.tag) for peer in peers for piece in pieces]

    def _receive(self, peer: int) -> bytes:
        def take(size: int) -> bytearray:
            assert self.group is not None
            self.group.recv([_tensor(data := bytearray(size))], peer, self.tag).wait()
            return data

        data = take(FRAME_BYTES)
        end = _HEADER_BYTES + int.from_bytes(data[1:_HEADER_BYTES])
        text = bytes(data + take(end - FRAME_BYTES) if end > FRAME_BYTES else data)
        text = text[_HEADER_BYTES:end]
        if data[0] == _BROKEN:
            raise RuntimeError(text.decode(errors="replace"))
        return zlib.decompress(text) if data[0] == _COMPRESSED else text

    def _pass_on(self, error: RuntimeError) -> None:
        """Sends `error` to this rank's neighbours in the tree. Only a dead rank's own neighbours
        lose a connection, so the other ranks would otherwise wait for ever.
        """
        self.last_words = []  # not awaited, since a neighbour may not be listening yet
        for peer in (*self.children, *self.parents):
            with contextlib.suppress(RuntimeError):
                self.last_words += self._start_sending(str(error).encode(), [peer], _BROKEN)


def _tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _repeated(message: Any, merge: Merge, count: int) -> Any:
    """Merges `count` copies of `message`, for the ranks that torch's "fake" backend simulates."""
    if count == 1:
        return message
    half = _repeated(message, merge, count // 2)
    double = merge(half, half)
    return merge(double, message) if count % 2 else double
