"""Trains a small Llama on two ranks, with no download: python examples/demo.py"""

import logging
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist

STEPS = 40
TEXT = b"Each rank keeps one shard of every weight, and gathers a layer just before it computes. "


def launch() -> int:
    simulated = os.environ.get("FSDPC_TEST_DEVICE") == "sim"  # see docs/internals/testing.md
    on_gpus = torch.cuda.device_count() >= 2 and not simulated
    print(f"Starting 2 ranks on {'GPUs' if on_gpus else 'the CPU'}.", flush=True)
    env = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 2) // 2, 1)), **os.environ}
    if not on_gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"]
    script = ["-m", "tests.support.sim", __file__] if simulated else [__file__]
    return subprocess.call([*torchrun, *rendezvous, *script], env=env)


def held_megabytes(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """This rank's weights, gradients and optimizer state."""
    tensors = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    return sum(t.to_local().nbytes for t in tensors if hasattr(t, "to_local")) / 1e6


def train() -> None:
    # transformers imports torchao if it is there, which warns of kernels that the demo never uses.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    from transformers import LlamaConfig, LlamaForCausalLM

    import fsdpc

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=192,
        intermediate_size=512,
        num_hidden_layers=6,
        num_attention_heads=4,
        use_cache=False,
    )
    model = torch.compile(LlamaForCausalLM(config), backend="fsdpc")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    rank = dist.get_rank()
    say = print if rank == 0 else lambda *_, **__: None
    unsharded = 4 * sum(p.numel() * p.element_size() for p in model.parameters()) / 1e6
    windows = torch.tensor(list(TEXT * 4)).unfold(0, 64, 1)
    torch.manual_seed(rank)
    say("The first step compiles kernels, which takes about a minute on a CPU.", flush=True)
    for step in range(1, STEPS + 1):
        began = time.perf_counter()
        ids = windows[torch.randint(len(windows), (4,))]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        held = held_megabytes(model, optimizer)
        optimizer.zero_grad()
        if step <= 3 or step % 5 == 0:
            ranks = [None] * dist.get_world_size()
            dist.all_gather_object(ranks, f"{held:.1f}")
            say(
                f"step {step:2}/{STEPS}  loss {loss.item():.3f}  "
                f"{time.perf_counter() - began:5.2f} s  "
                f"state per rank {' and '.join(ranks)} MB (unsharded {unsharded:.1f})",
                flush=True,
            )
    say(f"\n{fsdpc.explain(model)}\n\n{fsdpc.stats(model)}")


if __name__ == "__main__":
    sys.exit(train() if "RANK" in os.environ else launch())
