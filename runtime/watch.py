"""Tells cheaply whether any module in the process may have gained or lost a parameter."""

from __future__ import annotations

import functools
from typing import Any

from torch.nn.modules import module

_count = 0


def _note(*_: Any) -> None:
    global _count
    _count += 1


@functools.cache
def _install() -> None:
    module.register_module_parameter_registration_hook(_note)
    module.register_module_module_registration_hook(_note)


def registrations() -> int:
    _install()
    return _count
