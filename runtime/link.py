"""All-gathers and reduce-scatters of buckets of weights, in flight on streams."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fsdpc.runtime.errors import PeerFailed
from fsdpc.runtime.streams import Event, Job, Streams
from fsdpc.runtime.transport import Transport

if TYPE_CHECKING:
    from fsdpc.runtime.weight import Weight

Bucket = Sequence["Weight"]


class Link:
    """The ranks that share a weight's shards, and the streams that reach them."""

    def __init__(self, transport: Transport, streams: Streams, device: torch.device) -> None:
        self.transport, self.streams, self.device = transport, streams, device
        self.rank, self.size = transport.rank, transport.size


class Collective:
    kind: str

    def __init__(self, bucket: Bucket, stream: str) -> None:
        self.bucket, self.stream, self.link = bucket, stream, bucket[0].link
        self.event: Event | None = None

    def submit(self, job: Job) -> None:
        self.event = self.link.streams.submit(self.stream, job)

    def wait(self) -> None:
        event, self.event = self.event, None
        if event is None:
            return
        try:
            event.wait()
        except RuntimeError as error:
            raise PeerFailed(
                f"fsdpc waited for the {self.kind} of {self.bucket[0].layer!r}, which failed. "
                f"Look for an earlier error on another rank. The backend said: {error}"
            ) from error


class Gather(Collective):
    """Owns a bucket's whole weights, from `start` until `release`."""

    kind = "all-gather"

    def __init__(self, bucket: Bucket, stream: str) -> None:
        super().__init__(bucket, stream)
        self.tensors: dict[Weight, Tensor] = {}

    def start(self) -> Gather:
        link, bucket = self.link, self.bucket
        wholes = [
            torch.empty(weight.padded_shape, dtype=weight.compute_dtype, device=link.device)
            for weight in bucket
        ]
        shards = [weight.shard() for weight in bucket]
        # `.data` has a version counter of its own, so the job's writes do not count as edits.
        rows = [
            w.data.view(link.size, weight.width) for w, weight in zip(wholes, bucket, strict=True)
        ]
        self.submit(lambda turn: link.transport.gather(shards, rows, turn))
        self.tensors = {w: w.unpad(whole) for w, whole in zip(bucket, wholes, strict=True)}
        return self

    def release(self) -> None:
        self.wait()
        self.tensors = {}


class Reduce(Collective):
    """Averages the local gradients that a bucket has gathered so far, or zeros in their place."""

    kind = "reduce-scatter"

    def start(self) -> Reduce:
        link, first = self.link, self.bucket[0]
        gradients = [weight.take_gradient() for weight in self.bucket]
        size = sum(weight.width for weight in self.bucket)
        out = self.out = torch.empty(size, dtype=first.reduce_dtype, device=link.device)
        self.submit(lambda turn: link.transport.reduce(gradients, out, 1 / link.size, turn))
        return self

    def finish(self, into_grad: bool) -> None:
        self.wait()
        parts = self.out.split_with_sizes([weight.width for weight in self.bucket])
        del self.out
        for weight, part in zip(self.bucket, parts, strict=True):
            weight.add_reduced(part, into_grad)


def by_dtype(weights: Sequence[Weight]) -> list[list[Weight]]:
    """The fewest buckets that can carry `weights`."""
    buckets: dict[object, list[Weight]] = {}
    for weight in weights:
        buckets.setdefault((weight.link, weight.compute_dtype, weight.reduce_dtype), []).append(
            weight
        )
    return list(buckets.values())
