"""Builds a workload's model and batches, the same for every contender."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks.harness.workloads import Workload

Batch = dict[str, Tensor]


class BreakingLlamaMLP(LlamaMLP):
    def forward(self, hidden: Tensor) -> Tensor:
        torch._dynamo.graph_break()
        return LlamaMLP.forward(self, hidden)


class BreakingGPT2MLP(GPT2MLP):
    def forward(self, hidden: Tensor) -> Tensor:
        torch._dynamo.graph_break()
        return GPT2MLP.forward(self, hidden)


def build_model(workload: Workload, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:
        model = _llama(workload) if workload.family == "llama" else _gpt2(workload)
    if workload.graph_break:
        # The MLP starts in the middle of the layer, just after attention.
        breaking = BreakingLlamaMLP if workload.family == "llama" else BreakingGPT2MLP
        for layer in layers_of(model):
            layer.mlp.__class__ = breaking
    if workload.lora_rank:
        from peft import LoraConfig, get_peft_model  # needed only here

        config = LoraConfig(r=workload.lora_rank, target_modules=["q_proj", "v_proj"])
        model = get_peft_model(model, config)
    if workload.tensor_parallel > 1:
        _split_layers(model, workload.tensor_parallel, device)
    return model.train()


def _split_layers(model: nn.Module, ranks: int, device: torch.device) -> None:
    sizes = (dist.get_world_size() // ranks, ranks)
    mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("dp", "tp"))
    columns = [*(f"self_attn.{name}_proj" for name in "qkv"), "mlp.gate_proj", "mlp.up_proj"]
    plan = dict.fromkeys(columns, ColwiseParallel())
    plan |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
    for layer in layers_of(model):
        parallelize_module(layer, mesh["tp"], plan)
    model.data_mesh = mesh["dp"]


def data_mesh(model: nn.Module, device: str) -> DeviceMesh:
    return getattr(model, "data_mesh", None) or init_device_mesh(device, (dist.get_world_size(),))


def language_model(model: nn.Module) -> nn.Module:
    """The Hugging Face model, without PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layer_list(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def layers_of(model: nn.Module) -> list[nn.Module]:
    return list(layer_list(model))


def build_batches(workload: Workload, count: int, rank: int, device: torch.device) -> list[Batch]:
    """One step's microbatches.

    Every step reuses them. On fresh random tokens the loss would stay flat whatever the gradients
    were, and comparing losses would show nothing.
    """
    generator = torch.Generator().manual_seed(rank // workload.tensor_parallel)
    lengths = [workload.seq] * count
    if workload.ragged:
        shares = torch.empty(count).log_normal_(math.log(0.4), 0.6, generator=generator)
        lengths = (shares * workload.seq).clamp(8, workload.seq).int().tolist()
    tokens = [
        torch.randint(workload.vocabulary, (workload.batch, length), generator=generator).to(device)
        for length in lengths
    ]
    return [{"input_ids": ids, "labels": ids.clone()} for ids in tokens]


def _llama(workload: Workload) -> nn.Module:
    config = LlamaConfig(
        vocab_size=workload.vocabulary,
        hidden_size=workload.hidden,
        intermediate_size=workload.intermediate,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.kv_heads or workload.heads,
        max_position_embeddings=workload.seq,
        tie_word_embeddings=workload.tied,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def _gpt2(workload: Workload) -> nn.Module:
    config = GPT2Config(
        vocab_size=workload.vocabulary,
        n_embd=workload.hidden,
        n_inner=workload.intermediate,
        n_layer=workload.layers,
        n_head=workload.heads,
        n_positions=workload.seq,
        tie_word_embeddings=workload.tied,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        # Compiled and eager dropout draw different masks, so the losses would differ.
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # the default, which otherwise comes with a logged warning
    return model
