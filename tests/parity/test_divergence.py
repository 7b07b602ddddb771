"""Ranks that differ go on correctly, or all get an error."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdpc.runtime.comm.errors import PeerFailed, RanksDisagree
from fsdpc.runtime.params import collectives
from tests.runtime.test_runtime import patched
from tests.support import models
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE, PLATFORM, Ranks

budgets = pytest.mark.parametrize("budget", ["auto", "min"])


class Experts(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.experts = nn.ModuleList(models.Block(width, hidden) for _ in range(3))

    def forward(self, x, route):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            chosen = (route == index).nonzero()[:, 0]
            if len(chosen):
                out = out.index_add(0, chosen, expert(x[chosen]))
        return out


class Routed(models.Net):
    def __init__(self):
        super().__init__(Experts, depth=2)

    def forward(self, x, route):
        for block in self.blocks:
            x = block(x, route)
        return self.head(x)


def starve_experts(**options):
    def loss(model, seed):
        route = torch.full((8,), (seed + seed // 200) % 2, device=DEVICE)
        return model(models.rows(seed), route).square().mean()

    pair = Pair(lambda: (Routed(), loss), **options).train(steps=5)
    pair.backward()
    assert pair.model.blocks[0].experts[2].up.weight.grad is None


@pytest.mark.parametrize(("layers", "kernels"), [(None, "eager"), ("Block", None)])
def test_each_rank_starves_another_expert(ranks, layers, kernels):
    ranks(2).run(starve_experts, layers=layers, kernels=kernels)


class Choosing(models.Net):
    def forward(self, x, order):
        for index in order:
            x = self.blocks[index](x)
        return self.head(x)


ORDERS = {
    "one block each": lambda step, rank: [rank],
    "reversed": lambda step, rank: [0, 1, 2][:: 1 - 2 * (rank % 2)],
    "a late extra call": lambda step, rank: [0, 1, 2] + [1] * (rank == 1 and step > 2),
    "a late skip": lambda step, rank: [0, 2] if rank == 0 and step > 2 else [0, 1, 2],
}


def choose_blocks(name, budget):
    def loss(model, seed):
        return model(models.rows(seed), ORDERS[name](*divmod(seed, 100))).square().mean()

    pair = Pair(lambda: (Choosing(), loss), kernels=None, memory_budget=budget).train(
        steps=6, atol=1e-4
    )
    with traffic() as seen:
        pair.train(steps=1, atol=1e-4)
    assert not seen.requests  # the plan has learned both orders


@pytest.mark.sampled(4)
@budgets
@pytest.mark.parametrize("name", ORDERS)
def test_ranks_call_different_layers(ranks, name, budget):
    ranks(2).run(choose_blocks, name, budget)


def differ_in_rows():
    def body(model, seed):
        step, rank = divmod(seed, 100)
        model(models.rows(seed, [[8, 8, 16], [8, 12, 1]][rank][step])).square().mean().backward()

    Pair(models.mlp).train(body)


def test_ranks_differ_in_shapes(ranks):
    ranks(2).run(differ_in_rows)


def recompile_on_one_rank():
    pair = Pair(models.mlp, kernels="inductor").train()
    if pair.rank == 1:
        torch.compiler.reset()
        pair.model_state.compiler.capture.regions.known.clear()
    # Rank 1 traces and lowers again. Only the C++ compiler's output stays cached.
    with (
        torch._inductor.config.patch(fx_graph_cache=pair.rank != 1),
        torch._functorch.config.patch(enable_autograd_cache=pair.rank != 1),
    ):
        pair.train()
    return pair.model_state.compiler.capture.regions.compiled


@pytest.mark.sampled(0.2)
def test_caches_are_warm_on_one_rank_only(ranks):
    warm, cold = ranks(2).run(recompile_on_one_rank)
    assert cold == 2 * warm


def generate_unequally():
    pair = Pair(lambda: models.llama(use_cache=True), kernels=None)
    for _ in range(3):
        pair.train(steps=1)
        count = (2, 5)[pair.rank]
        settings = dict(max_new_tokens=count, min_new_tokens=count, do_sample=False)
        prompt = models.tokens(pair.rank)
        found = pair.model.generate(prompt, **settings)
        assert torch.equal(found, pair.oracle.generate(prompt, **settings))
        pair.check()


def test_generate_for_different_lengths(ranks):
    ranks(2).run(generate_unequally)


def disagree():
    rank = dist.get_rank()
    model = models.Net(hidden=17 + rank)
    with pytest.raises(
        RanksDisagree, match=r"up.weight is \[17, 12\].* on rank 0, but \[18, 12\].* on rank 1"
    ):
        shard(model)
    assert type(model.head.weight) is nn.Parameter
    with pytest.raises(
        RanksDisagree, match="rank 1 came to start sharding a model with memory_budget='min'"
    ):
        shard(models.Net(), memory_budget=["auto", "min"][rank])
    pair = Pair(models.mlp, kernels=None).train()
    with (
        pytest.raises(RanksDisagree, match="rank 0 .* grad_enabled=False"),
        torch.set_grad_enabled(rank == 1),
    ):
        pair.loss(pair.model, 0)
    loss = pair.loss(pair.model, 0)
    with pytest.raises(
        RanksDisagree, match="rank 0 came to start a backward\n.*rank 1 came to start a forward"
    ):
        pair.loss(pair.model, 0) if rank else loss.backward()
    pair.train()


def test_true_disagreement_is_an_error_on_every_rank(ranks):
    ranks(2).run(disagree)


class Fuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise ZeroDivisionError


def fail(where, who, budget):
    pair = Pair(models.mlp, kernels=None, memory_budget=budget)
    mine = who == "all" or pair.rank == 1
    start, calls = collectives.Gather.start, []

    def scarce(gather):
        calls.append(gather)
        if mine and len(calls) == 2 + pair.rank:
            raise torch.OutOfMemoryError("no room")
        return start(gather)

    def hook(module, args, output):
        if mine and where == "forward":
            raise ZeroDivisionError
        return Fuse.apply(output) if mine and where == "backward" else None

    for warm_up in (0, 3) if where != "gather" else (3,):
        pair.train(steps=warm_up)
        # The ranks fail at different layers.
        handle = pair.model.blocks[2 * pair.rank].register_forward_hook(hook)
        expected = (ZeroDivisionError, torch.OutOfMemoryError) if mine else PeerFailed
        with (
            patched(collectives.Gather, "start", scarce if where == "gather" else start),
            pytest.raises(expected, match=None if mine else "failed on rank 1"),
        ):
            pair.loss(pair.model, 0).backward()
        handle.remove()
        dist.barrier()
        pair.optimizer.zero_grad()
        assert all(w.gradient.local is w.gradient.reduced is None for w in pair.model_state.weights)
    pair.train()


@pytest.mark.sampled(6)
@budgets
@pytest.mark.parametrize("who", ["all", "one"])
@pytest.mark.parametrize("where", ["forward", "backward", "gather"])
def test_the_step_after_an_error_is_right(ranks, where, who, budget):
    ranks(2).run(fail, where, who, budget)


def lose_a_rank():
    pair = Pair(models.mlp, kernels=None, memory_budget="min").train()
    if pair.rank == 1:
        pair.model.blocks[1].register_full_backward_pre_hook(lambda *_: os._exit(1))
    with pytest.raises(PeerFailed) as info:
        pair.backward()
    with pytest.raises(PeerFailed, match="Restart the job"):
        pair.backward()
    return str(info.value)


@pytest.mark.skipif(PLATFORM != "cpu", reason="on a GPU the backend's watchdog ends the job")
def test_a_dead_rank_ends_the_others():
    pool = Ranks(2, group_timeout=60)
    try:
        message = pool.run(lose_a_rank, may_die=[1])[0]
    finally:
        pool.stop(kill=True)
    assert re.search("waited for the (all-gather|reduce-scatter) of '(blocks|head)", message)
