"""Makes tiny models worth jamming."""

import contextlib
from dataclasses import replace
from unittest import mock

from fsdpc.compiler.schedule import planning
from fsdpc.compiler.schedule.lowering import Price
from fsdpc.passes.planner import jamming


@contextlib.contextmanager
def slow_link(most=planning.MOST_JAMMED, room=0.5):
    """Plans are for a link on which a kilobyte takes a second. Nothing really waits.

    The budget holds the state, a group's activations, and the share `room` of the whole weights.
    With `room=None` it is the test's own.
    """
    measured = planning.StepCompiler._costs

    def slowed(compiler, trace, *args):
        rates = {"gather_seconds_per_byte": 1e-3, "reduce_seconds_per_byte": 1e-3}
        costs = replace(measured(compiler, trace, *args), **rates)
        whole = sum(weight.unsharded_bytes for weight in compiler.model_state.weights)
        state = sum(costs.resident.values()) + costs.optimizer_step + costs.shards
        activations = 6 * max(site.live for site in trace.sites)
        return replace(costs, budget=int(state + activations + whole * room)) if room else costs

    with (
        mock.patch.object(planning.StepCompiler, "_costs", slowed),
        mock.patch.object(planning, "MOST_JAMMED", most),
    ):
        yield


@contextlib.contextmanager
def always_jam():
    """Every loop that may be jammed is, in the largest groups that fit."""
    with (
        mock.patch.object(jamming, "estimate", lambda problem, *_: 1e6 * problem.count),
        mock.patch.object(Price, "may_gain_by_jamming", lambda _, count: count > 1),
        mock.patch.object(Price, "beats", lambda price, *_: price.group > 1),
    ):
        yield
