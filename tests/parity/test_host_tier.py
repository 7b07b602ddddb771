"""Layer inputs and optimizer state on the host. The simulator checks the order of the streams."""

import contextlib
import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fsdpc
from fsdpc.compiler.options import Options
from fsdpc.compiler.schedule import spill
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.runtime.calls import parked
from fsdpc.runtime.model.measurements import Measurements
from fsdpc.runtime.model.optimizers.hosting import is_hosted
from tests.parity.test_tiles import always_tile
from tests.support import models, parallel, sim
from tests.support.jamming import always_jam
from tests.support.loops import Loop
from tests.support.oracle import Pair, shard, whole
from tests.support.ranks import Ranks

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-3)


@pytest.fixture(scope="module")
def pool():
    """Fresh processes, so that no model of an earlier test counts against a budget."""
    yield (own := Ranks(2, freeze=False, platform="sim"))
    own.stop()


def long_loss(model, seed):
    return model(models.rows(seed, 512, 64)).square().mean() / 10


def long(block=models.Block):
    """Most of its memory is layer inputs."""
    return models.Net(block, 16, 64, 96), long_loss


def large():
    """Most of its memory is optimizer state."""
    return models.Net(models.Block, 12, 64, 512), lambda m, s: m(models.rows(s, 4, 64)).mean()


def least(build, optimizer=ADAMW, **options):
    gc.collect()
    with pytest.raises(MemoryBudgetError) as info:
        Pair(build, optimizer, memory_budget=1, **options).backward()
    return info.value.least


def without_the_oracle(function):
    """The simulator counts the oracle's memory as the script's own."""

    @functools.wraps(function)
    def run(*args):
        def baseline(*given):
            return measure(*given)._replace(other=0)

        measure = Measurements.baseline
        with mock.patch.object(Measurements, "baseline", baseline):
            return function(*args)

    return run


def within(build, share, optimizer=ADAMW, steps=4):
    """Trains in a budget that is so far from the least with the host to the least without."""
    low, high = least(build, optimizer), least(build, optimizer, host_budget=0)
    assert low < 0.9 * high
    gc.collect()
    return Pair(build, optimizer, memory_budget=int(low + share * (high - low))).train(steps=steps)


def hosted(optimizer):
    return sum(is_hosted(each) for state in optimizer.state.values() for each in state.values())


@without_the_oracle
def park_inputs(share):
    pair = within(long, share, steps=sim.WARM_UP)
    with sim.steady_step():
        pair.loss(pair.model, 0).backward()
    return str(fsdpc.explain(pair.model))


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("share", [0.1, 0.7])
def test_inputs_wait_on_the_host(pool, share):
    assert "KiB on the host" in pool.run(park_inputs, share)[0]


def peak_within(build):
    """With no oracle, whose memory the simulator would count."""

    def train(**options):
        gc.collect()
        model, loss = build()
        optimizer = ADAMW((model := shard(model, **options)).parameters())
        sim.cuda.reset_peak_memory_stats()
        for seed in range(4):
            loss(model, seed).backward()
            optimizer.step()
            optimizer.zero_grad()
        return sim.cuda.max_memory_allocated(), fsdpc.explain(model)

    leasts = []
    for host_budget in ("auto", 0):
        with pytest.raises(MemoryBudgetError) as info:
            train(memory_budget=1, host_budget=host_budget)
        leasts.append(info.value.least)
        del info
    peak, plan = train(memory_budget=(budget := (2 * leasts[0] + leasts[1]) // 3))
    assert peak <= budget < leasts[1] and plan.host_bytes, (peak, budget, leasts, plan)
    assert plan.peak_bytes == pytest.approx(peak, rel=0.15)
    assert not train(memory_budget=8 * leasts[1])[1].host_bytes


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("build", [long, large])
def test_the_budget_holds_from_the_first_step_and_a_roomy_one_needs_no_host(pool, build):
    pool.run(peak_within, build)


OPTIMIZERS = {
    "adamw": ADAMW,
    "fused": functools.partial(ADAMW, fused=True),
    "amsgrad": functools.partial(ADAMW, amsgrad=True, foreach=True),
    "sgd": functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
}


@without_the_oracle
def host_state(name):
    pair = within(large, 0.5, OPTIMIZERS[name])
    assert hosted(pair.optimizer) and "of optimizer state" in str(fsdpc.explain(pair.model))
    found = pair.optimizer.state_dict()["state"]
    for index, state in pair.oracle_optimizer.state_dict()["state"].items():
        for key in sorted(state.keys() - {"step"}):
            torch.testing.assert_close(whole(found[index][key]), state[key], atol=1e-5, rtol=1e-3)


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_some_state_lives_on_the_host(pool, name):
    pool.run(host_state, name)


@without_the_oracle
def resume(folder):
    pair = within(large, 0.3)
    budget, count = pair.model_state.compiler.options.memory_budget, hosted(pair.optimizer)
    pair.optimizer.register_load_state_dict_post_hook(lambda _: None)
    pair.optimizer.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
    assert hosted(pair.optimizer) == count
    pair.train(steps=1)
    dcp.save(
        dict(zip("mo", get_state_dict(pair.model, pair.optimizer), strict=True)),
        checkpoint_id=folder,
    )
    pair.model = pair.optimizer = None
    gc.collect()
    pair.model = shard(large()[0], memory_budget=budget)
    pair.optimizer = ADAMW(pair.model.parameters())
    saved = dict(zip("mo", get_state_dict(pair.model, pair.optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        pair.model, pair.optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"]
    )
    assert hosted(pair.optimizer)
    del saved
    pair.train()


@pytest.mark.sampled(0.5)
def test_a_checkpoint_resumes_onto_the_host(pool, tmp_path):
    pool.run(resume, tmp_path)


def offload_all(step):
    for op in step.ops():
        if op.name == "fsdp.forward" and "input_bytes" in op.attrs:
            op.set(offload=True)


@contextlib.contextmanager
def always_park():
    with mock.patch.object(parked, "LEAST_BYTES", 0):
        yield dict(passes=[("plan", offload_all)])


def combine(kind):
    def build():
        model, loss = models.llama(3)
        for name, param in model.named_parameters() if kind == "frozen" else ():
            param.requires_grad_("q_proj" in name)
        return model, loss

    tiles = always_tile() if kind == "tiles" else contextlib.nullcontext()
    with always_park() as options, tiles, always_jam():
        loop = Loop(build, **options).train()
    assert "B on the host" in loop.text and "groups of 4" in loop.text, loop.text
    assert ("in tiles" in loop.text) == (kind == "tiles") and not loop.seen.requests


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("kind", ["plain", "frozen", "tiles"])
def test_with_jamming(ranks, kind):
    ranks(2, "sim").run(combine, kind)


def split():
    mesh = parallel.mesh_of(dp=2, tp=2)
    torch.manual_seed(0)

    def compile(model):
        parallel.split_mlps(model, mesh["tp"])
        return shard(model, mesh=mesh["dp"], **options)

    with always_park() as options:
        own = mesh.get_local_rank("dp")
        model = parallel.train_beside_oracle(parallel.Stack(), compile, parallel.stack_loss, own, 2)
    assert fsdpc.explain(model).host_bytes


def test_with_tensor_parallelism(ranks):
    ranks(4, "sim").run(split)


class Keeps(models.Net):
    def forward(self, x):
        kept = [x := block(x) for block in self.blocks]
        self.kept = kept
        return self.head(x)


def penalty(model, seed):
    x = models.rows(seed).requires_grad_()
    (slope,) = torch.autograd.grad((output := model(x)).sum(), x, create_graph=True)
    return output.square().mean() + slope.square().mean()


def stay(kind):
    def build():
        return (Keeps(), models.square_loss) if kind == "kept" else (models.Net(), penalty)

    with always_park() as options:
        pair = Pair(build, **options).train(planned=False)
    return fsdpc.explain(pair.model).host_bytes


def test_an_input_that_the_script_keeps_is_not_offloaded(ranks):
    assert ranks(2, "sim").run(stay, "kept") == [0, 0]


def test_a_gradient_penalty_reads_a_parked_input(ranks):
    ranks(2, "sim").run(stay, "penalty")


def too_small_a_host():
    with pytest.raises(MemoryBudgetError, match=r"host could take .* allows 1.0 KiB"):
        Pair(large, ADAMW, memory_budget=1, host_budget="1K").backward()


def test_a_job_that_fits_nowhere_gets_both_figures(pool):
    pool.run(too_small_a_host)


@pytest.mark.parametrize(
    ("given", "size"), [(0, 0), ("0", 0), (" 0 GB", 0), ("Auto", None), ("2G", 2 << 30)]
)
def test_the_option(given, size):
    assert Options.parse({"host_budget": given}).host_budget == size


@pytest.mark.parametrize("given", [-1, "50%", "min", True, "lots"])
def test_a_bad_option(given):
    with pytest.raises(ValueError, match="host_budget.*100GiB"):
        Options.parse({"host_budget": given})


@without_the_oracle
def spill_shards():
    """Shards and gradients take 3.0 MiB, and a layer's weights 0.25."""
    gc.collect()
    pair = Pair(large, ADAMW, memory_budget="3.5MiB")
    spilled = [each.name for each in pair.model_state.params.groups if each.is_spilled]
    assert spilled == [f"blocks.{number}" for number in range(5, 12)]
    return spilled


def train_spilled():
    with mock.patch.multiple(spill, _TOO_MUCH=0, _STAYS=2 / 1024):
        pair = Pair(large, ADAMW, memory_budget="1GiB").train(steps=4)
    assert "shards on the host     blocks.7 to blocks.11" in str(fsdpc.explain(pair.model))


@pytest.mark.sampled(0.5)
def test_shards_that_do_not_fit_go_to_the_host(pool):
    pool.run(spill_shards)
    pool.run(train_spilled)
