"""A job that starts again takes its last run's plan, where that still holds."""

import contextlib
import gc
import json
import os
import shutil
import zlib
from unittest import mock

import pytest
import torch.distributed as dist

import fsdpc
from fsdpc.compiler.inspect.explain import latest_plan
from fsdpc.compiler.schedule.lowering import Lowering
from fsdpc.runtime.comm.memory import host_memory
from fsdpc.runtime.execution import restarts
from fsdpc.runtime.profiling import calibrate
from tests.support import models
from tests.support.jamming import always_jam
from tests.support.loops import Loop, deep
from tests.support.oracle import Pair

FIRST_START = 9  # steps


def four(step):
    return 4


def job(folder, steps=FIRST_START, rows=lambda step: 8, width=24, jams=False, **options):
    """For each step, whether the plan is final after it, and the program that it ran."""
    gc.collect()
    planned, within_budget, history = [], Lowering.within_budget, []

    def counted(*args):
        planned.append(len(history))
        return within_budget(*args)

    def loss(model, seed):
        return model(models.rows(seed, 2 * rows(len(history)), 8).view(2, -1, 8)).square().mean()

    folder = folder[dist.get_rank()] if isinstance(folder, list) else folder
    with (
        mock.patch.dict(os.environ, FSDPC_CACHE=str(folder)),
        mock.patch.object(Lowering, "within_budget", counted),
        # A busy machine's link and free memory vary by more than a restart allows for.
        mock.patch.object(calibrate, "_NOISE", 1e9),
        mock.patch.object(host_memory, "available_bytes", lambda: 1 << 32),
        always_jam() if jams else contextlib.nullcontext(),
    ):
        build = deep() if jams else lambda: (models.Net(models.Block, 3, 8, width), loss)
        trainer = Loop(build, **options) if jams else Pair(build, **options)
        pair = trainer.pair if jams else trainer
        for _ in range(steps):
            trainer.train(steps=1)
            plan, count = latest_plan(pair.model_state, "a test")
            history.append((fsdpc.stats(pair.model).plan_is_final, plan.program(count).id))
    finals, programs = zip(*history, strict=True)
    return dict(final_at=finals.index(True) + 1 if any(finals) else None, planned=planned) | dict(
        programs=programs, text=str(fsdpc.explain(pair.model))
    )


def entry(folder):
    [path] = folder.iterdir()
    return path, json.loads(zlib.decompress(path.read_bytes()))


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("platform", ["cpu", "sim"])
@pytest.mark.parametrize("jams", [False, True])
def test_the_second_step_runs_the_final_plan(ranks, tmp_path, platform, jams):
    pool = ranks(2, platform)
    first = pool.run(job, tmp_path, jams=jams)[0]
    assert first["final_at"] > 2 and ("groups of 4" in first["text"]) == jams
    for again in pool.run(job, tmp_path, 5, jams=jams):
        assert again["final_at"] == 2 and set(again["programs"][1:]) == {first["programs"][-1]}
        assert max(again["planned"], default=0) <= 1
        # The simulator counts this test's own tensors, which differ from start to start.
        assert platform == "sim" or jams or not again["planned"]


@pytest.fixture(scope="module")
def warm(ranks, tmp_path_factory):
    ranks(2).run(job, folder := tmp_path_factory.mktemp("cache"))
    return folder


@pytest.fixture
def cache(warm, tmp_path):
    return shutil.copytree(warm, tmp_path / "cache")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "change",
    [dict(width=32), dict(memory_budget="1GiB"), dict(rows=four), dict(recompute=False)],
    ids=lambda change: next(iter(change)),
)
def test_another_job_starts_cold(ranks, cache, change):
    assert ranks(2).run(job, cache, 3, **change)[0]["final_at"] is None


def test_so_do_other_ranks(ranks, cache):
    assert ranks(3).run(job, cache, 3)[0]["final_at"] is None


@pytest.mark.sampled(2)
@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "text", "other JSON", "folder"])
def test_a_damaged_entry_is_ignored(ranks, cache, damage):
    path, _ = entry(cache)
    data = path.read_bytes()
    flipped = data[:99] + bytes([data[99] ^ 1]) + data[100:]
    if damage == "folder":
        path.unlink(), path.mkdir()
    else:
        others = {"text": b"{}", "other JSON": zlib.compress(b"[1, 2]")}
        path.write_bytes(({"empty": b"", "cut": data[:-9], "flipped": flipped} | others)[damage])
    assert ranks(2).run(job, cache)[0]["final_at"] > 2
    assert (ranks(2).run(job, cache, 2)[0]["final_at"] == 2) == (damage != "folder")


@pytest.mark.parametrize("lacking", ["fsdp.reduce_scatter", "func.func"])
def test_a_module_that_does_not_verify_is_planned_again(ranks, cache, lacking):
    path, (name, tables) = entry(cache)
    for plan in tables["plans"].values():
        lines = plan["module"].splitlines()
        plan["module"] = "\n".join(line for line in lines if lacking not in line)
        assert len(plan["module"].splitlines()) < len(lines)
    path.write_bytes(zlib.compress(json.dumps([name, tables]).encode()))
    again = ranks(2).run(job, cache, 3)[0]
    assert again["planned"] and again["final_at"] == 2


@pytest.mark.parametrize("has_it", [0, 1])
def test_ranks_whose_caches_differ_agree(ranks, cache, tmp_path, has_it):
    folders = [cache if rank == has_it else tmp_path / "none" for rank in range(2)]
    first, second = ranks(2).run(job, folders, 3)
    assert first["programs"] == second["programs"]
    assert first["final_at"] == second["final_at"] == (None if has_it else 2)


@pytest.mark.parametrize("setting", ["off", "0", "/dev/null/cache"])
def test_a_cache_that_is_off_or_cannot_be_written(ranks, setting):
    assert ranks(2).run(job, setting)[0]["final_at"] > 2
    assert not os.path.exists(setting)


def ragged(step):
    return (5, 16, 3, 9)[step % 4]


def resumed(step):
    return ragged(step + 2)


def shrunk(folder):
    with mock.patch.object(restarts, "_PATIENCE", 3):
        return job(folder, 6, lambda _: 3)


@pytest.mark.sampled(0.5)
def test_ragged_batches_resume_with_the_plan_for_the_largest_until_they_shrink(ranks, tmp_path):
    first = ranks(2).run(job, tmp_path, 14, ragged)[0]
    again = ranks(2).run(job, tmp_path, 5, resumed)[0]
    assert again["final_at"] == 2 and not again["planned"]
    assert set(again["programs"]) == {first["programs"][-1]}
    assert min(ranks(2).run(shrunk, tmp_path)[0]["planned"]) == 3
