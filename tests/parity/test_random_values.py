"""Random values that are drawn into weights, against the same script in one process."""

import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from tests.parity.test_edits import both_forms, noted, pair_of
from tests.support import models
from tests.support.oracle import whole
from tests.support.ranks import DEVICE

RANDOM = {
    "normal_": nn.init.normal_,
    "kaiming": nn.init.kaiming_uniform_,
    "xavier": nn.init.xavier_normal_,
    "data": lambda w: w.data.uniform_(-1, 1),
    "exponential_": lambda w: w.exponential_(),
    "a slice": lambda w: w[4:].normal_(),
    "randn_like": lambda w: w.copy_(torch.randn_like(w)),
    "bernoulli": lambda w: w.copy_(torch.bernoulli(torch.full_like(w, 0.5))),
    "a plain draw": lambda w: w.copy_(torch.randn(w.shape, device=DEVICE)),
    "orthogonal_": nn.init.orthogonal_,
}


def draw(form):
    pair = pair_of(form)
    for name, fill in RANDOM.items():
        for model in (pair.model, pair.oracle):
            torch.manual_seed(3)
            with torch.no_grad(), noted(name):
                fill(model.blocks[0].up.weight)
        with noted(name):
            pair.check()
    with warnings.catch_warnings(action="error"):
        drawn = whole(nn.init.trunc_normal_(pair.model.blocks[0].down.weight, a=-1, b=1))
    assert drawn.abs().max() <= 1 and len(drawn.unique()) == drawn.numel()


@both_forms
def test_random_values_are_those_of_one_process(ranks, form):
    ranks(2).run(draw, form)


def draw_on_replicas(form):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    with torch.device("meta"):
        model = models.Net()
    options = {"kernels": "eager", "mesh": mesh}
    for module in (*model.blocks, model) if form == "fully_shard" else ():
        fsdpc.fully_shard(module, mesh=mesh)
    if form == "one-liner":
        model = torch.compile(model, backend="fsdpc", options=options, disable=True)
    model.to_empty(device=DEVICE)
    torch.manual_seed(dist.get_rank())
    outputs = []
    for fill in (None, *RANDOM.values(), nn.init.trunc_normal_):
        for module in model.modules() if fill is None else ():
            getattr(module, "reset_parameters", tuple)()
        with torch.no_grad():
            if fill is not None:
                fill(model.blocks[0].up.weight)
            outputs.append(model(models.rows(0)).tolist())
    return outputs


@both_forms
def test_replicas_draw_the_same_values(ranks, form):
    outputs = ranks(4).run(draw_on_replicas, form)
    assert all(each == outputs[0] for each in outputs)
