"""Gathers on the CPU reuse their memory, within the plan's peak and never while it is held."""

import pytest
import torch
from torch import nn

from fsdpc.runtime.comm.memory.buffers import LEAST_BYTES, Buffers
from tests.runtime.test_runtime import cpu_only
from tests.support.oracle import Pair

SHAPE = (4, LEAST_BYTES // 16)


def idle_bytes(buffers):
    return sum(block.nbytes for blocks in buffers.idle.values() for block in blocks)


def with_room(blocks):
    buffers = Buffers(torch.device("cpu"))
    buffers.set_room(blocks * LEAST_BYTES)
    return buffers


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor[1].data,
        torch.Tensor.untyped_storage,
        torch.Tensor.numpy,
        lambda tensor: tensor * torch.ones((), requires_grad=True),
    ],
    ids=["view", "storage", "array", "autograd"],
)
def test_a_block_comes_back_when_its_last_holder_lets_go(hold):
    buffers = with_room(1)
    tensor = buffers.empty(SHAPE, torch.float32)
    assert tensor.shape == SHAPE and tensor.is_contiguous()
    address, holder = tensor.data_ptr(), hold(tensor)
    del tensor
    assert idle_bytes(buffers) == 0
    del holder
    assert idle_bytes(buffers) == LEAST_BYTES
    assert buffers.empty((LEAST_BYTES // 2,), torch.bfloat16).data_ptr() == address


def test_idle_blocks_give_way():
    buffers = with_room(2)
    lent = [buffers.empty(SHAPE, torch.float32) for _ in range(3)]
    lent.pop()
    assert idle_bytes(buffers) == 0  # the two that are lent fill the room
    lent.clear()
    assert idle_bytes(buffers) == 2 * LEAST_BYTES
    larger = buffers.empty(SHAPE, torch.float64)
    assert idle_bytes(buffers) == 0
    del larger
    buffers.set_room(0)
    assert buffers.held == idle_bytes(buffers) == 0


def wide_layers():
    layers = (nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*layers), loss_of


def loss_of(model, seed):
    return model(torch.randn(512, 256, generator=torch.manual_seed(seed))).square().mean()


def train_and_hold(budget):
    pair = Pair(wide_layers, kernels=None, memory_budget=budget).train(steps=5)
    buffers, seen = pair.model_state.peers.platform.buffers, []
    idle = idle_bytes(buffers)
    hook = pair.model_state.model[0][0].register_forward_hook(
        lambda module, *_: seen.append((held := module.weight.detach(), held.clone()))
    )
    pair.train(steps=1)
    hook.remove()
    pair.train(steps=2)
    assert torch.equal(*seen[0])
    return idle


@cpu_only
def test_training_reuses_blocks_unless_memory_is_to_be_least(ranks):
    for idle in ranks(2).run(train_and_hold, "1GiB"):
        assert 0 < idle <= 3 * LEAST_BYTES
    assert ranks(2).run(train_and_hold, "min") == [0, 0]
