"""Real architectures at tiny sizes. Each builder returns a model and a loss of (model, seed)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

Loss = Callable[[Any, int], Tensor]
Built = tuple[nn.Module, Loss]

_TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
_DECODER = _TEXT | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _draw(model: Any, seed: int, *shape: int, below: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if below:
        values = torch.randint(3, below, shape, generator=generator)
    else:
        values = torch.randn(shape, generator=generator)
    return values.to(next(model.parameters()).device)


def _text_loss(model: Any, seed: int) -> Tensor:
    ids = _draw(model, seed, 2, 12, below=99)
    return model(input_ids=ids, labels=ids).loss


def _image_loss(model: Any, seed: int) -> Tensor:
    images, labels = _draw(model, seed, 4, 3, 16, 16), _draw(model, seed, 4, below=9) % 2
    return model(pixel_values=images, labels=labels).loss


def _square_loss(*shape: int) -> Loss:
    return lambda model, seed: model(_draw(model, seed, *shape)).square().mean()


def _decoder(kind: str, **settings: Any) -> Callable[[], Built]:
    def build() -> Built:
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = hf.AutoConfig.for_model(kind, **(tokens | settings))
        return hf.AutoModelForCausalLM.from_config(config), _text_loss

    return build


def _bert() -> Built:
    config = hf.BertConfig(**_TEXT, **_NO_DROPOUT, intermediate_size=48, max_position_embeddings=16)
    return hf.BertForMaskedLM(config), _text_loss


def _t5() -> Built:
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 3}
    config = hf.T5Config(**sizes, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config), _text_loss


def _bart() -> Built:
    halves = {"layers": 3, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in halves.items()}
    config = hf.BartConfig(
        vocab_size=99, d_model=32, max_position_embeddings=16, dropout=0.0, **sizes
    )
    return hf.BartForConditionalGeneration(config), _text_loss


def _vit() -> Built:
    sizes = {key: value for key, value in _TEXT.items() if key != "vocab_size"}
    config = hf.ViTConfig(**sizes, intermediate_size=48, image_size=16, patch_size=4)
    return hf.ViTForImageClassification(config), _image_loss


def _resnet() -> Built:
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic"
    )
    return hf.ResNetForImageClassification(config), _image_loss


def _lora() -> Built:
    import peft

    model, loss = _decoder("llama", **_DECODER)()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config), loss


def _transformer() -> Built:
    layer = nn.TransformerEncoderLayer(32, 2, 48, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return nn.Sequential(nn.Linear(8, 32), encoder, nn.Linear(32, 5)), _square_loss(2, 6, 8)


def _convolutions() -> Built:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU())

    layers = [nn.Conv2d(3, 8, 3), block(), block(), block(), nn.Flatten(), nn.Linear(288, 5)]
    return nn.Sequential(*layers), _square_loss(2, 3, 8, 8)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstms = nn.ModuleList(nn.LSTM(16, 16, batch_first=True) for _ in range(2))
        self.gru, self.head = nn.GRU(16, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, x: Tensor) -> Tensor:
        for lstm in self.lstms:
            x = lstm(x)[0]
        return self.head(self.gru(x)[0])


_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
_LINEAR_ATTENTION = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

ARCHITECTURES: dict[str, Callable[[], Built]] = {
    "llama": _decoder("llama", **_DECODER, tie_word_embeddings=True),
    "gpt2": _decoder("gpt2", **_TEXT, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "gpt-neox": _decoder("gpt_neox", **_TEXT, intermediate_size=48),
    "qwen3": _decoder("qwen3", **_DECODER),
    "gemma2": _decoder("gemma2", **_DECODER, sliding_window=4),
    "mixtral": _decoder("mixtral", **_DECODER, **_EXPERTS, num_local_experts=4),
    "qwen3.5": _decoder("qwen3_5_text", **_DECODER, **_LINEAR_ATTENTION, use_cache=False),
    "bert": _bert,
    "t5": _t5,
    "bart": _bart,
    "vit": _vit,
    "resnet": _resnet,
    "lora": _lora,
    "nn-transformer": _transformer,
    "nn-conv": _convolutions,
    "nn-lstm": lambda: (_Recurrent(), _square_loss(2, 5, 16)),
}
