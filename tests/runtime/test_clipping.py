"""Clipping gives one process's norm and gradients, on the shards themselves or op by op."""

from unittest import mock

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import utils

import fsdpc
from fsdpc.runtime.tensors import reads
from tests.support import models
from tests.support.oracle import Pair
from tests.support.ranks import DEVICE


def as_accelerate_does(params, most):
    norm = utils.get_total_norm([each.grad for each in params])
    utils.clip_grads_with_norm_(params, most, getattr(norm, "full_tensor", lambda: norm)())
    return norm


# Each with whether it takes the short way.
WAYS = [
    (utils.clip_grad_norm_, True),
    (as_accelerate_does, True),
    (lambda params, most: utils.clip_grad_norm_(iter(params), most, foreach=False), True),
    (lambda params, most: utils.clip_grad_norm_(params, most, norm_type=1), False),
    (lambda params, most: utils.clip_grad_norm_(params, most, error_if_nonfinite=True), False),
]


def clip(layout):
    options = {"offload_policy": fsdpc.CPUOffloadPolicy()} if layout == "offload" else {}
    if layout == "hsdp":
        options["mesh"] = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    pair = Pair(models.mlp, kernels=None, **options)
    for way, is_short in WAYS:
        pair.backward()
        with mock.patch.object(reads, "on_shards", wraps=reads.on_shards) as general:
            norm = way(list(pair.model.parameters()), 0.01)
        assert general.called != is_short
        expected = way(list(pair.oracle.parameters()), 0.01)
        assert expected > 0.01 and norm.full_tensor().item() == pytest.approx(expected.item())
        pair.step()
        pair.check(atol=1e-6)


@pytest.mark.parametrize(("size", "layout"), [(3, "plain"), (4, "hsdp"), (2, "offload")])
def test_it_matches_one_process(ranks, size, layout):
    ranks(size).run(clip, layout)
