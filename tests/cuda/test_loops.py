"""Loops of a script's own, on torch's CUDA build."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import fsdpc
from tests.cuda.jobs import assert_no_stalls, assert_steady, batch, load, shard, train
from tests.support.cuda.card import card
from tests.support.cuda.rank import DEVICE
from tests.support.cuda.steps import counting

MIB = 1 << 20


@pytest.mark.parametrize("budget", [None, 2200 * MIB])
def test_the_plain_loop(llama, budget):
    model = shard(load(llama), memory_budget=budget or "auto")
    assert_steady(train(model), model, budget)
    assert ("nothing is recomputed" in str(fsdpc.explain(model))) == (budget is None)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("budget", [None, 2600 * MIB])
def test_accumulation(llama, budget):
    model = shard(load(llama), memory_budget=budget or "auto")
    step = fsdpc.forward_backward(model, lambda model, inputs: model(**inputs).loss)
    assert_steady(train(model, lambda _: step([batch()] * 3)), model, budget)


def test_accumulation_by_hand(llama):
    model = shard(load(llama))

    def backward(_):
        with model.no_sync():
            model(**batch()).loss.backward()
        model(**batch()).loss.backward()

    steps = train(model, backward)
    assert_steady(steps, model)
    assert steps[-1].reduced_bytes == sum(each.nbytes for each in model.parameters())


def test_the_planner_gathers_early_by_its_own_measurements(llama, monkeypatch):
    monkeypatch.setattr(card, "link_rate", 1e9)
    monkeypatch.setattr(card, "thread_seconds", 1e-8)  # so that the optimizer takes some time
    model = shard(load(llama))
    assert_steady(train(model), model)
    assert "gather early" in str(fsdpc.explain(model))


def with_adapters(model):
    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).train()


def test_lora(llama):
    model = shard(with_adapters(load(llama)))
    steps = train(model)
    assert_steady(steps, model)
    adapters = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    assert steps[-1].gathered_bytes <= 2 * adapters


def test_qlora(llama):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = shard(with_adapters(load(llama, quantization_config=four_bits, device_map=DEVICE)))
    assert_steady(train(model), model)


def test_offload(llama):
    model = shard(load(llama), offload_policy=fsdpc.CPUOffloadPolicy())
    steps = train(model)
    assert all(each.to_local().is_pinned() for each in model.parameters())
    assert "optimizer state" not in str(fsdpc.explain(model))  # which is on the host
    # The host must wait for its gradients, and for the copies that read the shards it updates.
    by_design = ("CudaEvent.synchronize < Reduction.finish", "CudaStreams.synchronize")
    assert_steady(steps, model, allowed=by_design)


def test_evaluation_generation_and_saving_between_steps(llama, tmp_path):
    model = shard(load(llama))
    train(model, steps=3)
    model.eval()
    # The final norm's Triton kernel could write to its weight, and no backward follows to check.
    by_design = "CudaEvent.synchronize < Comparisons.first_error"
    with counting() as calls, torch.no_grad():
        for _ in range(6):
            model(**batch())
            calls.end()
    assert_no_stalls(calls[3:], by_design)
    assert (calls[-1].mallocs, calls[-1].gathered_bytes) == (0, 0)

    with counting() as calls:
        for _ in range(4):
            prompt = batch(16, 2)["input_ids"]
            generated = model.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False)
            calls.end()
    assert generated.shape == (2, 20) and generated.device.index == DEVICE
    assert_no_stalls(calls[2:], by_design)
    assert (calls[-1].mallocs, calls[-1].gathered_bytes) == (0, 0)

    fsdpc.save_pretrained(model, tmp_path / "export")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict()
    streamed = {name: each.shape for name, each in fsdpc.stream_weights(model)}
    assert streamed == {name: each.shape for name, each in saved.items()}

    assert_steady(train(model.train()), model)
