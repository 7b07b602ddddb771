"""`fsdpc plan` for other optimizers, adapters, offload, a reference model and images."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from fsdpc.compiler.offline.devices import PRESETS
from fsdpc.compiler.offline.hardware import Hardware
from fsdpc.compiler.offline.job import Job
from fsdpc.compiler.offline.models import Source, find_source
from fsdpc.compiler.offline.planning.fsdp2 import fsdp2_of
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.workloads.images import Images
from fsdpc.compiler.offline.workloads.optimizers import update_of
from fsdpc.runtime.model.interceptor import require_model_state
from fsdpc.runtime.model.optimizers.footprint import footprint
from tests.cli.test_plan_command import DEPTH, HIDDEN, WIDTH, WORDS, Block, Tied
from tests.support.oracle import shard

H100 = Hardware(PRESETS["h100"])
JOB = Job(2, seq=16, checkpointing="none", compiled_layers=False, compiled_loss=False)
LINEAR, TABLE = DEPTH * WIDTH * (3 * WIDTH + 2 * HIDDEN), WORDS * WIDTH  # parameters


@pytest.fixture(scope="module")
def planner():
    return Planner(Source("model", Tied), None, H100)


def real_footprints():
    import bitsandbytes

    model, optim, found = shard(Tied()), torch.optim, {}
    weights, params = require_model_state(model, "test").weights, list(model.parameters())
    makers = {
        "adamw": lambda: [optim.AdamW(params, foreach=True)],
        "adamw-fused": lambda: [optim.AdamW(params, fused=True)],
        "adamw-8bit": lambda: [bitsandbytes.optim.AdamW8bit(params)],
        "adafactor": lambda: [optim.Adafactor(params)],
        "muon": lambda: [optim.AdamW(params[:1], foreach=True), optim.Muon(params[1:])],
        "sgd": lambda: [optim.SGD(params, momentum=0.9, foreach=True)],
    }
    for name, make in makers.items():
        optimizers = make()
        found[name] = footprint(weights)[:2]
        for each in optimizers:
            each.param_groups.clear()
    return found


def test_an_optimizer_takes_the_memory_that_training_counts(ranks, planner):
    pytest.importorskip("bitsandbytes")
    for name, (state, temporaries) in ranks(2).run(real_footprints)[0].items():
        update = update_of(name, planner.weights(JOB), planner.rehearsal(JOB).layers, on_cpu=True)
        assert update.state == state, name
        # On a CPU, bitsandbytes has temporaries that a GPU's kernels do not.
        assert update.temporaries == temporaries or name == "adamw-8bit", name
        outcome = planner.plan(replace(JOB, optimizer=name))[0]
        assert outcome.peak_bytes_by_kind["optimizer_state"] == state


def test_offload_moves_the_state_to_the_host(planner):
    plain, offloaded = (planner.plan(replace(JOB, offload=each))[0] for each in (False, True))
    assert offloaded.peak_bytes_by_kind.keys().isdisjoint({"shards", "optimizer_state"})
    assert (plain.host_bytes, offloaded.host_bytes) == (0, 5 * 4 * (LINEAR + TABLE) // 2)
    assert offloaded.optimizer_seconds > 10 * plain.optimizer_seconds


def test_a_reference_model_adds_its_shards_and_a_forward(planner):
    job = replace(JOB, microbatches=2)
    for forecast in (lambda each: planner.plan(each)[0], partial(fsdp2_of, planner)):
        plain, both = forecast(job), forecast(replace(job, reference=True))
        assert both.peak_bytes_by_kind["reference_model"] == 2 * (LINEAR + TABLE) // 2
        assert both.model_flops == pytest.approx(4 / 3 * plain.model_flops)
        more = both.step_seconds - plain.step_seconds
        assert more == pytest.approx(both.reference_seconds, rel=0.2)


def with_peft():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["qkv", "up", "down"])
    return peft.inject_adapter_in_model(config, Tied().bfloat16()), torch.ones(1, 16).long()


def test_adapters_are_those_of_peft(planner):
    pytest.importorskip("peft")
    ours = planner.rehearsal(replace(JOB, lora=4))
    real = Planner(Source("model", with_peft), None, H100).rehearsal(replace(JOB, seq=None))
    assert ours.plans.trained_parameters == real.plans.trained_parameters
    assert (ours.plans.parameters, ours.flops) == (real.plans.parameters, real.flops)
    assert [site.live for site in ours.trace.sites] == [site.live for site in real.trace.sites]
    shared = planner.plan(replace(JOB, lora=4, reference=True))[0]
    assert shared.reference_seconds and "reference_model" not in shared.peak_bytes_by_kind


def test_four_bit_weights_stay_small_in_a_compiled_layer(planner):
    job = replace(JOB, lora=4, four_bit=True, compiled_layers=True)
    rehearsal, adapters = planner.rehearsal(job), DEPTH * 4 * (6 * WIDTH + 2 * HIDDEN)
    assert rehearsal.plans.parameters == LINEAR + TABLE + adapters
    shards = planner.plan(job)[0].peak_bytes_by_kind["shards"]
    assert shards == pytest.approx((LINEAR / 2 + 2 * TABLE + 4 * adapters) / 2 + LINEAR / 64, 1e-2)
    first, second = rehearsal.trace.sites[1:3]
    assert second.regions and second.live - first.live < 2 * WIDTH * HIDDEN  # one decoded weight


class Scaled(Block):
    def __init__(self, index, scale):
        super().__init__()
        self.layer_idx, self.scale = index, scale

    def forward(self, x):
        return super().forward(x).tanh() if self.scale else super().forward(x)


class ByIndex(Scaled):
    def forward(self, x):
        return Block.forward(self, x).tanh() if self.layer_idx % 2 else Block.forward(self, x)


@pytest.mark.parametrize(("kind", "calls"), [(Scaled, 8), (ByIndex, 5 + 10)])
def test_skipping_like_layers_changes_no_trace(kind, calls, monkeypatch):
    def build():
        model = Tied()
        model.blocks = nn.ModuleList(kind(n, kind is Scaled and n % 2) for n in range(10))
        return model

    full = Planner(Source("model", build), None, H100).rehearsal(JOB)
    forward, seen = Block.forward, []
    monkeypatch.setattr(Block, "forward", lambda self, x: seen.append(1) or forward(self, x))
    short = Planner(Source("model", build, is_config=True), None, H100).rehearsal(JOB)
    assert len(seen) == calls
    assert short.trace.size == full.trace.size
    for one, other in zip(short.trace.sites, full.trace.sites, strict=True):
        assert vars(one) | {"seconds": 0} == vars(other) | {"seconds": 0}
    seconds = [[site.seconds for site in each.trace.sites] for each in (short, full)]
    assert seconds[0] == pytest.approx(seconds[1])
    assert (short.flops, len(short.kernels)) == (full.flops, len(full.kernels))


SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TEXT = {**SIZES, "num_hidden_layers": 1, "num_key_value_heads": 2, "vocab_size": 64, "head_dim": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
VISION = {
    "qwen2_5_vl": {
        "text_config": {**TEXT, "rope_parameters": ROPE},
        "vision_config": {**SIZES, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
        "image_token_id": 5,
    },
    "gemma3": {
        "text_config": TEXT,
        "vision_config": {**SIZES, "num_hidden_layers": 1, "image_size": 56, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
}


@pytest.mark.parametrize("kind", VISION)
def test_images_run_the_vision_tower(kind, tmp_path, refusal, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **VISION[kind]}))
    plain, seeing = (
        Planner(find_source(str(tmp_path), False, images), None, H100).rehearsal(JOB)
        for images in (Images(), Images(2, (56, 60)))
    )
    assert "56 x 56 pixels for the model, and 4 tokens" in seeing.note
    assert plain.tokens == seeing.tokens == 16 and plain.flops < seeing.flops
    for rehearsal, count in ((plain, 1), (seeing, 2)):
        trained = {site.label for site in rehearsal.trace.sites if site.writes}
        assert len([name for name in trained if name.endswith(".0")]) == count
    capsys.readouterr()
    flags = "--world-size 2 --device h100 --seq 8 --images 2 --image-size 56"
    assert "takes 10 tokens of each row" in refusal(tmp_path, flags)


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(2048, 2048, bias=False) for _ in range(128)))


def test_shards_that_do_not_fit_are_forecast_on_the_host():
    """A rank's shards take 256 MiB, and so do its gradients."""
    planner = Planner(Source("model", lambda: (Stack(), torch.empty(8, 2048))), None, H100)
    job = Job(8, param_dtype="float32", compiled_layers=False, budget=480 << 20)
    outcome = planner.plan(job)[0]
    assert outcome.fits and planner.may_fit(job)
    assert outcome.peak_bytes_by_kind["shards"] == 48 * 2 << 20  # 40%, with their gradients
    assert outcome.host_bytes >= 4 * 80 * 2 << 20
    assert outcome.optimizer_seconds < planner.plan(replace(job, offload=True))[0].optimizer_seconds
    assert not planner.plan(replace(job, host_budget=0))[0].fits
    assert not fsdp2_of(planner, job).fits
