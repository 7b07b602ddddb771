"""Modules that need care when they are sharded, in both forms, against one process."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint

import fsdpc
from tests.api.test_fully_shard import by_hand
from tests.parity.test_edits import both_forms, pair_of
from tests.support import models
from tests.support.oracle import Pair, shard, traffic


def checkpoint_by_hooks(form, late, inside):
    def wrap(model):
        for block in model.blocks:
            composable_checkpoint(block.down if inside else block)
        return model

    def build():
        return (models.Net() if late else wrap(models.Net())), models.square_loss

    pair = (
        Pair(build, compile=by_hand) if form == "fully_shard" else Pair(build, memory_budget="min")
    )
    if late:
        wrap(pair.model)
    pair.train(steps=4)
    with traffic() as seen:
        pair.train(steps=1)
    assert seen.wire(pair.model_state) <= 3


@pytest.mark.sampled(2)
@both_forms
@pytest.mark.parametrize("late, inside", [(False, False), (True, False), (False, True)])
def test_the_composable_checkpoint(ranks, form, late, inside):
    ranks(2).run(checkpoint_by_hooks, form, late, inside)


def no_parameters():
    x = models.rows(0).requires_grad_()
    out = fsdpc.fully_shard(nn.Tanh())(x)
    out.sum().backward()
    assert torch.equal(out, x.tanh()) and torch.allclose(x.grad, 1 - out**2)


def test_fully_shard_takes_a_module_with_no_parameters(ranks):
    ranks(2).run(no_parameters)


class Normed(models.Block):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.norm = nn.BatchNorm1d(12)

    def forward(self, x):
        return self.norm(super().forward(x))


def batch_norm_in_bf16(form):
    policy = fsdpc.MixedPrecisionPolicy(torch.bfloat16)
    pair = pair_of(form, lambda: (models.Net(Normed), models.square_loss), mp_policy=policy)
    pair.train(atol=2e-2)
    mean = pair.model.blocks[0].norm.running_mean
    assert mean.dtype == torch.float32 and mean.any()


@both_forms
def test_batch_norm_keeps_its_precision_under_a_policy(ranks, form):
    ranks(2).run(batch_norm_in_bf16, form)


def adapted_experts(form, kernels):
    """Three experts, which two ranks cannot share evenly."""
    from peft import LoraConfig, get_peft_model
    from transformers import MixtralConfig, MixtralForCausalLM

    def build():
        sizes = dict(hidden_size=16, intermediate_size=24, num_attention_heads=2, vocab_size=37)
        config = MixtralConfig(
            num_hidden_layers=2,
            num_key_value_heads=2,
            num_local_experts=3,
            use_cache=False,
            **sizes,
        )
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        lora = LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        return get_peft_model(MixtralForCausalLM(config), lora), models.language_loss

    def each_layer(model):
        for layer in model.base_model.model.model.layers:
            fsdpc.fully_shard(layer)
        return fsdpc.fully_shard(model)

    compile = each_layer if form == "fully_shard" else functools.partial(shard, kernels=kernels)
    return Pair(build, compile=compile)


def adapt_experts(form):
    adapted_experts(form, "eager").train()


@pytest.mark.sampled(0.2)
@both_forms
def test_lora_on_fused_experts(ranks, form):
    ranks(2).run(adapt_experts, form)


def merge_experts(form):
    pair, ids = adapted_experts(form, None).train(steps=1), models.tokens(7)
    expected = pair.oracle(input_ids=ids).logits.detach()

    def check_logits(model):
        with torch.no_grad():
            torch.testing.assert_close(model(input_ids=ids).logits, expected, atol=1e-5, rtol=1e-4)

    for safe in (False, True):
        for model in (pair.model, pair.oracle):
            model.merge_adapter(safe_merge=safe)
        pair.check()
        check_logits(pair.model)
        for model in (pair.model, pair.oracle):
            model.unmerge_adapter()
        pair.check()
    pair.train(steps=1)
    expected = pair.oracle(input_ids=ids).logits.detach()
    pair.model, pair.oracle = pair.model.merge_and_unload(), pair.oracle.merge_and_unload()
    pair.check()
    check_logits(pair.model)


@pytest.mark.sampled(1)
@both_forms
def test_merging_lora_into_fused_experts(ranks, form):
    ranks(2).run(merge_experts, form)
