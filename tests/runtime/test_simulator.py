"""The simulator reports each kind of hazard, with both lines, and accepts correct code."""

import contextlib
import re
import threading

import pytest
import torch
import torch.distributed as dist

from fsdpc.runtime import compat
from tests.runtime.test_runtime import patched
from tests.support import sim
from tests.support.sim import Hazard, gpu
from tests.support.sim.gpu import SimulatedPlatform

pytestmark = sim.only


def reported(kind, lines=2):
    """The one hazard so far is of this kind, and names so many lines of this file."""
    with pytest.raises(Hazard, match=f"1 hazard.*\n.*{kind}") as info:
        gpu.hazards.check()
    assert len(set(re.findall(r"test_simulator.py:(\d+)", str(info.value)))) == lines, info.value


def side_stream():
    side = gpu.Stream()
    side.wait_stream(gpu.current_stream())
    return side


def race():
    buffer, side = torch.zeros(8), side_stream()
    with gpu.stream(side):
        buffer[:4].add_(1)
    buffer[4:].sum()
    gpu.hazards.check()
    buffer[3:].sum()
    reported("a race")
    gpu.current_stream().wait_event(side.record_event())
    buffer.sum()


def race_with_the_previous_use():
    side = side_stream()
    buffer = torch.empty(8)
    with gpu.stream(side):
        buffer.zero_()
    reported("previous use")
    side.synchronize()


def early_free():
    buffer, side = torch.zeros(8), side_stream()
    with gpu.stream(side):
        buffer.sum()
    del buffer
    reported("freed while another stream uses it")


def pinned_memory():
    platform = SimulatedPlatform(torch.device("cpu"), gpu)
    on_host = platform.empty_on_host([8], torch.float32, pinned=True)
    on_host.copy_(torch.zeros(8), non_blocking=True)
    on_host.sum()
    reported("a race")
    gpu.synchronize()
    assert on_host.sum().item() == 0 and platform.pin(on_host) is on_host


def host_synchronisation():
    on_device, on_host = torch.ones(1), torch.tensor(1.0)
    on_device.item()
    for wait in (on_device.item, on_device.tolist, on_device.cpu, on_device.nonzero):
        with sim.steady_step():
            wait()
        reported("a host synchronisation", lines=1)
    with sim.steady_step():
        (on_host + 1).item()
        gpu.hazards.check()
        gpu.current_stream().record_event().synchronize()
    reported("a host synchronisation", lines=1)


def failed_allocation():
    before, retries = gpu.memory_allocated(), gpu.memory.retries
    gpu.reset_peak_memory_stats()
    gpu.memory.fail_allocation(1)
    kept = torch.empty(1024)
    with pytest.raises(torch.OutOfMemoryError):
        kept + 1
    assert (kept + 1).nbytes == gpu.memory_allocated() - before == 4096
    assert gpu.max_memory_allocated() == before + 8192
    assert gpu.memory_stats_as_nested_dict()["num_alloc_retries"] == retries + 1


def backward_thread():
    leaf, threads = torch.ones(1, requires_grad=True), []
    leaf.register_hook(lambda _: threads.append(threading.current_thread()))
    before = gpu.memory.allocations
    leaf.exp().backward(leaf.detach())
    assert threads != [threading.current_thread()] and gpu.memory.allocations >= before + 2


def different_collectives():
    wholes = [torch.empty(2), torch.empty(4)]
    if dist.get_rank() == 0:
        halves = [whole[: len(whole) // 2] for whole in wholes]
        with pytest.raises(Hazard):
            compat.all_gather_each(dist.group.WORLD, wholes, halves)
    else:
        with pytest.raises(Hazard):
            dist.all_reduce(wholes[0])
    assert "allgather_into_tensor_coalesced_" in next(iter(gpu.hazards.found))
    reported("different collectives")


def unordered_collectives():
    first, second, side = torch.ones(1), torch.ones(1), side_stream()
    dist.all_reduce(first)
    with gpu.stream(side):
        dist.all_reduce(second)
    reported("two collectives of one communicator")
    side.synchronize()


@pytest.mark.parametrize(
    "check",
    [
        race,
        race_with_the_previous_use,
        early_free,
        pinned_memory,
        host_synchronisation,
        failed_allocation,
        backward_thread,
        different_collectives,
        unordered_collectives,
    ],
)
def test_the_simulator_sees(ranks, check):
    ranks(2, "sim").run(check, timeout=60)


def miss_a_collective():
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        with patched(sim.kernels.collectives, "patience", 0.2), contextlib.suppress(Hazard):
            dist.all_reduce(torch.ones(1))


def test_a_missing_collective_fails_the_call_even_if_its_error_is_caught(ranks):
    # The failure ends these ranks, so they are not the pair that other tests share.
    with pytest.raises(AssertionError, match=r"rank 0 waited in vain.*\n.*rank 1 last issued"):
        ranks(3, "sim").run(miss_a_collective, timeout=60)
