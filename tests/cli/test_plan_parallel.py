"""`fsdpc plan` under tensor and expert parallelism. transformers' own is the oracle."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdpc.compiler.offline.calibration import read_calibration
from fsdpc.compiler.offline.devices import PRESETS, Ring
from fsdpc.compiler.offline.hardware import Hardware
from fsdpc.compiler.offline.job import Job
from fsdpc.compiler.offline.models import find_source
from fsdpc.compiler.offline.parallel.exchanges import Exchange
from fsdpc.compiler.offline.planning.fsdp2 import fsdp2_of
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.search.remedies import remedies
from tests.cli.test_plan_command import CALIBRATION, HERE, Tied
from tests.support.ranks import DEVICE

transformers = pytest.importorskip("transformers")

H100 = PRESETS["h100"]
MIXTURE = dict(
    model_type="qwen3_moe",
    vocab_size=96,
    hidden_size=32,
    num_hidden_layers=2,
    mlp_only_layers=[0],
    num_attention_heads=4,
    num_key_value_heads=2,
    intermediate_size=48,
    moe_intermediate_size=16,
    num_experts=4,
    num_experts_per_tok=2,
)
JOB = Job(8, seq=24, param_dtype="float32", checkpointing="none", tensor_parallel=2)
JOB = replace(JOB, expert_parallel=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = transformers.AutoConfig.for_model(**MIXTURE)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(
        path := tmp_path_factory.mktemp("mixture")
    )
    return str(path)


@pytest.fixture(scope="module")
def planner(folder):
    return Planner(find_source(folder, False), None, Hardware(H100))


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result, name = func(*args, **kwargs or {}), str(func).replace("_", "-")
        for kind in ("all-reduce", "all-gather", "all-to-all"):
            if "c10d-functional" in name and kind in name:
                self.bytes[kind] += result.nbytes
        return result


def real_step(folder):
    from transformers.distributed import DistributedConfig

    split = DistributedConfig(tp_size=2, ep_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=split)
    ids = torch.arange(24)[None]
    with Collectives() as seen:
        model.train()(input_ids=ids, labels=ids).loss.backward()
    local = {n: p.to_local() if isinstance(p, DTensor) else p for n, p in model.named_parameters()}
    return {name: part.shape for name, part in local.items()}, seen.bytes


@pytest.mark.skipif(DEVICE != "cpu", reason="transformers would take the GPUs")
def test_the_weights_and_collectives_are_those_of_transformers(ranks, folder, planner):
    pytest.importorskip("transformers.distributed.expert_parallel")
    (shapes, first), (_, second) = ranks(2).run(real_step, folder)
    assert {weight.name: weight.shape for weight in planner.weights(JOB)} == shapes
    planned = Counter()
    for _, exchange in planner.rehearsal(JOB).exchanges:
        planned[exchange.kind] += 2 * exchange.bytes
    real = first + second
    assert planned == real


def test_the_figures_follow_from_the_layout(planner):
    # transformers 5.17 cannot compile the backward of its experts in any other dtype.
    job = replace(JOB, expert_parallel=4, param_dtype="bfloat16", reduce_dtype="bfloat16")
    outcome, plain = planner.plan(job)[0], planner.rehearsal(job)
    weights = {w.name: w for w in planner.weights(job)}
    assert {(("experts" in name), w.comm.size) for name, w in weights.items()} == {
        (True, 2),
        (False, 4),
    }
    # With room, each weight is gathered and reduced once, by each set of ranks that shards it.
    wire = sum(
        2 * w.unsharded_bytes * (w.comm.size - 1) * 8 // w.comm.size for w in weights.values()
    )
    sizes = Counter()
    for _, exchange in plain.exchanges:
        sizes[exchange.kind] += exchange.bytes
    wire += 8 * (sizes["all-reduce"] + sizes["all-gather"] // 2 + sizes["all-to-all"] * 3 // 4)
    assert outcome.wire_bytes == wire
    assert outcome.expert_parallel_seconds == pytest.approx(
        4 * (6.6e-6 + 3 * 0.6e-6) + sizes["all-to-all"] * 0.75 / (350e9 / 4)  # NCCL's LL
    )
    compute = sum(site.seconds for site in plain.trace.sites)
    assert outcome.compute_seconds == pytest.approx(compute, abs=1e-4 * outcome.step_seconds)
    assert outcome.tokens_per_second == pytest.approx(4 * 24 / outcome.step_seconds)
    assert fsdp2_of(planner, job).tensor_parallel_seconds == outcome.tensor_parallel_seconds > 0


def test_each_collective_is_on_its_own_link(tmp_path):
    def seconds(hardware, kind, ranks, span=64):
        return hardware.exchange(Exchange(kind, 10**12), ranks, span)[0]

    preset, network = Hardware(H100), H100.links.network_bandwidth
    assert seconds(preset, "all-reduce", 8) == pytest.approx(2 * 7 / 8 * 1e12 / 350e9, 1e-3)
    assert seconds(preset, "all-to-all", 16) == pytest.approx(0.5e12 / (network / 8), 1e-3)
    # Beside tensor parallelism a node's eight GPUs are in eight rings.
    rate = preset.link(Ring(4, 8), 1, 10**12)[0].gather_seconds_per_byte
    assert rate == pytest.approx(3 / 4 / (network / 8))
    given = Hardware(H100, bandwidth=1e9)
    assert seconds(given, "all-gather", 2, span=8) == pytest.approx(500, 1e-3)
    assert seconds(given, "all-gather", 2) == seconds(preset, "all-gather", 2)
    (path := tmp_path / "calibration.json").write_text(json.dumps(CALIBRATION | {"stride": 8}))
    measured = Hardware(H100, read_calibration(path, None))
    assert measured.link(Ring(2, 8), 1)[0].gather_latency == 1
    assert seconds(measured, "all-gather", 2) == seconds(preset, "all-gather", 2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.stack = 4, nn.Parameter(torch.empty(4, 64, 64))

    def forward(self, tokens, choices, scores):
        return tokens @ self.stack.sum(0) * scores


class Layer(nn.Module):
    tp_plan = {"up": "colwise", "down": "rowwise"}
    ep_plan = {"experts.stack": "grouped_gemm"}

    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.experts = nn.Linear(64, width), nn.Linear(width, 64), Experts()

    def forward(self, x):
        return self.experts(self.down(self.up(x).relu()), *x[:, :1].topk(1)[::-1])


def splittable(seq):
    return Layer(seq), torch.empty(seq, 64)


def unusual():
    model = Tied()
    model.tp_plan = {"head": "diagonal"}
    return model


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("seq", "changes"),
    [(16, {"expert_parallel": 2}), (1024, {"tensor_parallel": 2, "microbatches": 2})],
)
def test_splitting_is_offered_where_it_fits(seq, changes):
    planner = Planner(find_source(f"{__name__}:splittable", False), None, Hardware(H100))
    job = Job(16, seq=seq, checkpointing="full", budget=1)
    job = replace(job, budget=int(0.95 * planner.plan(job)[0].peak_bytes))
    offered = [each for each in remedies(planner, job) if each.changes == changes]
    assert [each.outcome.peak_bytes <= job.budget for each in offered] == [True]


def test_the_summary_is_of_the_whole_model(plan):
    flags = "--world-size 4 --device h100 --seq 128 --tensor-parallel 2 --checkpointing none"
    result = plan(f"{__name__}:splittable", flags)
    assert (result["tensor_parallel"], result["tokens_per_step"]) == (2, 256)
    assert result["parameters"] == sum(param.numel() for param in Layer(128).parameters())
    assert "leaves 50% of the parameters whole" in result["notes"][0]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("", "--tensor-parallel 4", "the 4 and 2 attention heads and key-value heads of"),
        ("", "--expert-parallel 3", "the 4 experts of Qwen3MoeForCausalLM. Give one of 1, 2, 4."),
        ("", "--tensor-parallel 5", "--tensor-parallel 5 must divide --world-size 12"),
        ("", "--expert-parallel 4 --replicas 2", "must divide the 6 ranks of each replica"),
        ("", "--tensor-parallel 4 --expert-parallel 2", "must be a multiple of"),
        (f"{HERE}:Tied", "--tensor-parallel 2", "Tied has no tp_plan"),
        (f"{HERE}:Tied", "--expert-parallel 2", "Tied has no ep_plan"),
        (f"{__name__}:unusual", "--tensor-parallel 2", "gives head the style 'diagonal'"),
    ],
)
def test_a_layout_that_cannot_be_gets_one_line(model, flags, words, folder, refusal):
    assert words in refusal(model or folder, f"--world-size 12 --device h100 --seq 8 {flags}")
