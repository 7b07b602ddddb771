"""Real rank processes with a real process group, kept alive from one test to the next.

FSDPC_TEST_DEVICE=cuda puts their tensors on GPUs, over NCCL. FSDPC_TEST_DEVICE=sim leaves them on
the CPU, and runs the same code on the simulator in `tests/support/sim`.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

PLATFORM = os.environ.get("FSDPC_TEST_DEVICE", "cpu")
DEVICE = "cpu" if PLATFORM == "sim" else PLATFORM  # where tensors are


# Each gloo group has a thread that polls, even in an idle rank. Hundreds take most of a core.
_MOST_GROUPS, _MOST_CALLS = 30, 100


def _count_groups():
    return len(dist.distributed_c10d._world.pg_map)


def _serve(rank, size, store, pipe, group_timeout, freeze, platform):
    torch.set_num_threads(1)
    nccl = DEVICE == "cuda"
    if DEVICE == "cuda":
        if torch.cuda.device_count() < size:
            # NCCL refuses two ranks of one host on one GPU. As two hosts they talk over sockets.
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        # cuBLAS would take 33 MiB for each thread, which is more than most tests' whole budget.
        os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUBLASLT_WORKSPACE_SIZE": "128"}
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if nccl else "gloo",
        f"file://{store}",
        timedelta(seconds=group_timeout),
        size,
        rank,
    )
    from fsdpc.runtime.comm.memory import headroom
    from fsdpc.runtime.model.sharding.ranks import COORDINATORS

    headroom.THREAD_BYTES *= not nccl  # for the small workspaces above
    running = contextlib.nullcontext
    if platform == "sim" and DEVICE == "cpu":
        from tests.support.sim import running

    gc.freeze()  # later collections then skip what was imported
    while (call := pipe.recv()) is not None:
        function, args, kwargs = call
        try:
            with warnings.catch_warnings(), running():
                result = function(*args, **kwargs)
            pipe.send((True, result, _count_groups()))
            del result
        except BaseException:
            pipe.send((False, traceback.format_exc(), 0))
        torch.compiler.reset()
        for coordinator in (each for known in COORDINATORS.values() for each in known.values()):
            # A model that outlives its test would make later plans leave room for it.
            coordinator.at_loss.clear()
            coordinator.no_grad_peaks.clear()
            coordinator.gradients.forget_all()
        gc.collect()
        if freeze:
            gc.freeze()
    if dist.is_initialized():  # a script under test may have ended it
        dist.destroy_process_group()


class Ranks:
    def __init__(self, size, group_timeout=200, freeze=True, platform=PLATFORM):
        """`freeze` saves time, but a model that outlives its test may then stay for good."""
        self.size, self.settings = size, (group_timeout, freeze, platform)
        self.processes, self.pipes, self.groups, self.calls = [], [], 0, 0

    def start(self):
        self.calls = 0
        # Importing takes a rank longer than most tests do.
        context = multiprocessing.get_context("forkserver")
        multiprocessing.set_forkserver_preload(["tests.support.preload"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            mine, theirs = context.Pipe()
            args = (rank, self.size, f"{self.folder.name}/store", theirs, *self.settings)
            self.processes.append(context.Process(target=_serve, args=args))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(mine)

    def run(self, function, *args, timeout=240, may_die=(), **kwargs):
        """Calls `function` on every rank, and returns the results by rank."""
        if not self.processes:
            self.start()
        self._signal(signal.SIGCONT)
        self.calls += 1
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while len(results) < self.size:
                waiting = [pipe for rank, pipe in enumerate(self.pipes) if rank not in results]
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"only ranks {sorted(results)} finished within {timeout} s"
                for pipe in ready:
                    rank = self.pipes.index(pipe)
                    try:
                        passed, results[rank], self.groups = pipe.recv()
                    except EOFError:
                        passed, results[rank] = rank in may_die, "the process died"
                    assert passed, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self.stop(kill=True)
            raise
        return [results[rank] for rank in range(self.size)]

    def rest(self):
        """Suspends the ranks until the next call, or ends them if that is to start new ones."""
        if self.groups > _MOST_GROUPS or self.calls > _MOST_CALLS:
            self.stop(kill=True)
        self._signal(signal.SIGSTOP)

    def _signal(self, number):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def stop(self, kill=False):
        self._signal(signal.SIGCONT)
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            if not kill and process.is_alive():
                pipe.send(None)
        for process in self.processes:
            process.join(0 if kill else 20)
            process.kill()
        self.processes, self.pipes, self.groups = [], [], 0
