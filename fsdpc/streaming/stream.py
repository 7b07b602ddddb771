"""Gathers a model's weights bucket by bucket, for a consumer on each rank.

Note [Streams of weights]
The ranks agree before each bucket whether any of them still wants weights. A rank whose consumer
has left therefore sends its shards until the last one has. It learns of that when its iterator is
closed or dropped, or when the script turns to something else that needs all ranks.

A consumer may ask for the next tensor on any CUDA stream, and read it on any other with no event
between, as vLLM's senders do. So a tensor is handed over only once the host has seen it finished.
And a bucket's tensors stay allocated until the host has waited for the whole device, which it does
once for each bucket, before it allocates anything. The next bucket's gather still runs beside the
consumer. A tensor that the consumer keeps for longer is as safe as one that it had allocated on the
stream on which it asked.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdpc.pretrained.skeleton import on_meta
from fsdpc.pretrained.together import listing, settled_state, together
from fsdpc.runtime import compat
from fsdpc.runtime.model.assembly import inner_model_states
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.params.weight import check_not_quantized
from fsdpc.runtime.tensors.owners import weight_of
from fsdpc.streaming.buckets import Bucket, into_buckets
from fsdpc.streaming.pieces import Piece, cut

BUCKET_BYTES = 256 << 20  # larger ones would hide no more latency
_WHAT = "fsdpc.stream_weights"


class WeightInfo(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Weights(Generator[tuple[str, Tensor], None, None]):
    """What `stream_weights` returns."""

    def __init__(self, stream: _Stream) -> None:
        self._stream, self._items = stream, stream.run()
        next(self._items)  # from here on, dropping it lets the other ranks go on

    def metadata(self) -> list[WeightInfo]:
        """All that it yields, in the same order. It never communicates."""
        return self._stream.metadata()

    def send(self, value: None) -> tuple[str, Tensor]:
        return self._items.send(value)

    def throw(self, *error: Any) -> tuple[str, Tensor]:
        return self._items.throw(*error)


def stream_weights(
    model: nn.Module, dtype: torch.dtype | None = None, *, merge_adapters: bool = False
) -> Weights:
    """Yields each weight whole, under its key in the model's checkpoints. Call it on every rank.

    The tensors are on the device, ready on every stream, and the caller's to keep or change.
    Floating-point parameters come in `dtype`, or else as they are stored. `merge_adapters` yields
    the plain model that computes what a PEFT model does, and leaves that model as it is. A rank
    may stop early.
    """
    model_state = settled_state(model, _WHAT)
    if model_state.coordinator.scopes:
        raise RuntimeError(
            f"{_WHAT} was called inside {model_state.coordinator.scopes[-1].what}. "
            "Call it between steps."
        )
    return Weights(_Stream(model_state, compat.unwrap(model), dtype, merge_adapters))


@contextlib.contextmanager
def _on_shards() -> Iterator[None]:
    with torch.no_grad(), compat.no_torch_function():
        yield


class _Stream:
    """See Note [Streams of weights]."""

    def __init__(
        self, model_state: ModelState, model: nn.Module, dtype: torch.dtype | None, merges: bool
    ) -> None:
        self.model_state, self.coordinator = model_state, model_state.coordinator
        self.dtype, self.platform = dtype, model_state.peers.platform
        # Memory that was allocated on a consumer's stream would be of no use to training.
        self.on_first_stream = self.platform.this_stream()
        with together(model_state, _WHAT), _on_shards():
            _check(model_state, model, dtype)
            check_not_quantized(map(weight_of, model.parameters()), "be streamed")
            self.pieces = pieces = cut(model, bool(merges))
            # Half of the free memory. The rest is for the residents, and for the consumer.
            spare = model_state.compiler.spare(model_state.baseline(), True)
        names = repr([(piece.keys, piece.converted) for piece in pieces])
        subject = {"what": _WHAT, "model": model_state.id, "names": zlib.crc32(names.encode())}
        subject |= {"dtype": str(dtype), "merge_adapters": bool(merges)}
        self.room: int = self.coordinator.share(subject, spare, min)
        with _on_shards():
            self.waiting = into_buckets(pieces, dtype, min(self.room // 2, 2 * BUCKET_BYTES))
        self.started = deque[Bucket]()
        self.coordinator.copies.make_room((), self.room)
        self.handed: list[tuple[str, Tensor]] = []  # of the latest bucket
        self.has_left = False

    def metadata(self) -> list[WeightInfo]:
        def blank(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        built = self._build(self.pieces, blank)
        return [WeightInfo(name, each.dtype, tuple(each.shape)) for name, each in built]

    def run(self) -> Generator[Any, None, None]:
        try:
            yield from self._hand_over(None)
            while self.waiting or self.started:
                with self.on_first_stream():
                    self._finish_bucket()
                for index in range(len(self.handed)):
                    self.platform.lend_to_stream(self.handed[index][1])
                    yield from self._hand_over(self.handed[index])
        finally:
            self.leave()

    def _finish_bucket(self) -> None:
        self._take_back()
        self._start_next(wanted=True)
        bucket, device = self.started[0], self.platform.device
        with _on_shards():
            bucket.wait()
        self.handed = self._build(bucket.pieces, lambda tensor: bucket.take(tensor, device))
        self.started.popleft()
        self.platform.finish_stream()

    def _take_back(self) -> None:
        """Waits for the consumer's reads, and for the script's writes to the shards."""
        self.platform.finish_all_streams()
        self.handed = []

    def _build(
        self, pieces: Iterable[Piece], whole: Callable[[Tensor], Tensor]
    ) -> list[tuple[str, Tensor]]:
        # A consumer's autocast would round the product of an adapter's matrices.
        with _on_shards(), torch.autocast(self.platform.device.type, enabled=False):
            return [item for piece in pieces for item in piece.build(whole, self.dtype).items()]

    def _hand_over(self, item: Any) -> Iterator[Any]:
        self.coordinator.suspended = self.leave
        yield item
        if self.has_left:
            raise RuntimeError(
                f"This iterator of {_WHAT} has ended, because a sharded model was called, stepped, "
                "saved or streamed meanwhile. Take all weights first, or start a new stream."
            )
        self.coordinator.suspended = None

    def _start_next(self, wanted: bool) -> None:
        """Starts a bucket if none is in flight, and the one after it if both fit."""
        while self.waiting and len(self.started) < 2:
            if self.started and self.started[0].bytes + self.waiting[0].bytes > self.room:
                return
            bucket = self.waiting.popleft()
            try:
                if not self.coordinator.share(f"a bucket of {_WHAT}", wanted, operator.or_):
                    self.waiting.clear()
                    return
                self.started.append(bucket)
                with _on_shards():
                    with together(self.model_state, _WHAT):
                        bucket.allocate()
                    bucket.launch()
            except BaseException:
                self.waiting.clear()  # every rank has this error, or they can agree no more
                raise

    def leave(self) -> None:
        if self.has_left:
            return
        self.has_left, self.coordinator.suspended = True, None
        if sys.is_finalizing() or not dist.is_initialized():
            return
        interrupted = isinstance(sys.exception(), KeyboardInterrupt)
        if interrupted or self.coordinator.failure is not None:
            self.waiting.clear()
        elif self.handed:
            self._take_back()
        with self.on_first_stream():
            while self.waiting or self.started:
                self._start_next(wanted=False)
                if self.started:
                    with _on_shards():
                        self.started.popleft().wait()
        # The host may write to offloaded shards next.
        self.coordinator.peers.streams.synchronize("copy-in")


def _check(model_state: ModelState, model: nn.Module, dtype: Any) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"dtype is {dtype!r}. Give a floating-point torch.dtype, such as torch.bfloat16, or "
            "None for the stored precision."
        )
    if empty := list(on_meta(model)):
        raise ValueError(
            f"There are no values to stream for {listing(empty)}, on 'meta'. "
            "Load or initialise the model first."
        )
    for each in dict.fromkeys([model_state, *inner_model_states(model)]):
        if each.coordinator is not model_state.coordinator:
            raise ValueError(
                f"The parts of this {type(model).__name__} are sharded over different ranks, "
                f"{model_state.peers.ranks} and {each.peers.ranks}. Stream each part by itself."
            )
        each.refresh()
