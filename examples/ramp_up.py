"""Ramps the global batch up as it trains: torchrun --nproc-per-node 2 examples/ramp_up.py"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

import fsdpc
from fsdpc.microbatches import RampupBatchsizeNumMicroBatchesCalculator

MICRO_BATCH = 16

blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4)]
model = torch.compile(nn.Sequential(*blocks, nn.Linear(64, 1)), backend="fsdpc")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
rank, ranks = dist.get_rank(), dist.get_world_size()


def microbatches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(rank)
    while True:
        x = torch.randn(MICRO_BATCH, 64, generator=generator)
        yield x, x[:, :4].sum(1, keepdim=True)


def loss_fn(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


unit = MICRO_BATCH * ranks
calculator = RampupBatchsizeNumMicroBatchesCalculator(
    global_batch_size=8 * unit,
    micro_batch_size=MICRO_BATCH,
    data_parallel_size=ranks,
    decrease_batch_size_if_needed=False,
    rank=rank,
    start_global_batch_size=unit,
    batch_size_increment=unit,
    ramup_samples=70 * unit,
)
step = fsdpc.forward_backward(model, loss_fn, calculator=calculator)
data = microbatches()

for number in range(30):
    loss = step(data)  # step.state_dict() belongs in a checkpoint
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and number % 3 == 0:
        print(f"{step.consumed_samples:5} samples  M = {calculator.get()}  loss {loss.item():.3f}")
