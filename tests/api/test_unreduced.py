"""A gradient that waits for its reduction is never stepped on, scaled or dropped in silence."""

import pytest
import torch

from tests.api.test_fully_shard import hybrid_mesh, pair_of

SETTERS = ["set_requires_gradient_sync", "set_requires_all_reduce", "set_is_last_backward"]


def leave_unreduced(setter):
    pair = pair_of(mesh=hybrid_mesh()) if setter == "set_requires_all_reduce" else pair_of()
    getattr(pair.train().model, setter)(False)
    pair.backward()
    with pytest.raises(RuntimeError, match="not reduced yet|in flight"):
        pair.optimizer.step()
    waiting = next(iter(pair.model_state.coordinator.gradients.held)).param
    with pytest.raises(RuntimeError, match="Setting .grad would change"):
        waiting.grad = waiting.grad * 0.5
    getattr(pair.zero_grad().model, setter)(True)
    pair.train()


@pytest.mark.parametrize("setter", SETTERS)
def test_a_step_raises_and_zero_grad_discards_it(ranks, setter):
    ranks(4 if setter == "set_requires_all_reduce" else 2).run(leave_unreduced, setter)


def discard_one(in_place):
    def body(model, seed):
        if model is pair.model:
            model.set_is_last_backward(False)
        earlier = model.blocks[0].up.bias.grad  # of the oracle's ranks before this one
        earlier = earlier if earlier is None else earlier.clone()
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
    pair.model.set_is_last_backward(False)
    pair.backward()
    with pytest.raises(RuntimeError, match="asked for by name"):
        torch.autograd.grad(pair.loss(pair.model, 0), pair.model.head.weight)


@pytest.mark.parametrize("in_place", [False, True])
def test_discarding_one_keeps_the_others_of_its_reduction(ranks, in_place):
    ranks(2).run(discard_one, in_place)
