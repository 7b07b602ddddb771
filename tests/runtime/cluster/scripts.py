"""What the launched ranks run. Under torchrun: `-m tests.runtime.cluster.scripts FUNCTION
ARGUMENT...`.
"""

import contextlib
import functools
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import fsdpc
from fsdpc.runtime.comm.startup import gloo_setup, process_groups, teardown, world
from fsdpc.runtime.model.interceptor import model_state_for

CPU = torch.device("cpu")


def step(mesh=None):
    model = fsdpc.fully_shard(nn.Linear(4, 6), mesh=mesh)
    model(torch.ones(2, 4, device=model.weight.device)).sum().backward()
    assert (model.bias.grad.to_local() == 2).all()
    return model


def train(init_method=None):
    if init_method:
        # As an NCCL job's, this default group opens no gloo connection.
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method, timedelta(seconds=30), size, rank)
        del os.environ["TORCH_GLOO_LAZY_INIT"]
    before = dict(os.environ)
    model = step()
    assert dict(os.environ) == before
    if not init_method:
        assert (model.bias.grad.full_tensor() == 2).all()  # over the default group
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, dist.get_rank())
        dist.barrier()
        assert ranks == list(range(len(ranks)))


def train_with_gloo_left_alone():
    world.gloo_settings = process_groups.gloo_settings = lambda *_, **__: contextlib.nullcontext()
    soon = timedelta(seconds=0.5)  # gloo retries for several times as long
    dist.init_process_group = functools.partial(dist.init_process_group, timeout=soon)
    train()


def train_impatiently():
    gloo_setup.CONNECT_SECONDS = 1
    train()


def sockets():
    links = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{name}"))
    return sum(link.startswith("socket:") for link in links)


def count_sockets(path):
    size = int(os.environ["WORLD_SIZE"])
    world._find_ranks = lambda: (dist.FileStore(path, -1), int(os.environ["RANK"]), size)
    before = sockets()
    world._start_process_group()
    process_groups.host_group(range(size), CPU)
    print(sockets() - before)
    dist.distributed_c10d._store_based_barrier(
        dist.get_rank(), dist.FileStore(path, -1), "end", size, timedelta(seconds=30)
    )


def use_some_ranks():
    world._start_process_group()
    dist.new_group([1, 2])  # now torch's hashed names differ between ranks 0 and 1
    mesh = DeviceMesh("cpu", [0, 1])
    if dist.get_rank() < 2:
        step(mesh)
    dist.barrier()


def fail(how, owner="fsdpc"):
    """Rank 1 fails between steps. Rank 0 goes on, into the next step."""
    if owner == "script":
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    model = step()
    if dist.get_rank() == 1:
        if how == "stuck":
            teardown.EXIT_SECONDS = 1
            dist.all_reduce(torch.ones(1), async_op=True)  # gloo's destructor waits for this
        elif how == "interrupt":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.SIGINT)
        elif how == "exit":
            sys.exit(3)
        raise ValueError("bad batch")
    if torch.cuda.is_available():
        dist.all_reduce(torch.ones(1, device="cuda"))  # a kernel that waits for rank 1
    model(torch.ones(2, 4, device=model.weight.device)).sum().backward()


def end_with_early_gathers(last):
    """The ranks end right after a step that gathers, or after a backward, with a ballot open."""

    def all_early(step):
        for gather, _ in step.gathers():
            gather.early = True

    options = {"passes": ["-gather-early", all_early]}
    model = torch.compile(nn.Linear(4, 6, bias=False), backend="fsdpc", options=options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    assert model_state_for(model).coordinator.copies.held
    if last == "backward":
        model(torch.ones(2, 4)).sum().backward()
    if dist.get_rank():
        dist.destroy_process_group()


def exit_with_a_stuck_kernel():
    step()
    dist.all_reduce(torch.ones(1, device="cuda"))
    if dist.get_rank() == 1:
        teardown.DRAIN_SECONDS = 2
        dist.all_reduce(torch.ones(1, device="cuda"))
        sys.exit(3)
    time.sleep(600)


def train_on_the_gpu():
    assert not torch.cuda.is_initialized()
    assert step().weight.is_cuda


def bind_a_device():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    mesh = DeviceMesh("cuda", [0, 1])
    if dist.get_rank() < 2:
        step(mesh)
    dist.barrier()
    dist.destroy_process_group()


def choose_gpu_0(hosts):
    if hosts == "one":
        del os.environ["NCCL_HOSTID"]
    torch.cuda.set_device(0)
    assert step().weight.device == torch.device("cuda", 0)


if __name__ == "__main__":
    # NCCL refuses two ranks of one host on one GPU. As two hosts they talk over sockets.
    os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
    globals()[sys.argv[1]](*sys.argv[2:])
