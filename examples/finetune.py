"""Fine-tunes SmolLM2: torchrun --nproc-per-node 2 examples/finetune.py"""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("What does an all-gather do?", "It gives every rank the whole of a sharded tensor."),
    ("What does a reduce-scatter do?", "It sums over ranks and leaves each with one shard."),
    ("What is a reshard?", "It frees the gathered copy of a weight."),
    ("Why prefetch?", "So that communication overlaps compute."),
]

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False).train()
model = torch.compile(model, backend="fsdpc")
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

tokenizer = AutoTokenizer.from_pretrained(NAME)
chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in FACTS]
data = tokenizer(
    tokenizer.apply_chat_template(chats, tokenize=False), padding=True, return_tensors="pt"
)
data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
rank, ranks = dist.get_rank(), dist.get_world_size()

for step in range(8):
    rows = (torch.arange(2) + 2 * (step * ranks + rank)) % len(FACTS)
    loss = model(**{name: tensor[rows] for name, tensor in data.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}  loss {loss.item():.3f}", flush=True)
