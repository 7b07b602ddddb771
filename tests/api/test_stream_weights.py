"""`stream_weights` yields what one process would save."""

import contextlib
import copy
import itertools
import tempfile
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import fsdpc
from fsdpc.runtime.comm.errors import RanksDisagree
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.params.collectives import Gather
from fsdpc.streaming import stream
from tests.support import models, sim
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE

BF16 = fsdpc.MixedPrecisionPolicy(param_dtype=torch.bfloat16)


def saved(model):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: False)  # or only the first rank writes
        model.save_pretrained(folder)
        return {k: v.clone() for k, v in load_file(f"{folder}/model.safetensors").items()}


def check(items, expected, atol=0):
    announced, items = items, list(items)
    if hasattr(announced, "metadata"):
        assert announced.metadata() == [(name, each.dtype, each.shape) for name, each in items]
    assert sorted(name for name, _ in items) == sorted(expected)
    for name, tensor in items:
        assert type(tensor) is torch.Tensor and tensor.device.type == DEVICE, name
        assert tensor.is_contiguous() and not tensor.requires_grad, name
        torch.testing.assert_close(tensor.cpu(), expected[name].cpu(), atol=atol, rtol=0)
    return items


def small_buckets(function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "BUCKET_BYTES", 2000)
        function(*args)


def mixtral():
    from benchmarks.architectures import ARCHITECTURES

    torch.manual_seed(0)
    return ARCHITECTURES["mixtral"]()[0]


def by_hand(model):
    def columns(param):
        return Shard(1) if param.shape[1:] == (16,) else None

    for layer in model.to(DEVICE).model.layers:
        fsdpc.fully_shard(layer, shard_placement_fn=columns, mp_policy=BF16)
    return fsdpc.fully_shard(model, ignored_params={model.model.norm.weight})


def every_way_to_shard():
    size = dist.get_world_size()
    mesh = init_device_mesh(DEVICE, (2, size // 2), mesh_dim_names=("replicate", "shard"))
    for way in (
        lambda model: shard(model, None, mp_policy=BF16),
        lambda model: shard(model, None, mesh=mesh),
        lambda model: shard(model, None, offload_policy=fsdpc.CPUOffloadPolicy()),
        by_hand,
    ):
        torch.manual_seed(0)
        expected = saved(model := models.llama(2)[0])
        assert "lm_head.weight" not in expected
        model = way(model)
        for _, tensor in check(fsdpc.stream_weights(model), expected):
            tensor.zero_()
        for dtype in (torch.bfloat16, torch.float64):
            check(fsdpc.stream_weights(model, dtype), {k: v.to(dtype) for k, v in expected.items()})
    expected = saved(model := mixtral())
    assert any(".experts.1.w1." in name for name in expected)
    check(fsdpc.stream_weights(shard(model, None)), expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("pool", [(4,), (2, "sim")])
def test_it_yields_the_checkpoint_under_every_way_to_shard(ranks, pool):
    ranks(*pool).run(small_buckets, every_way_to_shard)


def adapters():
    from peft import LoraConfig, PromptTuningConfig, get_peft_model

    def llama(**config):
        return models.llama(2, **config)[0]

    untied = dict(tie_word_embeddings=False, attention_bias=True)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    for build, settings in (
        (lambda: llama(**untied), dict(lora_bias=True, modules_to_save=["lm_head"])),
        (llama, dict(target_modules=["up_proj"], use_dora=True, trainable_token_indices=[1, 5])),
        (lambda: models.gpt2()[0], dict(fan_in_fan_out=True)),
        (mixtral, dict(target_modules=["q_proj"], target_parameters=experts)),
    ):
        torch.manual_seed(0)
        base = saved(model := build())
        model = get_peft_model(model, LoraConfig(r=2, **settings))
        for param in model.parameters():
            if param.requires_grad:
                param.data.add_(torch.randn_like(param) / 10)
        own = copy.deepcopy(model.state_dict())
        expected = saved(copy.deepcopy(model).merge_and_unload())
        model = shard(model, None, mp_policy=BF16)
        for _ in range(2):
            with torch.autocast(DEVICE, torch.bfloat16):
                weights = fsdpc.stream_weights(model, merge_adapters=True)
                shapes, found = weights.metadata(), dict(weights)
            assert shapes == [(name, each.dtype, each.shape) for name, each in found.items()]
            if "trainable_token_indices" in settings:  # both ends of the tie have an adapter
                expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
            check(found.items(), expected, atol=1e-6)
        check(fsdpc.stream_weights(model), own)
        if "trainable_token_indices" not in settings:
            with model.disable_adapter():
                check(fsdpc.stream_weights(model, merge_adapters=True), base)

    # An adapter on the head alone cuts the tie.
    config = LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    torch.manual_seed(0)
    model, plain = get_peft_model(llama(), config).to(DEVICE), llama(tie_word_embeddings=False)
    logits = model(models.tokens(0)).logits
    plain.load_state_dict(dict(fsdpc.stream_weights(shard(model, None), merge_adapters=True)))
    torch.testing.assert_close(plain.to(DEVICE)(models.tokens(0)).logits, logits)

    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="PromptTuningConfig.*merge_adapters=False"):
        fsdpc.stream_weights(shard(get_peft_model(llama(), prompt), None), merge_adapters=True)


def test_adapters_are_merged_as_peft_merges_them_and_the_model_stays(ranks):
    ranks(2, "sim").run(small_buckets, adapters)


def leave_early():
    pair, rank = Pair(models.mlp, kernels=None).train(), dist.get_rank()
    model = pair.model

    def take_all():
        check(fsdpc.stream_weights(model), pair.oracle.state_dict(), atol=1e-5)

    def fail():
        with pytest.raises(ZeroDivisionError):
            for _ in fsdpc.stream_weights(model):
                raise ZeroDivisionError

    def take(count):
        return lambda: list(itertools.islice(fsdpc.stream_weights(model), count))

    for first, second in ((take_all, fail), (take(0), take_all), (take(1), take(7))):
        (first, second)[rank]()
        dist.barrier()
        pair.train(steps=1)
    with traffic() as seen:
        take(1)()
    assert len(seen.gathers) == 2  # one ahead, and none once all have left

    # An iterator that is kept unfinished ends at the next forward, or optimizer step.
    for steps_first in (False, True):
        if steps_first:
            pair.backward()
        if rank:
            next(kept := fsdpc.stream_weights(model))
        else:
            take_all()
        pair.step() if steps_first else None
        pair.train()
        if rank:
            with pytest.raises(RuntimeError, match="start a new stream"):
                next(kept)

    with pytest.raises(TypeError, match="dtype is 'bf16'"):
        fsdpc.stream_weights(model, "bf16" if rank else None)
    with pytest.raises(RanksDisagree, match="dtype='torch.float16'"):
        fsdpc.stream_weights(model, torch.float16 if rank else None)
    with pytest.raises(TypeError, match="needs a model that fsdpc has sharded"):
        fsdpc.stream_weights(pair.oracle)
    pair.train(steps=1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("pool", [(2,), (2, "sim")])
def test_a_rank_that_leaves_early_holds_up_nobody(ranks, pool):
    ranks(*pool).run(small_buckets, leave_early)


def read_on_other_streams(asks_there):
    """As vLLM's senders do: they take turns with two streams, and wait for no event of ours."""
    pair = Pair(models.mlp, kernels=None).train()
    expected = pair.oracle.state_dict()
    pair.backward()
    pair.optimizer.step(), pair.oracle_optimizer.step()  # nothing has waited for this
    weights, sums = fsdpc.stream_weights(pair.model, torch.float64), {}
    with traffic() as seen:
        assert [each.name for each in weights.metadata()] == list(expected) and not seen.order
    for own in itertools.islice(
        itertools.cycle([sim.cuda.Stream(), sim.cuda.Stream()]), len(expected)
    ):
        with sim.cuda.stream(own) if asks_there else contextlib.nullcontext():
            name, tensor = next(weights)
        with sim.cuda.stream(own):
            sums[name] = tensor.sum()
        del tensor
    assert next(weights, None) is None
    torch.testing.assert_close(sums, {name: each.double().sum() for name, each in expected.items()})
    sim.cuda.synchronize()


@pytest.mark.parametrize("asks_there", [False, True])
def test_a_consumer_may_read_on_any_stream(ranks, asks_there):
    ranks(2, "sim").run(small_buckets, read_on_other_streams, asks_there)


def pack_at_the_end():
    pair = Pair(models.mlp, kernels=None).train()
    with sim.cuda.stream(sim.cuda.Stream()):
        packed = torch.cat([each.flatten() for _, each in fsdpc.stream_weights(pair.model)])
    sim.cuda.synchronize()
    expected = torch.cat([each.flatten() for each in pair.oracle.state_dict().values()])
    torch.testing.assert_close(packed, expected)


def test_a_consumer_may_read_on_its_stream_after_the_last_tensor(ranks):
    ranks(2, "sim").run(small_buckets, pack_at_the_end)


def run_out_of_memory():
    pair = Pair(models.mlp, kernels=None)
    weights = fsdpc.stream_weights(pair.model)
    next(weights)
    if dist.get_rank():
        sim.gpu.memory.fail_allocation(1)
    with pytest.raises(RuntimeError, match="out of memory"):
        list(weights)
    check(fsdpc.stream_weights(pair.model), pair.oracle.state_dict())


@sim.only
def test_a_bucket_that_one_rank_cannot_allocate_fails_on_all(ranks):
    ranks(2, "sim").run(small_buckets, run_out_of_memory)


def stay_in_budget():
    model = models.Net(depth=16, width=64, hidden=64)
    size = sum(param.nbytes for param in model.parameters())
    budget = 2 * size  # of which the shards and Adam's moments take three quarters
    model = shard(model, None, memory_budget=budget)
    resident, storages, prepare = model_state_for(model).baseline(), [], Gather.prepare_and_submit

    def noting(gather):
        prepare(gather)
        storages.extend(weakref.ref(c.tensor.untyped_storage()) for c in gather.copies.values())

    with pytest.MonkeyPatch.context() as patch, traffic() as seen:
        patch.setattr(Gather, "prepare_and_submit", noting)
        alive, ahead = [], []
        for name, _ in fsdpc.stream_weights(model):
            alive.append(sum(each().nbytes() for each in storages if each() is not None))
            ahead.append(name not in seen.gathers[-1])
    assert 0 < max(alive) <= budget - resident.shards - resident.optimizer < size
    assert all(ahead[: -len(seen.gathers[-1])]) and len(seen.gathers) > 2
    assert seen.wire(model_state_for(model)) == 1


def test_it_is_one_bucket_ahead_and_within_the_budget(ranks):
    ranks(2).run(stay_in_budget)
