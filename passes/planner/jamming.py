"""Orders the sites of a group of microbatches, and chooses the size of the group.

Note [Jamming]
A group runs layer by layer: each site runs for every member before the next site does. So a layer
is gathered and reduced once for the group. To the planner a group is one microbatch with more
sites, since neighbouring uses of a bucket always share its collective.

The sites around the loss are the exception, and run for one member at a time. Only one member's
logits, or its gradient of the head, are then alive. Where the script would notice interleaved
forwards, all of the forward runs that way, and only the backward goes layer by layer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.planner.hosting import placements
from fsdpc.passes.planner.lean import TIE
from fsdpc.passes.planner.problem import Problem, Site
from fsdpc.passes.planner.tradeoff import estimate

_MORE_TRIPS = (1, 1.5, 2, 3, 4, 6, 8)  # than the largest group would take
_LEAST_GAIN = 1.03


class Turn(NamedTuple):
    """One member's run of one site, with the activations of the whole group."""

    member: int
    site: int
    peak: int
    live: int


def turns(sites: Sequence[Site], size: int, forwards: bool, products: Sequence[int]) -> list[Turn]:
    """`products` has, for each site, the bytes of gradients that a later member adds in place."""
    loss = next(index for index, site in enumerate(sites) if site.is_loss)
    start, end = max(loss - 1, 0) * forwards, min(loss + 2, len(sites))
    order = [(member, index) for index in range(start) for member in range(size)]
    order += [(member, index) for member in range(size) for index in range(start, end)]
    order += [(member, index) for index in range(end, len(sites)) for member in range(size)]
    held, found = [0] * size, []
    for member, index in order:
        site, others = sites[index], sum(held) - held[member]
        peak = site.peak
        if member and products[index]:
            # Its temporaries are taken to be half of what its forward saved.
            least = held[member] + max(held[member] - site.live, 0) // 2
            peak = min(peak, max(peak - products[index], least))
        held[member] = site.live
        found.append(Turn(member, index, others + peak, others + site.live))
    return found


def jammed(problem: Problem, order: Sequence[Turn], trips: int) -> Problem:
    places = {turn[:2]: place for place, turn in enumerate(order)}
    sites = [
        (site := problem.microbatch[index])._replace(
            peak=peak, live=live, backward=places[member, site.backward]
        )
        for member, index, peak, live in order
    ]
    return replace(problem, microbatch=sites, count=trips)


def best_size(
    costs_for: Callable[[int], Costs], build: Callable[[int, Costs], Problem], budget: int
) -> tuple[int, Costs] | None:
    """The fastest group, or None if not even two microbatches fit. Also its costs, which say how
    much of the optimizer's state makes room for it.

    A smaller group sends more, and hides that only if compute is as slow as it was measured. So it
    must be clearly faster.
    """
    found: tuple[float, int, Costs] | None = None
    count, most = costs_for(1).microbatches, costs_for(1).most_jammed
    for size in _sizes(count, most):
        tried: list[tuple[float, Costs]] = []
        for costs, problem in placements(costs_for(size), partial(build, size), budget):
            # A short last group has less compute, and as many collectives.
            absent = problem.clock[-1] * (problem.count * size - count) / size
            cost = estimate(problem, budget, costs.spare) - absent + costs.hosting_seconds
            tried.append((cost * (TIE if tried else 1), costs))
        if tried:
            cost, costs = min(tried, key=lambda each: each[0])
            if found is not None and _LEAST_GAIN * cost > found[0]:
                break
            found = cost, size, costs
    return found and found[1:]


def _sizes(count: int, most: int) -> Iterator[int]:
    fewest = -(-count // most)
    sizes = (-(-count // round(fewest * factor)) for factor in _MORE_TRIPS)
    return (size for size in dict.fromkeys(sizes) if size > 1)
