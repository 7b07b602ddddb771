"""How many microbatches make a step. It replaces Megatron Core's `num_microbatches_calculator`."""

from __future__ import annotations

import bisect
import logging
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

__all__ = [
    "ConstantNumMicroBatchesCalculator",
    "NumMicroBatchesCalculator",
    "RampupBatchsizeNumMicroBatchesCalculator",
    "StepBatchsizeNumMicroBatchesCalculator",
    "destroy_num_microbatches_calculator",
    "get_current_global_batch_size",
    "get_current_running_global_batch_size",
    "get_micro_batch_size",
    "get_num_microbatches",
    "init_num_microbatches_calculator",
    "reconfigure_num_microbatches_calculator",
    "unset_num_microbatches_calculator",
    "update_num_microbatches",
]

logger = logging.getLogger(__name__)


class BatchSizeError(ValueError, AssertionError):
    """Megatron asserts, so code written for it catches `AssertionError`."""


class NumMicroBatchesCalculator(ABC):
    """A subclass sets these four attributes, in `__init__` or in `update`."""

    def __init__(self) -> None:
        self.num_micro_batches: Any = None
        self.micro_batch_size: Any = None
        self.current_global_batch_size: Any = None
        self.current_running_global_batch_size: Any = None

    def get(self) -> int:
        """The microbatches that each rank runs in this step."""
        return self.num_micro_batches

    def get_micro_batch_size(self) -> int:
        return self.micro_batch_size

    def get_current_global_batch_size(self) -> int:
        """The samples that the schedule asks for in this step, over all ranks."""
        return self.current_global_batch_size

    def get_current_running_global_batch_size(self) -> int:
        """The samples that this step really takes, after any rounding down."""
        return self.current_running_global_batch_size

    @abstractmethod
    def update(self, consumed_samples: int, consistency_check: bool, verbose: bool = False) -> None:
        """Moves to the batch size that is due after `consumed_samples`."""


class _Calculator(NumMicroBatchesCalculator):
    """Turns whatever batch size a subclass says is due into a count."""

    def __init__(
        self, micro_batch_size: int, data_parallel_size: int, decrease: bool, rank: int
    ) -> None:
        super().__init__()
        self.micro_batch_size = _integer("micro_batch_size", micro_batch_size)
        self.data_parallel_size = _integer("data_parallel_size", data_parallel_size)
        self.micro_batch_times_data_parallel_size = self.micro_batch_size * self.data_parallel_size
        self.decrease_batch_size_if_needed, self.rank = decrease, rank

    @abstractmethod
    def _due(self, consumed_samples: int) -> int: ...

    def update(self, consumed_samples: int, consistency_check: bool, verbose: bool = False) -> None:
        due = self._due(_integer("consumed_samples", consumed_samples, least=0))
        unit = self.micro_batch_times_data_parallel_size
        count, spare = divmod(due, unit)
        uneven = spare and consistency_check and not self.decrease_batch_size_if_needed
        if not count or uneven:
            raise BatchSizeError(
                f"A global batch size of {due} "
                + ("is not divisible by" if count else "gives zero microbatches, being less than")
                + f" micro_batch_size {self.micro_batch_size} x data_parallel_size "
                f"{self.data_parallel_size} = {unit}. Use {_nearest(due, unit, unit)}"
                + (", or set decrease_batch_size_if_needed=True." if count else ".")
            )
        running = due - spare if self.decrease_batch_size_if_needed else due
        if verbose and self.rank == 0 and due != self.current_global_batch_size:
            rounded = f" (rounded down from {due})" if running != due else ""
            logger.info(f"The global batch size is {running}{rounded}, in {count} microbatches")
        self.num_micro_batches = count
        self.current_global_batch_size, self.current_running_global_batch_size = due, running


class ConstantNumMicroBatchesCalculator(_Calculator):
    def __init__(
        self,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
        decrease_batch_size_if_needed: bool,
        rank: int,
    ) -> None:
        super().__init__(micro_batch_size, data_parallel_size, decrease_batch_size_if_needed, rank)
        self.global_batch_size = _integer("global_batch_size", global_batch_size)
        self.update(0, consistency_check=True, verbose=True)

    def _due(self, consumed_samples: int) -> int:
        return self.global_batch_size


class RampupBatchsizeNumMicroBatchesCalculator(_Calculator):
    """Climbs in (global - start) / increment equal steps, spread evenly over `ramup_samples`."""

    def __init__(
        self,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
        decrease_batch_size_if_needed: bool,
        rank: int,
        start_global_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
    ) -> None:
        super().__init__(micro_batch_size, data_parallel_size, decrease_batch_size_if_needed, rank)
        end = self.global_batch_size = _integer("global_batch_size", global_batch_size)
        start = _integer("start_global_batch_size", start_global_batch_size)
        increment = _integer("batch_size_increment", batch_size_increment)
        self.start_global_batch_size, self.batch_size_increment = start, increment
        self.ramup_samples = _integer("ramup_samples", ramup_samples, least=0)
        if start > end:
            raise BatchSizeError(
                f"start_global_batch_size {start} is above global_batch_size {end}. "
                f"Start at {end} or less."
            )
        if (end - start) % increment:
            raise BatchSizeError(
                f"Increments of {increment} from {start} never reach global_batch_size {end}. "
                f"Use a global batch size of {_nearest(end, increment, start)}."
            )
        self.update(0, consistency_check=False, verbose=True)

    def _due(self, consumed_samples: int) -> int:
        if consumed_samples >= self.ramup_samples:
            return self.global_batch_size
        start, increment = self.start_global_batch_size, self.batch_size_increment
        steps = (self.global_batch_size - start) // increment
        return start + consumed_samples * steps // self.ramup_samples * increment


class StepBatchsizeNumMicroBatchesCalculator(_Calculator):
    """Follows a schedule such as "0:768 250B:1536". Its thresholds count tokens if `seq_length`
    is given, and samples if not.
    """

    def __init__(
        self,
        micro_batch_size: int,
        data_parallel_size: int,
        decrease_batch_size_if_needed: bool,
        rank: int,
        schedule: str,
        seq_length: int | None = None,
    ) -> None:
        super().__init__(micro_batch_size, data_parallel_size, decrease_batch_size_if_needed, rank)
        if decrease_batch_size_if_needed:
            raise BatchSizeError(
                "A step schedule cannot use decrease_batch_size_if_needed=True. Give it batch "
                f"sizes that are multiples of {self.micro_batch_times_data_parallel_size}."
            )
        self.seq_length = None if seq_length is None else _integer("seq_length", seq_length)
        self.schedule = _read_schedule(schedule, self.seq_length or 1)
        self.global_batch_size = self.schedule[-1][1]
        self.update(0, consistency_check=False, verbose=True)

    def _due(self, consumed_samples: int) -> int:
        passed = bisect.bisect_right(self.schedule, consumed_samples, key=lambda entry: entry[0])
        return self.schedule[passed - 1][1]


_AMOUNT = r"((?:\d+\.?\d*|\.\d+)(?:E\+?\d{1,2})?)([KMBT]?)"


def _read_schedule(text: str, tokens_per_sample: int) -> list[tuple[int, int]]:
    form = "THRESHOLD:BATCH_SIZE pairs that start at 0, such as '0:768 250B:1536'"
    if not isinstance(text, str):
        raise BatchSizeError(f"The schedule is {text!r}. Give a string of {form}.")
    entries: dict[int, int] = {}
    for entry in text.replace(",", " ").split():
        if not (match := re.fullmatch(f"{_AMOUNT}:{_AMOUNT}", entry.upper())):
            raise BatchSizeError(f"The schedule has the entry {entry!r}. Give {form}.")
        threshold, size = (
            Fraction(match[group]) * 1000 ** " KMBT".index(match[group + 1] or " ")
            for group in (1, 3)
        )
        samples = threshold // tokens_per_sample
        if samples in entries:
            raise BatchSizeError(
                f"The schedule {text!r} has two entries at {samples} samples. Keep one of them."
            )
        entries[samples] = _integer(f"The batch size in {entry!r}", size)
    if 0 not in entries:
        raise BatchSizeError(f"The schedule {text!r} has no entry at 0. Give {form}.")
    return sorted(entries.items())


def _integer(name: str, value: Any, least: int = 1) -> int:
    """Takes the strings of a command line, and floats such as 1e9, when they are whole."""
    try:
        number = Fraction(
            value if isinstance(value, (str, float, Fraction)) else operator.index(value)
        )
    except (TypeError, ValueError, OverflowError, ZeroDivisionError):
        number = None
    if number is None or number.denominator != 1 or number < least:
        raise BatchSizeError(f"{name} is {value}. It must be a whole number, {least} or more.")
    return int(number)


def _nearest(size: int, stride: int, least: int) -> str:
    below = size - (size - least) % stride
    return f"{below} or {below + stride}" if below >= least else str(least)


_current: NumMicroBatchesCalculator | None = None


def _calculator() -> NumMicroBatchesCalculator:
    if _current is None:
        raise BatchSizeError("There is no calculator. Call init_num_microbatches_calculator first.")
    return _current


def init_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[int] | None = None,
    global_batch_size: int | None = None,
    micro_batch_size: int | None = None,
    data_parallel_size: int | None = None,
    decrease_batch_size_if_needed: bool = False,
    step_batch_size_schedule: str | None = None,
    seq_length: int | None = None,
) -> None:
    """Makes the process's calculator. `rampup_batch_size` is [start, increment, samples]."""
    if _current is not None:
        raise BatchSizeError(
            "The num microbatches calculator is already initialized. "
            "Call reconfigure_num_microbatches_calculator to change it."
        )
    reconfigure_num_microbatches_calculator(
        rank,
        rampup_batch_size,
        global_batch_size,
        micro_batch_size,
        data_parallel_size,
        decrease_batch_size_if_needed,
        step_batch_size_schedule,
        seq_length,
    )


def reconfigure_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[int] | None = None,
    global_batch_size: int | None = None,
    micro_batch_size: int | None = None,
    data_parallel_size: int | None = None,
    decrease_batch_size_if_needed: bool = False,
    step_batch_size_schedule: str | None = None,
    seq_length: int | None = None,
) -> None:
    """Replaces the process's calculator. A setting that is refused leaves the old one in place."""
    global _current
    size: Any = global_batch_size
    common: Any = (micro_batch_size, data_parallel_size, decrease_batch_size_if_needed, rank)
    if step_batch_size_schedule is not None:
        if rampup_batch_size is not None:
            raise BatchSizeError(
                f"Both rampup_batch_size={rampup_batch_size!r} and step_batch_size_schedule="
                f"{step_batch_size_schedule!r} were given. Give one of them."
            )
        arguments: Any = (*common, step_batch_size_schedule, seq_length)
        _current = StepBatchsizeNumMicroBatchesCalculator(*arguments)
    elif rampup_batch_size is None:
        _current = ConstantNumMicroBatchesCalculator(size, *common)
    elif isinstance(rampup_batch_size, (str, int)) or len(rampup_batch_size) != 3:
        raise BatchSizeError(
            f"rampup_batch_size is {rampup_batch_size!r}. Give three numbers: "
            "[start batch size, increment, ramp-up samples]."
        )
    else:
        _current = RampupBatchsizeNumMicroBatchesCalculator(size, *common, *rampup_batch_size)


def destroy_num_microbatches_calculator() -> None:
    global _current
    _current = None


unset_num_microbatches_calculator = destroy_num_microbatches_calculator


def update_num_microbatches(
    consumed_samples: int, consistency_check: bool = True, verbose: bool = False
) -> None:
    _calculator().update(consumed_samples, consistency_check, verbose)


def get_num_microbatches() -> int:
    return _calculator().get()


def get_micro_batch_size() -> int:
    return _calculator().get_micro_batch_size()


def get_current_global_batch_size() -> int:
    return _calculator().get_current_global_batch_size()


def get_current_running_global_batch_size() -> int:
    return _calculator().get_current_running_global_batch_size()
