"""`fsdpc plan`. The functions that return models here are its `module:function` inputs."""

import dataclasses
import functools
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdpc.cli.main import main
from fsdpc.compiler.offline.devices import PRESETS, Device
from fsdpc.compiler.offline.hardware import Hardware
from fsdpc.compiler.offline.job import POLICIES, Job
from fsdpc.compiler.offline.models import Source, find_source
from fsdpc.compiler.offline.planning.fsdp2 import fsdp2_of
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.search.answer import as_flags
from fsdpc.runtime.model.interceptor import require_model_state
from tests.support.oracle import shard
from tests.support.ranks import DEVICE

ROOT = Path(__file__).parents[2]
HERE = "tests.cli.test_plan_command"
WIDTH, HIDDEN, WORDS, DEPTH = 64, 256, 128, 3
QUICK = "--checkpointing none --eager-layers --eager-loss"  # one trace, with nothing compiled


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.down(self.up(x).relu())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def partly_frozen():
    model = Tied()
    model.blocks[1].requires_grad_(False)
    return model


def noisy(batch):
    print("building")
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.empty(batch, 8)


class Branching(nn.Linear):
    def forward(self, x, on_weights):
        y = super().forward(x)
        return y[x > 0].exp() if (y if on_weights else x).sum() > 0 else y


def branches_on_inputs():
    return Branching(8, 8), (torch.eye(2, 8, device="cpu"), False)


def branches_on_weights():
    return Branching(8, 8), {"x": torch.ones(2, 8), "on_weights": True}


def frozen():
    return Tied().requires_grad_(False)


def wide():
    return nn.Sequential(nn.Linear(1024, 1024, bias=False)), torch.empty(1, 1024)


def experts():
    model = nn.Sequential(nn.Conv1d(64, 2, 1), nn.Conv1d(2, 2, 1))
    return model, torch.empty(1, 64, 4)


@pytest.fixture(scope="module")
def tied():
    return Planner(find_source(f"{HERE}:Tied", False), None, Hardware(PRESETS["h100"]))


def outline(trace, names):
    return [
        (site.kind, site.label, {names[n] for n in site.reads}, {names[n] for n in site.writes})
        for site in trace.sites
    ]


def real_trace():
    model = shard(partly_frozen())
    model(torch.randint(WORDS, (4, 32), device=DEVICE)).backward()
    model_state = require_model_state(model, "test")
    trace = model_state.scheduler.latest.trace
    return outline(trace, {weight.id: weight.name for weight in model_state.weights}), trace


@pytest.mark.sampled(0.5)
def test_the_trace_is_what_a_real_step_records(ranks):
    ((expected, real),) = ranks(1).run(real_trace)
    planner = Planner(Source("model", partly_frozen), None, Hardware(PRESETS["h100"]))
    job = Job(1, batch=4, seq=32, param_dtype="float32")
    trace = planner.rehearsal(job).trace
    assert outline(trace, {weight.id: weight.name for weight in planner.weights(job)}) == expected
    assert trace.size == real.size
    most = max(site.peak for site in real.sites)
    assert [site.live for site in trace.sites] == pytest.approx(
        [site.live for site in real.sites], abs=0.1 * most
    )
    assert max(site.peak for site in trace.sites) == pytest.approx(most, rel=0.15)


class CountsFlops(Device):
    def seconds(self, kernel):
        return kernel.flops


def test_checkpointing_trades_flops_for_memory():
    device = CountsFlops(**vars(PRESETS["h100"]))
    planner = Planner(Source("model", Tied), None, Hardware(device))
    flops, kept = {}, {}
    for policy in ("none", "selective", "full"):
        sites = planner.rehearsal(Job(2, batch=2, seq=16, checkpointing=policy)).trace.sites
        flops[policy] = [site.seconds for site in sites if site.label == "blocks.1"]
        kept[policy] = sites[2].live - sites[1].live
    tokens = 32
    products = 2 * tokens * WIDTH * (3 * WIDTH + 2 * HIDDEN)
    attention = 2 * 2 * WIDTH * 2 * (16 * 17 // 2)
    backward = 2 * products + 2.5 * attention
    # Utilisation counts nothing that is computed twice, such as attention's scores in backward.
    own = 3 * DEPTH * (products + attention) + 6 * tokens * WIDTH * WORDS
    assert [each.flops for each in planner.rehearsals.values()] == [own] * 3
    assert flops["none"] == [products + attention, backward]
    up = 2 * tokens * WIDTH * HIDDEN
    assert flops["selective"][1] == backward + up  # the second product
    assert flops["full"][1] == backward + products + attention - up  # nothing needs the last
    assert kept["none"] > kept["selective"] > kept["full"] == tokens * WIDTH * 2


class Recomputing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_models_own_checkpointing_counts():
    def build():
        model = Tied()
        model.blocks = nn.ModuleList(Recomputing() for _ in range(DEPTH))
        return model

    planner = Planner(Source("model", build), None, Hardware(PRESETS["h100"]))
    sites = planner.rehearsal(Job(2, batch=2, seq=16)).trace.sites
    assert sites[2].live - sites[1].live == 2 * 16 * WIDTH * 2


def test_wire_bytes_follow_from_the_weights():
    # With no time for launches, this model's compute is too short to hide a second gather.
    device = dataclasses.replace(PRESETS["h100"], launch_seconds=0.0)
    tied = Planner(find_source(f"{HERE}:Tied", False), None, Hardware(device))
    count = WIDTH * (WORDS + DEPTH * (3 * WIDTH + 2 * HIDDEN))
    job = Job(4, batch=2, seq=16, microbatches=3)
    outcome, fsdp2 = tied.plan(job)[0], fsdp2_of(tied, job)
    assert outcome.wire_bytes == 3 * count * (2 + 4)  # with room, one gather and one reduction
    assert fsdp2.wire_bytes == 3 * 3 * (count * (2 + 2 + 4) - 2 * WORDS * WIDTH)
    assert outcome.peak_bytes_by_kind["optimizer_state"] == 2 * 4 * count // 4
    assert outcome.tokens_per_second == pytest.approx(4 * 3 * 32 / outcome.step_seconds)
    hybrid = tied.plan(Job(4, replicas=2, batch=2, seq=16))[0]
    assert hybrid.wire_bytes == 2 * count * (2 + 4) + 2 * 4 * count


def test_remedies_fit_when_they_are_followed(plan):
    flags = "--world-size 2 --device a100 --batch 2 --seq 512 --budget 5MB --checkpointing none"
    result = plan(f"{HERE}:Tied", flags)
    assert not result["fits"] and result["peak_bytes"] > result["budget_bytes"] == 5e6
    assert sum(result["peak_bytes_by_kind"].values()) == result["peak_bytes"]
    peaks = {as_flags(each["changes"]): each["peak_bytes"] for each in result["remedies"]}
    assert "--checkpointing auto" in peaks
    again = plan(f"{HERE}:Tied", f"{flags} {(more := '--batch 1 --microbatches 2')}")
    assert again["fits"] and again["peak_bytes"] == peaks[more] <= 5e6


LONG = Job(2, batch=2, seq=512)


def test_the_planner_recomputes_only_what_the_budget_asks(tied):
    roomy, least = (tied.plan(replace(LONG, budget=each))[0] for each in ("auto", "min"))
    assert not any(each.level for each in roomy.activations)
    job = replace(LONG, budget=(roomy.peak_bytes + least.peak_bytes) // 2)
    middle = tied.plan(job)[0]
    assert middle.fits and any(each.level for each in middle.activations)
    assert least.peak_bytes < middle.peak_bytes <= job.budget
    assert roomy.compute_seconds < middle.compute_seconds < least.compute_seconds
    assert tied.may_fit(replace(LONG, budget=least.peak_bytes))
    assert not tied.may_fit(replace(LONG, budget=least.peak_bytes - 1, host_budget=0))
    # A policy that is given is all that is recomputed.
    given = tied.plan(replace(job, checkpointing="none"))[0]
    assert not given.fits and not given.activations


def test_a_level_takes_a_gpus_time_to_write_what_it_frees(tied):
    site = next(each for each in tied.rehearsal(LONG).trace.sites if each.label == "blocks.1")
    rate = tied.hardware.device.memory_bytes_per_second
    assert (
        site.levels.frees[0] and site.levels.shares[0] * site.seconds >= site.levels.frees[0] / rate
    )


def test_fsdp2_gets_the_fastest_policy_that_fits_and_nothing_of_ours(tied):
    by_hand = [fsdp2_of(tied, replace(LONG, checkpointing=policy)) for policy in POLICIES]
    for outcome in by_hand:
        assert fsdp2_of(tied, replace(LONG, budget=outcome.peak_bytes)) == outcome
    assert fsdp2_of(tied, replace(LONG, budget=1000)) == replace(by_hand[-1], fits=False)
    for policy in POLICIES:
        plain = tied.rehearsal(replace(LONG, checkpointing=policy))
        assert not plain.chunks_loss and not any(
            any(site.levels.frees) for site in plain.trace.sites
        )


def test_the_text_says_what_is_recomputed(capsys):
    flags = "--world-size 2 --device h100 --batch 2 --seq 512 --budget 5MB"
    assert main(["plan", f"{HERE}:Tied", *flags.split()]) == 0
    text = capsys.readouterr().out
    assert re.search(r"fits in .* yes .*\ncheckpointing +auto +(selective|full)\n", text), text
    assert re.search(r"Activations: recomputing .*\nblocks.0.* keeps ", text, re.DOTALL), text


built_once = functools.cache(lambda: Tied())


def test_a_note_says_that_a_reused_model_has_fewer_remedies(plan):
    result = plan(f"{HERE}:built_once", "--world-size 2 --device h100 --seq 512 --budget 2MB")
    assert not result["fits"] and "Build a new model at each call" in result["notes"][-1]
    assert result["checkpointing"] == result["fsdp2"]["checkpointing"] == "none"


def test_the_text_says_what_would_fit(capsys, tmp_path):
    flags = f"--world-size 512 --device h200 --budget 6KB --report {tmp_path}/plan.html"
    assert main(["plan", f"{HERE}:experts", *flags.split()]) == 0
    text = capsys.readouterr().out
    for words in ("FSDP2", "tokens/s", "exposed communication", "does not fit", "  --replicas "):
        assert words in text
    assert re.search(r"no dimension of \d.weight, .*, suits 512 ranks", text), text
    assert "Sequential on 512 x h200" in (tmp_path / "plan.html").read_text()


def test_json_is_alone_on_stdout():
    command = [sys.executable, "-m", "fsdpc", "plan", f"{HERE}:noisy", "--json"]
    flags = ["--world-size", "2", "--device", "h100", "--batch", "4"]
    done = subprocess.run(command + flags, cwd=ROOT, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert result["fits"] and result["tokens_per_step"] == 8 and "building" in done.stderr


def test_a_branch_and_a_mask_follow_the_inputs_values():
    model, inputs = branches_on_inputs()
    shapes = []
    model.register_forward_hook(lambda module, args, output: shapes.append(output.shape))
    Planner(Source("model", lambda: (model, inputs)), None, Hardware(PRESETS["h100"])).plan(Job(2))
    assert shapes == [(2,)]


CALIBRATION = {
    "format": 1,
    "device": "a test device",
    "ranks": 2,
    "memory_bytes": 10**9,
    "link": {
        "gather_latency": 1.0,
        "gather_seconds_per_byte": 0.0,
        "reduce_latency": 2.0,
        "reduce_seconds_per_byte": 0.0,
    },
    "flops_per_second": {"bfloat16": 1e12},
    "memory_bytes_per_second": 1e12,
    "gather_scratch": 0.0,
    "reduce_scratch": 0.0,
}


def test_a_calibration_replaces_the_preset_and_is_scaled(plan, tmp_path):
    (path := tmp_path / "calibration.json").write_text(json.dumps(CALIBRATION))
    same, more = (
        plan(f"{HERE}:branches_on_inputs", f"--world-size {size} --calibration {path} {QUICK}")
        for size in (2, 4)
    )
    assert (same["device"], same["budget_bytes"], same["notes"]) == ("a test device", 10**9, [])
    assert same["fsdp2"]["step_seconds"] == pytest.approx(3, rel=1e-3)
    assert more["fsdp2"]["step_seconds"] == pytest.approx(9, rel=1e-3)  # three hops for one
    assert "scaled to 4" in more["notes"][0]


def test_a_calibrations_buffers_are_multiples_of_large_weights(plan, tmp_path):
    def buffers(scratch, reduce_dtype="bfloat16"):
        sizes = {"gather_scratch": scratch, "reduce_scratch": scratch}
        (path := tmp_path / "calibration.json").write_text(json.dumps(CALIBRATION | sizes))
        flags = f"--world-size 2 --calibration {path} --reduce-dtype {reduce_dtype} {QUICK}"
        return plan(f"{HERE}:wide", flags)["peak_bytes_by_kind"].get("communication_buffers", 0)

    assert buffers(0.0) == 0
    assert buffers(8.0) == 8 * 2 * 1024**2
    assert buffers(0.0, "float32") == 4 * 1024**2  # the gradient is cast


def test_the_presets_leave_room_for_the_allocator_and_nccl(plan):
    assert round(PRESETS["h100"].usable_bytes / 2**30) == 69
    flags = f"--world-size 2 --device h100 {QUICK}"
    assert plan(f"{HERE}:wide", f"{flags} --budget 80GiB")["budget_bytes"] == 80 << 30
    share = plan(f"{HERE}:wide", f"{flags} --device-memory 20G --budget 80%")
    assert share["budget_bytes"] == 16 << 30
    assert 7e5 < plan(f"{HERE}:wide", f"{flags} --device-memory 1MB")["budget_bytes"] < 9e5


class ManyWords(Tied):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 64 * WORDS)


def test_only_our_column_chunks_the_loss(plan):
    found = plan(f"{HERE}:ManyWords", "--world-size 2 --device h100 --batch 8 --seq 256")
    logits = 8 * 256 * 64 * WORDS * 2
    assert found["peak_bytes"] < logits < found["fsdp2"]["peak_bytes"]


def test_an_eager_loss_is_dense_in_both_columns(plan):
    flags = "--world-size 2 --device h100 --batch 8 --seq 256 --eager-layers --eager-loss"
    found = plan(f"{HERE}:ManyWords", f"{flags} --layers Block")
    assert found["peak_bytes"] > 8 * 256 * 64 * WORDS * 2
    assert "    \"layers\": ['Block']," in found["script"]


def test_the_text_says_that_a_job_within_its_budget_overflows_the_device(plan, capsys):
    flags = f"--world-size 2 --device h100 {QUICK}"
    memory = int(1.05 * plan(f"{HERE}:wide", flags)["peak_bytes"])
    main(["plan", f"{HERE}:wide", *f"{flags} --device-memory {memory} --budget 100%".split()])
    assert re.search(r"fits in .* yes .*\nfits the whole device +no", capsys.readouterr().out)


def stacked():
    return nn.Sequential(nn.Conv1d(64, 2, 1, bias=False)), torch.empty(1, 64, 4)


def test_only_our_column_cuts_a_dimension_that_needs_no_padding(plan):
    found = plan(f"{HERE}:stacked", f"--world-size 16 --device h100 {QUICK}")
    assert 8 * found["wire_bytes"] == found["fsdp2"]["wire_bytes"] == 8 * 15 * 128 * (2 + 4)
    assert "FSDP2's weights 8.0 times as large: 0.weight has 2 rows" in found["notes"][0]
