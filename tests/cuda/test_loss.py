"""The chunked loss, as cuBLAS sees it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fsdpc
from tests.cuda.jobs import assert_no_stalls, shard, train
from tests.support.cuda.card import card


@pytest.mark.parametrize("bias", [False, True])
def test_an_odd_vocabulary_has_aligned_products(bias):
    words, ids = 50257, torch.zeros(16, 1024, dtype=torch.long)
    plain = nn.Sequential(nn.Embedding(words, 2048), nn.Linear(2048, words, bias=bias))
    model = shard(plain.bfloat16())

    def backward(_):
        card.flops = card.unaligned_flops = 0
        functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten().cuda()).backward()

    assert_no_stalls(train(model, backward, steps=5)[3:])
    assert "chunked with 1.weight" in str(fsdpc.explain(model))
    assert card.flops == pytest.approx(3 * 2 * ids.numel() * words * 2048)
    assert card.unaligned_flops == pytest.approx(card.flops / words)  # of the one odd word
