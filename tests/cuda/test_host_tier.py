"""Jobs that fit only with the host or with tiles, by the peak of CUDA's caching allocator."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForCausalLM

import fsdpc
from tests.cuda.jobs import FIRST_STEADY, assert_no_stalls, shard, train
from tests.support.cuda import checkpoints
from tests.support.cuda.card import card
from tests.support.cuda.steps import counting

GIB = 1 << 30
STATE_COPIES = ("CudaStreams.synchronize < finish",)


def llama_8b(folder, **options):
    """With fp32 shards and bf16 gathers. This machine's host is too small for the default."""
    checkpoints.write(folder, checkpoints.LLAMA_8B)
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    policy = fsdpc.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = shard(model, mp_policy=policy, host_budget="150G", **options)
    fsdpc.load_pretrained(model, folder)
    return model


def row(length):
    return dict.fromkeys(("input_ids", "labels"), torch.full((1, length), 2))


@pytest.mark.sampled(0.5)
def test_llama_8b_takes_409600_tokens_in_80_gb(tmp_path):
    model = llama_8b(tmp_path)
    steps = train(model, lambda _: model(**row(409_600)).loss.backward(), steps=4)
    plan = fsdpc.explain(model)
    assert "in tiles" in str(plan) and plan.host_bytes > 60 * GIB
    assert max(step.peak for step in steps) < 0.9 * card.capacity <= 80 * GIB
    assert plan.peak_bytes == pytest.approx(steps[-1].peak, rel=0.05)
    assert_no_stalls(steps[FIRST_STEADY:])


@pytest.mark.sampled(0.5)
def test_llama_8b_takes_8_microbatches_in_24_gb(tmp_path, monkeypatch):
    monkeypatch.setattr(card, "capacity", 24 * GIB)
    monkeypatch.setattr(card, "link_rate", 5e9)
    model = llama_8b(tmp_path)
    step = fsdpc.forward_backward(model, lambda model, inputs: model(**inputs).loss)
    steps = train(model, lambda _: step([row(2048)] * 8), steps=5)
    plan = fsdpc.explain(model)
    assert "groups of 8" in str(plan) and plan.host_bytes
    assert max(step.peak for step in steps) < 0.9 * card.capacity
    assert plan.peak_bytes == pytest.approx(steps[-1].peak, rel=0.05)
    assert_no_stalls(steps[FIRST_STEADY:], STATE_COPIES)


@pytest.mark.sampled(0.5)
def test_shards_that_do_not_fit_go_to_the_host():
    """They and their gradients take 512 MiB."""
    layers = (torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(128))
    model = shard(torch.nn.Sequential(*layers), memory_budget=(budget := 480 << 20))
    torch.cuda.reset_peak_memory_stats()
    with torch.compiler.set_stance("force_eager"):
        steps = train(model, lambda _: model(torch.empty(8, 2048)).sum().backward(), steps=4)
    assert {each.device.type for each in model.parameters()} == {"cuda", "cpu"}
    assert max(step.peak for step in steps) <= budget


@pytest.mark.parametrize("fused", [False, True])
def test_offloaded_gradients_are_scaled_and_clipped_with_no_cpu_backend(fused):
    mesh = DeviceMesh.from_group(torch.distributed.new_group(backend="nccl"), "cuda")
    model = shard(
        torch.nn.Linear(64, 64), mesh=mesh, offload_policy=fsdpc.CPUOffloadPolicy(), kernels="eager"
    )
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler()
    scaler.scale(model(torch.ones(8, 64)).sum()).backward()
    with counting() as steps:
        scaler.unscale_(optimizer)
        norms = torch.nn.utils.clip_grad_norm_(model.parameters(), 1), model.bias.grad.norm()
        scaler.step(optimizer)
    assert all(each.is_cpu for each in norms) and model.weight.grad.full_tensor().is_cpu
    waits = " ".join(place for step in (*steps, steps.running) for place in step.our_waits())
    assert "_await_scalars" in waits and ("_bring_scalars_to_host" in waits) == fused
