"""What the planner learns from CUDA's caching allocator."""

import pytest
import torch
from torch import nn

import fsdpc
from fsdpc.runtime.model.interceptor import model_state_for
from tests.cuda.jobs import shard, train
from tests.support.cuda.card import card

MIB = 1 << 20


def gibibyte():
    with torch.device("cuda"):
        return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16)))


def accumulating(model, rows):
    step = fsdpc.forward_backward(model, lambda model, x: model(x).sum())
    return lambda _: step([torch.empty(count, 4096) for count in rows])


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("rows", [(60, 60, 60, 64), (64, 60, 60, 60), (60, 64, 60, 60)], ids=str)
def test_weights_kept_for_the_next_microbatch_are_not_foreign_memory(monkeypatch, rows):
    """The largest microbatch is the one that is profiled."""
    monkeypatch.setattr(card, "link_rate", 1e9)
    model = shard(gibibyte(), memory_budget=2000 * MIB)
    steps = train(model, accumulating(model, rows))
    assert [step.gathered_bytes for step in steps[1:]] == [1024 * MIB] * 9
    assert max(step.peak for step in steps) <= 2000 * MIB


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("after_backward", [False, True])
def test_nor_are_weights_that_the_script_keeps(frozen, after_backward):
    model = gibibyte()
    for layer in model:
        layer.requires_grad_(not frozen or layer is model[0])
        fsdpc.fully_shard(layer, reshard_after_forward=False)
    fsdpc.fully_shard(model).set_reshard_after_backward(after_backward)
    foreign = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
    cache = []

    def backward(_):
        model(torch.empty(64, 4096)).sum().backward()
        cache.append(model_state_for(model).scheduler.latest.memory.other)

    train(model, backward, steps=3)
    # cuBLAS has a workspace of 32 MiB for each of two threads.
    assert cache == [pytest.approx(foreign.nbytes + 64 * MIB, abs=8 * MIB)] * 3


def test_but_the_weights_that_it_keeps_of_another_model_are():
    reference = fsdpc.fully_shard(gibibyte().requires_grad_(False))
    reference.unshard()
    model = shard(gibibyte())
    train(model, lambda _: model(torch.empty(64, 4096)).sum().backward(), steps=3)
    other = model_state_for(model).scheduler.latest.memory.other
    assert other == pytest.approx((1024 + 128 + 64) * MIB, abs=8 * MIB)


def make_the_allocator_retry():
    """It finds the device full, empties its cache, and then has room."""
    before = torch.cuda.memory_stats()["num_alloc_retries"]
    torch.empty((card.capacity - card.used) // 4, dtype=torch.uint8, device="cuda")
    torch.empty(card.capacity - card.used + MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["num_alloc_retries"] == before + 1


def test_the_budget_comes_back_after_a_retry_and_later_after_a_relapse(monkeypatch):
    monkeypatch.setattr(card, "link_rate", 1e9)
    model = shard(gibibyte())
    accumulate, sent = accumulating(model, (64, 64)), []

    def backward(step):
        if step in (3, 15):
            make_the_allocator_retry()
        before = card.gathered_bytes + card.reduced_bytes
        accumulate(step)
        sent.append(card.gathered_bytes + card.reduced_bytes - before)
        with torch.no_grad():  # a rollout, whose calls are no steps
            for _ in range(10 * (step == 4)):
                model(torch.empty(1, 4096))

    train(model, backward, steps=50)
    lean = [step for step in range(2, 50) if sent[step] > 2048 * MIB]
    assert lean == [*range(4, 12), *range(16, 48)]


@pytest.mark.parametrize("source", ["cuda", "meta"])
def test_spilled_shards_stay_on_the_host_when_the_script_moves_its_model(source):
    layers = (nn.Linear(1024, 1024, bias=False, device=source) for _ in range(96))
    model = shard(nn.Sequential(*layers), memory_budget=110 * MIB)
    model.to_empty(device="cuda") if source == "meta" else model.to("cuda", torch.bfloat16)
    weights = model_state_for(model).weights
    assert [each.param.device for each in weights] == [each.home for each in weights]
    assert {each.home.type for each in weights} == {"cpu", "cuda"}
    assert {each.dtype for each in model.parameters()} == {
        torch.float32 if source == "meta" else torch.bfloat16
    }


@pytest.mark.parametrize("own", ["", "expandable_segments:False"])
def test_gradients_that_pin_large_blocks_switch_to_expandable_segments(own, monkeypatch):
    monkeypatch.setattr(card, "capacity", 4096 * MIB)
    torch._C._accelerator_setAllocatorSettings(own)
    model = shard(gibibyte())
    torch.cuda.empty_cache()

    def backward(step):
        if step == 3:  # the cache is left with one block, which this step's gradients split
            assert not any(each["is_expandable"] for each in torch.cuda.memory_snapshot())
            torch.cuda.empty_cache()
            torch.empty(2800 * MIB, dtype=torch.uint8, device="cuda")
        model(torch.empty(64, 4096)).sum().backward()

    train(model, backward, steps=6)
    segments = torch.cuda.memory_snapshot()
    assert any(each["is_expandable"] for each in segments) == (not own)
    assert max(each["total_size"] for each in segments) < 2800 * MIB
