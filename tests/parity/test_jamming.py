"""Jammed microbatches give what the written order gives, and the script cannot tell."""

import contextlib
import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from tests.parity.test_products import deferring
from tests.support import models, parallel
from tests.support.jamming import always_jam, slow_link
from tests.support.loops import COUNT, Loop, deep, square_loss
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE


def jam_llama(kind):
    def build():
        model, _ = models.llama(6, hidden_size=128, intermediate_size=512)
        if kind == "checkpointing":
            model.gradient_checkpointing_enable()
        if kind == "reentrant":
            model.gradient_checkpointing_enable({"use_reentrant": True})
        if kind == "frozen":
            for name, param in model.named_parameters():
                param.requires_grad_("q_proj" in name)
        return model, ragged

    def ragged(model, seed):
        ids = models.tokens(seed, 1, 4 + seed // 10 % 4 * (kind == "ragged"))
        return model(input_ids=ids, labels=ids, output_hidden_states=kind == "ragged").loss

    options = {}
    if kind == "hsdp":
        options["mesh"] = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    if kind == "offload":
        options["offload_policy"] = fsdpc.CPUOffloadPolicy(pin_memory=False)
    with slow_link(room={"frozen": 0.3, "hsdp": 0.9}.get(kind, 0.5)):
        loop = Loop(build, **options).train(5)
    assert "groups of 4" in loop.text and "backward alone" not in loop.text, loop.text
    assert not loop.seen.requests and loop.wire < 3.05 + (kind == "hsdp")


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "kind", ["plain", "checkpointing", "reentrant", "frozen", "ragged", "offload", "hsdp"]
)
def test_a_llama_is_gathered_twice_and_reduced_once(ranks, kind):
    ranks(4 if kind == "hsdp" else 2).run(jam_llama, kind)


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("kind", ["plain", "offload"])
def test_on_the_simulator(ranks, kind):
    ranks(2, "sim").run(jam_llama, kind)


def jam_deferred():
    with always_jam(), deferring() as taken:
        loop = Loop(lambda: models.llama(2, tie_word_embeddings=False)).train()
    assert "groups of 4" in loop.text and "deferred" in loop.text.partition("Off in")[0]
    assert "model.layers.0." in taken[-1] and not loop.seen.requests


@pytest.mark.sampled(1)
@pytest.mark.parametrize("platform", ["cpu", "sim"])
def test_with_deferred_products(ranks, platform):
    ranks(2, platform).run(jam_deferred)


def jam_split(split):
    mesh = parallel.mesh_of(dp=2, **{"ep" if split is parallel.split_experts else "tp": 2})
    torch.manual_seed(0)
    model = parallel.Stack(parallel.Experts if "ep" in mesh.mesh_dim_names else parallel.Mlp)
    oracle, own = copy.deepcopy(model.to(DEVICE)), mesh.get_local_rank("dp")
    split(model, mesh[mesh.mesh_dim_names[1]])
    if "ep" in mesh.mesh_dim_names:
        sharded, own, count = shard(model, None), dist.get_rank(), 4
    else:
        sharded, count = shard(model, mesh=mesh["dp"]), 2
    step = fsdpc.forward_backward(sharded, parallel.stack_loss)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (sharded, oracle)]
    for number in range(4):
        with always_jam():
            step([100 * number + 10 * index + own for index in range(3)])
        for index, rank in itertools.product(range(3), range(count)):
            (parallel.stack_loss(oracle, 100 * number + 10 * index + rank) / 3 / count).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    parallel.assert_same_weights(model, oracle)
    assert "groups of 3" in (text := str(fsdpc.explain(sharded))), text


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "split", [parallel.split_mlps, parallel.split_sequences, parallel.split_experts]
)
def test_with_tensor_and_expert_parallelism(ranks, split):
    ranks(4).run(jam_split, split)


def change_counts(most):
    with slow_link(most):
        loop = Loop(deep()).train(counts=(6, 6))
        plans = len(loop.pair.model_state.scheduler.latest.plans)
        assert f"groups of {min(most, 6)}" in loop.text
        for counts in [(5, 5), (6, 2), (0, 5), (4, 6)]:
            assert not loop.train(1, counts).seen.requests
    assert len(loop.pair.model_state.scheduler.latest.plans) <= plans


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("most", [16, 3, 2])
def test_short_groups_and_unequal_counts(ranks, most):
    ranks(2).run(change_counts, most)


def fail(where):
    def loss(model, seed):
        value = square_loss(model, seed)
        if seed in failing and where == "loss":
            raise KeyError(seed)
        if seed in failing:
            value.register_hook(lambda _: {}[seed])
        return value

    failing = ()
    with slow_link():
        loop = Loop(deep(), loss, kernels=None).train()
        failing = (11, 21)
        with pytest.raises((KeyError, RuntimeError), match="11"):
            loop.step([loop.pair.rank + 10 * index for index in range(COUNT)])
        failing = ()
        loop.pair.zero_grad()
        assert "groups of 4" in loop.train(2).text


@pytest.mark.sampled(1)
@pytest.mark.parametrize("where", ["loss", "backward"])
def test_the_first_error_is_raised_and_the_next_step_is_right(ranks, where):
    ranks(2).run(fail, where)


def autocast_outside():
    seen = []

    def loss(model, seed):
        seen.append((output := model(models.rows(seed, 2, 64))).dtype)
        return output.float().square().mean()

    with slow_link(), torch.autocast(DEVICE, torch.bfloat16):
        model = shard(deep()()[0], kernels=None)
        for _ in range(4):
            fsdpc.forward_backward(model, loss)(range(COUNT))
    assert set(seen) == {torch.bfloat16} and "groups of 4" in str(fsdpc.explain(model))


def test_members_inherit_autocast(ranks):
    ranks(2).run(autocast_outside)


def profiled():
    with slow_link():
        loop = Loop(deep(), kernels=None).train()
        with torch.profiler.profile() as profile:
            loop.step(range(COUNT))
    assert "groups of 4" in loop.text
    return sum(event.name == "aten::tanh" for event in profile.events())


def test_torchs_profiler_sees_every_member(ranks):
    assert ranks(2, "cpu").run(profiled) == [8 * COUNT] * 2


def drop_model(profiles):
    with slow_link(), torch.profiler.profile() if profiles else contextlib.nullcontext():
        state = weakref.ref(Loop(deep()).train().pair.model_state)
    gc.collect()
    return state() is None


@pytest.mark.sampled(1)
@pytest.mark.parametrize("profiles", [False, True])
def test_the_threads_keep_no_model_alive(ranks, profiles):
    assert ranks(2, "cpu").run(drop_model, profiles) == [True, True]


def loop_by_hand(idiom):
    pair = Pair(deep(), kernels=None)

    def body(model, seed):
        for index in range(8):
            is_last, context = index == 7 or model is pair.oracle, contextlib.nullcontext()
            if idiom == "no_sync" and not is_last:
                context = model.no_sync()
            elif idiom == "setter" and model is pair.model:
                model.set_requires_gradient_sync(is_last)
            elif idiom == "flag":
                model.require_backward_grad_sync = is_last
            with context:
                (pair.loss(model, seed + 10 * index) / 8).backward()

    with slow_link(room=None):
        pair.train(body, steps=4)
        with traffic() as seen:
            pair.train(body, steps=1)
    assert seen.wire(pair.model_state) == pytest.approx(2 if idiom else 9)
    assert fsdpc.explain(pair.model).wire_bytes == pytest.approx(seen.bytes, rel=0.01)
    assert "Forecast for 8 microbatches" in str(fsdpc.explain(pair.model))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("idiom", ["", "no_sync", "setter", "flag"])
def test_a_loop_by_hand_keeps_the_weights_until_they_change(ranks, idiom):
    ranks(2).run(loop_by_hand, idiom)
