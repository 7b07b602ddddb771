"""Dumps and calibrations of a released version still open."""

import json
from pathlib import Path

import pytest

from fsdpc.cli.main import main
from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.step import VERSION, Step
from tests.support.golden import opt

DATA = Path(__file__).parents[1] / "data"
OLD = DATA / "c96fbed"


def ops(text):
    """Without the update, which an upgrade adds, and so without locations, which that renumbers."""
    lines = Step.parse(text).text().splitlines()
    return [line for line in lines[1:] if "fsdp.update" not in line]


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("*/*/*.mlir")), ids=lambda path: "-".join(path.parts[-3:])
)
def test_a_dump_verifies_and_can_be_finished(path):
    text, rest = path.read_text(), ["--start-after", path.stem]
    upgraded = opt(text)
    assert ops(upgraded) == ops(text) and opt(upgraded) == upgraded
    assert f"fsdp.version = {VERSION} " in upgraded and "scratch" not in upgraded
    program = opt(text, *rest, "--emit-python")
    compile(program, "step.py", "exec")
    if path.stem not in ("import", "bucket"):  # the planner may choose otherwise by now
        assert program == path.with_name("program.txt").read_text()


@pytest.mark.parametrize("folder", ["c96fbed/loop", "62f502e/rewritten"])
def test_buffers_for_the_whole_step_are_still_counted(folder):
    text = (DATA / folder / "verify.mlir").read_text()
    step = Step.parse(opt(text))
    assert Costs.of(step).other == 200  # a bucket for gathers, and one for reductions
    assert simulate(step, 4).peak_bytes == Forecast.of(step).peak


def test_the_first_versions_budget_rises_only_by_what_it_did_not_count(tmp_path, capsys):
    text = (OLD / "offload_edited" / "verify.mlir").read_text()
    assert "budget = 500" in text and Costs.of(Step.parse(opt(text))).budget == 600
    (path := tmp_path / "less.mlir").write_text(text.replace("budget = 500", "budget = 499"))
    assert main(["opt", str(path)]) == 1 and "[budget]" in capsys.readouterr().err


def test_a_later_version_is_refused(tmp_path, capsys):
    text = opt((OLD / "loop" / "verify.mlir").read_text())
    (path := tmp_path / "later.mlir").write_text(
        text.replace("fsdp.version = ", "fsdp.version = 9")
    )
    assert main(["opt", str(path)]) == 1 and "Upgrade fsdpc" in capsys.readouterr().err


def test_a_calibration_gives_a_forecast(capsys):
    flags = ["--world-size", "2", "--calibration", str(OLD / "calibration.json"), "--json"]
    assert main(["plan", "tests.cli.test_plan_command:wide", *flags]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["device"] == "cpu" and summary["fits"] and summary["step_seconds"] > 0
