"""`python -m benchmarks.control_plane`: what the ranks' hosts say to each other in a step.

Up to 16 ranks are real processes that train. For more, the messages of a real step are replayed
through the real channel, with a thread for each rank and queues for the sockets.
"""

import argparse
import json
import os
import queue
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fsdpc
from fsdpc.runtime.comm.channel import Channel, Merge, first
from fsdpc.runtime.comm.startup.process_groups import host_group
from fsdpc.runtime.model.interceptor import require_model_state

LAYERS = 8
_STEPS = 9  # the plan is final after seven


class Exchange(NamedTuple):
    message: Any
    merge: Merge


class Cost(NamedTuple):
    """Of one step, on the busiest rank."""

    exchanges: int
    bytes_sent: int
    peers: int


class Counting:
    """A process group that counts what is sent through it."""

    def __init__(self, group: Any) -> None:
        self.group, self.sent, self.peers = group, 0, set[int]()
        self.rank, self.recv = group.rank, group.recv

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        self.sent += tensors[0].nbytes
        self.peers.add(peer)
        return self.group.send(tensors, peer, tag)


class Queues:
    """One rank's end of a process group within a process."""

    def __init__(self, rank: int, wires: dict[tuple[int, int], queue.SimpleQueue]) -> None:
        self.own, self.wires = rank, wires

    def rank(self) -> int:
        return self.own

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> "Queues":
        self.wires[self.own, peer].put(tensors[0])
        return self

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> "Queues":
        tensors[0].copy_(self.wires[peer, self.own].get(timeout=600))
        return self

    def wait(self) -> None:
        pass


def replay(recorded: list[list[Exchange]], size: int) -> Cost:
    """Rank r repeats the exchanges of `recorded[r % len(recorded)]`."""
    wires: dict[tuple[int, int], queue.SimpleQueue] = defaultdict(queue.SimpleQueue)
    groups = [Counting(Queues(rank, wires)) for rank in range(size)]

    def play(rank: int) -> None:
        channel = Channel(groups[rank], size)
        for message, merge in recorded[rank % len(recorded)]:
            channel.reduce(message, merge)

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(play, range(size)))
    return _cost(recorded[0], max(g.sent for g in groups), max(len(g.peers) for g in groups))


def _cost(exchanges: list[Exchange], sent: int, peers: int) -> Cost:
    return Cost(len(exchanges), sent, peers)


class Block(nn.Module):
    """Even ranks leave one weight unused."""

    def __init__(self) -> None:
        super().__init__()
        self.main, self.side = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + (self.side(x) if dist.get_rank() % 2 else x)


def record_steps(accumulates: bool) -> list[tuple[list[Exchange], Cost]]:
    """Trains on this rank, whose inputs' sizes and token counts differ from its neighbours'."""
    model = nn.Sequential(*(Block() for _ in range(LAYERS)))
    device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    model = torch.compile(model.to(device), backend="fsdpc", disable=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step = fsdpc.forward_backward(model, lambda model, x: model(x).square().mean())
    channel = require_model_state(model, "the benchmark").coordinator.peers.channel
    group, reduce = channel.group, channel.reduce

    def noted(message: Any, merge: Merge) -> Any:
        steps[-1].append(Exchange(json.loads(json.dumps(message)), merge))
        return reduce(message, merge)

    steps: list[list[Exchange]] = []
    costs, batch = [], torch.ones(4 + dist.get_rank() % 3, 16)
    channel.reduce = noted
    try:
        for _ in range(_STEPS):
            steps.append([])
            channel.group = counting = Counting(group)
            if accumulates:
                step([batch] * 2, weights=[4093 + dist.get_rank(), 8190])
            else:
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            costs.append(_cost(steps[-1], counting.sent, len(counting.peers)))
    finally:
        channel.group = group
        del channel.reduce
    return list(zip(steps, costs, strict=True))


def of_all_ranks(exchanges: list[Exchange]) -> list[list[Exchange]]:
    """Merges cannot be pickled, but they are the same on every rank."""
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, [each.message for each in exchanges])
    return [
        [own._replace(message=message) for own, message in zip(exchanges, theirs, strict=True)]
        for theirs in messages
    ]


def sockets_and_latency() -> tuple[int, float]:
    """The sockets that a new channel opens in this process, and the seconds of an exchange."""

    def sockets() -> int:
        return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())

    before, size = sockets(), dist.get_world_size()
    channel = Channel(host_group(range(size), torch.device("cpu")), size)
    channel.reduce(0, first)
    start = time.perf_counter()
    for _ in range(100):
        channel.reduce(0, first)
    return sockets() - before, (time.perf_counter() - start) / 100


def _rank(rank: int, size: int, store: str, counted: list[int]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    own = sockets_and_latency()
    for name, accumulates in (("forward, backward", False), ("forward_backward", True)):
        steps = record_steps(accumulates)
        found = [None] * size
        dist.all_gather_object(found, (*steps[-1][1], steps[0][1].exchanges, *own))
        *cost, at_first, sockets, seconds = map(max, zip(*found, strict=True))
        # The second step is profiled, so its closing message has the traces.
        steady, profiled = of_all_ranks(steps[-1][0]), of_all_ranks(steps[1][0])
        if rank == 0:
            more = f"{sockets} sockets, {seconds * 1e3:.2f} ms an exchange, {at_first} in step 1"
            _show(size, "real", name, Cost(*cost), more)
            for many in counted:
                more = f"a profiled step sends {replay(profiled, many).bytes_sent} bytes"
                _show(many, "counted", name, replay(steady, many), more)
        dist.barrier()
    dist.destroy_process_group()


def _show(ranks: int, how: str, step: str, cost: Cost, more: str) -> None:
    print(
        f"{ranks:>5} {how:<8}{step:<18} {cost.exchanges} exchanges, "
        f"{cost.bytes_sent} bytes to {cost.peers} peers; {more}",
        flush=True,
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.control_plane", description=__doc__)
    parser.add_argument("--real", type=int, nargs="+", default=[2, 4, 16], metavar="RANKS")
    parser.add_argument("--counted", type=int, nargs="*", default=[256, 4096], metavar="RANKS")
    args = parser.parse_args(argv)
    if min(args.real + args.counted) < 2:
        parser.error("give 2 or more ranks")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for size in args.real:
        with tempfile.TemporaryDirectory() as folder:
            given = (size, f"{folder}/store", args.counted if size == max(args.real) else [])
            torch.multiprocessing.start_processes(_rank, given, size, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1:])
