"""Sharded training ends on the weights of one unsharded process."""

import pytest
import torch

from tests.support import models
from tests.support.oracle import Pair, traffic


def train(build, **options):
    pair = Pair(build, **options).train()
    with traffic() as seen:
        pair.train(steps=1)
    assert seen.gathers and not seen.requests  # the program ran, not the fallback
    return pair.model_state.compiler.capture.regions.compiled


@pytest.mark.sampled(2)
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("build", [models.mlp, models.llama, models.gpt2, models.broken])
def test_matches_one_process(ranks, size, build):
    budget = "auto" if size == 2 else "min"
    assert min(ranks(size).run(train, build, memory_budget=budget)) > 0


@pytest.mark.sampled(1)
@pytest.mark.parametrize("size", [2, 3])
def test_llama_with_inductor(ranks, size):
    # The embedding, the layer, the head and the loss.
    assert ranks(size).run(train, models.llama, kernels="inductor", memory_budget="min")[0] == 4


def test_one_rank(ranks):
    ranks(1).run(train, models.mlp)


def two_forwards(loss, model, seed):
    (loss(model, seed) + 2 * loss(model, seed + 50)).backward()


def two_backwards(loss, model, seed):
    loss(model, seed).backward()
    loss(model, seed + 50).backward()


def backwards_in_forward_order(loss, model, seed):
    first, second = loss(model, seed), loss(model, seed + 50)
    first.backward()
    second.backward()


def retained_graph(loss, model, seed):
    value = loss(model, seed)
    value.backward(retain_graph=True)
    (value * 3).backward()


def forward_alone(loss, model, seed):
    dropped = loss(model, seed + 50)
    loss(model, seed).backward()
    del dropped
    loss(model, seed + 51)


def evaluation_between(loss, model, seed):
    value = loss(model, seed)
    with torch.no_grad():
        loss(model, seed + 50)
    with torch.inference_mode():
        loss(model, seed + 51)
    value.backward()


def train_pattern(build, pattern, **options):
    pair = Pair(build, **options)
    pair.train(lambda model, seed: pattern(pair.loss, model, seed), steps=4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("size", "budget"), [(2, "auto"), (3, "min")])
@pytest.mark.parametrize("pattern", [two_forwards, two_backwards, forward_alone])
@pytest.mark.parametrize("build", [models.mlp, models.llama, models.gpt2, models.broken])
def test_repeated_passes(ranks, size, budget, pattern, build):
    kernels = "eager" if build in (models.mlp, models.broken) else None
    ranks(size).run(train_pattern, build, pattern, memory_budget=budget, kernels=kernels)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("budget", ["auto", "min"])
@pytest.mark.parametrize(
    "pattern", [backwards_in_forward_order, retained_graph, evaluation_between]
)
def test_other_orders_of_passes(ranks, pattern, budget):
    ranks(2).run(train_pattern, models.mlp, pattern, memory_budget=budget, kernels=None)


def train_in_bf16(kernels):
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(
        torch.bfloat16, torch.float32, torch.float32
    )
    pair = Pair(models.mlp, mp_policy=policy, kernels=kernels)
    seen = []
    pair.model.blocks[0].register_forward_hook(
        lambda m, _, out: seen.append((m.up.weight.dtype, out.dtype))
    )
    pair.train(atol=2e-2)
    assert set(seen) == {(torch.bfloat16, torch.bfloat16)}
    assert {param.dtype for param in pair.model.parameters()} == {torch.float32}
    assert pair.model(models.rows(0)).dtype == torch.float32


@pytest.mark.parametrize("kernels", [None, "eager"])
def test_mixed_precision(ranks, kernels):
    ranks(2).run(train_in_bf16, kernels)


class Asking(torch.nn.Module):
    """Its code asks for the dtype of a weight that is not gathered, as `model.dtype` does."""

    def __init__(self):
        super().__init__()
        self.net, self.seen = models.Net(), []

    def forward(self, x):
        self.seen.append(dtype := next(self.net.blocks.parameters()).dtype)
        return self.net(x.tanh().to(dtype))


def ask_for_a_dtype():
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    pair = Pair(lambda: (Asking(), models.square_loss), mp_policy=policy)
    pair.train(atol=2e-2)
    assert set(pair.model.seen) == {torch.bfloat16}


def test_compiled_code_sees_the_compute_dtype_of_a_sharded_weight(ranks):
    ranks(2).run(ask_for_a_dtype)
