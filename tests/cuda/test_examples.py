"""The whole forms of the README's two scripts, as they are."""

import runpy

from tests.cuda.jobs import assert_steady
from tests.support.cuda.steps import counting
from tests.test_project import ROOT


def run(name):
    with counting() as steps:
        variables = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert len(steps) == 8
    return steps, variables


def test_the_plain_loop():
    steps, variables = run("finetune.py")
    assert_steady(steps, variables["model"])


def test_the_trainer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps, variables = run("sft.py")
    assert_steady(steps, variables["trainer"].model)
    assert (tmp_path / "results/sft/model.safetensors").is_file()
