"""A layer that is one graph is one autograd node, and has a second derivative."""

import pytest
import torch
from torch import nn

from tests.support import models
from tests.support.oracle import Pair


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
