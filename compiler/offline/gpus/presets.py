"""The GPUs that `--device` names. docs/internals/forecast-model.md says how they were checked.

Sources:
  [1] stas00/ml-engineering, compute/accelerator: the makers' rates, watts and multiprocessors, and
      the best rate that a product sustains
  [2] mag-/gpu_benchmark: that rate on an H100 PCIe, an L40S and an RTX 4090
  [3] NVIDIA/cudnn-frontend, benchmark/: causal attention over 32,768 keys, with heads of 128
  [4] transformers pull 48163, and PyTorch pull 192799: cuDNN against FlashAttention 2
  [5] bus bandwidths in a node: nccl-tests issue 326 (H100), Azure/AI-benchmarking-guide (A100, and
      copies to the host), ml-engineering's network/exposed-communication.md (B200), and AMD's
      "Understanding RCCL Bandwidth and xGMI Performance"
  [6] AutoParallel's NCCL cost model: with 400 Gb/s for each GPU, 0.68 to 0.87 of 384 GB/s
Memory is CUDA's total, from logs. It is about 500 MiB less than nvidia-smi's.
"""

from __future__ import annotations

from dataclasses import replace

from fsdpc.compiler.offline.gpus.device import CUDNN, FLASH2, TRITON, Device
from fsdpc.compiler.offline.gpus.links import MESH, NVLINK, PCIE, Links
from fsdpc.runtime.profiling.peaks import PEAK_TFLOPS

# TFLOP/s, fitted by `python -m benchmarks.published --fit`: a large product among a step's other
# kernels, and the Triton attention of the runs that it fits.
_H100_PRODUCT, _H100_TRITON = 612, 178
_A100_PRODUCT, _A100_TRITON = 237, 101
# Of the best rate of any shape [1]. Other cards get the share of the one that they are most like.
_HOPPER_SHARE, _AMPERE_SHARE = _H100_PRODUCT / 786, _A100_PRODUCT / 271
SUSTAINED = 0.92  # of a short benchmark's rate, once an H100 is at its power limit [1]


def network_of(gigabits: float) -> float:
    """The bus bandwidth among nodes that each have so many Gb/s. [6]"""
    return gigabits / 3200 * 384e9 * (0.68 + 0.87) / 2


def _card(
    name: str,
    mebibytes: int,
    terabytes: float,
    half: float,
    single: float,
    attention: dict[str, tuple[float, float]],
    links: Links,
    multiprocessors: int,
    watts: int,
) -> Device:
    """Rates are in TFLOP/s. torch leaves TF32 off, so float32 has no tensor cores."""
    rates = {"bfloat16": half * 1e12, "float16": half * 1e12, "float32": single * 1e12}
    shares = {kernel: (pair[0] / half, pair[1] / half) for kernel, pair in attention.items()}
    host = 26e9 if links.pcie == 4 else 51e9  # [5]
    memory = mebibytes << 20, terabytes * 1e12
    return Device(name, *memory, rates, shares, links, multiprocessors, watts, host)


def _scaled(like: Device, name: str, mebibytes: int, terabytes: float) -> Device:
    memory = mebibytes << 20
    return replace(like, name=name, memory_bytes=memory, memory_bytes_per_second=terabytes * 1e12)


def _pcie(generation: int) -> Links:
    """Such nodes are assumed to have 100 Gb/s of network."""
    return Links(PCIE, 0, network_of(100), generation)


def _ada(name: str, mebibytes: int, terabytes: float, best: float, *rest: float) -> Device:
    """Attention is assumed to reach the share that it does on an A100, with either kernel. [4]"""
    half, (single, multiprocessors, watts) = best * _AMPERE_SHARE, rest
    flash = (half * 212 / _A100_PRODUCT, half * 172 / _A100_PRODUCT)
    figures = half, single, {FLASH2: flash, CUDNN: flash}, _pcie(4)
    return _card(name, mebibytes, terabytes, *figures, int(multiprocessors), int(watts))


_A100 = _card(
    *("a100", 81_050, 2.039, _A100_PRODUCT, 19.5),
    {FLASH2: (212, 172), CUDNN: (174, 141), TRITON: (_A100_TRITON, _A100_TRITON)},  # [3], [4]
    *(Links(NVLINK, 232e9, network_of(1600), pcie=4), 108, 400),
)
_H100 = _card(
    *("h100", 81_079, 3.35, _H100_PRODUCT, 66.9),
    {
        FLASH2: (346 * SUSTAINED, 317 * SUSTAINED),  # [3]
        CUDNN: (635 * SUSTAINED, 533 * SUSTAINED),
        TRITON: (_H100_TRITON, _H100_TRITON),
    },
    *(Links(NVLINK, 350e9, network_of(3200)), 132, 700),
)
_H100_PCIE = replace(
    _scaled(_H100.at_rate(499.5 / 786), "h100-pcie", 81_008, 2.0),  # [2]
    links=_pcie(5),
    multiprocessors=114,
    watts=350,
)
_B200 = _card(
    *("b200", 182_631, 8.0, 1439 * _HOPPER_SHARE, 80),
    {FLASH2: (404, 331), CUDNN: (1419 * 0.83, 1109 * 0.83)},  # [3], and what it sustains [1]
    *(Links(NVLINK, 546e9, network_of(3200)), 148, 1000),
)
_MI300X = _card(
    *("mi300x", 196_592, 5.3, 616 * _HOPPER_SHARE, 163.4),
    {FLASH2: (346 * SUSTAINED * 616 / 786, 317 * SUSTAINED * 616 / 786)},  # an H100's share
    *(Links(MESH, 336e9, network_of(3200)), 304, 750),
)
PRESETS = {
    each.name: replace(each, peak_flops=PEAK_TFLOPS[each.name] * 1e12)
    for each in (
        _A100,
        _scaled(_A100, "a100-40gb", 40_536, 1.555),
        _H100,
        _H100_PCIE,
        _scaled(_H100, "h200", 143_155, 4.8),
        _B200,
        _ada("l40s", 45_589, 0.864, 252, 91.6, 142, 350),  # [2]
        _ada("rtx4090", 24_166, 1.008, 178.5, 82.6, 128, 450),
        _MI300X,
    )
}
