"""A layer that is one graph is one autograd node, and has a second derivative."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdpc.compiler.capture.masks import attention_with_aligned_mask
from fsdpc.runtime import compat
from tests.parity.test_tiles import always_tile
from tests.support import models
from tests.support.oracle import Pair, shard


def nodes_behind(loss):
    found, pending = {}, [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = type(node).__name__
            pending += (source for source, _ in node.next_functions)
    return list(found.values())


def count_nodes(kernels, budget):
    pair = Pair(models.llama, kernels=kernels, memory_budget=budget).train(steps=5)

    loss = pair.loss(pair.model, 0)
    assert nodes_behind(loss).count("_LayerBackward") >= 3
    del loss

    def twice(model, seed):
        loss = pair.loss(model, seed)
        loss.backward(retain_graph=True)
        loss.backward()

    pair.train(twice, steps=1, atol=1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("kernels", "budget"), [("eager", "min"), ("inductor", "auto")])
def test_a_steady_layer_is_one_node(ranks, kernels, budget):
    ranks(2).run(count_nodes, kernels, budget)


def penalty(model, seed):
    x = models.rows(seed).requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    ((slope.norm(dim=1) - 1).square().mean() + y.mean()).backward()


class Normed(models.Block):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return super().forward(self.norm(x))


def penalise(block, kernels, late, budget):
    build = lambda: (models.Net(block), models.square_loss)  # noqa: E731
    pair = Pair(build, kernels=kernels, memory_budget=budget)
    if late:
        pair.train(
            lambda m, seed: m(models.rows(seed).requires_grad_()).square().mean().backward(),
            steps=9,
        )
    pair.train(penalty, steps=5, planned=False, atol=1e-4)


@pytest.mark.parametrize(
    ("block", "kernels", "late", "budget"),
    [
        (models.Block, "inductor", False, "auto"),
        (models.Block, "inductor", True, "auto"),
        (models.Block, "eager", True, "min"),
        (models.BrokenBlock, "eager", False, "auto"),
        (Normed, "eager", False, "auto"),
    ],
)
def test_a_gradient_penalty_goes_through_compiled_layers(ranks, block, kernels, late, budget):
    ranks(2).run(penalise, block, kernels, late, budget)


class Drops(models.Block):
    def forward(self, x):
        return super().forward(checkpoint(nn.functional.dropout, x, use_reentrant=False))


def penalise_a_hidden_draw():
    with pytest.raises(RuntimeError, match="cannot run again: it draws random numbers"):
        penalty(shard(models.Net(Drops)), 0)


def test_a_penalty_never_sees_another_dropout_mask(ranks):
    ranks(2).run(penalise_a_hidden_draw)


class TwoStreams(models.Block):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.side = nn.Linear(width, width)

    def forward(self, x, side):
        return super().forward(x), self.side(side + x).tanh()


class IgnoresOne(models.Net):
    def forward(self, x, uses):
        side, sides = x * 2, []
        for block in self.blocks:
            x, side = block(x, side)
            sides.append(side)
        return self.head(x + sum(sides[:uses]))


def ignore_a_result(kernels, tiles):
    def loss(model, seed):
        return model(models.rows(seed, 32).view(2, 16, 12), 3 if pair.steps == 4 else 1).mean()

    def body(model, seed):
        for index in range(2):  # the second one's products add in place
            loss(model, seed + 10 * index).backward()
        assert (model.blocks[1].side.weight.grad is None) == (pair.steps != 4)

    with always_tile() if tiles else contextlib.nullcontext():
        pair = Pair(lambda: (IgnoresOne(TwoStreams), loss), kernels=kernels)
        pair.train(body, steps=6, planned=False)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kernels", "tiles"), [("eager", False), ("inductor", False), ("eager", True)]
)
def test_a_weight_that_feeds_only_an_unused_result_has_no_gradient(ranks, kernels, tiles):
    ranks(2).run(ignore_a_result, kernels, tiles)


@torch.compiler.allow_in_graph
class AddsALoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones((), device=grad.device)


class Probed(TwoStreams):
    def forward(self, x, side):
        x, side = super().forward(x, side)
        return AddsALoss.apply(x, side.square().mean() / 9), side


def train_a_probe():
    def loss(model, seed):
        return model(models.rows(seed), 0).mean()

    Pair(lambda: (IgnoresOne(Probed), loss)).train()


def test_an_auxiliary_loss_trains_a_weight_whose_result_is_unused(ranks):
    ranks(2).run(train_a_probe)


class Attending(TwoStreams):
    def forward(self, x, side):
        heads = x.unsqueeze(1)
        return super().forward(
            nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0], side
        )


def ignore_a_result_beside_attention():
    def loss(model, seed):
        return model(models.rows(seed, 32).view(2, 16, 12), 1).mean()

    attention = nn.functional.scaled_dot_product_attention
    with compat.tracing_instead(attention, attention_with_aligned_mask):  # as on a GPU
        Pair(lambda: (IgnoresOne(Attending), loss)).train()


def test_attention_is_not_taken_for_a_custom_backward(ranks):
    ranks(2).run(ignore_a_result_beside_attention)
