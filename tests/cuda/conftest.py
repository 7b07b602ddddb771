"""These tests run on the stand-in, through `make test-cuda`. Each is rank 0 of 8."""

import gc
import multiprocessing  # noqa: F401  (it keeps the `__main__` of its import, such as an example)

import pytest
import torch

from tests.integrations.jobs import forget_accelerators
from tests.support.cuda import attention, checkpoints, hub, values
from tests.support.cuda.card import card
from tests.support.cuda.rank import DEVICE, first_of_eight

pytest.register_assert_rewrite("tests.cuda.jobs")


@pytest.fixture(autouse=True)
def rank():
    with first_of_eight(), values.computing(), attention.counting(), hub.serving():
        yield
    forget_accelerators()
    torch.compiler.reset()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # a jammed loop leaves one for each of its threads
    torch.cuda.empty_cache()
    for settings in ("expandable_segments:False", ""):  # fsdpc takes the first for a script's own
        torch._C._accelerator_setAllocatorSettings(settings)
    torch.cuda.reset_peak_memory_stats()
    assert card.devices_with_a_context() == [DEVICE]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a checkpoint of 600 million parameters."""
    return checkpoints.write(tmp_path_factory.mktemp("llama"), checkpoints.SMALL)
