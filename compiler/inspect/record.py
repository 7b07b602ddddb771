"""Records a real step, and draws it beside its forecast."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from torch import nn

from fsdpc.compiler.inspect.dump import new_folder
from fsdpc.compiler.inspect.explain import latest_plan
from fsdpc.compiler.options import check_folder
from fsdpc.passes.analysis.clock import Span
from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.ir.step import Step
from fsdpc.runtime.comm.tape import Tape
from fsdpc.runtime.model.interceptor import require_model_state
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.profiling.calibrate import measure_device

CALIBRATION_FORMAT = 1


@contextlib.contextmanager
def record(model: nn.Module, folder: str | os.PathLike[str]) -> Iterator[None]:
    """Times the step that runs in the block, on every stream. It never communicates.

    `folder/rank<r>/step<n>/` then holds `report.html`, `trace.json` for Perfetto, and
    `calibration.json` for `fsdpc plan`.
    """
    from fsdpc.compiler.inspect.report.page import write_report
    from fsdpc.compiler.inspect.report.perfetto import write_trace

    model_state = require_model_state(model, "fsdpc.record")
    root, streams = (
        check_folder(folder, "The folder of fsdpc.record"),
        model_state.peers.streams,
    )
    if streams.tape is not None:
        raise RuntimeError("fsdpc.record was called inside fsdpc.record. Use one at a time.")
    tape = streams.tape = Tape(streams.mark, streams.seconds)
    try:
        yield
    finally:
        streams.tape = None
    measured = [Span(*each) for each in tape.spans()]
    if not any(span.kind == "forward" for span in measured):
        raise RuntimeError(
            "The block of fsdpc.record never called the model. Put one training step inside it."
        )
    plan, count = latest_plan(model_state, "fsdpc.record")
    stages, out = plan.select(count).lowering.stages(), new_folder(root, "step")
    title = type(model_state.model).__name__
    write_report(out / "report.html", stages, title=title, microbatches=count, measured=measured)
    write_trace(out / "trace.json", simulate(Step.parse(stages[-1][1]), count).spans, measured)
    (out / "calibration.json").write_text(json.dumps(_calibration(model_state), indent=1) + "\n")


def _calibration(model_state: ModelState) -> dict[str, Any]:
    assert model_state.measurements.links is not None and model_state.scheduler.latest is not None
    link, costs = next(iter(model_state.measurements.links.items()))
    on_link = (weight for weight in model_state.weights if weight.comms.link == link)
    weight = max(on_link, key=lambda each: each.unsharded_bytes)
    first, second, *_ = sorted(weight.comm.ranks) * 2
    transport = weight.comm.transport
    device = measure_device(weight.comm, weight.compute_dtype, weight.unsharded_bytes)
    return {
        "format": CALIBRATION_FORMAT,
        "device": device.name,
        "ranks": weight.comm.size,
        **({"stride": second - first} if second - first > 1 else {}),
        "memory_bytes": model_state.scheduler.latest.memory.usable,
        "link": costs._asdict(),
        "flops_per_second": {str(device.dtype).removeprefix("torch."): device.flops_per_second},
        "memory_bytes_per_second": device.bytes_per_second,
        "gather_scratch": transport.gather_buffer(weight.unsharded_bytes)
        / max(weight.unsharded_bytes, 1),
        "reduce_scratch": transport.reduce_buffer(weight.unsharded_bytes, False, weight.comm.size)
        / max(weight.unsharded_bytes, 1),
    }
