"""The cap on an automatic budget. tests/cuda/test_memory.py has it under the real allocator."""

from fsdpc.runtime.params.optimizer_steps import OptimizerSteps
from fsdpc.runtime.profiling.shortages import MemoryCap, Shortage


def steps_until_lifted(cap):
    for count in range(1, 100):
        cap.steps.note([])
        if cap.may_lift():
            return count


def test_a_shortage_under_the_leanest_plan_still_counts():
    cap = MemoryCap(OptimizerSteps())
    assert cap.lower(1000, Shortage.RETRIED)
    cap.steps.note([])
    assert not cap.lower(None, Shortage.RETRIED)
    assert steps_until_lifted(cap) == 8
    assert not cap.lower(None, Shortage.FAILED)
    assert steps_until_lifted(cap) is None and cap.bytes == 1000
