"""The settings of torch that all threads share, as attributes that a snapshot can put back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda, cudnn


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_ACCESSORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "torch's flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "torch's cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "torch's plain attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "torch's efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "torch's default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the precision of products": _attribute(cuda.matmul, "fp32_precision"),
    **{f"cudnn.{n}": _attribute(cudnn, n) for n in ("enabled", "benchmark", "deterministic")},
}
NAMES = tuple(_ACCESSORS)


class _Settings:
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in _ACCESSORS:
            raise AttributeError(name)
        value = _ACCESSORS[name][0]()
        return sys.intern(value) if isinstance(value, str) else value  # it is compared by identity

    def __setattr__(self, name: str, value: Any) -> None:
        _ACCESSORS[name][1](value)


SETTINGS = _Settings()
