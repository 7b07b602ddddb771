"""The CUDA path gives the oracle's answer on the simulator, with no hazard and no stall."""

import pytest
import torch

import fsdpc
from fsdpc import CPUOffloadPolicy, MixedPrecisionPolicy
from fsdpc.runtime.comm import streams, transport
from tests.api import test_fsdp_module, test_fully_shard
from tests.api.test_accumulation import accumulate, loss_of
from tests.api.test_fully_shard import hybrid_mesh
from tests.parity import test_divergence
from tests.runtime.test_runtime import small_sgd
from tests.support import models, sim
from tests.support.oracle import Pair
from tests.support.sim import WARM_UP

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def large_and_small():
    """The wide weights travel where they lie, and the biases are packed."""
    return models.Net(depth=2, hidden=transport._SMALL_BYTES // 24 + 2), models.square_loss


def make_pair(build=models.mlp, hybrid=False, kernels=None, **options):
    mesh = {"mesh": hybrid_mesh()} if hybrid else {}
    return Pair(build, small_sgd, kernels=kernels, **mesh, **options)


def tolerance(options):
    return {"atol": 2e-3, "rtol": 2e-2} if "mp_policy" in options else {}


def train(**options):
    pair = make_pair(**options).train(steps=WARM_UP, **tolerance(options))
    assert isinstance(pair.model_state.peers.streams, streams.CudaStreams)
    for _ in range(2):
        with sim.steady_step():
            pair.backward()
            pair.step()
    pair.check(**tolerance(options))


CASES = {
    "plain": {},
    "lean": {"memory_budget": "min"},
    "large weights": {"build": large_and_small, "memory_budget": "min"},
    "captured": {"kernels": "eager"},
    "bf16": {"mp_policy": BF16},
    "offload": {"offload_policy": CPUOffloadPolicy()},
    "offload in bf16": {
        "offload_policy": CPUOffloadPolicy(),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
    },
    "hsdp": {"hybrid": True},
    "hsdp with offload": {"hybrid": True, "offload_policy": CPUOffloadPolicy()},
}


def size_for(options):
    return 4 if options.get("hybrid") else 2


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES)
def test_training(ranks, case):
    ranks(size_for(CASES[case]), "sim").run(train, **CASES[case])


@pytest.mark.sampled(0.5)
def test_training_with_inductor(ranks):
    ranks(2, "sim").run(train, kernels="inductor", memory_budget="min")


def train_in_microbatches(**options):
    pair = make_pair(**options)
    step = fsdpc.forward_backward(pair.model, loss_of)
    for _ in range(WARM_UP):
        accumulate(pair, step, (3, 1, 2, 1)[: pair.size])
    with sim.steady_step():
        step(iter([models.rows(seed) for seed in range(3)]))
    pair.optimizer.zero_grad()
    accumulate(pair, step, (2,) * pair.size)
    pair.check()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", ["plain", "lean", "offload", "hsdp"])
def test_accumulation(ranks, case):
    ranks(size_for(CASES[case]), "sim").run(train_in_microbatches, **CASES[case])


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_step_after_an_error_is_right(ranks, where):
    ranks(2, "sim").run(test_divergence.fail, where, "one", "min")


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("size", "function"),
    [
        (2, test_divergence.disagree),
        (2, test_fully_shard.other_dimension),
        (2, test_fsdp_module.customise),
        (2, test_fsdp_module.stay_whole),
        (4, test_fully_shard.reshard_to_two),
    ],
)
def test_other_paths(ranks, size, function):
    ranks(size, "sim").run(function)
