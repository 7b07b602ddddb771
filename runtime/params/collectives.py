"""Collectives on buckets of weights, in flight on streams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.comm.errors import PeerFailed
from fsdpc.runtime.comm.streams import Event, Job, Turn
from fsdpc.runtime.comm.tape import named
from fsdpc.runtime.comm.transport import Scales
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.layouts.hooked import Packing
from fsdpc.runtime.params.weight import Copy, Weight

Bucket = Sequence[Weight]


class Transfer:
    """The jobs that one collective has queued. It holds none of the collective's results."""

    def __init__(self, kind: str, layer: str, comm: Communicator) -> None:
        self.kind, self.layer, self.comm = kind, layer, comm
        self.events: list[Event] = []

    def queue(self, stream: str, kind: str, job: Job, on_link: bool) -> None:
        layer, streams = self.layer, self.comm.streams
        tape = streams.tape
        taped = job if tape is None else lambda turn: job(tape.span(stream, kind, layer, turn))
        with named(kind, layer), self.comm.waits.on(f"to start the {kind} of {layer!r}"):
            self.events.append(streams.submit(stream, taped, self.events[-1:], on_link))

    def wait(self) -> None:
        if not self.events:
            return
        kind, layer, tape = self.kind, self.layer, self.comm.streams.tape
        waiting = named(f"wait for {kind}", layer)
        try:
            with (
                tape.span("compute", "wait", f"{kind} of {layer}", waiting) if tape else waiting,
                self.comm.waits.on(f"for the {kind} of {layer!r}"),
            ):
                for event in self.events:
                    event.wait()
        except RuntimeError as error:
            raise PeerFailed(
                f"fsdpc waited for the {kind} of {layer!r}, which failed. "
                f"Look for an earlier error on another rank. The backend said: {error}"
            ) from error
        finally:
            self.events = []  # only now, since a thread of the script's may be waiting too


class Collective:
    """One collective on a bucket: `start` queues it, and `wait` makes compute wait for it.

    `copy_stream` moves offloaded shards between the host and the device.
    """

    kind: str
    comm: Communicator | None = None

    def __init__(self, bucket: Bucket, stream: str, copy_stream: str = "copy-out") -> None:
        self.bucket, self.stream, self.copy_stream = bucket, stream, copy_stream
        self.group, self.comms = bucket[0].group, bucket[0].comms
        self.device = self.comms.comm.device
        self.transfer = Transfer(self.kind, bucket[0].layer, self.comms.comm)
        self.wait = self.transfer.wait
        self.launched = False

    def start(self) -> Self:
        """Queues the collective once. A call that runs out of memory can be retried, and the peers
        still see only one collective.
        """
        if not self.launched:
            self.prepare_and_submit()
        return self

    def prepare_and_submit(self) -> None:
        raise NotImplementedError

    def submit(self, job: Job) -> None:
        # A list, because a job that held `self` would tie its buffers into a reference cycle.
        entered: list[bool] = []
        on_link = self.comm is None or not self.comm.own_queue
        try:
            self.transfer.queue(self.stream, self.kind, lambda t: job(_Noting(t, entered)), on_link)
            entered.append(True)
        finally:
            self.launched = bool(entered)

    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        def job(turn: Turn) -> None:
            with turn:
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)

        self.transfer.queue(self.copy_stream, "copy", job, on_link=False)


class _Noting:
    """Wraps a `Turn`, and appends to `entered` when the job's transfer ends without an error."""

    __slots__ = ("turn", "entered")

    def __init__(self, turn: Turn, entered: list[bool]) -> None:
        self.turn, self.entered = turn, entered

    def __enter__(self) -> None:
        self.turn.__enter__()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if kind is None:
            self.entered.append(True)
        self.turn.__exit__(kind, error, trace)


class Gather(Collective):
    """Owns a bucket's unsharded copies, from `start` until `release`."""

    kind = "all-gather"
    dtype: torch.dtype | None = None  # in place of the one that the weights compute in

    def __init__(self, bucket: Bucket, stream: str, copy_stream: str = "copy-in") -> None:
        super().__init__(bucket, stream, copy_stream)
        self.copies: dict[Weight, Copy] = {}
        # Kept for a second try after running out of memory, since a hook may communicate.
        self.packed: dict[Weight, tuple[list[Tensor], Packing]] = {}

    def prepare_and_submit(self) -> None:
        comm, bucket = self.comms.gather_comm, self.bucket
        hooked = [w for w in bucket if isinstance(w, HookedWeight) and self.dtype is None]
        if hooked:
            bucket = [weight for weight in bucket if weight not in hooked]
        shards = [weight.shard_to_send() for weight in bucket]
        dtype, empty = self.dtype or self.bucket[0].gather_dtype, comm.platform.buffers.empty
        rows = [empty((comm.size, weight.width), dtype) for weight in bucket]
        rebuilt = {w: w.layout.rebuild(row) for w, row in zip(bucket, rows, strict=True)}
        buffers: dict[Weight, Tensor] = {w: w.new_buffer(self._pack(w)) for w in hooked}
        if self.group.offloads and shards:
            on_host, shards = shards, [torch.empty_like(s, device=self.device) for s in shards]
            self.copy(shards, on_host)
        for weight, (sent, packing) in self.packed.items():
            shards, rows = shards + sent, rows + packing.rows(buffers[weight])
            rebuilt[weight] = buffers[weight].data, None
        send = self.sending(shards, rows)
        finishers = [finish for _, finish in rebuilt.values() if finish is not None]

        def job(turn: Turn) -> None:
            send(turn)
            for finish in finishers:
                finish()

        with compat.no_torch_function():
            self.copies = {w: Copy(w, each[0], self.transfer) for w, each in rebuilt.items()}
        self.submit(job if finishers else send)
        self.packed = {}

    def sending(self, shards: list[Tensor], rows: list[Tensor]) -> Job:
        """The job that fills `rows` from all ranks' `shards`."""
        return self.comms.gather_comm.transport.gather(shards, rows)

    def _pack(self, weight: HookedWeight) -> Packing:
        if weight not in self.packed:
            self.packed[weight] = weight.pack()
        return self.packed[weight][1]

    def arrived(self) -> Mapping[Weight, Copy]:
        self.wait()
        return self.copies

    def narrow(self) -> list[Copy]:
        """Returns this rank's slice of each copy, for resharding to fewer ranks."""
        comm, parts = self.comms.inner_comm, []
        assert comm is not None
        for weight, copy in self.arrived().items():
            width = -(-copy.tensor.numel() // comm.size)
            part = copy.tensor.reshape(-1)[comm.rank * width : (comm.rank + 1) * width]
            parts.append(Copy(weight, part.clone(), self.transfer, copy))
        return parts

    def start_from(self, parts: list[Copy]) -> None:
        """Starts to gather the slices that `narrow` returned, among the smaller group of ranks."""
        comm, gathered = self.comms.inner_comm, []
        assert comm is not None
        if self.launched:
            return
        for part in parts:
            weight, count = part.weight, part.weight.shape.numel()
            gathered.append(rows := part.tensor.new_empty(comm.size, -(-count // comm.size)))
            unsharded = rows.view(-1)[:count].view(weight.shape).data
            self.copies[weight] = Copy(weight, unsharded, self.transfer, part)
        self.submit(comm.transport.gather([part.tensor for part in parts], gathered))

    def release(self) -> None:
        self.wait()
        self.copies = {}


class Reuse(Gather):
    """A program's gather whose copies are in the table. It sends nothing.

    It holds only pinned copies, which the table drops when a forward ends. Any other copy that has
    been dropped meanwhile is requested where it is read.
    """

    def prepare_and_submit(self) -> None:
        pass

    def arrived(self) -> Mapping[Weight, Copy]:
        found = self.copies | {w: w.copy for w in self.bucket if w.copy is not None}
        self.copies = {weight: copy for weight, copy in found.items() if copy.is_pinned}
        for copy in found.values():
            copy.arrival.wait()
        return found


class Reduction(Collective):
    """A collective whose result is one flat tensor, with this rank's shard of each gradient."""

    is_last = True  # no all-reduce follows
    result: Tensor | None = None  # set once all of its work is queued
    copied_out: Event | None = None  # the host may read an offloaded result after this

    def scales(self, dtype: torch.dtype) -> Scales:
        return Scales.split(1 / (self.group.divide_factor or self.comms.divisor), dtype)

    def new_output(self) -> Tensor:
        size = sum(weight.width for weight in self.bucket)
        return torch.empty(size, dtype=self.bucket[0].reduce_dtype, device=self.device)

    def submit_into(self, out: Tensor, job: Job) -> None:
        """`job` fills `out`. An offloaded result then goes to the host, in the weights' dtype."""
        if not (self.is_last and self.group.offloads):
            self.submit(job)
            self.result = out
            return
        dtypes = {weight.dtype for weight in self.bucket}
        dtype = dtypes.pop() if len(dtypes) == 1 else out.dtype
        on_host = self.comms.comm.platform.empty_on_host(out.shape, dtype, self.group.pins)
        hops = [out, *([torch.empty_like(out, dtype=dtype)] if dtype != out.dtype else []), on_host]
        self.submit(job)
        self.copy(hops[1:], hops[:-1])
        self.result, self.copied_out = on_host, self.transfer.events[-1]

    def finish(self, into_grad: bool) -> None:
        """Hands the result to the weights. For an offloaded one, the host waits."""
        self.wait()
        if self.copied_out is not None:
            self.copied_out.synchronize()
        result, self.result = self.result, None
        if result is None:  # it ran out of memory, so the step fails
            return
        start = 0
        for weight in self.bucket:
            if self.is_last:
                weight.gradient.add_reduced(result, start, weight.param, into_grad)
            else:
                weight.gradient.add_partial(result[start : start + weight.width])
            start += weight.width


class Reduce(Reduction):
    """Averages the local gradients that a bucket has accumulated, or zeros in their place."""

    kind = "reduce-scatter"

    def prepare_and_submit(self) -> None:
        group, out = self.group, self.new_output()
        comm = self.comm = self.comms.reduce_comm
        is_last = self.is_last = self.comms.replica_comm is None
        scales = self.scales(out.dtype)
        gradients = [w.gradient.outgoing(self.device, w.compute_dtype) for w in self.bucket]
        transfer = comm.transport.reduce(
            gradients, out, scales if is_last else scales._replace(after=1.0)
        )

        def job(turn: Turn) -> None:
            transfer(turn)
            if is_last:
                group.run_hook(out)

        self.submit_into(out, job)
        for weight in self.bucket:
            weight.gradient.local = None


class AllReduce(Reduction):
    """Sums over the replicas what the reduce-scatters have left, and completes the scaling."""

    kind = "all-reduce"

    def prepare_and_submit(self) -> None:
        group, bucket, out = self.group, self.bucket, self.new_output().zero_()
        comm = self.comm = self.comms.replica_comm
        assert comm is not None
        parts = out.split_with_sizes([weight.width for weight in bucket])
        pairs = zip(parts, (weight.gradient.partial for weight in bucket), strict=True)
        found = [(part, partial) for part, partial in pairs if partial is not None]
        if found:
            compat.copy_each([part for part, _ in found], [partial for _, partial in found])
        scale = self.scales(out.dtype).after

        def job(turn: Turn) -> None:
            with turn:
                dist.all_reduce(out, group=comm.transport.group)
            if scale != 1:
                out.mul_(scale)
            group.run_hook(out)

        self.submit_into(out, job)
        for weight in bucket:
            weight.gradient.partial = None


def into_buckets(weights: Sequence[Weight]) -> list[list[Weight]]:
    """The fewest buckets that can carry `weights`."""
    buckets: dict[object, list[Weight]] = {}
    for weight in weights:
        key = (weight.comms, weight.gather_dtype, weight.reduce_dtype)
        buckets.setdefault(key, []).append(weight)
    return list(buckets.values())
