"""The questions of `fsdpc plan`. A planner that took no part in a search checks its answer."""

import itertools
import os
import re
import sys
from dataclasses import replace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from fsdpc.cli.main import main
from fsdpc.compiler.offline.devices import PRESETS
from fsdpc.compiler.offline.hardware import Hardware
from fsdpc.compiler.offline.job import Job
from fsdpc.compiler.offline.models import Source
from fsdpc.compiler.offline.planning.ahead import fsdp2_ahead
from fsdpc.compiler.offline.planning.fsdp2 import fsdp2_of
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.search.script import script_of
from tests.cli.test_plan_command import HERE, WORDS, Tied
from tests.support.ranks import DEVICE

MODEL = f"{__name__}:splittable"
# With no compiling, a trace takes a fraction of a second.
EAGER = "--device h100 --eager-layers --eager-loss"
JOB = Job(2, checkpointing="none", compiled_layers=False, compiled_loss=False)


def splittable():
    model = Tied()
    del model.blocks[2]
    model.tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
    return model


def short(batch, seq):
    if seq > 256:
        raise ValueError("too long")
    return splittable()


@pytest.fixture(scope="module")
def outcome():
    planner = Planner(Source("model", splittable), None, Hardware(PRESETS["h100"]))
    return lambda **fields: planner.plan(replace(JOB, **fields))[0]


def flags_of(fields):
    words = (f"--{name.replace('_', '-')} {value}" for name, value in fields.items())
    return f"{EAGER} --checkpointing none {' '.join(words)}"


@pytest.mark.parametrize(
    ("name", "given", "step"),
    [
        ("batch", {"world_size": 2, "seq": 64, "budget": 3_000_000}, 1),
        ("seq", {"world_size": 2, "budget": 5_000_000}, 128),
        ("world_size", {"seq": 8, "budget": 400_000}, -8),
    ],
)
def test_the_answer_fits_and_its_neighbour_does_not(name, given, step, plan, outcome):
    result = plan(MODEL, f"{flags_of(given)} --find {name.replace('_', '-')}")
    found = result["search"]["found"][name]
    answer, neighbour = (outcome(**given, **{name: size}) for size in (found, found + step))
    assert answer.fits and not neighbour.fits
    assert (result[name], result["peak_bytes"]) == (found, answer.peak_bytes)
    assert [each["peak_bytes"] for each in result["search"]["candidates"]] == [
        answer.peak_bytes,
        neighbour.peak_bytes,
    ]


def test_a_search_stops_where_the_model_refuses(plan):
    result = plan(f"{__name__}:short", flags_of({"world_size": 2, "find": "seq"}))
    assert result["seq"] == 256 and "--seq 384 is refused" in result["notes"][-1]


def test_the_best_layout_beats_every_other(plan, outcome):
    given = {"world_size": 2, "seq": 256, "global_batch": 4, "budget": 2_400_000}
    result = plan(MODEL, f"{flags_of(given)} --find layout")
    sizes = itertools.product((1, 2), (1, 2), (1, 2), (False, True))
    names = "replicas", "tensor_parallel", "batch", "offload"
    layouts = [dict(zip(names, each, strict=True)) for each in sizes if each[:2] != (2, 2)]
    outcomes = [outcome(**given, **layout) for layout in layouts]
    assert result["step_seconds"] == min(each.step_seconds for each in outcomes if each.fits)
    assert result["step_seconds"] > min(each.step_seconds for each in outcomes)  # memory binds
    assert outcome(**given, **result["search"]["found"]).step_seconds == result["step_seconds"]
    assert result["tokens_per_step"] == 4 * 256
    times = [each["step_seconds"] for each in result["search"]["candidates"]]
    assert len(times) > 2 and times == sorted(times)


def test_the_text_of_a_search(capsys):
    flags = flags_of({"world_size": 2, "seq": 8, "global_batch": 4, "batch": 1, "tokens": "1.5B"})
    assert main(["plan", MODEL, *flags.split(), "--find", "layout", "--replicas", "2"]) == 0
    text, progress = capsys.readouterr()
    assert text.startswith("The fastest layout that fits: --replicas 2 --batch 1 --microbatches 2")
    assert 'backend="fsdpc"' in text and "no checked run had" in text
    assert re.search(r"\ntokens/s .*\+/-\d+%\n(.*\n)+time for 1.5B tokens .*\nGPU-hours", text)
    assert "planning --world-size 2 --replicas 2 --microbatches 2" in progress


def run_script(lines):
    names = {"torch": torch, "fsdpc": fsdpc, "init_device_mesh": init_device_mesh}
    names |= {"model": Tied(), "loss_fn": lambda model, ids: model(ids)}
    source = "\n".join(lines).replace('"cuda"', repr(DEVICE))
    exec(source.replace("options = {", 'options = {"kernels": "eager",'), names)
    names["step"](torch.randint(WORDS, (2, 1, 8)))
    gradient = names["model"].head.weight.grad
    return tuple(gradient.device_mesh.shape), gradient.to_local().device.type


def test_the_printed_script_runs_the_layout(ranks):
    job = replace(JOB, replicas=2, microbatches=2, offload=True, budget=10**9)
    assert ranks(2).run(run_script, script_of(job)) == [((2, 1), "cpu")] * 2


def test_more_ranks_make_up_only_for_what_settings_cannot(plan, outcome):
    given = {"world_size": 1, "seq": 64, "batch": 4, "budget": 950_000}
    remedies = plan(MODEL, flags_of(given))["remedies"]
    rates = [each["tokens_per_second_per_rank"] for each in remedies]
    assert rates == sorted(rates, reverse=True)
    (changes,) = (each["changes"] for each in remedies if "world_size" in each["changes"])
    ranks = changes["world_size"]
    assert outcome(**given | changes).fits
    assert not outcome(**given | {"world_size": ranks}).fits  # more ranks alone are not enough
    leanest = {"batch": 1, "checkpointing": "full", "world_size": ranks // 2}
    assert not outcome(**given | leanest).fits


def test_the_time_of_a_run_and_the_utilisation(plan):
    result = plan(MODEL, flags_of({"world_size": 4, "seq": 8, "microbatches": 2, "tokens": 6400}))
    for column in (result, result["fsdp2"]):
        assert column["total_seconds"] == pytest.approx(100 * column["step_seconds"])
        assert column["gpu_hours"] == pytest.approx(4 * column["total_seconds"] / 3600)
        attention = 2 * 12 * 64 * 4.5  # for a token, in two layers
        flops = 6400 * (6 * result["parameters"] + attention)
        assert column["mfu"] == pytest.approx(flops / (4 * 989e12 * column["total_seconds"]))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seq 8", "Give --world-size"),
        ("--world-size 2 --seq 8 --find seq", "leave that flag out"),
        ("--world-size 2 --seq 8 --find layout", "needs --global-batch"),
        ("--world-size 2 --find batch", "Give --seq"),
        ("--world-size 2 --seq 8 --global-batch 3", "must be a multiple of 2"),
        ("--world-size 2 --seq 8 --global-batch 4 --microbatches 3", "makes 2 microbatches"),
        ("--world-size 2 --seq 8 --global-batch 3 --find layout", "No layout suits"),
        ("--world-size 2 --seq 8 --load-in-4bit", "needs --lora"),
        ("--world-size 2 --seq 8 --lora 4 --tensor-parallel 2", "Leave one out"),
        ("--world-size 2 --seq 8 --image-size 64", "needs --images"),
        ("--world-size 2 --seq 8 --images 1", "cannot make the inputs of Tied"),
    ],
)
def test_a_question_that_cannot_be_asked_is_refused(flags, words, capsys):
    assert main(["plan", f"{HERE}:Tied", *EAGER.split(), *flags.split()]) == 1
    out, err = capsys.readouterr()
    assert not out and words in err.splitlines()[-1]


def test_a_second_process_makes_the_same_column(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    planner = Planner(Source("model", splittable, is_config=True), None, Hardware(PRESETS["h100"]))
    job = replace(JOB, seq=8, checkpointing="auto")
    with fsdp2_ahead(planner, job) as started:
        column = fsdp2_of(planner, job, started)
    assert list(planner.rehearsals) == [job.traced] or sys.platform != "linux"
    assert column == fsdp2_of(planner, job)
