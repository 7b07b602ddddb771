"""How much of a GPU's memory a plan may fill with tensors."""

from __future__ import annotations

# The rest is for the caching allocator, which reserves more than is live: it rounds sizes up,
# splits blocks, and keeps a pool for each stream.
LIVE_SHARE = 0.9
# What is live when a job only just fits, and the allocator has freed its cache. It is assumed:
# published failures had from 0.83 to 0.98.
TIGHT_SHARE = 0.95
# Outside the allocator. A small device is charged less. stas00/ml-engineering measured 0.55 GiB for
# the CUDA context, and 2.0 after NCCL's first collective. NCCL issue 964 has 688 MB for each
# further communicator.
_CONTEXT, _FIRST_COMMUNICATOR, _COMMUNICATOR = 563 << 20, 1485 << 20, 688_000_000
_AT_START = _CONTEXT + _FIRST_COMMUNICATOR
THREAD_BYTES = 33 << 20  # torch's workspaces for cuBLAS and cuBLASLt on Hopper, for each thread
_LATER = 1 << 30  # connections that NCCL makes on first use, kernels and their workspaces


def usable_of_available(available: int, allowed: float = float("inf")) -> int:
    """The bytes that a plan may fill with tensors.

    `available` is the memory that is free or in the allocator, once the communicators exist.
    `allowed` is the allocator's own limit.
    """
    return int(LIVE_SHARE * min(available - min(_LATER, available // 16), allowed))


def usable_of_total(total: int) -> int:
    """The usable bytes of a device that has no CUDA context or communicator yet."""
    return usable_of_available(total - min(_AT_START, total // 16))


def most_of_usable(usable: int) -> int:
    return int(usable * TIGHT_SHARE / LIVE_SHARE)


def outside_allocator(communicators: int) -> tuple[int, int]:
    """The CUDA context's bytes, and NCCL's."""
    later = _COMMUNICATOR * (communicators - 1)
    return _CONTEXT, _FIRST_COMMUNICATOR + later if communicators else 0
