"""A checkpoint recomputes a layer with the kernels that its forward ran."""

import pytest
import torch

import fsdpc
from fsdpc.compiler.capture.regions import Region
from tests.compiler.test_capture import Scaled
from tests.parity.test_autograd import CHECKPOINTS, Around, Dropping
from tests.parity.test_layer_nodes import penalty
from tests.support import models
from tests.support.jamming import always_jam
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


def differ_in_a_float():
    def build():
        model, loss = around(Scaled)
        for index, block in enumerate(model.blocks):
            block.scale = 0.5 + index / 7
        return model, loss

    Pair(build).train()


def test_after_a_later_layer_has_made_a_more_general_graph(ranks):
    ranks(2).run(differ_in_a_float)


def penalise_through_checkpoints():
    Pair(lambda: around(models.Block)).train(penalty, planned=False, atol=1e-4)


def test_a_gradient_penalty_finds_a_checkpointed_layers_inputs(ranks):
    ranks(2).run(penalise_through_checkpoints)


def count_regions_in_a_group():
    model, counts = shard(models.Net()), []
    step, run = fsdpc.forward_backward(model, models.square_loss), Region.run

    def counted(*args, **kwargs):
        counts[-1] += 1
        return run(*args, **kwargs)

    with always_jam(), pytest.MonkeyPatch.context() as patch:
        for _ in range(5):
            step(range(3))
            model.zero_grad()
        assert "groups of 3" in str(fsdpc.explain(model))
        patch.setattr(Region, "run", counted)
        for call in (model, model._orig_mod):
            counts.append(0)
            with torch.no_grad():
                call(models.rows(0))
    return counts


def test_a_jammed_step_leaves_the_bare_module_uncompiled_in_evaluation(ranks):
    for compiled, bare in ranks(2).run(count_regions_in_a_group):
        assert compiled >= 3 and bare == 0
