"""Makes this process the first of eight ranks, whose peers all do what it does."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)

RANKS = 8
DEVICE = 3  # not the default one, so that code which forgets its device shows


class Unison(dist.Store):
    """A store in which every rank adds what this one does, so that a count of arrivals is full."""

    def __init__(self):
        super().__init__()
        self.inner = dist.HashStore()

    def add(self, key, amount):
        return self.inner.add(key, amount * RANKS)

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def compare_set(self, key, expected, value):
        return self.inner.compare_set(key, expected, value)

    def check(self, keys):
        return self.inner.check(keys)

    def wait(self, keys, timeout=None):
        assert self.check(keys), f"no other rank exists to set {keys}"

    def clone(self):
        return self


@contextlib.contextmanager
def first_of_eight():
    """CUDA tensors go through the real `ProcessGroupNCCL`.

    The default group also goes by the name of torch's `fake` backend, under which fsdpc and its
    own benchmarks expect no messages from other hosts.
    """
    launcher = {"RANK": 0, "WORLD_SIZE": RANKS, "LOCAL_RANK": DEVICE, "LOCAL_WORLD_SIZE": RANKS}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in launcher.items()}):
        torch.cuda.set_device(DEVICE)
        store = Unison()
        dist.init_process_group("cpu:fake,cuda:nccl", store=store, rank=0, world_size=RANKS)
        names = dist.distributed_c10d._world.pg_map
        names[dist.group.WORLD] = ("fake", names[dist.group.WORLD][1])
        try:
            yield
        finally:
            dist.destroy_process_group()
