"""Takes the collectives off the compute stream."""

from dataclasses import dataclass

from fsdpc.passes.ir import dialect
from fsdpc.passes.ir.dialect import AllGatherOp, AllReduceOp, ReduceScatterOp
from fsdpc.passes.ir.step import Step

_STREAMS = {AllGatherOp: "gather", ReduceScatterOp: "reduce", AllReduceOp: "all-reduce"}


@dataclass(frozen=True)
class AssignStreams:
    """Afterwards every collective names its stream. Each kind has its own, so that the copies of
    one overlap the transfer of another, and so have an offloaded shard's copies to and from the
    host. A stream set by hand is kept.

        "fsdp.all_gather"(%s)    =>    "fsdp.all_gather"(%s) {stream = "gather"}
    """

    needs = ("insert-all-gathers", "insert-reduce-scatters", "insert-all-reduces")

    def __call__(self, step: Step) -> None:
        for op in step.find(dialect.Collective):
            if op.stream is None:
                op.stream = _STREAMS[type(op)]
                if dialect.settings_of(op.shard).offloaded_bytes is not None:
                    op.copy_stream = "copy-in" if isinstance(op, AllGatherOp) else "copy-out"
