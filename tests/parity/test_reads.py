"""Reads of whole weights and gradients, against the same script in one process."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate

import fsdpc
from tests.parity.test_edits import FORMS, both_forms, full, local, noted, pair_of
from tests.support import models, sweeps
from tests.support.oracle import Pair
from tests.support.ranks import DEVICE


def replicate(tensor):
    return (
        local(tensor.redistribute(placements=[Replicate()]))
        if local(tensor) is not tensor
        else tensor
    )


class SumsIntoZeros(torch.autograd.Function):
    """As fused losses do: the weight's gradient is made in forward, a chunk at a time."""

    @staticmethod
    def forward(ctx, x, weight):
        total, slopes, gradient = 0, [], torch.zeros_like(weight)
        for chunk in x.chunk(2):
            out = chunk @ weight.t()
            total, gradient = total + out.square().sum() / 40, gradient.add_(out.T @ chunk / 20)
            slopes.append(out @ weight / 20)
        ctx.save_for_backward(torch.cat(slopes), gradient)
        return total

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad * each for each in ctx.saved_tensors)


class SumsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ (2 * weight).t()).mean()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        slope = x.new_full((len(x), 5), 2 / len(x) / 5) * grad
        gradient = torch.zeros_like(weight)
        gradient += slope.T @ x
        return slope @ weight, gradient


def near(x, w):
    anchor = w.detach().clone() * 0.5
    total = (w - anchor).pow(2).sum()
    total += x.mean()
    return total


READS = {
    "full_tensor": lambda x, w: (x @ full(w).T).square().mean(),
    "redistribute": lambda x, w: (x @ replicate(w).T).square().mean(),
    "of a product": lambda x, w: (x @ full((2 * w).T)).square().mean(),
    "a slice": lambda x, w: (x @ w[1:4].T).square().mean(),
    "a chunk": lambda x, w: (x @ w.chunk(2)[1].T).square().mean(),
    "flat": lambda x, w: (x[0, :7] * w.view(-1)[3:10]).sum(),
    "an anchor": lambda x, w: x.mean() + (w - 0.5 * w.detach().clone()).pow(2).sum(),
    "added in place": near,
    "a scaled norm": lambda x, w: x.square().mean() * full(w.square().sum()),
    "zeros in forward": SumsIntoZeros.apply,
    "zeros in backward": SumsInBackward.apply,
}


class Reading(models.Net):
    def forward(self, x, read=None):
        for block in self.blocks:
            x = block(x)
        return x if read is None else read(x, self.head.weight)


def read_weights(form, where):
    for name, read in sweeps.share(READS.items(), FORMS.index(form), len(FORMS), where):

        def loss(model, seed, read=read):
            if where == "forward":
                return model(models.rows(seed), read)
            return read(model(models.rows(seed)), model.head.weight)

        with noted(name):
            pair = pair_of(form, lambda loss=loss: (Reading(), loss))
            step = fsdpc.forward_backward(pair.model, loss)

            def body(model, seed, pair=pair, step=step):
                if where == "accumulation" and model is pair.model:
                    step([seed])
                else:
                    pair.loss(model, seed).backward()

            pair.train(body, planned=False, atol=1e-4)


@pytest.mark.sampled(2)
@both_forms
@pytest.mark.parametrize("where", ["forward", "loss", "accumulation"])
def test_any_read_of_a_whole_weight_has_the_right_gradient(ranks, form, where):
    ranks(2).run(read_weights, form, where)


def read_in_the_plan():
    def loss(model, seed):
        return model(models.rows(seed), READS["full_tensor"])

    Pair(lambda: (Reading(), loss)).train()
    pair = pair_of("one-liner", mp_policy=fsdpc.MixedPrecisionPolicy(torch.bfloat16))
    average = torch.zeros(5, 12, device=DEVICE)
    with torch.no_grad():
        average.copy_(pair.model.head.weight)
    for found in (average, pair.model.head.weight.full_tensor()):
        assert torch.equal(found, pair.oracle.head.weight)


def test_full_tensor_is_planned_in_a_forward_and_exact_outside(ranks):
    ranks(2).run(read_in_the_plan)


def log_a_norm(form):
    pair = pair_of(form)
    pair.backward()
    grad = pair.model.head.weight.grad
    norm, is_finite = grad.norm(), grad.isfinite().all()
    if pair.rank == 0:  # so any collective would hang
        assert norm.item() == pytest.approx(pair.oracle.head.weight.grad.norm().item(), rel=1e-5)
        assert is_finite
    with warnings.catch_warnings(action="error"):
        assert grad.norm().full_tensor().item() == pytest.approx(
            pair.oracle.head.weight.grad.norm().item(), rel=1e-5
        )
        marked = torch.zeros_like(grad, dtype=torch.bool)
        marked.to_local()[:1] = pair.rank == 1
        found = [each.full_tensor().item() for each in (marked.any(), marked.all(), ~marked.any())]
        assert found == [True, False, False] and marked.any().int().full_tensor() == 1
        norms = [
            float(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True))
            for model in (pair.model, pair.oracle)
        ]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)
    pair.step()
    pair.check()


@both_forms
def test_a_reduction_covers_the_whole_tensor(ranks, form):
    ranks(2).run(log_a_norm, form)
