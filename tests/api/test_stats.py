"""`fsdpc.stats` against a stopwatch outside. Sleeps set the times, whatever the CPU."""

import argparse
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdpc
from fsdpc.compiler.inspect import stats as module
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.profiling.peaks import known_card
from fsdpc.runtime.profiling.usage import WINDOW
from tests.support import models, sim
from tests.support.oracle import shard
from tests.support.ranks import DEVICE

ROWS, LENGTH = 3, 8


def train(model, backward, steps, before=lambda: None, optimizers=1):
    """Returns the time at which each optimizer step began."""
    params = [each for each in model.parameters() if each.requires_grad]
    all_of = [torch.optim.AdamW(params[at::optimizers]) for at in range(optimizers)]
    times = []
    for step in range(steps):
        before()
        backward(step)
        times.append(time.perf_counter())
        for each in all_of:
            each.step()
            each.zero_grad()
    return times


def language_loss(model, seed):
    ids = models.tokens(seed, ROWS, LENGTH)
    return model(input_ids=ids, labels=ids).loss


def with_a_slow_loader(slow, microbatches, optimizers):
    model = shard(models.llama(2)[0])
    assert fsdpc.stats(model).as_dict() == {"fsdpc/plan_is_final": 0}
    assert "No step" in str(fsdpc.stats(model))
    step = fsdpc.forward_backward(model, language_loss)

    def backward(seed):
        if microbatches == 1:
            return language_loss(model, seed).backward()
        step(range(microbatches))

    def load():
        time.sleep(0.3 * (dist.get_rank() == slow))

    with torch.compiler.set_stance("force_eager"):
        times = train(model, backward, 12, load, optimizers)
    if dist.get_rank() == 0:  # one rank alone may ask
        rate = "_product_rate" if DEVICE == "cpu" else "_peak_flops"
        with mock.patch.object(module, rate, lambda *_: 1e9):
            found = fsdpc.stats(model)
        # The ranks have not shared the last step yet.
        return found, (times[-2] - times[-2 - found.steps]) / found.steps, model.config


@pytest.mark.parametrize(
    ("size", "slow", "microbatches", "optimizers"), [(2, 1, 1, 2), (3, 0, 2, 1)]
)
def test_times_tokens_and_the_rank_that_sleeps(ranks, size, slow, microbatches, optimizers):
    found, seconds, config = ranks(size).run(with_a_slow_loader, slow, microbatches, optimizers)[0]
    assert 1 <= found.steps <= WINDOW and found.plan_is_final and found.slowest_rank == slow
    assert found.step_seconds == pytest.approx(seconds, rel=0.05)
    tokens = size * microbatches * ROWS * LENGTH
    assert found.tokens_per_second * found.step_seconds == pytest.approx(tokens)
    assert 0 < found.slowest_rank_lag_seconds < found.step_seconds
    assert 0 <= found.exposed_seconds < found.step_seconds - 0.29
    assert found.peak_bytes > 0 and found.budget_bytes > 0
    linear = [m for m in models.llama(2)[0].modules() if isinstance(m, nn.Linear)]
    flops = 6 * sum(each.weight.numel() for each in linear) + 12 * 2 * config.hidden_size * LENGTH
    assert found.mfu == pytest.approx(flops * found.tokens_per_second / size / 1e9)
    assert f"slowest rank           {slow}, by" in str(found)


def on_a_gpu():
    model = shard(models.Net(), memory_budget="1GiB")
    backward = lambda seed: models.square_loss(model, seed).backward()  # noqa: E731
    train(model, backward, 10)
    sim.cuda.synchronize()
    with sim.steady_step():  # fails at a wait of the host's
        for _ in range(10):
            train(model, backward, 1)
            found = fsdpc.stats(model)
    usage = model_state_for(model).measurements.usage
    return found, usage.exposed, sim.cuda.max_memory_allocated()


def test_the_host_never_waits_for_them(ranks):
    results = ranks(2, "sim").run(on_a_gpu)
    peak = max(own for *_, own in results)
    for found, exposed, _ in results:
        assert found.steps and found.step_seconds > 0 and exposed > 0
        assert 0 < found.peak_bytes <= peak and found.budget_bytes == 1 << 30
        if DEVICE == "cpu":  # the simulator is an unknown card
            assert math.isnan(found.mfu) and "fsdpc/mfu" not in found.as_dict()


class Attends(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (3, 4)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(*[heads] * 3).transpose(1, 2).flatten(2)


def flops_of_a_token(kind):
    ids = models.tokens(0, ROWS, LENGTH)
    if kind == "own attention":
        model, inputs = shard(nn.Sequential(Attends(12, 12), Attends(12, 12))), {}
    else:
        model, inputs = shard(models.llama(2)[0], kernels=None), dict(input_ids=ids, labels=ids)
    if kind == "packed":
        inputs["position_ids"] = torch.arange(LENGTH).repeat(ROWS).to(ids.device)
        inputs = {name: each.view(1, -1) for name, each in inputs.items()}

    def backward(_):
        (model(**inputs).loss if inputs else model(torch.ones(ROWS, LENGTH, 12)).sum()).backward()

    train(model, backward, 4)
    with mock.patch.object(module, "_peak_flops", lambda _: 1):
        return (found := fsdpc.stats(model)).mfu * dist.get_world_size() / found.tokens_per_second


def test_attention_counts_without_a_config(ranks):
    expected = 2 * (6 * 12 * 12 + 12 * 12 * LENGTH)
    assert ranks(2).run(flops_of_a_token, "own attention")[0] == pytest.approx(expected)


@pytest.mark.parametrize("platform", ["cpu", "sim"])
def test_packed_sequences_count_as_rows_do(ranks, platform):
    rows, packed = (ranks(2, platform).run(flops_of_a_token, k)[0] for k in ("rows", "packed"))
    assert packed == pytest.approx(rows)


def with_convolutions():
    model = shard(nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1)))
    model.config = argparse.Namespace(num_attention_heads=None, head_dim=[1])  # as diffusers'
    train(model, lambda _: model(torch.ones(5, 1, 4, 4)).sum().backward(), 3)
    return fsdpc.stats(model)


def test_an_image_is_one_token_and_its_flops_are_not_guessed(ranks):
    found = ranks(2).run(with_convolutions)[0]
    assert found.tokens_per_second * found.step_seconds == pytest.approx(10)
    assert math.isnan(found.mfu) and not found.plan_is_final


def test_a_plain_model_is_refused():
    with pytest.raises(TypeError, match="fsdpc.stats needs a model that fsdpc has sharded"):
        fsdpc.stats(nn.Linear(2, 2))


def test_a_card_is_known_by_its_whole_number():
    names = ["A100-SXM4-40GB", "A100 80GB PCIe", "H100 PCIe", "GeForce RTX 4090", "RTX A1000"]
    found = [known_card(f"NVIDIA {name}") for name in names]
    assert found[1:] == ["a100", "h100-pcie", "rtx4090", None] and found[0].startswith("a100")
