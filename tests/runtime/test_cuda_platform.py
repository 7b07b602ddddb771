"""What the simulator replaces or cannot reach in `CudaPlatform`, against mocks."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdpc.runtime.comm import transport
from fsdpc.runtime.comm.memory import host_memory
from fsdpc.runtime.comm.platform import PLATFORMS, CudaPlatform

DEVICE = torch.device("cuda", 3)


@pytest.fixture
def cuda():
    """It has the names and signatures of the real module."""
    names = (
        *("get_device_name", "get_per_process_memory_fraction", "mem_get_info"),
        *("memory_allocated", "memory_reserved", "memory_stats_as_nested_dict"),
    )
    functions = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names}
    return mock.Mock(spec_set=names, **functions)


def test_a_gpu_gets_the_real_module():
    platform = PLATFORMS["cuda"](DEVICE)
    assert platform.cuda is torch.cuda and platform.new_streams().cuda is torch.cuda


@pytest.mark.parametrize(
    ("method", "function", "answer", "expected"),
    [
        ("name", "get_device_name", "H100", "H100"),
        ("allocated_bytes", "memory_allocated", 512, 512),
        ("allocator_retries", "memory_stats_as_nested_dict", {"num_alloc_retries": 2}, 2),
    ],
)
def test_queries_ask_about_this_ranks_device(cuda, method, function, answer, expected):
    getattr(cuda, function).return_value = answer
    assert getattr(CudaPlatform(DEVICE, cuda), method)() == expected
    getattr(cuda, function).assert_called_once_with(DEVICE)


@pytest.mark.parametrize(("fraction", "limit"), [(1.0, 70 << 30), (0.5, 40 << 30)])
def test_usable_memory_leaves_a_margin(cuda, fraction, limit):
    # Another process holds 10 GiB, and this one has cached 20.
    cuda.mem_get_info.return_value = (50 << 30, 80 << 30)
    cuda.memory_reserved.return_value = 20 << 30
    cuda.get_per_process_memory_fraction.return_value = fraction
    assert 0.8 * limit < CudaPlatform(DEVICE, cuda).usable_bytes(0) < 0.95 * limit
    assert CudaPlatform(DEVICE, cuda).total_bytes() == 80 << 30


@pytest.mark.parametrize("pinned", [False, True])
def test_host_buffers_are_pinned_on_request(pinned):
    with mock.patch.object(torch, "empty") as empty:
        assert CudaPlatform(DEVICE).empty_on_host([4], torch.half, pinned) is empty.return_value
    empty.assert_called_once_with([4], dtype=torch.half, device="cpu", pin_memory=pinned)


def test_pinning_returns_the_pinned_copy():
    tensor = mock.Mock(spec=torch.Tensor)
    assert CudaPlatform(DEVICE).pin(tensor) is tensor.pin_memory.return_value


@pytest.mark.parametrize(
    ("backends", "expected"),
    [("cpu:gloo,cuda:nccl", "CoalescedTransport"), ("cpu:gloo,cuda:gloo", "PackedTransport")],
)
def test_only_nccl_coalesces(backends, expected):
    with mock.patch.object(dist, "get_backend_config", return_value=backends):
        assert type(CudaPlatform(DEVICE).transport(mock.Mock())) is getattr(transport, expected)


def test_a_custom_collective_gets_mixed_gradients_packed_and_is_awaited():
    comm = mock.Mock(allocate=torch.empty)
    group = mock.Mock(rank=lambda: 0, size=lambda: 1)
    gradients = [torch.ones(1, dtype=torch.bfloat16), torch.full((2,), 2.0)]
    way = transport.CustomTransport(group, comm)
    way.reduce(gradients, torch.empty(3), transport.Scales())(contextlib.nullcontext())
    assert comm.call_args.kwargs["input_tensor"].tolist() == [1, 2, 2]
    comm.return_value.wait.assert_called_once_with()


V2 = {"job/memory.max": "64000", "job/memory.stat": "anon 4000\nfile 9"}
V1 = {"memory/{}memory.limit_in_bytes": "64000", "memory/{}memory.stat": "total_rss 4000"}


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/task", V2 | {"job/task/memory.max": "max", "job/task/memory.stat": "anon 1"}),
        ("0::/", {name[4:]: text for name, text in V2.items()}),
        ("3:cpu:/x\n4:memory:/job/task", {k.format("job/"): v for k, v in V1.items()}),
        ("4:memory:/docker/unseen", {k.format(""): v for k, v in V1.items()}),
    ],
    ids=["slurm", "container", "slurm, version 1", "container, version 1"],
)
def test_the_hosts_memory_is_that_of_the_control_group(tmp_path, own, files):
    for name, text in (files | {"self/cgroup": own, "meminfo": "MemAvailable: 999 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with mock.patch.multiple(host_memory, PROC=tmp_path, GROUPS=tmp_path):
        assert (host_memory.total_bytes(), host_memory.available_bytes()) == (64000, 60000)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_pinned_input_may_be_refilled_at_once():
    platform, buffer = CudaPlatform(torch.device("cuda", 0)), torch.zeros(1 << 20, pin_memory=True)
    platform.to_device(buffer).sum().item()  # the first allocations would wait for the GPU
    torch.cuda._sleep(1 << 28)
    moved = platform.to_device(buffer)
    buffer.fill_(1)
    assert not moved.any()
