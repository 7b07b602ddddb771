"""Every way of asking for the backend either shards or says what to write."""

import copy
import functools
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import fsdpc
from fsdpc.compiler.options import Options, parse_budget
from fsdpc.runtime.comm.platform import CudaPlatform, Platform
from tests.support import models
from tests.support.oracle import Pair, shard
from tests.support.ranks import DEVICE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"kernel": "eager"}}, "no option 'kernel'. Did you mean 'kernels'.*layers"),
        ({"options": {"kernels": "triton"}}, "'triton'. Give 'inductor' or 'eager'"),
        ({"options": {"memory_budget": "lots"}}, "'lots'. Give 'auto', 'min'"),
        ({"options": {"recompute": 0}}, "is 0. Give True .* or False"),
        ({"options": {"recompute": "full"}}, "is 'full'. Give True .* or False"),
        ({"options": {"layers": "Blok"}}, "'Blok'.*'Block'"),
        ({"options": {"mesh": [0, 1]}}, r"\[0, 1\]. Give a DeviceMesh"),
        ({"options": {"mp_policy": torch.bfloat16}}, "bfloat16. Give a .*MixedPrecisionPolicy"),
        ({"options": {"dump": 3}}, "3. Give the path of a folder"),
        ({"options": {"dump": __file__}}, "cannot be made"),
        ({"mode": "reduce-overhead"}, "'reduce-overhead'. The modes are default"),
    ],
)
def test_bad_options_are_refused_before_anything_is_touched(settings, message):
    model = models.Net()
    before = list(model.parameters())
    with pytest.raises(ValueError, match=message):
        torch.compile(model, backend="fsdpc", **settings)
    assert all(type(p) is nn.Parameter and p.numel() for p in before) and not dist.is_initialized()


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("40GiB", 40 << 30),
        ("40 GB", 40 * 10**9),
        ("1.5gib", 3 << 29),
        (" Min", "min"),
        (4e9, 4 * 10**9),
        ("4096", 4096),
        ("20G", 20 << 30),
        ("1.5 m", 3 << 19),
        ("2K", 2048),
        ("1T", 1 << 40),
        ("80%", 800),
        ("12.5 %", 125),
        ("100%", 1000),
    ],
)
def test_budget_forms(given, size):
    assert Options.parse({"memory_budget": given}).budget_on(total=1000) == size


@pytest.mark.parametrize(
    "given",
    [0, -1, 0.8, True, "", "40X", "0%", "101%", "%", "5G%", "1,5GiB", "-1GB", float("nan"), [1]],
)
def test_bad_budgets(given):
    with pytest.raises(ValueError, match="memory_budget"):
        parse_budget(given)


def budget_of_unequal_devices():
    total = (3 - dist.get_rank()) << 30
    with (
        mock.patch.object(Platform, "total_bytes", return_value=total),
        mock.patch.object(CudaPlatform, "total_bytes", return_value=total),
    ):
        pair = Pair(models.mlp, kernels=None, memory_budget="50%").train()
    assert "budget of 1.0 GiB" in str(fsdpc.explain(pair.model)), str(fsdpc.explain(pair.model))


def test_a_share_is_of_the_smallest_device(ranks):
    ranks(2).run(budget_of_unequal_devices)


def disagree_about_recomputing():
    with pytest.raises(RuntimeError, match="recompute=False"):
        shard(models.Net(), recompute=dist.get_rank() == 0)


def test_ranks_must_agree_whether_to_recompute(ranks):
    ranks(2).run(disagree_about_recomputing)


def test_compiling_a_function_gives_the_right_line():
    model = models.Net()
    for target in (lambda x: model(x), model.forward):
        with pytest.raises(TypeError, match=r'model = torch.compile\(model, backend="fsdpc"\)'):
            torch.compile(target, backend="fsdpc")


def test_parameters_that_cannot_be_sharded_are_named():
    class Quantized(nn.Parameter):
        pass

    model = models.Net()
    model.head.weight = Quantized(torch.zeros(5, 12, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(ValueError, match="head.weight is a Quantized"):
        torch.compile(model, backend="fsdpc")


def test_explain_needs_a_sharded_model():
    with pytest.raises(TypeError, match="First write model = torch.compile"):
        fsdpc.explain(models.Net())


def test_other_backends_are_untouched():
    model = torch.compile(models.Net(), backend="eager")
    assert not isinstance(model.head.weight, DTensor)
    assert model(torch.ones(1, 12)).shape == (1, 5)


def compile_in_place(model):
    model.to(DEVICE).compile(backend="fsdpc", options={"kernels": "eager"})
    return model


def train_in_place():
    pair = Pair(models.mlp, compile=compile_in_place).train()
    assert pair.model_state.compiler.capture.regions.compiled
    with pytest.raises(ValueError, match="already sharded"):
        shard(pair.model)


def test_module_compile(ranks):
    ranks(2).run(train_in_place)


def train_uncaptured():
    pair = Pair(models.mlp)
    with torch.compiler.set_stance("force_eager"):
        pair.train()
    assert not pair.model_state.compiler.capture.regions.graphs
    pair.train(lambda model, seed: pair.loss(getattr(model, "_orig_mod", model), seed).backward())
    pair.train(
        lambda model, seed: pair.loss(getattr(model, "_orig_mod", model).forward, seed).backward()
    )


def test_calls_that_dynamo_does_not_capture(ranks):
    ranks(2).run(train_uncaptured)


SCRIPT = """
import sys, torch
from torch import nn
assert "fsdpc" not in sys.modules
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
model = torch.compile(model, backend="fsdpc", options={"kernels": "eager"})
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.randn(3, 4)).sum().backward(); optimizer.step(); optimizer.zero_grad()
weight = model._orig_mod[0].weight
sys.stdout.write(f"{len(weight.to_local())} {weight.full_tensor().sum().item()}\\n")
"""


def launch(tmp_path, *launcher, **variables):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, *launcher, str(script)]
    done = subprocess.run(
        command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.splitlines()]


@pytest.mark.installed
def test_plain_python_is_one_rank_and_needs_no_import(tmp_path):
    assert [rows for rows, _ in launch(tmp_path)] == ["6"]


@pytest.mark.sampled(0.2)
@pytest.mark.installed
def test_torchrun_shards_even_with_dynamo_disabled(tmp_path):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    first, second = launch(
        tmp_path, *launcher, "--rdzv-endpoint=localhost:0", TORCHDYNAMO_DISABLE="1"
    )
    assert first == second and first[0] == "3"


def lack_an_api():
    model = models.Net()
    kept = torch._chunk_cat
    del torch._chunk_cat
    try:
        with pytest.raises(RuntimeError, match="needs torch._chunk_cat.*supports torch 2.11 to"):
            shard(model)
    finally:
        torch._chunk_cat = kept
    assert type(model.head.weight) is nn.Parameter


def test_a_torch_without_a_private_api_is_refused(ranks):
    ranks(2).run(lack_an_api)


@pytest.mark.installed
def test_ctrl_c_leaves_nothing_behind(tmp_path):
    forever = SCRIPT + "sys.stdout.flush()\nwhile True: model(torch.randn(3, 4)).sum().backward()"
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    (script := tmp_path / "train.py").write_text(forever)
    with subprocess.Popen(
        [sys.executable, script],
        env=env,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in job.communicate(timeout=60)[1]
    with pytest.raises(ProcessLookupError):
        os.killpg(job.pid, 0)


def own_generate(x, model):
    return "own", model(x).shape


class Generating(models.Net):
    def generate(self, x):
        return "the class's", self(x).shape


def keep_an_instances_generate():
    model = Generating()
    model.generate = functools.partial(own_generate, model=model)
    sharded = shard(model, kernels=None)
    return [each.generate(models.rows(0)) for each in (sharded, copy.deepcopy(sharded))]


def test_a_generate_that_was_set_on_the_model_still_runs(ranks):
    assert ranks(2).run(keep_an_instances_generate) == [[("own", (8, 5))] * 2] * 2
