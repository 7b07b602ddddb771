"""What the hosts exchange: how little in a steady step, and what follows when ranks differ."""

import operator
import os

import pytest
import torch
import torch.distributed as dist

import fsdpc
from benchmarks import control_plane
from fsdpc.runtime.comm.channel import Ranks as RankSet
from fsdpc.runtime.comm.errors import RanksDisagree
from tests.support import models
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE, Ranks


def steady_costs(accumulates):
    steps = control_plane.record_steps(accumulates)
    recorded = control_plane.of_all_ranks(steps[-1][0])
    return steps[0][1], steps[-1][1], control_plane.replay(recorded, 90)


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_steady_step_has_four_exchanges_and_says_little(ranks, accumulates):
    for first, steady, replayed in ranks(3).run(steady_costs, accumulates):
        assert steady.exchanges == 4 - 2 * accumulates
        assert replayed.peers == 5 and replayed.bytes_sent < 2000
        # Each microbatch gathers a layer twice and reduces it once. Here the ranks' backwards
        # read different weights, which takes one more exchange to sort out.
        assert first.exchanges <= (1 + accumulates) * 4 * control_plane.LAYERS + 12


def test_every_rank_of_a_deep_tree_gets_the_merged_message():
    results = []

    def merge(a, b):
        results.append(total := [a[0] + b[0], a[1]])
        return total

    long = os.urandom(200).hex()  # more than a frame, even compressed
    recorded = [[control_plane.Exchange([rank, long], merge)] for rank in range(30)]
    assert control_plane.replay(recorded, 30).peers == 5
    assert results[-1] == [sum(range(30)), long]


def test_a_set_of_ranks_stays_small():
    ranks = RankSet(1, [40])
    for rank in range(20):
        ranks = RankSet.merge(ranks, RankSet(1, [rank]))
    assert str(ranks) == "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 13 more"


def lose_a_leaf():
    channel = Pair(models.mlp, kernels=None).model_state.peers.channel
    if channel.rank == 2:
        os._exit(1)
    with pytest.raises(RuntimeError, match="(?i)connection|peer"):
        channel.reduce(1, operator.add)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the backend's watchdog ends the job")
def test_a_dead_rank_is_noticed_beyond_its_neighbours():
    pool = Ranks(3, group_timeout=100)
    try:
        pool.run(lose_a_leaf, may_die=[2], timeout=60)
    finally:
        pool.stop(kill=True)


def warmed_up(**options):
    return Pair(models.mlp, **{"kernels": None} | options).train(steps=9)


def layout(name):
    from tests.api.test_fully_shard import hybrid_mesh

    return {
        "plain": {},
        "min": {"memory_budget": "min"},
        "offload": {"offload_policy": fsdpc.CPUOffloadPolicy()},
        "hsdp": {"mesh": hybrid_mesh()} if name == "hsdp" else {},
    }[name]


def read_alone(where, name):
    """Rank 1 needs a gather while the others wait to open the next scope."""
    pair = warmed_up(**layout(name))

    def body(model, seed):
        mine = seed % 100 == 1
        if mine and where == "before forward":
            with torch.no_grad():
                models.rows(0) @ model.head.weight.T
        loss = pair.loss(model, seed)
        if mine and where == "in the loss":
            loss = loss + (models.rows(0) @ model.head.weight.T).square().mean()
        if model is pair.model:
            model.zero_grad()
        loss.backward()

    pair.train(body, steps=3, planned=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("where", ["before forward", "in the loss"])
@pytest.mark.parametrize("name", ["plain", "min", "offload", "hsdp"])
def test_the_others_serve_a_rank_that_reads_alone(ranks, where, name):
    ranks(4 if name == "hsdp" else 2).run(read_alone, where, name)


def read_alone_and_then_step():
    pair = warmed_up()
    pair.backward()
    error = pytest.raises(RanksDisagree, match="Read the weight on every rank")
    if pair.rank == 1:
        with error, torch.no_grad():
            models.rows(0) @ pair.model.head.weight.T
    pair.step()
    if pair.rank == 0:
        with error:
            pair.loss(pair.model, 0)
    pair.train()


def test_a_lone_read_of_shards_from_different_steps_is_an_error(ranks):
    ranks(2).run(read_alone_and_then_step)


def differ_in_details():
    pair = warmed_up()
    kept = []

    def drop_weights(model, seed):
        loss = pair.loss(model, seed)
        if model is pair.model and pair.rank == 1:
            pair.model_state.drop_kept_weights()
        loss.backward()

    pair.train(drop_weights, steps=3)
    pair.train(steps=3)
    for _ in range(3):  # rank 1 alone keeps a graph, and its gradients
        loss = pair.loss(pair.model, 0)
        kept[:] = [loss] * pair.rank
        del loss
        pair.backward()
        pair.optimizer.step()
        pair.oracle_optimizer.step()
        pair.optimizer.zero_grad(set_to_none=pair.rank == 0)
        pair.oracle_optimizer.zero_grad()
    pair.check()
    for _ in range(3):
        pair.backward()
        pair.optimizer.zero_grad(set_to_none=pair.rank == 0)
    with traffic() as seen:
        pair.backward()
    assert not seen.requests


def test_ranks_that_differ_in_details_stay_right(ranks):
    ranks(2).run(differ_in_details)


def outgrow_the_second_forward():
    pair = Pair(models.mlp, kernels=None, memory_budget="min")

    def body(model, seed):
        count = 64 if seed == 1201 else 8
        (pair.loss(model, seed) + model(models.rows(seed, count)).square().mean()).backward()

    pair.train(body, steps=15, atol=1e-4)


def test_a_rank_with_a_longer_batch_stays_right(ranks):
    ranks(2).run(outgrow_the_second_forward)


def disagree_late(how):
    pair = warmed_up()
    if how == "backward":
        loss = pair.loss(pair.model, 0)
        with pytest.raises(RanksDisagree, match="0 came to start a backward\n.*1 .* a forward"):
            pair.loss(pair.model, 0) if pair.rank else loss.backward()
        assert all(param.grad is None for param in pair.model.parameters())
    elif how == "dtype":
        if pair.rank:
            pair.model.double()
        with pytest.raises(RanksDisagree, match="digest_of_requires_grad_and_dtypes"):
            pair.loss(pair.model, 0)
        pair.model.float()
    else:
        with pytest.raises(RanksDisagree, match="rank 1 came to start sharding a model"):
            shard(models.Net()) if pair.rank else pair.loss(pair.model, 0)
    dist.barrier()
    pair.train()


@pytest.mark.parametrize("how", ["backward", "dtype", "sharding"])
def test_disagreement_in_a_steady_step_is_an_error_on_every_rank(ranks, how):
    ranks(2).run(disagree_late, how)


def evaluate_between_steps():
    pair = warmed_up()
    with traffic() as seen:
        pair.train(steps=1)
    for _ in range(3):
        with torch.no_grad():
            pair.loss(pair.model, 0)
        with traffic() as after:
            pair.train(steps=1)
        assert after.bytes == seen.bytes and not after.requests


def test_a_step_after_an_evaluation_sends_nothing_more(ranks):
    ranks(2).run(evaluate_between_steps)
