"""Reads and restores the states of torch's, numpy's and Python's random generators."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from fsdpc.runtime import compat

_MT19937_BYTES = 4 * 625  # its words, and the position among them
_HAS_NORMAL = 3  # the place in numpy's state that says whether a normal number is cached


class Generators:
    def __init__(self, watched: Sequence[Any]) -> None:
        self.watched = watched
        self.numpy_bytes: bytes | None = None
        self.numpy_state: Any = None

    def states(self) -> list[Any]:
        return [self._of_numpy() if g is numpy.random else _random_state(g) for g in self.watched]

    def restore(self, generator: Any, state: Any) -> None:
        _set_random_state(generator, state)
        self.numpy_bytes = None

    def _of_numpy(self) -> Any:
        """numpy copies its state word by word, so its memory is compared first. A draw leaves that
        memory as it is only if it takes a cached normal number.
        """
        bits = numpy.random.mtrand.get_bit_generator()
        is_usual = type(bits) is numpy.random.MT19937
        raw = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if is_usual else None
        if raw is None or raw != self.numpy_bytes or self.numpy_state[_HAS_NORMAL]:
            self.numpy_bytes, self.numpy_state = raw, _random_state(numpy.random)
        return self.numpy_state


def _random_state(generator: Any) -> Any:
    """A value that can be compared, and that `_set_random_state` takes."""
    if isinstance(generator, torch.Generator):
        with compat.no_dispatch_at_all():
            return compat.host_bytes(generator.get_state())
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    kind, words, *rest = generator.get_state()
    return kind, words.tobytes(), *rest


def _set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state((state[0], numpy.frombuffer(state[1], numpy.uint32), *state[2:]))
