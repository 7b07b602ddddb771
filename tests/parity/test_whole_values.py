"""A value that is taken from a sharded tensor is the whole tensor's, or an error."""

import contextlib
import io
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.dlpack import to_dlpack

from tests.support import models
from tests.support.oracle import Pair, shard
from tests.support.ranks import DEVICE

READS = [
    *("w.tolist()", "w.detach().cpu().numpy().tolist()", "g.cpu().numpy().tolist()"),
    *("numpy.asarray(g.cpu()).tolist()", "g.norm().item()", "float(w.abs().max())"),
    *("w[4:].sum(1).tolist()", "w[4:, :1].item()", "bool((g > 1e9).any())", "int(w.argmax())"),
    *("f'{g.norm():.3f}'", "torch.equal(w, w * (g < g.max()))", "w.std().item()"),
    *("torch.allclose(w, w * (g < g.max()))", "w.median().item()", "w.count_nonzero().item()"),
    *("g.norm(dim=0).clamp_(min=0.01).tolist()", "g.norm().clamp_(min=1e-3).mul_(2).item()"),
    *(
        "list(range(60))[w.argmin()]",
        "w.flatten().kthvalue(7)[0].item()",
        "w.norm(3).item()",
        "(w > 0).nonzero().tolist()",
        "w[w > 0].tolist()",
        "w.quantile(0.3).item()",
        "w.histc(4).tolist()",
    ),
]


def read_everywhere():
    warnings.simplefilter("error", UserWarning)
    pair = Pair(models.mlp, kernels=None)
    pair.backward()
    for line in READS:
        found, expected = (
            eval(line, globals(), {"w": each.head.weight.detach(), "g": each.head.weight.grad})
            for each in (pair.model, pair.oracle)
        )
        if isinstance(expected, str):
            assert found == expected
        else:
            numpy.testing.assert_allclose(found, expected, atol=1e-5, err_msg=line)
    with pytest.raises(ValueError, match="read-only"):
        pair.model.head.weight.detach().cpu().numpy()[0] = 0
    for export in (to_dlpack, torch.from_dlpack, lambda each: each.share_memory_()):
        for tensor in (pair.model.head.weight.detach(), pair.model.head.weight.grad):
            with pytest.raises(RuntimeError, match="full_tensor|data pointer"):
                export(tensor)


@pytest.mark.parametrize("size", [2, 3])
def test_all_ranks_get_the_whole_value(ranks, size):
    ranks(size).run(read_everywhere)


# An earlier torch gives these collectives straight to DTensor, which refuses them.
SEES_BROADCASTS = torch.__version__ >= "2.13"
# `s` is a moment of the head's weight, and `thin` the gradient of a weight with one row.
SCRIPTS = [
    *("r = s.norm().item(), s.max().item(), s.tolist()[4][0]", "s[3].zero_()", "s[[0, 4]] = 0"),
    "reload(optimizer); r = optimizer.state[w]['exp_avg'].sum().item()",
    "r = torch.tensor([each.norm() for each in params]).tolist(), float(f'{w.norm()}')",
    "dist.all_reduce(w.grad); w.grad /= dist.get_world_size()",
    "dist.all_reduce(w.data, async_op=True).wait()",
    *["dist.broadcast(w, 0)"] * SEES_BROADCASTS,
    "r = thin.abs().max().item(), thin.argmin().item(), thin.norm(torch.inf).item()",
    "r = nn.utils.clip_grad_norm_(params, 0.01, torch.inf).item()",
    "w.grad[4, 0] = torch.nan; r = w.grad.abs().max().item(); w.grad.zero_()",
]


def reload(optimizer, source=None):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    files = [file.getvalue()]
    if source is not None:
        dist.broadcast_object_list(files, source)
    optimizer.load_state_dict(torch.load(io.BytesIO(files[0])))


def thin_pair():
    def build():
        return nn.Sequential(nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 1)), models.square_loss

    return Pair(build, torch.optim.AdamW, kernels=None).train(steps=1)


def run_scripts():
    for line in SCRIPTS:
        pair, found = thin_pair(), []
        pair.backward()
        for optimizer in (pair.optimizer, pair.oracle_optimizer):
            w, _, thin, _ = params = optimizer.param_groups[0]["params"]
            names = dict(w=w, thin=thin.grad, params=params, optimizer=optimizer, r=())
            exec(line, names := globals() | names | dict(s=optimizer.state[w]["exp_avg"]))
            found.append(numpy.hstack([0, *numpy.atleast_1d(numpy.array(names["r"], object))]))
        numpy.testing.assert_allclose(*(each.astype(float) for each in found), 1e-4, err_msg=line)
        pair.step()
        pair.check()


def test_state_collectives_and_empty_shards_act_as_whole_tensors(ranks):
    ranks(2).run(run_scripts)


def refuse_what_would_be_lost():
    pair = thin_pair()
    layer = pair.model._orig_mod[0]
    refusal = "reduce would give the parameter 0.weight other" if SEES_BROADCASTS else "reduce_"
    with pytest.raises(RuntimeError, match=refusal):
        dist.reduce(layer.weight, 0)
    with pytest.raises(RuntimeError, match="max_norm would change"):
        nn.functional.embedding(torch.tensor([0], device=DEVICE), layer.weight, max_norm=0.1)
    torch.save(layer.state_dict(), file := io.BytesIO())
    dist.broadcast_object_list(files := [file.getvalue()], 0)
    saved = torch.load(io.BytesIO(files[0]))
    with pytest.raises(RuntimeError, match="holds one rank's shard"):
        saved["weight"].norm()
    fresh = torch.optim.AdamW(pair.model.parameters())
    fresh.state.update(pair.optimizer.state)
    for load in (
        lambda: layer.load_state_dict(saved),
        lambda: setattr(layer.weight, "data", saved["weight"]),
        lambda: reload(pair.optimizer, 0),
        lambda: reload(fresh, 0) or pair.rank and fresh.step(),
    ):
        refusal = pytest.raises(RuntimeError, match="is rank 0's shard, and this is rank 1")
        with refusal if pair.rank else contextlib.nullcontext():
            load()
    pair.check()
    model = models.Net().to(DEVICE)
    model.blocks[1].up.weight.data = model.blocks[0].up.weight.data
    with pytest.raises(ValueError, match="model.blocks.1.up.weight = model.blocks.0.up.weight"):
        shard(model)


def test_what_would_be_lost_or_mixed_is_refused(ranks):
    ranks(2).run(refuse_what_would_be_lost)


class Lists(models.Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.weights = [self.up.weight]

    def forward(self, x):
        return super().forward(x) + (x @ self.weights[0].t()).mean()


def read_a_list():
    Pair(lambda: (models.Net(Lists), models.square_loss)).train()


def test_a_compiled_layer_reads_a_parameter_that_it_listed_before_sharding(ranks):
    ranks(2).run(read_a_list)


def read_alone(line):
    pair = Pair(models.mlp, kernels=None).train()
    with pytest.raises(RuntimeError, match="ranks disagree") as info:
        if pair.rank == 0:
            eval(line, {"w": pair.model.head.weight})
        pair.backward()
    assert pair.rank or "<string>:1 takes" in str(info.value) and "every rank" in str(info.value)
    pair.zero_grad().train()


@pytest.mark.parametrize(
    "line", ["w.tolist()", "w.norm().item()", "w.detach().cpu().numpy()", "w @ w.t()"]
)
def test_a_lone_rank_is_told_its_line(ranks, line):
    ranks(2).run(read_alone, line)


class Clips(torch.optim.SGD):
    def step(self):
        clip_by_hand(self.param_groups[0]["params"])
        super().step()


def clip_by_hand(params):
    norm = sum(p.grad.norm().item() ** 2 for p in params) ** 0.5
    for p in params:
        p.grad.mul_(0.1 / norm)


def clip_adaptively(params):
    for p in params:
        most = p.detach().norm(dim=-1, keepdim=True).clamp_(min=1e-3).mul_(0.01)
        norm = p.grad.norm(dim=-1, keepdim=True)
        p.grad.detach().copy_(torch.where(norm < most, p.grad, p.grad * most / norm.clamp(1e-6)))


class Counts(torch.optim.SGD):
    """It keeps its count in its group, as timm's Lamb does."""

    def step(self):
        group = self.param_groups[0]
        group.setdefault("count", torch.zeros(())).add_(1)
        group["lr"] = 0.1 / group["count"].item()
        super().step()


def train_with(kind, clip):
    pair = Pair(models.mlp, lambda params: kind(params, lr=0.1), kernels=None)
    for _ in range(10):
        pair.backward()
        for model in (pair.model, pair.oracle) if clip else ():
            clip(list(model.parameters()))
        pair.step()
    pair.check()


@pytest.mark.parametrize(
    "kind, clip",
    [
        (Clips, None),
        (Counts, None),
        *((torch.optim.SGD, f) for f in (clip_by_hand, clip_adaptively)),
    ],
)
def test_clipping_and_counting_by_hand(ranks, kind, clip):
    ranks(2).run(train_with, kind, clip)


def read_before_the_step(clips):
    pair = Pair(models.mlp, kernels=None).train(steps=10)
    pair.backward()
    x = models.rows(0).t()
    if not clips:
        with pytest.raises(RuntimeError, match="different numbers of optimizer steps"):
            if pair.rank == 0:
                pair.model.head.weight @ x
            pair.step()
            pair.backward()
        if pair.rank == 0:
            pair.step()
        pair.zero_grad().train()
        return
    if pair.rank == 0:
        torch.testing.assert_close(pair.model.head.weight @ x, pair.oracle.head.weight @ x)
    for model in (pair.model, pair.oracle):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    pair.step()
    pair.train()


@pytest.mark.parametrize("clips", [False, True])
def test_a_lone_read_is_never_a_mix(ranks, clips):
    ranks(2, "cpu").run(read_before_the_step, clips)


def train_with_torchao():
    from torchao.optim import AdamW8bit

    def build():
        return models.Net(depth=1, hidden=1024), models.square_loss

    with torch.compiler.set_stance(force_backend="aot_eager"):
        Pair(build, lambda params: AdamW8bit(params, eps=1e-4), kernels=None).train(atol=2e-3)


def test_torchao_steps_in_8_bits(ranks):
    ranks(2).run(train_with_torchao)


class Positions(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.table = nn.Parameter(torch.randn(length, 12))
        self.blocks = nn.Sequential(*(models.Block() for _ in range(3)))

    def forward(self, x):
        return self.blocks((x + self.table[: len(x)]).sin() * self.table.shape[1] ** -0.5)


def train_positions(length):
    Pair(lambda: (Positions(length), models.square_loss)).train(steps=4)


@pytest.mark.parametrize("length", [8, 512])
def test_a_root_has_weights_of_any_size(ranks, length):
    ranks(2).run(train_positions, length)
