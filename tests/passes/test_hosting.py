"""The planner's use of the host, through the whole pipeline."""

import random

import pytest

from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.dialect import ForwardOp, ReloadOp
from fsdpc.passes.pipeline import run_passes
from fsdpc.passes.planner.forecast import MemoryBudgetError
from tests.support import ir

LAYERS = 12
STATE = dict(optimizer=2400, movable=2400, staging=200, copy_seconds_per_byte=1e-4)


def plan(**costs):
    step = ir.with_levels(ir.chain(LAYERS, **STATE | costs), (10, 20, 30))
    for forward in step.find(ForwardOp):
        forward.set(input_bytes=70)
    return run_passes(step)


def least(**costs):
    with pytest.raises(MemoryBudgetError) as info:
        plan(budget=1, **costs)
    return info.value.least


def hosted(step):
    return Costs.of(step).host_bytes(step)


def test_a_job_that_fits_with_room_leaves_the_host_alone():
    assert hosted(plan(host_budget=10**6)) == 0


def test_only_what_does_not_fit_goes_to_the_host():
    alone, together = least(), least(host_budget=10**6)
    assert together < alone - 2400
    sizes = [hosted(plan(budget=b, host_budget=10**6)) for b in range(together, alone, 500)]
    assert sizes == sorted(sizes, reverse=True) and 0 < sizes[-1] < 2400 < sizes[0]


@pytest.mark.parametrize("seed", range(20))
def test_both_budgets_hold_by_the_interpreter(seed):
    chance = random.Random(seed)
    costs = dict(host_budget=chance.randint(1, 4000), microbatches=chance.choice([1, 4]))
    costs |= dict(most_jammed=chance.choice([1, 4]), gather_seconds_per_byte=0.03)
    budget = least(**costs) + chance.choice([0, 100, 1000])
    step = plan(budget=budget, **costs)
    assert hosted(step) <= costs["host_budget"]
    assert simulate(step, costs["microbatches"]).peak_bytes <= Forecast.of(step).peak <= budget
    assert len(step.find(ReloadOp)) == sum(op.offload for op in step.find(ForwardOp))
