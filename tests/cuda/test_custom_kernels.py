"""Layers with kernels that Inductor does not generate: the Hub's, and the script's own."""

from types import MethodType

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.params.weight import Weight
from tests.cuda.jobs import assert_steady, load, shard, train
from tests.cuda.test_loops import with_adapters
from tests.support.cuda import hub
from tests.support.cuda.card import card
from tests.support.cuda.rank import DEVICE


def saved_bytes(model):
    return model_state_for(model).scheduler.latest.trace.saved


def test_lora_with_hub_kernels_saves_no_more_than_without(llama):
    found = []
    for use_kernels in (False, True):
        plain = load(llama, device_map=DEVICE, use_kernels=use_kernels)
        norm = plain.model.layers[0].input_layernorm
        assert (norm.forward.__func__ is hub.TritonNorm.forward) == use_kernels
        model = shard(with_adapters(plain))
        assert_steady(train(model), model)
        found.append(saved_bytes(model))
        del model, plain, norm
    # The final norm is not compiled, so it keeps the Hub's kernel, which saves less.
    assert found[0] * 0.97 <= found[1] <= found[0]


def breaking(norm, hidden_states):
    torch._dynamo.graph_break()
    return LlamaRMSNorm.forward(norm, hidden_states)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("forward", [hub.TritonNorm.forward, breaking], ids=["triton", "break"])
def test_lora_with_the_scripts_own_norms_never_waits(llama, monkeypatch, forward):
    """PEFT's layers name `.data`, so their weights may have to be compared with the shards."""
    plain = load(llama)
    for layer in plain.model.layers:
        norm = layer.post_attention_layernorm
        norm.forward = MethodType(forward, norm)  # as Liger patches a model
    model = shard(with_adapters(plain), kernels="eager" if forward is breaking else "inductor")
    assert_steady(train(model), model)
    if forward is not breaking:  # its graph shows that the kernel writes no weight
        monkeypatch.setattr(Weight, "differences", None)
        train(model, steps=1)


class Overwrites(nn.Linear):
    def forward(self, x):
        rows = x.new_empty(1, dtype=torch.float32)
        hub.norm_kernel[(1,)](x, x, self.bias.data, rows, 256, 256)
        return super().forward(x)


def test_a_triton_kernel_that_writes_a_weight_is_still_watched(monkeypatch):
    model = shard(nn.Sequential(Overwrites(256, 256), Overwrites(256, 256)))
    monkeypatch.setattr(Weight, "differences", lambda *_: [torch.tensor(False, device="cuda")])
    backward = lambda _: model(torch.ones(4, 256)).sum().backward()  # noqa: E731
    train(model, backward, steps=3)
    monkeypatch.setattr(Weight, "differences", lambda *_: [torch.tensor(True, device="cuda")])
    with pytest.raises(RuntimeError, match="changed the parameter 0.weight in place"):
        train(model, backward, steps=1)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(512, 512, dtype=torch.cfloat))

    def forward(self, x):
        return torch.view_as_real(self.weight) * x


def test_a_complex_weights_gradient_goes_through_nccl():
    model = shard(Spectral(), kernels="eager")
    card.reduced_bytes = 0
    model(torch.ones(2)).sum().backward()
    assert card.reduced_bytes >= model.weight.nbytes and model.weight.grad.dtype == torch.cfloat
