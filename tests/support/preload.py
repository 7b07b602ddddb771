"""What the fork server imports once, for all ranks."""

import os

# CUDA does not survive a fork, so no import may start it.
if os.environ.get("FSDPC_TEST_DEVICE") == "cuda":
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"

import lightning  # noqa: E402, F401
import peft  # noqa: E402, F401
import pytest  # noqa: E402, F401
import torch._inductor.compile_fx  # noqa: E402, F401
import torch.distributed.checkpoint.state_dict  # noqa: E402, F401
from transformers import GPT2LMHeadModel, LlamaForCausalLM, Trainer  # noqa: E402, F401
from trl import DPOTrainer, SFTTrainer  # noqa: E402, F401

import fsdpc  # noqa: E402, F401
