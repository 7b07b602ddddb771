"""A rank that skips a collective of the model's own is named."""

import time

import pytest
import torch
import torch.distributed as dist

from fsdpc.runtime.comm import waits
from tests.support import models
from tests.support.oracle import Pair
from tests.support.ranks import DEVICE, Ranks


class Talks(models.Block):
    def forward(self, x):
        dist.all_to_all_single(torch.empty_like(x), x.detach())
        return super().forward(x)


class Skips(models.Net):
    skips = False

    def forward(self, x):
        for block in self.blocks[: 3 - self.skips]:
            x = block(x)
        return self.head(x)


def deadlock(steps, alone):
    pair = Pair(lambda: (Skips(Talks), models.square_loss), kernels=None).train(steps=steps)
    waits.PATIENCE_SECONDS = 6
    time.sleep(1)
    with pytest.raises(RuntimeError) as info:
        if alone and pair.rank == 0:
            pair.model.head.weight.full_tensor()
        pair.model._orig_mod.skips = pair.rank == 1
        pair.backward()
    return str(info.value)


@pytest.mark.parametrize("steps, alone", [(0, False), (10, False), (3, True)])
def test_a_deadlock_names_the_rank_that_skipped(steps, alone):
    if DEVICE != "cpu":
        pytest.skip("under NCCL the host does not block in a collective")
    pool = Ranks(2, platform="cpu")
    try:
        messages = pool.run(deadlock, steps, alone, timeout=60)
    finally:
        pool.stop(kill=True)
    for message in messages[alone:]:
        assert "Rank 1 has skipped the collective that rank 0 is in" in message
        assert "test_deadlocks.py" in message
