"""A simulated accelerator: fsdpc's CUDA path on CPU tensors. See docs/internals/testing.md."""

import contextlib
import functools

import pytest
import torch

from fsdpc.runtime.comm.platform import PLATFORMS
from tests.support.ranks import DEVICE
from tests.support.sim import patches
from tests.support.sim.gpu import Gpu, SimulatedPlatform
from tests.support.sim.hazards import Hazard
from tests.support.sim.kernels import Kernels

__all__ = ["WARM_UP", "Hazard", "cuda", "gpu", "kernels", "only", "running", "steady_step"]

WARM_UP = 7  # steps, after which the plan is usually final

gpu = Gpu()
kernels = Kernels(gpu)
steady_step = gpu.host.steady_step
# With FSDPC_TEST_DEVICE=cuda, a test that asks for the simulator runs on the GPU instead.
cuda = torch.cuda if DEVICE == "cuda" else gpu
only = pytest.mark.skipif(DEVICE == "cuda", reason="needs the simulator's hazards or failures")


@functools.cache
def _install():
    PLATFORMS["cpu"] = functools.partial(SimulatedPlatform, cuda=gpu)
    patches.run_backward_on_a_thread(gpu)
    patches.watch_host_reads(kernels)
    patches.watch_record_stream(gpu.memory)
    patches.watch_inductor(kernels)


@contextlib.contextmanager
def running():
    """Runs the block on the simulator and raises its hazards. The process stays simulated."""
    _install()
    try:
        with kernels:
            yield
    finally:
        gpu.memory.stop_failing()
        gpu.hazards.check()
