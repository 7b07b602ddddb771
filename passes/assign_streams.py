"""Takes the collectives off the compute stream."""

from __future__ import annotations

from dataclasses import dataclass

from fsdpc.passes.mlir import Step

STREAMS = {"fsdp.all_gather": "gather", "fsdp.reduce_scatter": "reduce"}


@dataclass(frozen=True)
class AssignStreams:
    """Afterwards every collective names its stream. Gathers and reductions have one each, so that
    the copies of one overlap the transfer of the other. A stream set by hand is kept.

        "fsdp.all_gather"(%s)    =>    "fsdp.all_gather"(%s) {stream = "gather"}
    """

    def __call__(self, step: Step) -> None:
        for op in step.ops():
            if op.name in STREAMS and "stream" not in op.attrs:
                op.set(stream=STREAMS[op.name])
