"""Start-up, device choice and teardown, against stand-ins for CUDA and NCCL."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdpc.runtime import compat
from fsdpc.runtime.comm.startup import gloo_setup, interfaces, process_groups, teardown, world
from fsdpc.runtime.comm.startup.interfaces import Interface
from fsdpc.runtime.comm.startup.roll_call import RollCall

GPU = torch.device("cuda", 0)
SOON = timedelta(seconds=20)


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(teardown, "_watched", teardown._Watched(os.getpid()))
    monkeypatch.delattr(sys, "last_value", raising=False)


class Cuda:
    """Four GPUs. As in torch, choosing or asking for the device initialises CUDA."""

    def __init__(self):
        self.current = None

    def is_available(self):
        return True

    def is_initialized(self):
        return self.current is not None

    def device_count(self):
        return 4

    def set_device(self, device):
        self.current = device if isinstance(device, int) else device.index

    def current_device(self):
        self.current = self.current or 0
        return self.current

    def get_device_properties(self, device):
        return SimpleNamespace(uuid=f"GPU-{device.index}")


@pytest.fixture
def cuda(monkeypatch):
    made = Cuda()
    for name in vars(Cuda):
        if not name.startswith("_"):
            monkeypatch.setattr(torch.cuda, name, getattr(made, name))
    return made


@pytest.fixture
def fake_world():
    """Rank 6 of 8."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook
    dist.init_process_group("fake", store=FakeStore(), rank=6, world_size=8)
    yield dist.group.WORLD
    dist.destroy_process_group()
    sys.excepthook = hook


@pytest.mark.parametrize(
    "env, chosen, bound, expected",
    [
        ({"LOCAL_RANK": "3"}, None, None, 3),
        ({"LOCAL_RANK": "3"}, 0, None, 0),
        ({"LOCAL_RANK": "3"}, 1, None, 1),
        ({"LOCAL_RANK": "3"}, None, 1, 1),
        ({"LOCAL_RANK": "3"}, 0, 1, 1),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}, None, None, 1),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0", "WORLD_SIZE": "8"}, None, None, 2),
        ({}, None, None, 2),
    ],
)
def test_device_choice(cuda, fake_world, env, chosen, bound, expected):
    os.environ.update(env)
    cuda.current = chosen
    fake_world.bound_device_id = bound and torch.device("cuda", bound)
    assert world.device_for("cuda") == torch.device("cuda", expected)
    assert cuda.current == expected


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="the mesh is on 'xpu'"):
        world.device_for("xpu")


def test_the_default_group_on_gpus_has_a_lazy_gloo_half(cuda, monkeypatch):
    seen = []

    def start(backend, **_):
        seen.append((backend, os.environ["TORCH_GLOO_LAZY_INIT"], cuda.is_initialized()))

    fake = mock.Mock(wraps=dist, default_pg_timeout=SOON, init_process_group=start)
    fake.group = SimpleNamespace(WORLD=SimpleNamespace())
    fake.get_backend_config = lambda: seen[0][0]
    fake.is_initialized = lambda: bool(seen)
    monkeypatch.setattr(world, "dist", fake)
    monkeypatch.setattr(world, "DeviceMesh", SimpleNamespace(from_group=lambda _, kind: kind))
    os.environ["LOCAL_RANK"] = "2"
    assert world.default_mesh(torch.nn.Identity()) == "cuda" and cuda.current == 2
    assert seen == [("cpu:gloo,cuda:nccl", "1", False)]
    assert not any("GLOO" in name for name in os.environ)


@pytest.mark.parametrize(
    "env, said",
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1"}, "srun started 4 tasks, but MASTER_A"),
        ({"WORLD_SIZE": "4"}, "WORLD_SIZE is 4, but RANK, MASTER_ADDR, MASTER_PORT is not set"),
    ],
)
def test_half_a_launch_is_explained(env, said):
    os.environ.update(env)
    with pytest.raises(RuntimeError, match=said):
        world._find_ranks()


def test_slurm_without_srun_is_one_rank():
    os.environ.update(SLURM_NTASKS="8", SLURM_PROCID="0")
    assert world._find_ranks()[1:] == (0, 1) and world.local_ranks() == 1
    os.environ.update(SLURM_STEP_NUM_TASKS="100", SLURM_STEP_TASKS_PER_NODE="4,8(x12)")
    assert world.local_ranks() == 8


def test_the_fake_backend_still_makes_groups(fake_world):
    for ranks, everyone in [(range(8), True), ([6, 7], False)]:
        group = process_groups.device_group(ranks, torch.device("cpu"), everyone)
        assert dist.get_backend(group) == "fake" and group.size() == len(ranks)


def test_a_gpu_group_has_only_nccl_and_splits_nothing(cuda, fake_world, monkeypatch):
    made, seen = mock.Mock(), []

    def make(size, index, ranks, backend, *_, device_id=None, **__):
        seen.append((ranks, backend, fake_world.bound_device_id, device_id))
        return made, None

    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(compat, "default_store", lambda store=dist.HashStore(): store)  # noqa: B008
    monkeypatch.setattr(dist.distributed_c10d, "_new_process_group_helper", make)
    fake_world.bound_device_id = GPU
    assert process_groups.device_group([6], GPU, False) is made
    assert process_groups.device_group([7], GPU, True) == dist.GroupMember.NON_GROUP_MEMBER
    assert seen == [([6], "nccl", None, None)]
    assert fake_world.bound_device_id == teardown._watched.gpu == GPU


def on_threads(size, work, store=None):
    """What `work(call)` returns or raises on each rank."""
    store = store or dist.HashStore()

    def run(rank):
        try:
            return work(RollCall(store, range(size), rank, SOON))
        except RuntimeError as error:
            return str(error)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def test_ranks_on_one_gpu_get_an_error(cuda):
    def check(indices):
        gpus = [torch.device("cuda", index) for index in indices]
        return on_threads(3, lambda call: process_groups._check_own_gpu(call, gpus[call.rank]))

    assert check([0, 1, 2]) == [None] * 3
    assert all("both use cuda:0" in each and "set_device" in each for each in check([0, 1, 0]))


@pytest.mark.parametrize(("indices", "moves"), [([0, 0], True), ([1, 0], False)])
def test_ranks_that_clash_on_gpu_0_move_to_their_own(cuda, monkeypatch, indices, moves):
    calls = threading.local()
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(process_groups, "_roll_call", lambda *_: calls.own)
    monkeypatch.setattr(world, "use_local_gpu", lambda: "moved")

    def spread(call):
        calls.own = call
        return process_groups.spread_over_gpus([0, 1], torch.device("cuda", indices[call.rank]))

    assert [each == "moved" for each in on_threads(2, spread)] == [moves] * 2


def test_each_roll_call_has_a_new_name():
    store = dist.HashStore()
    first, second = (set(on_threads(3, lambda call: call.name, store)) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize("died", [[0], [1], [1, 2], [0, 2], [2, 0]], ids=str)
@pytest.mark.parametrize("late", [0, 1])
def test_a_restart_ignores_the_ranks_that_died_in_a_roll_call(died, late):
    store = dist.HashStore()
    earlier = on_threads(3, lambda call: call.name, store)
    for rank in died:
        with pytest.raises(RuntimeError, match="Not all 3"):
            RollCall(store, range(3), rank, timedelta(milliseconds=10))

    def restart(rank):
        time.sleep(0.05 * (rank == late))
        return RollCall(store, range(3), rank, SOON).name

    with ThreadPoolExecutor(3) as pool:
        (name,) = set(pool.map(restart, range(3)))
    assert name not in earlier


def test_a_missing_rank_is_explained():
    with pytest.raises(RuntimeError, match="Not all 2 ranks of the mesh came"):
        RollCall(dist.HashStore(), [0, 1], 0, timedelta(milliseconds=10))


def test_store_operations_do_not_grow_with_the_ranks():
    def count(call):
        call.store = mock.Mock(wraps=call.store)
        gloo_setup._check(call, *gloo_setup._choose(call))
        return len(call.store.method_calls)

    assert max(on_threads(64, count)) <= 20


def test_a_lazy_gloo_group_of_4096_reads_nothing_and_connects_to_nobody():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=2))
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device("127.0.0.1", lazy_init=True)]
    options._timeout = timedelta(seconds=2)
    dist.ProcessGroupGloo(store, 7, 4096, options)  # it would wait for any other rank's address
    assert store.num_keys() == 1
    assert max(sum(map(len, gloo_setup.neighbours(rank, 4096))) for rank in range(4096)) == 5


@pytest.mark.parametrize(
    "pattern, expected",
    [("ib", "ib10"), ("=ib1", "ib1"), ("^eth,ib1", None), ("^=eth0", "ib10"), ("", None)],
)
def test_nccl_patterns(monkeypatch, pattern, expected):
    known = [Interface(name, "", name == "lo") for name in ("lo", "eth0", "ib10", "ib1")]
    monkeypatch.setattr(interfaces, "interfaces", lambda: known)
    assert getattr(interfaces.matching(pattern), "name", None) == expected


def test_mixed_address_families_are_explained():
    assert "IPv4 and the other IPv6" in gloo_setup._try_to_connect("127.0.0.1", "::1", 0)


@pytest.mark.parametrize(
    "backend, ours, error, idle, expected",
    [
        ("nccl", True, None, [False, True], ["deadline", "abort", "cancel"]),  # or sys.exit(1)
        ("nccl", True, ValueError(), [], ["deadline", "abort"]),
        ("nccl", False, KeyboardInterrupt(), [], ["deadline", "abort"]),
        ("nccl", False, None, [False] * 999, ["deadline", "abort"]),
        ("nccl", False, None, RuntimeError("CUDA error"), ["deadline", "abort"]),
        ("nccl", False, None, [True], []),
        ("gloo", True, None, [], ["destroy"]),
        ("gloo", True, ValueError(), [], ["deadline"]),
        ("gloo", False, None, [], []),
    ],
)
def test_teardown(monkeypatch, backend, ours, error, idle, expected):
    calls = mock.Mock()
    fake = mock.Mock(get_backend_config=lambda: backend, get_world_size=lambda: 2)
    fake.destroy_process_group = calls.destroy
    monkeypatch.setattr(teardown, "dist", fake)
    monkeypatch.setattr(dist.distributed_c10d, "_abort_process_group", calls.abort)
    timer = mock.Mock()
    timer.dump_traceback_later, timer.cancel_dump_traceback_later = calls.deadline, calls.cancel
    monkeypatch.setattr(teardown, "faulthandler", timer)
    stream = SimpleNamespace(query=mock.Mock(side_effect=idle))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(teardown, "DRAIN_SECONDS", 0.2)
    monkeypatch.setattr(teardown, "FLUSH_SECONDS", 0)
    if error is not None:
        monkeypatch.setattr(sys, "last_value", error, raising=False)
    teardown.watch(fake.group.WORLD if ours else None)
    if backend == "nccl":
        teardown.watch_gpu(GPU)
    teardown._at_exit()
    assert [name for name, *_ in calls.mock_calls] == expected

    calls.reset_mock()
    teardown._watched.pid += 1  # as in a forked child
    teardown._at_exit()
    assert not calls.mock_calls


def test_torchcomms_is_refused_before_anything_starts(monkeypatch):
    """torch turns it on if the package is there, and the variable or its setting says so."""
    monkeypatch.setattr(dist.distributed_c10d, "_TORCHCOMM_AVAILABLE", True)
    monkeypatch.setattr(dist.distributed_c10d.dist_config, "use_torchcomms", True)
    model = torch.nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="Unset TORCH_DISTRIBUTED_USE_TORCHCOMMS"):
        torch.compile(model, backend="fsdpc")
    assert not dist.is_initialized() and type(model.weight) is torch.nn.Parameter


def test_groups_are_aborted_together(monkeypatch):
    """Each abort here ends only when all have begun, as NCCL's does beside a stuck kernel."""
    together = threading.Barrier(3, timeout=10)
    groups = [SimpleNamespace(abort=together.wait) for _ in range(3)]
    monkeypatch.setattr(teardown.compat, "process_groups", lambda: groups[:2])
    teardown.watch_gpu(GPU)
    monkeypatch.setattr(teardown.compat, "process_groups", lambda: groups)
    monkeypatch.setattr(teardown.compat, "abort_all_groups", forget := mock.Mock())
    teardown._watched.aborters.abort_all()
    assert not together.broken and forget.called
