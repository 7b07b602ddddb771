"""Stepping on the shards gives exactly what stepping through DTensor does."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

from fsdpc.runtime.model.optimizers import elementwise
from fsdpc.runtime.model.optimizers.footprint import footprint
from tests.runtime.test_runtime import patched
from tests.support import models
from tests.support.oracle import Pair, shard
from tests.support.ranks import DEVICE

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, foreach=True),
    "amsgrad": functools.partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "sgd": torch.optim.SGD,
    "stray settings": lambda groups, lr: torch.optim.Adam(
        [g | {"momentum": 0} for g in groups], lr
    ),
}


def train(kind, on_shards):
    """A subclass runs its own code, through DTensor."""
    torch.manual_seed(0)
    model = shard(models.Net(), kernels=None)
    first, *rest = model.parameters()
    optimizer = OPTIMIZERS[kind]([{"params": [first], "lr": 0.05}, {"params": rest}], lr=0.01)
    if not on_shards:
        optimizer.__class__ = type("Own", (type(optimizer),), {})
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if kind == "momentum":
        optimizer.state[first]["average"] = torch.zeros_like(first)
    with mock.patch.object(elementwise, "step", wraps=elementwise.step) as used:
        for step in range(5):
            rest[0].requires_grad_(step >= 2)  # its state is made late
            models.square_loss(model, step + torch.distributed.get_rank()).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert used.call_count == 5 * on_shards
    state = [v for each in optimizer.state.values() for k, v in each.items() if k != "step"]
    assert all(isinstance(each, DTensor) for each in state)
    return [each.to_local().tolist() for each in (*model.parameters(), *state)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_same_bits(ranks, kind):
    assert ranks(2).run(train, kind, True) == ranks(2).run(train, kind, False)


def step_each_kind():
    for kind in elementwise.STATE:
        pair = Pair(models.mlp, functools.partial(kind, lr=0.01), kernels=None)
        pair.train(atol=1e-4)


def test_each_of_torchs_elementwise_optimizers_matches(ranks):
    ranks(2).run(step_each_kind)


def interrupt_a_step():
    pair = Pair(models.mlp, torch.optim.AdamW, kernels=None).train()
    pair.backward()
    interrupt = mock.patch.object(
        pair.optimizer.__class__, "_init_group", side_effect=KeyboardInterrupt
    )
    with interrupt, pytest.raises(KeyboardInterrupt):
        pair.optimizer.step()
    for model in (pair.model, pair.oracle):
        model.head.weight.data[3].zero_()
    pair.check()
    pair.step()
    pair.train()


def test_a_step_that_is_interrupted_leaves_nothing_half_done(ranks):
    ranks(2).run(interrupt_a_step)


def step_with_a_closure(kind, **settings):
    pair = Pair(models.mlp, functools.partial(kind, lr=0.1, fused=True, **settings), kernels=None)
    for _ in range(2):
        pair.zero_grad().backward()
        pair.optimizer.step(lambda: None)
        pair.oracle_optimizer.step()
    pair.check()


def test_a_fused_step_with_a_closure_changes_every_parameter(ranks):
    ranks(2).run(step_with_a_closure, torch.optim.SGD, momentum=0.9)
    if DEVICE == "cpu":  # torch 2.11 has no fused Adagrad for a GPU
        ranks(2).run(step_with_a_closure, torch.optim.Adagrad)


def step_in_groups(has_closure):
    """The first step too, which makes the state. A closure may still change the rate."""
    pair = Pair(models.mlp, functools.partial(torch.optim.AdamW, foreach=True), kernels=None)
    sqrt, sizes = torch._foreach_sqrt, []

    def counted(tensors):
        sizes.append(sum(each.nbytes for each in tensors))
        return sqrt(tensors)

    def closure():
        pair.optimizer.param_groups[0]["lr"] = pair.oracle_optimizer.param_groups[0]["lr"] = 0.01

    pair.backward()
    with patched(elementwise, "_GROUP_BYTES", {"cpu": 64, "cuda": 64}):
        counted_on = footprint(pair.model_state.weights)[1]
        with patched(torch, "_foreach_sqrt", counted):
            pair.optimizer.step(closure if has_closure else None)
    pair.oracle_optimizer.step()
    pair.check()
    assert max(sizes) <= counted_on < sum(sizes) / 2


def test_every_step_keeps_to_the_temporaries_that_the_plan_counts_on(ranks):
    for has_closure in (False, True):
        ranks(2).run(step_in_groups, has_closure)


class OwnSGD(torch.optim.SGD):
    """A subclass steps by its own code."""


def reduce_in_the_closure():
    pair = Pair(models.mlp, functools.partial(OwnSGD, lr=0.1), kernels=None)
    with pair.model.no_sync():
        pair.loss(pair.model, pair.rank).backward()
    with pytest.raises(RuntimeError, match="no_sync"):
        pair.optimizer.step(lambda: None)
    pair.optimizer.step(lambda: pair.loss(pair.model, 10 + pair.rank).backward())
    (sum(pair.loss(pair.oracle, seed) for seed in (0, 1, 10, 11)) / 2).backward()
    pair.oracle_optimizer.step()
    pair.check()


def test_a_closure_may_hold_the_backward_that_reduces(ranks):
    ranks(2).run(reduce_in_the_closure)
