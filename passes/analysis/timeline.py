"""A finished module's forecast: what each stream does when, and what memory is live."""

from dataclasses import dataclass
from typing import NamedTuple

from fsdpc.passes.analysis.clock import Clock, Span
from fsdpc.passes.analysis.interpreter import interpret
from fsdpc.passes.analysis.memory import Memory
from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.op import Op
from fsdpc.passes.ir.step import Step


class Sample(NamedTuple):
    """Live bytes on one rank, from `time` until the next sample."""

    time: float
    parts: dict[str, int]  # by kind of memory

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass
class Timeline:
    """The optimizer's step is the last sample of memory, and its time is not in `seconds`."""

    spans: list[Span]
    memory: list[Sample]
    seconds: float
    wire_bytes: int  # sent by all ranks together

    @property
    def peak(self) -> Sample:
        return max(self.memory, key=lambda sample: sample.total)

    @property
    def peak_bytes(self) -> int:
        return self.peak.total


def simulate(step: Step, microbatches: int) -> Timeline:
    """Needs a module that verifies."""
    least = max(len(step.segments()) - 1, 1)
    if microbatches < least:
        raise ValueError(f"This module runs {least} or more microbatches, not {microbatches}.")
    return observe(step, microbatches, Clock(Costs.of(step)), Memory)


def observe(step: Step, microbatches: int, clock: Clock, counter: type[Memory]) -> Timeline:
    def sample(_: Op, memory: Memory) -> None:
        samples.append(Sample(clock.now, dict(memory.live)))

    memory = counter(step, clock.costs, sample)
    samples = [Sample(0.0, dict(memory.live))]
    # Memory hears of an op before the clock moves, so a sample has the time at which the op starts.
    interpret(step, microbatches, memory, clock)
    return Timeline(clock.spans, samples, clock.now, clock.wire_bytes)
