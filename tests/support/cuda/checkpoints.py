"""Checkpoints of any size that take no time to write. Their weights are a hole in the file."""

import json
import math
import os
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integrations.jobs import tokenizer

LLAMA_8B = json.loads((Path(__file__).parents[3] / "examples/configs/llama3-8b.json").read_text())
# Large enough that the allocator's rounding and cuBLAS's workspaces are a small share of a step.
SMALL = LLAMA_8B | dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=12)
SMALL |= dict(num_attention_heads=16, num_key_value_heads=4, vocab_size=32000)


def write(folder, config):
    tokens = dict(pad_token_id=0, eos_token_id=1, bos_token_id=None)
    config = AutoConfig.for_model(**config | tokens)
    config.dtype = torch.bfloat16
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, param in model.named_parameters():
        start, end = end, end + 2 * math.prod(param.shape)
        header[name] = {"dtype": "BF16", "shape": list(param.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(-(-len(text) // 8) * 8)
    file = Path(folder, "model.safetensors")
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, 8 + len(text) + end)
    return str(folder)
