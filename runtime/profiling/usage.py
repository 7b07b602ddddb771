"""Measures every training step as it runs, for `fsdpc.stats`.

Note [Usage]
A step lasts from one optimizer step to the next. Each rank tallies it alone, and the tallies merge
in the next closing agreement, which the ranks have anyway. A GPU's times are read once it has
passed their marks, so the host never waits for them.

The rank that holds up the others is the one that waits least. So each rank adds up its waits: those
of its host in agreements, and those of its compute stream for collectives.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.channel import each_field, each_key
from fsdpc.runtime.comm.communicator import Peers
from fsdpc.runtime.compat.nested import tensors_in

WINDOW = 10  # steps
_GPU_STRIDE = 8  # a GPU takes two events to time a wait, so only one step in so many does that
_MOST_STALLS = 1 << 14


class Tally(NamedTuple):
    """One step on one rank, or merged over several. Times are in microseconds."""

    ranks: int
    tokens: int
    pairs: int  # of tokens in one row, which attention's work is proportional to
    least_wait: Any  # and the rank that had it
    waits: int
    exposed: int
    peak: int


merge_tallies = each_key(each_field(*[operator.add] * 3, min, operator.add, min, max))


@dataclass
class MeasuredStep:
    start: Any
    stalls: deque[tuple[Any, Any]] | None  # marks around the compute stream's waits
    plan: object  # what must stay the same in a steady step, or None while the plan may change
    waited: float  # the host's total when the step began
    calls: int = 0
    tokens: int = 0
    pairs: int = 0
    end: Any = None
    seconds: float | None = None
    tally: Tally | None = None


class _Packing:
    """Finds how long the sequences are that a row packs, from their positions."""

    def __init__(self, peers: Peers) -> None:
        self.peers, self.latest = peers, math.inf
        self.pending: tuple[Tensor, Any] | None = None  # a mean on its way to the host

    def length(self, positions: Tensor) -> float:
        """That of a token's sequence, on average. On a GPU it is an earlier batch's."""
        self._read()
        if self.pending is None:
            with compat.no_dispatch_modes():
                mean = self.peers.platform.empty_on_host((), torch.float32, pinned=True)
                mean.copy_(positions.mean(dtype=torch.float32), non_blocking=True)
            self.pending = mean, self.peers.streams.mark()
            self._read()
        return self.latest

    def _read(self) -> None:
        if self.pending is not None:
            mean, mark = self.pending
            if self.peers.streams.seconds_if_passed(mark, mark) is not None:
                self.latest, self.pending = 2 * mean.item() + 1, None


class Usage:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.running: MeasuredStep | None = None
        self.steps: deque[MeasuredStep] = deque(maxlen=2 * WINDOW)  # a GPU may be some behind
        self.count = 0
        self.exposed = 0.0  # seconds, in the latest step that timed its stalls
        self.packing = _Packing(peers)

    def count_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Adds the tokens of a training forward."""
        if self.peers.streams.is_modelled:
            return
        step = self.running or self._begin(self.peers.streams.mark(), None)
        rows, length = _rows_and_length(kwargs.get("input_ids"), (args, kwargs))
        step.calls += 1
        step.tokens += rows * length
        is_packed = kwargs.get("attention_mask") is None and length > 1
        if is_packed and isinstance(positions := kwargs.get("position_ids"), Tensor):
            step.pairs += round(rows * length * min(self.packing.length(positions), length))
        else:
            step.pairs += rows * length * length

    def end_step(self, is_final: bool) -> Tally | None:
        """Returns this rank's tally, which is then to be merged and given to `take`."""
        if (step := self.running) is None or not step.calls:  # as for a second optimizer
            return None
        step.end, plan = self.peers.streams.mark(), (compat.frames_traced(),) if is_final else None
        step.plan = step.plan if step.plan == plan else None
        self.steps.append(step)
        self.count += 1
        self._begin(step.end, plan)
        self.read_times()
        channel, exposed = self.peers.channel, round(self.exposed * 1e6)
        waits = max(round((channel.waited - step.waited) * 1e6), 0) + exposed
        peak = self.peers.platform.peak_bytes()
        return Tally(1, step.tokens, step.pairs, [waits, channel.rank], waits, exposed, peak)

    def take(self, merged: Tally) -> None:
        if self.steps and merged.ranks == len(self.peers.ranks):
            self.steps[-1].tally = merged

    def _begin(self, start: Any, plan: object) -> MeasuredStep:
        streams = self.peers.streams
        self.running = step = MeasuredStep(start, None, plan, self.peers.channel.waited)
        streams.stalls.pop(id(self), None)
        if not streams.runs_behind or plan is None or self.count % _GPU_STRIDE == 0:
            step.stalls = streams.stalls[id(self)] = deque(maxlen=_MOST_STALLS)
        return step

    def read_times(self) -> None:
        """Reads those of the steps that the device has finished."""
        between = self.peers.streams.seconds_if_passed
        for step in (each for each in self.steps if each.seconds is None):
            if (seconds := between(step.start, step.end)) is None:
                return
            if step.stalls is not None:
                self.exposed = sum(between(*each) or 0.0 for each in step.stalls)
            step.seconds, step.stalls = seconds, None

    def window(self) -> list[MeasuredStep]:
        """The latest steady steps that all ranks have tallied, or else only the latest step."""
        self.read_times()
        found: list[MeasuredStep] = []
        for step in (each for each in reversed(self.steps) if each.tally and each.seconds):
            if len(found) == WINDOW or (
                found and (step.plan is None or step.plan != found[0].plan)
            ):
                break
            found.append(step)
        return found


def _rows_and_length(ids: Any, inputs: Any) -> tuple[int, int]:
    """Ids have a token for each element, and features one for each vector. An image is one."""
    first = ids if isinstance(ids, Tensor) else next(iter(tensors_in(inputs)), None)
    if first is None or first.is_nested or not first.dim():
        return 0, 0
    has_tokens = first.dim() == (3 if first.is_floating_point() else 2)
    return first.shape[0], first.shape[1] if has_tokens else 1
