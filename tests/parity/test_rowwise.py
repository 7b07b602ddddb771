"""Token-wise uses of logits that are too large to be dense, against one unsharded process."""

import contextlib
import copy
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fsdpc
from fsdpc.runtime.loss.head import Buffer, Head
from tests.support import models
from tests.support.memory import allocator_peak
from tests.support.oracle import Pair, shard
from tests.support.ranks import DEVICE, Ranks

WORDS = 301


class Model(nn.Module):
    def __init__(self, words=WORDS, width=12):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(models.Block(width) for _ in range(2))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def ce(z, y, **settings):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **settings)


def jsd(z, t):
    mixture = ((z.softmax(-1) + t.softmax(-1)) / 2).log()
    return sum(
        F.kl_div(mixture, each.log_softmax(-1), reduction="batchmean", log_target=True)
        for each in (z, t)
    )


def stacked_jsd(z, y, t):
    """A mixture in log space, of the tokens that have a label."""
    own, taught = (each[:, :-1].float().log_softmax(-1) for each in (z, t))
    mixture = torch.logsumexp(torch.stack([own - 0.4, taught - 1.1]), dim=0)
    terms = (F.kl_div(mixture, each, reduction="none", log_target=True) for each in (own, taught))
    return sum(terms)[y[:, 1:] > 50].sum() / 99


WEIGHTS = torch.linspace(0.5, 2, WORDS).to(DEVICE)
# Of the logits, the labels and a teacher's logits.
LOSSES = {
    "z-loss": lambda z, y, t: ce(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "shifted": lambda z, y, t: z[:, :-1].float().logsumexp(-1, keepdim=True).square().mean(),
    "masked": lambda z, y, t: torch.logsumexp(z[y > 50], dim=-1).mean(),
    "one row": lambda z, y, t: z[1].logsumexp(-1).mean() + z[0, ::2].square().mean(),
    "entropy": lambda z, y, t: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "marginals": lambda z, y, t: z.softmax(-1).sum((0, 1)).square().mean(),
    "summed over rows": lambda z, y, t: z.flatten(0, 1).log_softmax(-1).sum(0) @ WEIGHTS / -1e4,
    "TRL's entropy": lambda z, y, t: (z.logsumexp(-1) - (F.softmax(z, -1) * z).sum(-1)).mean(),
    "log-probabilities": lambda z, y, t: (
        z.gather(-1, y[..., None])[..., 0] - z.logsumexp(-1)
    ).mean(),
    "kl": lambda z, y, t: (
        F.kl_div((z / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="batchmean") / 99
    ),
    "reverse kl": lambda z, y, t: (
        F.kl_div(t.log_softmax(-1), z.softmax(-1), reduction="none").sum(-1).mean()
    ),
    "jsd": lambda z, y, t: jsd(z, t) / 99,
    "stacked jsd": stacked_jsd,
    "an ensemble": lambda z, y, t: ce(torch.stack([t, z, z / 2]).mean(0), y),
    "a stack, scaled": lambda z, y, t: (torch.stack([t, z]) / 2)[:, 1].logsumexp(-1).mean(),
    "mse": lambda z, y, t: F.mse_loss(z, t),
    "soft targets": lambda z, y, t: F.cross_entropy(
        z.flatten(0, 1), t.softmax(-1).flatten(0, 1), label_smoothing=0.1
    ),
    "class weights": lambda z, y, t: ce(z, y, weight=WEIGHTS, ignore_index=7, label_smoothing=0.1),
    "classes second": lambda z, y, t: F.cross_entropy(z.transpose(1, 2), y, weight=WEIGHTS),
    "a prior": lambda z, y, t: ce(z + WEIGHTS.log(), y, reduction="sum") / 99,
    "accuracy": lambda z, y, t: ce(z, y) * (1 + (z.argmax(-1) % 2 == 0).float().mean()),
    "top k": lambda z, y, t: z.log_softmax(-1).gather(-1, t.topk(3).indices).mean(),
    "own top k": lambda z, y, t: z.log_softmax(-1).topk(3).values.mean(),
    "extremes": lambda z, y, t: (
        z.max(-1).values - torch.min(z, dim=2, keepdim=True)[0][..., 0]
    ).mean(),
    "tied extremes": lambda z, y, t: (z[:, 1:].clamp(max=0.5).amax(-1) + z.amin(2)[:, 1:]).mean(),
    "maximum": lambda z, y, t: (
        (z - z.detach().max(-1, keepdim=True).values).exp().sum(-1).log().mean()
    ),
}


@contextlib.contextmanager
def never_dense():
    with mock.patch.object(Buffer, "materialise", side_effect=AssertionError("dense logits")):
        yield


def train(name):
    torch.manual_seed(1)
    plain = Model().to(DEVICE).requires_grad_(False)
    teacher = shard(copy.deepcopy(plain), None, memory_budget="min")

    def loss(model, seed):
        ids = models.tokens(seed, 2, 100, WORDS)
        with torch.no_grad():
            taught = (plain if model is pair.oracle else teacher)(ids)
        return LOSSES[name](model(ids), ids.roll(1, 1), taught)

    pair = Pair(lambda: (Model(), loss), kernels=None, memory_budget="min")
    with never_dense():
        pair.train(steps=4, planned=False)
    assert "chunked with head.weight" in str(fsdpc.explain(pair.model))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", LOSSES)
def test_it_runs_in_chunks(ranks, name):
    ranks(2).run(train, name)


def test_on_the_simulator(ranks):
    ranks(2, "sim").run(train, "jsd")


def learned_temperature(model, ids):
    return ce(model(ids) * getattr(model, "_orig_mod", model).scale, ids)


def temperature_in_place(model, ids):
    (z := model(ids)).div_(getattr(model, "_orig_mod", model).scale)
    return ce(z, ids)


def unusual_arguments(model, ids):
    assert torch.equal(z := model(ids), z * 1)
    return model(ids).sum(numpy.int64(0)).square().mean()


def operand_changes(model, ids):
    shift = torch.ones(2, 100, 1, device=DEVICE)
    moved = (z := model(ids)) + shift
    shift.mul_(5)
    with torch.no_grad():
        z[0, 0] = 9
    return moved.logsumexp(-1).square().mean()


def second_order(model, ids):
    z = model(ids)
    (slope,) = torch.autograd.grad(z.logsumexp(-1).sum() + z.square().mean(), z, create_graph=True)
    return slope.square().sum()


def over_tokens(model, ids):
    return model(ids).softmax(-1).mean((0, 1)).square().sum() + model(ids).sin().cumsum(1).mean()


def train_other(loss):
    def build():
        return Model(), lambda model, seed: loss(model, models.tokens(seed, 2, 100, WORDS))

    Pair(build, kernels=None, memory_budget="min").train(planned=False)


@pytest.mark.parametrize(
    "loss",
    [
        learned_temperature,
        temperature_in_place,
        unusual_arguments,
        operand_changes,
        second_order,
        over_tokens,
    ],
)
def test_other_uses_are_right(ranks, loss):
    ranks(2).run(train_other, loss)


def read_twice(budget):
    """Each count of rows rounds in its own way, as the kernels of BLAS may."""
    project = Head.project

    def rounding(head, hidden, *args, **kwargs):
        return project(head, hidden, *args, **kwargs).mul_(1 + len(hidden) * 2**-23)

    def loss(model, seed):
        z = model(ids := models.tokens(seed, 2, 100, WORDS))
        return ce(z, ids) + z[:, -1].max() + z[:, 7:].amax(-1).mean() + z[..., :9].mean()

    with mock.patch.object(Head, "project", rounding):
        pair = Pair(lambda: (Model(), loss), kernels=None, memory_budget=budget)
        pair.train(planned=False, atol=1e-4)


@pytest.mark.parametrize("budget", ["auto", "min"])
def test_a_maximum_has_its_gradient_however_the_rows_round(ranks, budget):
    ranks(2).run(read_twice, budget)


BUDGET = 30 << 20  # the logits take 64 MiB


def late(name):
    model, found = shard(Model(16384, 32), memory_budget=BUDGET), []
    optimizer = torch.optim.AdamW(model.parameters())
    with allocator_peak(found):
        for step in range(12):
            logits = model(ids := models.tokens(step, 4, 256, 16384))
            if step == 9 and name == "dense":
                with pytest.raises(RuntimeError, match=r"test_rowwise.py:\d+ needs all the logits"):
                    logits.sort(-1)
            loss = (
                LOSSES[name](logits, ids, None) if step > 8 and name in LOSSES else ce(logits, ids)
            )
            del logits
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return found[0] + sum(each.to_local().nbytes for each in model.parameters())


@pytest.fixture(scope="module")
def fresh():
    yield (pool := Ranks(2, freeze=False))
    pool.stop()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["accuracy", "z-loss", "dense"])
def test_a_late_use_stays_within_the_budget_or_is_refused(fresh, name):
    assert max(fresh.run(late, name)) <= BUDGET
