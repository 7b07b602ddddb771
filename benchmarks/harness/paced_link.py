"""Lets one GPU race as a rank of a larger job, whose link has a given rate.

Kernels, streams, memory and the host's time are real. As with NCCL, a gather or a reduce-scatter is
one kernel on a few of the GPU's multiprocessors. It reads and writes as many bytes as a real one,
from this rank's own values, and lasts as long as a ring would take to send them. Collectives take
turns in the order of their launch. They have no latency, and no rank is ever late.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.harness.link import Link

_MULTIPROCESSORS, _WARPS, _BLOCK = 16, 16, 8192
# torch 2.13 renamed these methods.
_GATHERS = ("_allgather_base", "allgather_into_tensor_coalesced")
_GATHERS += ("all_gather_single", "all_gather_single_coalesced")
_REDUCTIONS = ("_reduce_scatter_base", "reduce_scatter_tensor_coalesced")
_REDUCTIONS += ("reduce_scatter_single", "reduce_scatter_single_coalesced")


@triton.jit(do_not_specialize=["microseconds"])
def _collective(
    wholes,
    parts,
    widths,
    microseconds,
    GATHERS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    now = tl.extra.cuda.globaltimer()
    end = now + microseconds.to(tl.int64) * 1000
    for each in tl.static_range(len(parts)):
        for start in range(tl.program_id(0) * BLOCK, widths[each], tl.num_programs(0) * BLOCK):
            at = start + tl.arange(0, BLOCK)
            inside, row = at < widths[each], wholes[each] + at
            values = tl.load(parts[each] + at if GATHERS else row, inside)
            for _ in tl.static_range(RANKS - 1):
                row += widths[each]
                if GATHERS:
                    tl.store(row, values, inside)
                else:
                    values += tl.load(row, inside)
            tl.store(wholes[each] + at if GATHERS else parts[each] + at, values, inside)
    while now < end:
        now = tl.extra.cuda.globaltimer()


class _Done:
    def wait(self) -> bool:
        return True


class PacedLink(Link):
    def __init__(self, name: str, bits_per_second: float | None) -> None:
        super().__init__(name, bits_per_second)
        self._microseconds_per_byte = 8e6 / bits_per_second if bits_per_second else 0.0
        self._free = torch.cuda.Event()
        self._bytes = 0

    def bytes_sent(self) -> int:
        """By all ranks together, so far."""
        return self._bytes

    def install(self) -> None:
        """Replaces the collectives of every process group, for FSDP2 and fsdpc alike."""
        for name in (*_GATHERS, *_REDUCTIONS):
            setattr(dist.ProcessGroup, name, self._method(name in _GATHERS))

    def _method(self, gathers: bool) -> Callable[..., _Done]:
        def run(group: dist.ProcessGroup, outputs: Any, inputs: Any, *_: Any) -> _Done:
            wholes, parts = map(_as_tuple, (outputs, inputs) if gathers else (inputs, outputs))
            ranks, stream = group.size(), torch.cuda.current_stream(parts[0].get_device())
            sent = sum(each.nbytes for each in parts) * (ranks - 1)
            self._bytes += sent * ranks
            widths, time = tuple(map(Tensor.numel, parts)), sent * self._microseconds_per_byte
            self._free.wait(stream)
            _collective[(_MULTIPROCESSORS,)](
                wholes, parts, widths, round(time), gathers, ranks, _BLOCK, num_warps=_WARPS
            )
            self._free.record(stream)
            return _Done()

        return run


def _as_tuple(tensors: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)
