"""A checkpoint recomputes a layer with the kernels that its forward ran."""

import pytest
import torch

from tests.parity.test_autograd import CHECKPOINTS, Around, Dropping
from tests.parity.test_layer_nodes import penalty
from tests.support import models
from tests.support.oracle import Pair, shard, whole


class Headless(Around):
    def forward(self, x, with_head=False):
        x = x.requires_grad_()
        for block in self.blocks:
            x = CHECKPOINTS[self.style](block, x)
        return self.head(x) if with_head else x


def call_the_head_apart(style):
    gradients = []
    for with_head in (True, False):
        torch.manual_seed(0)
        (net := Headless(Dropping)).style = style
        model = shard(net, kernels="inductor")
        output = model(models.rows(0), with_head)
        (output if with_head else model.head(output)).square().mean().backward()
        gradients.append([whole(each.grad) for each in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("style", ["reentrant", "plain"])
def test_after_a_direct_call_of_another_module(ranks, style):
    ranks(2).run(call_the_head_apart, style)


class SelfConditioned(models.Net):
    def both(self, x):
        with torch.no_grad():
            hint = self.blocks[0](x)
        return self.blocks[1](x + hint)

    def forward(self, x, style):
        x = x.requires_grad_()
        return self.head(CHECKPOINTS[style](self.both, x) if style else self.both(x))


def draw_without_gradients():
    gradients = []
    for style in (None, "plain"):
        torch.manual_seed(0)
        model = shard(SelfConditioned(Dropping, depth=2), kernels="inductor")
        model(models.rows(0), style).square().mean().backward()
        gradients.append([whole(each.grad) for each in model.blocks[1].parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.sampled(0.2)
def test_for_a_layer_that_runs_without_gradients(ranks):
    ranks(2).run(draw_without_gradients)


def around(block):
    (model := Around(block)).style = "plain"
    return model, models.square_loss


def penalise_through_checkpoints():
    Pair(lambda: around(models.Block)).train(penalty, planned=False, atol=1e-4)


def test_a_gradient_penalty_finds_a_checkpointed_layers_inputs(ranks):
    ranks(2).run(penalise_through_checkpoints)
