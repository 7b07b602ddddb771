"""What a plan is expected to cost, and why it treats each bucket as it does."""

import math

from fsdpc.passes.analysis.memory import ACTIVATIONS, BUFFERS, GRADIENTS, OPTIMIZER_STEP, UNCHANGED
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.formulas import show_bytes, show_seconds
from fsdpc.passes.planner.problem import READ, WRITE, Line, Schedule, Site


class MemoryBudgetError(ValueError, RuntimeError):
    """No plan meets the budget. `least` is the smallest one, in bytes, that would do.

    The trainers' searches for a batch size look for a RuntimeError with certain words in it.
    """

    def __init__(
        self,
        budget: int,
        least: int,
        parts: dict[str, int],
        rows: tuple[int, int] = (0, 0),
        host: tuple[int, int] = (0, 0),
    ) -> None:
        """`rows` are about the most that a microbatch could have, and those that it has. `host` has
        the bytes that could go to the host, and those that may.
        """
        largest = sorted(parts.items(), key=lambda part: -part[1])[:4]
        shown = ", ".join(f"{name} {show_bytes(size)}" for name, size in largest if size)
        unit, scale = ("GiB", 2**30) if least >= 2**30 else ("MiB", 2**20)
        advice = "Raise the budget, or use more ranks or a smaller microbatch."
        if rows[0]:
            advice += f" The largest that would fit has about {rows[0]} of these {rows[1]} rows."
        elif rows[1] and not parts.get(OPTIMIZER_STEP):
            advice += " Not even a microbatch of one such row would fit."
        if parts.get(OPTIMIZER_STEP):
            advice += (
                f" The peak is in optimizer.step(), whose temporaries take "
                f"{show_bytes(parts[OPTIMIZER_STEP])}: build the optimizer with fused=True or "
                "foreach=False."
            )
        if host[0] > host[1] > 0:
            advice += (
                f" The host could take {show_bytes(host[0])}, but options['host_budget'] allows "
                f"{show_bytes(host[1])}: raise that too, if the host has the memory."
            )
        elif host[1]:
            advice += (
                f" That is with {show_bytes(host[0])} on the host, of a host_budget of "
                f"{show_bytes(host[1])}. options['offload_policy'] moves the shards there too."
            )
        is_for_batch = rows[0] or any(name.startswith("activations of") for name in parts)
        may_shrink = "A search for the batch size takes this as CUDA out of memory. "
        may_shrink *= bool(is_for_batch)
        super().__init__(
            f"No plan meets memory_budget={budget} ({show_bytes(budget)}). The least that would do "
            f"is {least} bytes, or '{math.ceil(least / scale * 100) / 100}{unit}'. {may_shrink}"
            f"Its largest parts are: {shown}. {advice}"
        )
        self.least = least


def forecast(schedule: Schedule, costs: Costs, budget: int, group: int = 1) -> Forecast:
    problem, seconds, wire = schedule.problem, schedule.seconds_line, schedule.wire_line
    compute = problem.clock[problem.period] / group
    if group > 1:  # the collectives go by the groups, so the lines hold for as many groups
        seconds = Line((seconds.each - group * compute) * problem.count, compute)
        wire = Line(schedule.wire, 0)
    return Forecast(
        budget,
        schedule.peak,
        max((site.peak for site in problem.sites), default=0),
        "{!r} + {!r}*M".format(*seconds),
        f"{compute!r}*M",
        "{:.0f} + {:.0f}*M".format(*wire),
        parts_of_peak(schedule, costs),
    )


def parts_of_peak(schedule: Schedule, costs: Costs) -> dict[str, int]:
    problem, parts = schedule.problem, costs.resident
    if problem.unchanged:
        parts[UNCHANGED] = problem.unchanged
    if problem.floor > max(schedule.memory):
        parts[GRADIENTS] += sum(bucket.shard_gradient for bucket in problem.buckets)
        parts[OPTIMIZER_STEP] = costs.stepping
    else:
        slot = schedule.memory.index(schedule.peak)
        parts |= {name: sum(each[: slot + 1]) for name, each in schedule.changes().items()}
        parts[GRADIENTS] += costs.gradients
        parts[BUFFERS] += problem.buffers
    parts[ACTIVATIONS] = schedule.peak - sum(parts.values())
    return parts


def decisions(schedule: Schedule, budget: int) -> list[tuple[str, str]]:
    """Each bucket's decision and its reason."""
    problem = schedule.problem
    choices: dict[int, list[tuple[str, bool, bool]]] = {}
    for join in problem.joins:
        across = join.pairs[0][0] // problem.period != join.pairs[0][1] // problem.period
        choices.setdefault(join.bucket, []).append((join.kind, across, join in schedule.joins))
    words = {
        (READ, False): ("gather again", "keep for backward"),
        (READ, True): ("gather each microbatch", "keep across microbatches"),
        (WRITE, False): ("reduce after each use", "reduce after its last use"),
        (WRITE, True): ("reduce each microbatch", "reduce once per step"),
    }
    result = []
    for index, bucket in enumerate(problem.buckets):
        mine = choices.get(index, [])
        said = list(dict.fromkeys(words[kind, across][taken] for kind, across, taken in mine))
        reads = [site for site in problem.uses.get((READ, index), []) if site < problem.period]
        reasons = []
        if bucket.is_resident:
            said.insert(0, "keep across steps")
            reasons.append("it does not change")
        elif bucket.keep is not None:
            said.insert(0, words[READ, False][bucket.keep])
            reasons.append("set by hand")
        elif not any(kind == READ and not across for kind, across, _ in mine):
            said.insert(0, "gather once")
            trained = any(site.is_loss for site in problem.microbatch[:-1])
            unread = trained and reads and problem.losses_after[reads[-1]] < problem.period
            reasons.append("backward never reads it" if unread else "its uses are adjacent")
        saved = sum(
            bucket.gather_seconds if k == READ else bucket.reduce_seconds for k, _, t in mine if t
        )
        if saved:
            reasons.append(f"saves {saved * 1e3:.3g} ms of link time")
        spare = budget - schedule.peak
        for kind in dict.fromkeys(kind for kind, _, taken in mine if not taken):
            size = bucket.size.unsharded if kind == READ else bucket.size.accumulated
            reasons.append(
                f"needs {show_bytes(size)} more, with {show_bytes(spare)} spare"
                if spare < size
                else f"{'gathering' if kind == READ else 'reducing'} again costs under 1%"
            )
        result.append((", ".join(said), "; ".join(dict.fromkeys(reasons))))
    return result


def reason_for(level: int, site: Site) -> str:
    """Why a layer that could be recomputed has this level."""
    if not level:
        most = max(each.frees - each.reloads for each in site.levels)
        return f"they fit; recomputing would free {show_bytes(most)}"
    frees, seconds, _ = site.levels[level]
    return f"frees {show_bytes(frees)} for {show_seconds(seconds)} of compute"
