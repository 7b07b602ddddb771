"""Each allocation of a step fails in turn on one rank. Every rank raises, and training goes on.

One in `STRIDE` is tried, or all with FSDPC_SWEEPS=all.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdpc
from fsdpc import CPUOffloadPolicy, MixedPrecisionPolicy
from fsdpc.runtime.comm.errors import PeerFailed
from tests.api.test_accumulation import accumulate, loss_of
from tests.parity.test_sim_parity import make_pair, size_for, tolerance
from tests.runtime.test_runtime import patched
from tests.support import models, sim, sweeps
from tests.support.sim import WARM_UP, gpu

pytestmark = sim.only

STRIDE = 5

# Under "auto" the first failure would change the plan.
CASES = {
    "plain": {"memory_budget": "min"},
    "prefetching": {"memory_budget": "1GiB"},
    "hsdp, offload and bf16": {
        "hybrid": True,
        "memory_budget": "1GiB",
        "offload_policy": CPUOffloadPolicy(),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
    },
}


def tiny():
    return models.Net(lambda width, _: nn.Linear(width, width, False), 2), models.square_loss


class Plain:
    def __init__(self, pair):
        self.pair, self.inputs = pair, models.rows(0)
        dtype = pair.model_state.weights[0].compute_dtype
        self.gradient = torch.ones(len(self.inputs), 5, dtype=dtype)

    def attempt(self):
        """With no loss, which would allocate outside fsdpc."""
        self.pair.model(self.inputs).backward(self.gradient)

    def train(self):
        self.pair.backward()
        self.pair.step()


class Microbatches:
    def __init__(self, pair):
        self.pair, self.inputs = pair, [models.rows(0), models.rows(1)]
        self.step = fsdpc.forward_backward(pair.model, loss_of)

    def attempt(self):
        self.step(iter(self.inputs))

    def train(self):
        accumulate(self.pair, self.step, (2,) * self.pair.size)


def fails_everywhere(loop, n):
    """Fails rank 1's allocation `n`. False if the step has fewer."""
    failures, raised = gpu.memory.failures, (None, "")
    if dist.get_rank() == 1:
        gpu.memory.fail_allocation(n)
    try:
        with patched(sim.kernels.collectives, "patience", 30):
            loop.attempt()
    except (torch.OutOfMemoryError, PeerFailed) as error:
        raised = (type(error), str(error))
    gpu.memory.stop_failing()
    loop.pair.optimizer.zero_grad()
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (gpu.memory.failures > failures, *raised))
    injected, expected = ranks[1][0], [None] * len(ranks)
    if injected:
        expected = [torch.OutOfMemoryError if r == 1 else PeerFailed for r in range(len(ranks))]
    assert [error for _, error, _ in ranks] == expected, f"allocation {n}: {ranks}"
    for weight in loop.pair.model_state.weights:
        own = weight.gradient
        assert own.local is own.partial is own.reduced is None, f"allocation {n}"
    return injected


def sweep_a_planned_step(kind, case):
    loop = kind(make_pair(tiny, **CASES[case]))
    for _ in range(WARM_UP):
        loop.train()
    for tried, n in enumerate(sweeps.points(STRIDE, f"planned {kind.__name__} {case}")):
        if not fails_everywhere(loop, n):
            break
        # A plain step goes ahead of its peers only after one that succeeded.
        if kind is Plain or tried % 10 == 0:
            loop.train()
    loop.train()
    loop.pair.check(**tolerance(CASES[case]))
    return tried


def sweep_the_first_step(kind, case):
    """A step that fails teaches no plan, so the next is a first step again."""
    loop = kind(make_pair(tiny, **CASES[case]))
    state, tried = loop.pair.model_state, 0
    # The link is measured only once, so the count starts again after that.
    for n in sweeps.points(STRIDE, f"link {kind.__name__} {case}"):
        assert fails_everywhere(loop, n)
        if state.measurements.links is not None:
            break
    for n in sweeps.points(STRIDE, f"first {kind.__name__} {case}"):
        if not fails_everywhere(loop, n):
            break
        assert all(cache.trace is None for cache in state.scheduler.plan_caches.values())
        tried += 1
    for _ in range(2):
        loop.train()
    loop.pair.check(**tolerance(CASES[case]))
    return tried


def fail_at_the_start(kind):
    loop = kind(make_pair(tiny, **CASES["plain"]))
    for _ in range(WARM_UP):
        loop.train()
    assert fails_everywhere(loop, 0)
    loop.train()
    loop.pair.check()


@pytest.mark.parametrize("kind", [Plain, Microbatches])
def test_the_first_allocation_comes_after_the_ranks_have_met(ranks, kind):
    ranks(2, "sim").run(fail_at_the_start, kind)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("sweep", [sweep_a_planned_step, sweep_the_first_step])
@pytest.mark.parametrize(
    ("kind", "case"),
    [(Plain, case) for case in CASES] + [(Microbatches, "plain")],
    ids=[*CASES, "microbatches"],
)
def test_every_allocation_may_fail(ranks, kind, case, sweep):
    counts = ranks(size_for(CASES[case]), "sim").run(sweep, kind, case)
    assert counts[0] >= (16 if sweeps.EVERY_POINT else 16 // STRIDE)
