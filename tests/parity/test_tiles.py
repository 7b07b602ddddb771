"""Layers that run a tile of tokens at a time, against one unsharded process."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import fsdpc
from fsdpc.compiler.capture import placement, tiles
from fsdpc.compiler.schedule.planning import StepCompiler
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.runtime.execution.activations import Room
from tests.support import models
from tests.support.jamming import always_jam
from tests.support.loops import Loop
from tests.support.memory import allocator_peak
from tests.support.oracle import Pair, shard


@contextlib.contextmanager
def always_tile(tokens=4):
    """Tiles of about so many tokens, in all rows together."""
    with (
        mock.patch.object(StepCompiler, "room", lambda _: Room(0, 0, 1)),
        mock.patch.multiple(placement, _WEIGHTS=0, _LEAST_SAVING=100),
        mock.patch.object(tiles, "LEAST_TOKENS", tokens),
    ):
        yield


SMALL = dict(vocab_size=37, hidden_size=16, num_hidden_layers=2, num_attention_heads=4)
FAMILIES = {
    "llama": dict(intermediate_size=40, num_key_value_heads=2),
    "qwen3": dict(intermediate_size=40, num_key_value_heads=2, head_dim=8),
    "gemma2": dict(intermediate_size=40, num_key_value_heads=2, head_dim=8),
    "gpt2": dict(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0),
    "gpt_neox": dict(intermediate_size=40),
    "qwen3_5_text": dict(
        intermediate_size=40, num_key_value_heads=2, head_dim=8, layer_types=["full_attention"] * 2
    ),
    "stablelm": dict(intermediate_size=40, num_key_value_heads=2, qk_layernorm=True),
}


def language_model(family, rows, lengths, frozen=False, attention=None):
    config = AutoConfig.for_model(family, **SMALL, **FAMILIES[family], use_cache=False)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for name, param in model.named_parameters() if frozen else ():
        param.requires_grad_("q_proj" in name)

    def loss(model, seed):
        ids = models.tokens(seed, rows, lengths[seed // 100 % len(lengths)])
        return model(input_ids=ids, labels=ids).loss

    return model, loss


def train_tiled(kernels, tokens, *settings):
    with always_tile(tokens):
        pair = Pair(lambda: language_model(*settings), kernels=kernels).train(steps=4)
    assert "run again, in tiles" in (text := str(fsdpc.explain(pair.model))), text


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kernels", ["eager", "inductor"])
def test_each_family(ranks, family, kernels):
    ranks(2).run(train_tiled, kernels, 6, family, 2, [11])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("tokens", "settings"),
    [
        (1, ("llama", 1, [16])),  # as long as it is wide
        (4, ("llama", 4, [4])),  # as many rows and heads as tokens
        (5, ("llama", 1, [13, 9, 12, 5])),
        (4, ("llama", 2, [10], True)),
        (4, ("llama", 2, [10], False, "eager")),
    ],
    ids=str,
)
def test_shapes_lengths_frozen_weights_and_eager_attention(ranks, tokens, settings):
    ranks(2).run(train_tiled, "eager", tokens, *settings)


def tile_one_kv_head():
    def loss(model, seed):
        ids = models.tokens(seed, 2, 11)
        return model(input_ids=ids, labels=ids, attention_mask=ids.cumsum(1) > 20).loss

    with always_tile(6):
        pair = Pair(lambda: (models.llama(2, num_key_value_heads=1)[0], loss)).train(steps=4)
    assert "in tiles" in str(fsdpc.explain(pair.model))


def test_keys_that_are_expanded_over_the_heads(ranks):
    ranks(2).run(tile_one_kv_head)


def test_on_the_simulator(ranks):
    ranks(2, "sim").run(train_tiled, "eager", 4, "llama", 2, [9])


def jam_tiled():
    with always_tile(), always_jam():
        loop = Loop(lambda: language_model("llama", 1, [10])).train()
    assert "in tiles" in loop.text and "groups of 4" in loop.text, loop.text
    assert not loop.seen.requests


def test_with_jamming(ranks):
    ranks(2).run(jam_tiled)


class Mixes(models.Block):
    """Its tokens meet in a mean, a running sum and a shift."""

    def forward(self, x):
        hidden = self.up(x - x.mean(0)).tanh()
        return x + self.down(hidden.cumsum(0) / 9 + hidden.roll(1, 0) * hidden.sum(0).sigmoid())


class Drops(models.Block):
    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.up(x).tanh(), 0.3))


class Gates(models.Block):
    """One half of a split is first read after the tokens have met."""

    def forward(self, x):
        values, gate = self.up(x).split([4, self.up.out_features - 4], -1)
        return x + self.down(torch.cat([values, values.cumsum(0)[:, :1] * gate.sigmoid()], -1)) / 9


class Breaks(models.Block):
    def forward(self, x):
        hidden = self.down(self.up(x).tanh())
        torch._dynamo.graph_break()
        return x + hidden


def train_block(block):
    with always_tile(2):
        loop = Loop(lambda: (models.Net(block), models.square_loss)).train()
    assert re.search("blocks.*in tiles", loop.text)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("block", [Mixes, Drops, Gates, Breaks])
def test_ops_that_mix_tokens_or_draw_run_whole(ranks, block):
    ranks(2).run(train_block, block)


def differentiate_dropout():
    """Inductor draws other numbers than one process, so the gradient is checked by differences."""
    with always_tile(2):
        model, x = shard(models.Net(Drops).double(), "inductor"), models.rows(0).double()

        def loss(x):
            torch.manual_seed(0)
            return model(x).square().sum()

        loss(x := x.requires_grad_()).backward()
        slope = (loss(x + 1e-6) - loss(x - 1e-6)) / 2e-6
    assert "in tiles" in str(fsdpc.explain(model))
    torch.testing.assert_close(x.grad.sum(), slope, atol=1e-5, rtol=1e-5)


def test_a_backward_draws_what_its_forward_drew(ranks):
    ranks(1).run(differentiate_dropout)


def peak_of_wide_layers(budget):
    torch.manual_seed(0)
    model, found = shard(models.Net(depth=3, width=32, hidden=2048), memory_budget=budget), []
    with allocator_peak(found):
        for seed in range(3):
            model(models.rows(seed, 4096, 32)).square().mean().backward()
            model.zero_grad()
    return found[0], fsdpc.explain(model).peak_bytes


def refuse_untiled(budget):
    with mock.patch.object(tiles, "LEAST_TOKENS", 1 << 20), pytest.raises(MemoryBudgetError):
        peak_of_wide_layers(budget)


def test_a_budget_that_only_tiles_can_meet_holds_from_the_first_step(ranks):
    budget = 20 << 20  # one wide value takes 32 MiB
    for peak, forecast in ranks(2).run(peak_of_wide_layers, budget):
        assert peak <= budget and forecast <= budget
    ranks(2).run(refuse_untiled, budget)


def train_after_a_wrong_guess():
    """The first step believes that it has room, and so takes no tiles."""
    with mock.patch.object(placement, "_TILES_ABOVE", 1e9):
        return peak_of_wide_layers(20 << 20)[1]


def test_a_budget_that_tiles_meet_is_never_refused_for_want_of_them(ranks):
    assert max(ranks(2).run(train_after_a_wrong_guess)) <= 20 << 20
