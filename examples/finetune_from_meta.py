"""Fine-tunes SmolLM2 with no rank ever holding all of it, and resumes where the last run ended.

torchrun --nproc-per-node 2 examples/finetune_from_meta.py --steps 4 --out smollm2

The eight lines marked `# sharded` are all the distribution code.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy as Policy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fsdpc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("What does an all-gather do?", "It gives every rank the whole of a sharded tensor."),
    ("What does a reduce-scatter do?", "It sums over ranks and leaves each with one shard."),
    ("What is a reshard?", "It frees the gathered copy of a weight."),
    ("Why prefetch?", "So that communication overlaps compute."),
    ("What is a microbatch?", "A part of a batch, whose gradients are added to the others'."),
]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=4, help="the step to stop at")
parser.add_argument("--microbatches", type=int, default=2, help="per rank and step")
parser.add_argument("--kernels", choices=["inductor", "eager"], default="inductor")
parser.add_argument("--out", type=Path, default=Path("smollm2"))
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(NAME)
texts = [f"Q: {question}\nA: {answer}" for question, answer in FACTS]
data = tokenizer(texts, padding=True, return_tensors="pt")
data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)

config = AutoConfig.from_pretrained(NAME)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
options = {"kernels": args.kernels, "mp_policy": Policy(torch.bfloat16, torch.float32)}
model = torch.compile(model, backend="fsdpc", options=options)  # sharded
fsdpc.load_pretrained(model, NAME)  # sharded
rank, ranks = dist.get_rank(), dist.get_world_size()  # sharded
step = fsdpc.forward_backward(model, lambda m, batch: m(**batch, use_cache=False).loss)  # sharded
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)


def state():
    """Its tensors are the live ones, so loading into it restores the model and the optimizer."""
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))  # sharded


# A checkpoint's .metadata is written last, so a run that was killed while saving is passed over.
done = max((int(path.parent.name) for path in args.out.glob("steps/*/.metadata")), default=0)
if done:
    dcp.load(state(), checkpoint_id=args.out / f"steps/{done}")  # sharded

for index in range(done, args.steps):
    first = args.microbatches * (index * ranks + rank)
    rows = torch.arange(first, first + args.microbatches) % len(FACTS)
    loss = step({name: tensor[rows, None] for name, tensor in data.items()})
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    line = f"step {index}  loss {loss.item():.6f}  gradient norm {norm.item():.3f}"
    if rank == 0:
        print(line, flush=True)

if args.steps > done:
    dcp.save(state(), checkpoint_id=args.out / f"steps/{args.steps}")  # sharded
fsdpc.save_pretrained(model, args.out / "export")  # sharded
if rank == 0:
    tokenizer.save_pretrained(args.out / "export")
