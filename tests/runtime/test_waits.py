"""A rank that waits long says what for and who is missing, once, and goes on waiting."""

import contextlib
import logging
import re
import time
from collections import deque

import pytest
import torch
import torch.distributed as dist

from fsdpc.runtime.comm import waits
from tests.runtime.test_out_of_step import pair_of
from tests.support import models
from tests.support.ranks import DEVICE

PATIENCE = 0.6


@contextlib.contextmanager
def warnings_heard():
    heard, handler, usual = [], logging.Handler(), waits.PATIENCE_SECONDS
    handler.emit = lambda record: heard.append(record.getMessage())
    waits.PATIENCE_SECONDS = PATIENCE
    time.sleep(1)  # for the watcher to wake at its usual pace
    dist.barrier()
    waits.logger.addHandler(handler)
    try:
        yield heard
    finally:
        waits.logger.removeHandler(handler)
        waits.PATIENCE_SECONDS = usual


def come_late(where, api):
    pair = pair_of(api, 9 if where == "steady step" else 2)

    def delay(*_):
        time.sleep(4 * PATIENCE * (pair.rank == 1))

    with warnings_heard() as heard:
        if where == "evaluation":
            delay()
            with torch.no_grad():
                pair.loss(pair.model, 0)
        elif where == "steady step":
            delay()
            pair.train(steps=1)
        elif where == "mid-forward":
            with pair.model.blocks[1].register_forward_pre_hook(delay):
                pair.train(steps=1)
        elif where == "an element":
            delay()
            assert pair.model.head.weight[0, 0].item() == pytest.approx(
                pair.oracle.head.weight[0, 0].item()
            )
        else:
            comm = pair.model_state.weights[0].comm
            delay()
            with comm.waiting_for("a sum"):
                dist.all_reduce(total := torch.ones(1, device=DEVICE))
            assert total.item() == pair.size
    pair.train(steps=1)
    return heard


WHAT = {
    "evaluation": "to start a forward of 'Net'",
    "steady step": "to start a forward of 'Net'",
    "mid-forward": "(to finish a forward|the all-gather of)",
    "an element": "for the other shards of head.weight",
    "collective": "for a sum",
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "where, api", [*((where, "compile") for where in WHAT), ("evaluation", "fully_shard")]
)
def test_the_ranks_that_wait_name_the_one_that_is_late(ranks, where, api):
    heard = ranks(3).run(come_late, where, api, timeout=60)
    assert not heard[1]
    for rank in (0, 2):
        (message,) = heard[rank]
        assert re.search(f"rank {rank} has waited .*{WHAT[where]}.*Rank 1 has not come", message)


def compile_slowly():
    pair = pair_of("compile", 3)

    def slow_backend(graph, _):
        time.sleep(4 * PATIENCE)
        return graph

    with warnings_heard() as heard:
        if pair.rank:
            torch.compile(lambda x: x + 1, backend=slow_backend)(models.rows(0))
        pair.train(steps=1)
    return heard


def test_a_rank_that_compiles_is_excused(ranks):
    assert ranks(2).run(compile_slowly, timeout=60) == [[], []]


class CountingStore:
    def __init__(self):
        self.store, self.operations = dist.HashStore(), 0

    def add(self, key, amount):
        self.operations += 1
        return self.store.add(key, amount)


def watchers_of(size, store):
    ranks = list(range(size))
    return [waits._Watcher({}, deque(), waits._Register(store, ranks, rank)) for rank in ranks]


def pass_time(watchers, seconds):
    for now in seconds:
        for watcher in reversed(watchers):
            watcher.look(now)


def test_thousands_of_ranks_say_little_and_ask_the_store_little(caplog):
    watchers = watchers_of(2000, store := CountingStore())
    for watcher in watchers:
        if not 61 <= watcher.register.rank <= 70:
            waits.Wait(watcher.table, "to start", None).__enter__()
    pass_time(watchers, range(4))
    assert store.operations == 0
    pass_time(watchers, range(4, 120, 2))
    assert len(caplog.messages) == waits.MOST_SPEAKERS + 1 and "rank 0 " in caplog.messages[-1]
    assert all(
        "Ranks 61, 62, 63, 64, 65, 66, 67, 68 and 2 more" in each for each in caplog.messages
    )
    assert store.operations < 3 * len(watchers)
    for watcher in watchers:
        watcher.table.clear()
    pass_time(watchers, [120])
    assert not watchers[0].register.present("in step")


def test_a_wait_of_all_ranks_is_silent_until_one_leaves(caplog):
    watchers = watchers_of(2, CountingStore())
    for watcher in watchers:
        waits.Wait(watcher.table, "for a slow transfer", None).__enter__()
    pass_time(watchers, range(100))
    assert not caplog.messages
    watchers[1].table.clear()
    pass_time(watchers, range(100, 200))
    assert len(caplog.messages) == 1


def test_a_collective_that_is_stuck_on_the_device(caplog):
    watcher = watchers_of(4, CountingStore())[0]
    for what, has_ended in [("for one", lambda: True), ("for another", lambda: False)]:
        watcher.queued.append((waits.Wait(watcher.table, what, [0, 1]), has_ended))
    pass_time([watcher], range(60))
    (message,) = caplog.messages
    assert "30 s for another. Rank 1 has not come" in message


def test_a_lost_store_leaves_out_only_the_names(caplog):
    def lost(*_):
        raise dist.DistNetworkError

    watcher = watchers_of(2, store := CountingStore())[0]
    store.add = lost
    with waits.Wait(watcher.table, "to start", None):
        pass_time([watcher], range(60))
    (message,) = caplog.messages
    assert "Some rank has not come" in message
