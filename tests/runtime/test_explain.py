"""What `fsdpc.explain` says of a running model."""

import re

import torch
from torch import nn

import fsdpc
from tests.support import models
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE


def explain_llama():
    state = torch.get_rng_state()
    pair = Pair(lambda: models.llama(tie_word_embeddings=False), kernels=None)
    state = torch.get_rng_state()
    pair.train()
    assert torch.equal(state, torch.get_rng_state())
    with traffic() as seen:
        pair.train(steps=1)
    explanation = fsdpc.explain(pair.model)
    assert explanation.wire_bytes == seen.bytes and explanation.step_seconds > 0
    return str(explanation)


class Uncompiled(nn.Linear):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x).sin().sin()


class Compiled(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin().sin()


def explain_levels(**options):
    model = nn.Sequential(Uncompiled(8, 8), *(Compiled(8, 8) for _ in range(4)))
    model = shard(model, layers=[Uncompiled, Compiled], memory_budget="min", **options)
    model(torch.ones(256, 8, device=DEVICE)).sum().backward()
    return str(fsdpc.explain(model))


def explain_with_and_without_levels():
    return explain_levels(), explain_levels(recompute=False)


def test_explain_says_what_is_recomputed_and_why_not(ranks):
    table, without = ranks(2).run(explain_with_and_without_levels)[0]
    assert "Activations: recomputing 3 layer calls frees" in table, table
    assert re.search(r"\n1-3 +3 +[123], keeps .* KiB", table), table
    assert re.search(r"\n0 +1 +0, keeps everything .* not compiled", table), table
    assert "nothing is recomputed" in without and "['recompute'] is False" in without


def test_explain(ranks):
    table = ranks(2).run(explain_llama)[0]
    assert re.search(r"model.layers.1 .* KiB  keep for backward +saves", table)
    assert all(
        line in table
        for line in ("peak memory", "on the wire", "exposed communication", "step time")
    )
