"""Dealing microbatches among the ranks evens out their work, and keeps the gradient."""

import random
import statistics

import pytest
from transformers import BatchEncoding

import fsdpc
from fsdpc.runtime.model.loop.balance import deal
from tests.support import models
from tests.support.oracle import Pair


def test_dealing_evens_out_lognormal_lengths():
    ratios = []
    for chance in map(random.Random, range(20)):
        sizes = {rank: [chance.lognormvariate(0, 0.7) for _ in range(8)] for rank in range(8)}
        hands = deal(sizes)
        assert sorted(p for hand in hands.values() for p in hand) == [
            (rank, at) for rank in range(8) for at in range(8)
        ]
        work = [sum(sizes[rank][at] for rank, at in hand) for hand in hands.values()]
        assert set(map(len, hands.values())) == {8}
        ordered = sorted(size for each in sizes.values() for size in each)
        least = max(statistics.fmean(work), ordered[-1] + sum(ordered[:7]))
        assert max(work) < 1.02 * least
        ratios.append(max(work) / statistics.fmean(work))
    assert statistics.fmean(ratios) < 1.05


def balanced():
    pair, work = Pair(models.mlp, kernels=None), []

    def batches(rank):
        lengths = [3, 2, 4] if rank else [20, 30, 25]
        fields = ({"x": models.rows(n, n), "name": "a", "scale": [n % 3 + 1]} for n in lengths)
        return list(map(BatchEncoding, fields))

    def loss(model, batch):
        work.append(len(batch["x"]))
        return model(batch.x).square().mean() * batch["scale"][0]

    step = fsdpc.forward_backward(pair.model, loss, balance=True)
    step(batches(pair.rank), weights=lambda batch: len(batch["x"]))
    own, everything = sum(work), [each for rank in range(2) for each in batches(rank)]
    (sum(loss(pair.oracle, each) * len(each["x"]) for each in everything) / 84).backward()
    pair.step()
    pair.check()
    with pytest.raises(ValueError, match="a microbatch holds a range"):
        step([range(3)] if pair.rank else batches(0))
    return own


def test_balance_keeps_the_gradient(ranks):
    assert sorted(ranks(2).run(balanced)) == [37, 47]
