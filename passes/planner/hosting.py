"""Says how much of the optimizer's state is worth trying on the host.

That state costs one trip to the device and back in each step, whatever the number of microbatches.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.planner.problem import Problem
from fsdpc.passes.planner.tradeoff import leanest_schedule

_IN_FLIGHT = 3  # of the largest site's weights; with less room, collectives cannot overlap


def placements(
    costs: Costs, build: Callable[[Costs], Problem], budget: int
) -> Iterator[tuple[Costs, Problem]]:
    """The state as it is, and then with enough of it on the host to leave some room.

    Only those that fit are given.
    """
    problem = build(costs)
    if (short := leanest_schedule(problem).peak - budget) <= 0:
        yield costs, problem
    if (more := short + _IN_FLIGHT * problem.largest_read) > 0:
        more += costs.staging * (problem.floor + costs.staging > budget)
        if (wanted := min(costs.host_state + more, costs.most_hosted)) > costs.host_state:
            problem = build(costs := replace(costs, host_state=wanted))
            if leanest_schedule(problem).peak <= budget:
                yield costs, problem
