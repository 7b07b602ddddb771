"""Trains with `forward_backward`, beside one process that runs each loop as written."""

import copy

import pytest
import torch

import fsdpc
from tests.support import models
from tests.support.oracle import Pair, traffic

COUNT = 4


class Loop:
    """Trains with `forward_backward`, beside an oracle that runs each rank's loop as written."""

    def __init__(self, build, loss=None, balance=False, **options):
        self.pair = pair = Pair(build, **options)
        self.loss = loss or pair.loss
        self.step = fsdpc.forward_backward(pair.model, self.loss, balance=balance)
        self.copies = [copy.deepcopy(pair.oracle) for _ in range(pair.size)]  # for their buffers

    def train(self, steps=4, counts=(COUNT,) * 4):
        pair = self.pair
        for _ in range(steps):
            seeds = [[pair.seed(r) + 10 * i for i in range(counts[r])] for r in range(pair.size)]
            torch.manual_seed(pair.steps)
            with traffic() as self.seen:
                found = self.step(seeds[pair.rank])
            drawn, expected, total = torch.get_rng_state(), 0, sum(map(len, seeds))
            for rank, twin in enumerate(self.copies):
                twin.load_state_dict(dict(pair.oracle.named_parameters()), strict=False)
                torch.manual_seed(pair.steps)
                for seed in seeds[rank]:
                    (loss := self.loss(twin, seed) / total).backward()
                    expected += loss.item()
                assert rank != pair.rank or torch.equal(drawn, torch.get_rng_state())
                for own, summed in zip(twin.parameters(), pair.oracle.parameters(), strict=True):
                    if own.grad is not None:
                        summed.grad = own.grad + (0 if summed.grad is None else summed.grad)
                twin.zero_grad()
            assert found.item() == pytest.approx(expected, rel=1e-4)
            pair.step()
        pair.check()
        buffers = (each.buffers() for each in (pair.model, self.copies[pair.rank]))
        torch.testing.assert_close(*map(list, buffers))
        return self

    @property
    def wire(self):
        return self.seen.wire(self.pair.model_state)

    @property
    def text(self):
        return str(fsdpc.explain(self.pair.model))


def square_loss(model, seed):
    return model(models.rows(seed, 2, 64)).square().mean() / 10


def deep(block=models.Block, net=models.Net):
    return lambda: (net(block, 8, 64, 400), square_loss)
