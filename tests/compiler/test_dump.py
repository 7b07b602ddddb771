"""Dumps, recorded steps and profiler names, and the page that walks through them."""

import json
import logging
import re
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch.profiler import profile
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fsdpc
from fsdpc.compiler.inspect import torch_dialect
from fsdpc.compiler.schedule import emitter
from fsdpc.passes import pipeline
from fsdpc.passes.ir.step import Step
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.runtime.params import collectives
from tests.runtime.test_runtime import patched
from tests.support import models
from tests.support.oracle import Pair, traffic

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/dumps.md").read_text()


def run_example(*arguments):
    runpy.run_path(str(ROOT / "examples/dump.py"))["main"](*arguments)


@pytest.fixture(scope="module")
def dump(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    ranks(2).run(run_example, str(folder))
    return folder


def check_excerpts(page, dump, count):
    excerpts = re.findall(r"`(\w+\d/[\w.-]+)`[^\n]*\n\n```\w*\n(.*?)\n```", page, re.DOTALL)
    assert len(excerpts) == count
    for name, excerpt in excerpts:
        lines = iter((dump / "rank0" / name).read_text().splitlines())
        for wanted in excerpt.splitlines():
            pattern = ".*".join(map(re.escape, wanted.split("...")))
            assert any(re.fullmatch(pattern, line) for line in lines), (name, wanted)


def test_the_page_is_true_of_recomputation(ranks, tmp_path):
    ranks(2).run(run_example, str(tmp_path), "min")
    check_excerpts(PAGE.partition("## Recomputation")[2], tmp_path, 2)
    events = json.loads((tmp_path / "rank0/step0/trace.json").read_text())["traceEvents"]
    assert [event["pid"] for event in events if event.get("cat") == "recompute"] == [1, 2]


def test_the_page_is_true(dump):
    check_excerpts(PAGE.partition("## Recomputation")[0], dump, 6)
    for rank in ("rank0", "rank1"):
        folders = sorted(each.name for each in (dump / rank).iterdir())
        assert folders == ["graph0", "graph1", "plan0", "plan1", "plan2", "step0"]


def test_files_are_in_pipeline_order_and_parse(dump):
    files = [*dump.glob("rank1/graph1/0*"), *dump.glob("rank1/plan1/[0-9]*")]
    files.sort(key=lambda file: file.name)
    assert [int(file.name[:2]) for file in files] == list(range(len(files)))
    assert [file.stem[3:] for file in files] == [
        *("dynamo", "region_1_forward", "region_1_backward", "import"),
        *map(pipeline.pass_name, pipeline.PIPELINE),
        "step",
    ]
    assert emitter.emit(Step.parse(files[-2].read_text())) == files[-1].read_text()
    assert re.search(r'dump.py":16:0', files[-2].read_text())
    modules = "\n// -----\n".join(file.read_text() for file in files if file.suffix == ".mlir")
    tool = Path(sys.executable).with_name("torch-mlir-opt")
    command = [tool, "--allow-unregistered-dialect", "--split-input-file"]
    subprocess.run(command, input=modules, text=True, check=True, capture_output=True)


def test_a_recorded_step_has_every_stream(dump):
    events = json.loads((dump / "rank0/step0/trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len({event["pid"] for event in slices}) == 2
    for pid in {event["pid"] for event in slices}:
        kinds = [event["cat"] for event in slices if event["pid"] == pid]
        for kind in ("forward", "backward", "all-gather", "reduce-scatter"):
            assert kinds.count(kind) >= 2, kind
    assert any(event["cat"] == "optimizer" and event["dur"] > 0 for event in slices)
    calibration = json.loads((dump / "rank0/step0/calibration.json").read_text())
    assert calibration["ranks"] == 2 and calibration["flops_per_second"]["float32"] > 0


def misuse_record(folder):
    pair = Pair(models.mlp, kernels=None)
    with (
        pytest.raises(RuntimeError, match="never called the model"),
        fsdpc.record(pair.model, folder),
    ):
        pass
    with pytest.raises(ValueError, match="is 3. Give the path"), fsdpc.record(pair.model, 3):
        pass
    with pytest.raises(ZeroDivisionError), fsdpc.record(pair.model, folder):
        raise ZeroDivisionError
    step = fsdpc.forward_backward(pair.model, models.square_loss)
    step([0, 1, 2])
    if pair.rank == 1:
        with fsdpc.record(pair.model, folder):
            step([0, 1, 2])
    else:
        step([0, 1, 2])


def test_one_rank_records_a_loop_after_misuse(ranks, tmp_path):
    ranks(2).run(misuse_record, str(tmp_path))
    (trace,) = tmp_path.glob("*/*/trace.json")
    events = json.loads(trace.read_text())["traceEvents"]
    heads = [e for e in events if e.get("cat") == "forward" and "head" in e["name"]]
    assert trace.parts[-3] == "rank1" and len(heads) == 2 * 3


def train_varying(folder):
    def body(model, seed):
        model(models.rows(seed, 4 + seed // 100)).square().mean().backward()

    pair = Pair(models.mlp, dump=folder).train(body)
    return [param.to_local().tolist() for param in pair.model.parameters()]


def test_dumping_changes_nothing_and_recompiles_say_why(ranks, tmp_path):
    assert ranks(1).run(train_varying, str(tmp_path)) == ranks(1).run(train_varying, None)
    (again, *_) = [
        f for f in tmp_path.glob("*/graph*/cause.txt") if "size mismatch" in f.read_text()
    ]
    assert "vtensor<[?,12]" in next(again.parent.glob("01-*.mlir")).read_text()
    assert any("inputs grew" in file.read_text() for file in tmp_path.glob("*/plan*/cause.txt"))


def dump_with_faults(folder):
    def refuse(*_):
        raise NotImplementedError("no such op")

    with patched(torch_dialect, "to_torch_dialect", refuse):
        pair = Pair(models.mlp, dump=folder).train(steps=2)
    with (
        patched(collectives.Gather, "start", lambda gather: 1 / 0),
        pytest.raises(ZeroDivisionError) as info,
    ):
        pair.backward()
    with pytest.raises(MemoryBudgetError):
        Pair(models.mlp, kernels=None, dump=folder, memory_budget=10).backward()
    return [(frame.filename, frame.line) for frame in traceback.extract_tb(info.tb)]


def test_faults_show_in_the_dump(ranks, tmp_path):
    (frames,) = ranks(1).run(dump_with_faults, str(tmp_path))
    fx = (tmp_path / "rank0/graph0/02-region_0_backward.py").read_text()
    assert "# NotImplementedError: no such op" in fx and "aten.mm" in fx
    ((file, line),) = [frame for frame in frames if frame[0].endswith("step.py")]
    assert Path(file).is_relative_to(tmp_path) and "rt.all_gather(" in line
    (error,) = tmp_path.glob("*/*/error.txt")
    assert "No plan meets" in error.read_text() and (error.parent / "03-import.mlir").exists()


def dump_where_one_rank_cannot(folder):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fsdpc").addHandler(handler)
    Pair(models.mlp, kernels=None, dump=folder).train()
    logging.getLogger("fsdpc").removeHandler(handler)
    return messages


def test_a_dump_that_cannot_be_written_stops_nobody(ranks, tmp_path):
    (tmp_path / "rank1").write_text("in the way")
    first, second = ranks(2).run(dump_where_one_rank_cannot, str(tmp_path))
    assert not first and "dump is incomplete" in second[0]


class Selective(models.Net):
    def forward(self, x):
        def contexts():
            return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
        return self.head(x)


def profiled_names(kind, kernels):
    pair = Pair(lambda: (kind(), models.square_loss), kernels=kernels).train(steps=2)
    with profile() as recorded:
        pair.train(steps=1)
    return {re.sub(r"region_\d+", "region", event.name) for event in recorded.events()}


def test_the_profiler_shows_layers(ranks):
    names = ranks(2).run(profiled_names, models.Net, "eager")[0]
    for what in ("all-gather", "reduce-scatter", "wait for all-gather", "region backward"):
        assert f"fsdpc::{what} (blocks.0)" in names
    assert {"fsdpc::region forward (blocks.2)", "fsdpc::forward (head)"} <= names
    assert "fsdpc::forward (blocks.1)" in ranks(2).run(profiled_names, Selective, None)[0]


def regather_by_leaving_a_pass_out():
    seen = []
    passes = ["-keep-weights", ("plan", lambda step: seen.append(len(step.ops())))]
    pair = Pair(models.mlp, kernels=None, passes=passes).train()
    with traffic() as sent:
        pair.train(steps=1)
    assert seen and fsdpc.explain(pair.model).wire_bytes == sent.bytes
    return sent.wire(pair.model_state)


def test_passes_can_be_added_and_left_out(ranks):
    assert ranks(2).run(regather_by_leaving_a_pass_out)[0] > 2.5
    with pytest.raises(ValueError, match=r"options\['passes'\]"):
        torch.compile(models.Net(), backend="fsdpc", options={"passes": ["-verify"]})
