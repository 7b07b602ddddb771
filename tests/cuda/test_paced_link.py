"""The link that one GPU races on must charge FSDP2 and fsdpc alike."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fsdpc
from benchmarks.harness import paced_link
from tests.cuda.jobs import shard


@pytest.mark.parametrize("is_ours", [False, True])
def test_it_carries_every_gather_and_reduction(monkeypatch, is_ours):
    for name in (*paced_link._GATHERS, *paced_link._REDUCTIONS):
        monkeypatch.setattr(dist.ProcessGroup, name, None, raising=False)  # to undo `install`
    link = paced_link.PacedLink("1000gbit", 1e12)
    link.install()
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, device="cuda") for _ in range(2)))
    weights = sum(each.nbytes for each in model.parameters())
    model = shard(model, kernels="eager") if is_ours else fully_shard(model)
    for _ in range(3):
        before = link.bytes_sent()
        model(torch.ones(4, 512, device="cuda")).sum().backward()
        model.zero_grad()
    expected = fsdpc.explain(model).wire_bytes if is_ours else 2 * 7 * weights
    assert link.bytes_sent() - before == expected >= 2 * 7 * weights
