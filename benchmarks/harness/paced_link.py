"""Lets one GPU race as a rank of a larger job, whose link has a given rate.

Kernels, streams, memory and the host's time are real. A gather or a reduce-scatter copies this
rank's own values, and then holds its stream for as long as a ring would take to send the bytes.
Collectives take turns on the link in the order of their launch. They have no latency, no rank is
ever late, and they take fewer of the GPU's cores than NCCL does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.harness import link

Move = Callable[[Tensor, Tensor, int], int]


@triton.jit(do_not_specialize=["microseconds"])
def _hold(microseconds):  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    now = tl.extra.cuda.globaltimer()
    end = now + microseconds.to(tl.int64) * 1000
    while now < end:
        now = tl.extra.cuda.globaltimer()


def _gather(whole: Tensor, part: Tensor, ranks: int) -> int:
    is_in_place = whole.data_ptr() == part.data_ptr()
    # A GPU would multiply the zeros of an untouched buffer faster than real weights.
    whole.view(ranks, -1)[int(is_in_place) :].copy_(part.view(-1))
    return whole.nbytes


def _scatter(part: Tensor, whole: Tensor, ranks: int) -> int:
    part.view(-1).copy_(whole.view(ranks, -1)[0])
    return whole.nbytes


# torch 2.13 renamed these methods.
_MOVES: dict[str, Move] = {
    **dict.fromkeys(("_allgather_base", "allgather_into_tensor_coalesced"), _gather),
    **dict.fromkeys(("all_gather_single", "all_gather_single_coalesced"), _gather),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"), _scatter),
    **dict.fromkeys(("reduce_scatter_single", "reduce_scatter_single_coalesced"), _scatter),
}


class _Done:
    def wait(self) -> bool:
        return True


class PacedLink:
    def __init__(self, bits_per_second: float | None) -> None:
        self._rate = bits_per_second
        self._free = torch.cuda.Event()
        self._bytes = 0

    def bytes_sent(self) -> int:
        """By all ranks together, so far."""
        return self._bytes

    def install(self) -> None:
        """Replaces the collectives of every process group, for FSDP2 and fsdpc alike."""
        for name, move in _MOVES.items():
            setattr(dist.ProcessGroup, name, self._collective(move))
        link.bytes_sent = self.bytes_sent

    def _collective(self, move: Move) -> Callable[..., _Done]:
        def run(group: dist.ProcessGroup, outputs: Any, inputs: Any, *_: Any) -> _Done:
            ranks = group.size()
            pairs = zip(_listed(outputs), _listed(inputs), strict=True)
            self._free.wait()
            sent = sum(move(*pair, ranks) for pair in pairs) * (ranks - 1)
            self._bytes += sent
            if self._rate:
                _hold[(1,)](round(8e6 * sent / ranks / self._rate), num_warps=1)
            self._free.record()
            return _Done()

        return run


def _listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors
