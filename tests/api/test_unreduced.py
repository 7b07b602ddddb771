"""A gradient that awaits its reduction is never stepped on, read or dropped in silence."""

import copy

import pytest
import torch

from tests.api.test_fsdp_module import three_microbatches
from tests.api.test_fully_shard import by_hand, hybrid_mesh, pair_of
from tests.support import models
from tests.support.oracle import Pair
from tests.support.ranks import DEVICE

READS = [lambda grad: grad.tolist(), lambda grad: grad.full_tensor(), lambda grad: grad.to_local()]
SETTERS = ["set_requires_gradient_sync", "set_requires_all_reduce", "set_is_last_backward"]


def leave_unreduced(setter):
    pair = pair_of(mesh=hybrid_mesh()) if setter == "set_requires_all_reduce" else pair_of()
    getattr(pair.train().model, setter)(False)
    pair.backward()
    pair.model.to(DEVICE)
    with pytest.raises(RuntimeError, match="not reduced yet|in flight"):
        pair.optimizer.step()
    waiting = next(iter(pair.model_state.coordinator.gradients.held)).param
    with pytest.raises(RuntimeError, match="Setting .grad would change"):
        waiting.grad = torch.ones_like(waiting.grad)
    for read in (torch.norm, lambda grad: waiting.data.add_(grad), *READS):
        with pytest.raises(RuntimeError, match="would read gradients"):
            read(waiting.grad.detach())
    getattr(pair.model, setter)(True)
    with pytest.raises(RuntimeError, match="asked for by name"):
        torch.autograd.grad(pair.loss(pair.model, 0), pair.model.head.weight)
    getattr(pair.zero_grad().model, setter)(False)
    pair.backward()
    getattr(pair.zero_grad().model, setter)(True)
    pair.train()


@pytest.mark.parametrize("setter", SETTERS)
def test_a_step_raises_and_zero_grad_discards_it(ranks, setter):
    ranks(4 if setter == "set_requires_all_reduce" else 2).run(leave_unreduced, setter)


def discard_one(in_place):
    def body(model, seed):
        if model is pair.model:
            model.set_is_last_backward(False)
        earlier = copy.deepcopy(model.blocks[0].up.bias.grad)  # of the oracle's lower ranks
        pair.loss(model, seed).backward()
        if model is pair.model:
            model.set_is_last_backward(True)
        if in_place and model is pair.model:
            model.blocks[0].up.bias.grad.zero_()
        else:
            model.blocks[0].up.bias.grad = earlier
        pair.loss(model, seed + 10).backward()

    pair = pair_of()
    pair.train(body, planned=False)


@pytest.mark.parametrize("in_place", [False, True])
def test_discarding_one_keeps_the_others_of_its_reduction(ranks, in_place):
    ranks(2).run(discard_one, in_place)


def leave_one_unused():
    def build():
        net = models.Net()
        net.blocks[1].spare = torch.nn.Parameter(torch.ones(4))
        return net, models.square_loss

    pair = Pair(build, compile=by_hand, mesh=hybrid_mesh())
    three_microbatches(pair, lambda model, last: model.set_requires_all_reduce(last))


def test_a_weight_that_no_rank_uses_still_has_no_gradient(ranks):
    ranks(4).run(leave_one_unused)
