"""The makers' peak rates, which model FLOPs utilisation is a share of."""

from __future__ import annotations

import re

# TFLOP/s of dense 16-bit products. The RTX 4090's is with float32 sums.
PEAK_TFLOPS = {"a100": 312, "a100-40gb": 312, "h100": 989, "h100-pcie": 756, "h200": 989}
PEAK_TFLOPS |= {"b200": 2250, "l40s": 362, "rtx4090": 165, "mi300x": 1307}


def known_card(device_name: str) -> str | None:
    """The longest key of `PEAK_TFLOPS` that is part of a name such as "NVIDIA H100 PCIe"."""
    # A digit after the key makes another card's name, as in "RTX A1000".
    patterns = {key: r"\W*".join(key.replace("-", "")) + r"(?!\d)" for key in PEAK_TFLOPS}
    found = (key for key, each in patterns.items() if re.search(each, device_name.lower()))
    return max(found, key=len, default=None)


def peak_flops_of(device_name: str) -> float | None:
    return PEAK_TFLOPS[card] * 1e12 if (card := known_card(device_name)) else None
