"""Says what a rank has long been waiting for, and which ranks have not come.

Note [Long waits]
A wait only puts itself in a table. One thread looks at the table now and then, and keeps the time.
The ranks that are missing say nothing, so the others find them by elimination: a rank that has
waited a few seconds signs a register in the store, and signs out when its wait ends. A rank that
compiles signs too, and is excused. Only a few of the waiting ranks read the register and speak.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from fsdpc.runtime import compat
from fsdpc.runtime.comm import deadlocks
from fsdpc.runtime.comm.errors import RanksDisagree

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
MOST_SPEAKERS = 8  # beside the first rank, whose log may be the only one that is read
_MOST_NAMED = 8
_RANKS_PER_KEY = 62  # the store adds signed 64-bit numbers
# Any agreement or collective of fsdpc's own. A rank that waits in one holds up no other.
_IN_STEP, _COMPILING = "in step", "compiling"
_VERDICT = "deadlock"


class Wait:
    """A context manager around whatever may block. `what` follows the word "waited"."""

    __slots__ = ("table", "what", "ranks")

    def __init__(self, table: dict[Wait, None], what: str, ranks: Sequence[int] | None) -> None:
        self.table, self.what, self.ranks = table, what, ranks

    def __enter__(self) -> None:
        self.table[self] = None

    def __exit__(self, *_: object) -> None:
        del self.table[self]

    @property
    def place(self) -> str:
        """This wait's key in the register, which is equal on the ranks that wait together."""
        return _IN_STEP if self.ranks is None else f"{zlib.crc32(self.what.encode()):x}"


class Waits:
    """This rank's waits for some of its peers. Until `watch` is called, nothing looks at them."""

    def __init__(self) -> None:
        self.table: dict[Wait, None] = {}
        # Waits that the host has left to the device, each with a test of whether it has ended.
        self.queued: deque[tuple[Wait, Callable[[], bool]]] = deque(maxlen=64)
        self.watcher: _Watcher | None = None

    def on(self, what: str, ranks: Sequence[int] | None = None) -> Wait:
        """`ranks` take part in a collective that is not fsdpc's. Each must give the same `what`."""
        return Wait(self.table, what, ranks)

    def watch(self, store: dist.Store, ranks: Sequence[int], rank: int) -> None:
        """`store` is for `ranks` alone. The thread ends with this object."""
        watcher = _Watcher(self.table, self.queued, _Register(store, sorted(ranks), rank))
        watcher.start()
        self.watcher = watcher
        weakref.finalize(self, watcher.stop)

    def check(self, error: BaseException) -> None:
        """Raises the cause, if `error` came from ending a deadlock. See Note [Deadlocks]."""
        watcher = self.watcher
        if watcher is None or not watcher.may_be_deadlocked or isinstance(error, RanksDisagree):
            return
        if verdict := watcher.register.read(_VERDICT):
            raise RanksDisagree(verdict) from error


class _Register:
    """Records in the store which ranks wait where. Each rank has a bit, so an update is one add."""

    def __init__(self, store: dist.Store, ranks: list[int], rank: int) -> None:
        self.shared, self.ranks, self.rank = store, ranks, rank
        self.signed: set[str] = set()
        self.speaking: dict[str, bool] = {}  # where this rank has asked to speak

    @functools.cached_property
    def store(self) -> dist.Store:
        """A connection serves one thread at a time, and the waiting one may be holding it."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return self.shared.clone()  # type: ignore[attr-defined]
        return self.shared

    def _add(self, key: str, amount: int) -> int:
        return self.store.add(key, amount)

    def read(self, key: str) -> str:
        with contextlib.suppress(RuntimeError):
            return self.store.get(key).decode() if self.store.check([key]) else ""
        return ""

    def sign(self, places: set[str]) -> None:
        """Records that this rank is at `places`, and clears its entries for all other places."""
        for place in self.signed ^ places:
            key, bit = divmod(self.ranks.index(self.rank), _RANKS_PER_KEY)
            self._add(f"{place}/{key}", (1 if place in places else -1) << bit)
            self.signed ^= {place}
        for place in self.speaking.keys() - places:
            self._add(f"{place}/speakers", -1)
            del self.speaking[place]

    def may_speak(self, place: str) -> bool:
        if place not in self.speaking:
            self.speaking[place] = self._add(f"{place}/speakers", 1) <= MOST_SPEAKERS
        return self.speaking[place] or self.rank == self.ranks[0]

    def present(self, place: str) -> set[int]:
        found: set[int] = set()
        for key, start in enumerate(range(0, len(self.ranks), _RANKS_PER_KEY)):
            bits, ranks = self._add(f"{place}/{key}", 0), self.ranks[start : start + _RANKS_PER_KEY]
            found.update(rank for bit, rank in enumerate(ranks) if bits >> bit & 1)
        return found


@dataclass
class _Seen:
    since: float
    checked: float = 0.0  # how long it had lasted when the register was last read
    told: bool = False
    probe: float = 2.0  # when next to look for a deadlock, in periods of grace


class _Watcher(threading.Thread):
    def __init__(
        self,
        table: dict[Wait, None],
        queued: deque[tuple[Wait, Callable[[], bool]]],
        register: _Register,
    ) -> None:
        super().__init__(name="fsdpc-waits", daemon=True)
        self.table, self.queued, self.register = table, queued, register
        self.stopping = threading.Event()
        self.seen: dict[Wait, _Seen] = {}
        self.compiled_at = -float("inf")
        # Where the main thread is inside torch, with the collectives begun by then, and since when.
        self.blocked: tuple[object, float] = None, 0.0
        self.may_be_deadlocked = False

    def stop(self) -> None:
        self.stopping.set()
        if threading.current_thread() is not self:
            self.join(timeout=2)

    def run(self) -> None:
        while not self.stopping.wait(min(PATIENCE_SECONDS / 20, 1.0)):
            with contextlib.suppress(RuntimeError):  # a failed device; the step itself will raise
                self.look(time.monotonic())

    def look(self, now: float) -> None:
        while self.queued and self.queued[0][1]():
            self.queued.popleft()
        waits = [*(wait for wait, _ in list(self.queued)[:1]), *list(self.table)]
        self.seen = {wait: self.seen.get(wait) or _Seen(now) for wait in waits}
        grace = PATIENCE_SECONDS / 6
        places = {wait.place for wait, seen in self.seen.items() if now - seen.since >= grace}
        if compat.is_compiling_on_any_thread():
            self.compiled_at = now
        if now - self.compiled_at < 2 * grace:  # it may be between two graphs
            places.add(_COMPILING)
        with contextlib.suppress(RuntimeError):  # the store may have ended with its rank
            self.register.sign(places | self._blocked_places(now, grace))
            for wait, seen in self.seen.items():
                if wait.ranks is None and now - seen.since >= seen.probe * grace:
                    seen.probe *= 1.5
                    self._end_deadlock(wait)
        for wait, seen in self.seen.items():
            # The extra time lets every rank that arrived within PATIENCE_SECONDS register first.
            lasted = now - seen.since
            if not seen.told and lasted >= max(PATIENCE_SECONDS, seen.checked) + 1.5 * grace:
                seen.checked = lasted
                self._tell(wait)

    def _blocked_places(self, now: float, grace: float) -> set[str]:
        """The collectives that this rank may have been blocked in for `grace` seconds."""
        line = deadlocks.blocked_at()
        state = line and (line, deadlocks.places())
        if state != self.blocked[0]:
            self.blocked = state, now
        if not state or now - self.blocked[1] < grace:
            return set()
        self.may_be_deadlocked = True
        self.register.store.set(f"line/{self.register.rank}", state[0])
        return state[1]

    def _end_deadlock(self, wait: Wait) -> None:
        """Acts if each rank outside fsdpc is in a collective that this one lacks."""
        register = self.register
        if not register.may_speak(_IN_STEP):
            return
        ahead = sorted(set[int]().union(*map(register.present, deadlocks.places(ahead=1))))
        waiting = register.present(_IN_STEP) - set(ahead) if ahead else set()
        if not ahead or len(waiting) + len(ahead) < len(register.ranks) or wait not in self.table:
            return
        verdict = (
            f"The ranks are deadlocked. {_named(sorted(waiting))} skipped the collective that rank "
            f"{ahead[0]} is in, at {register.read(f'line/{ahead[0]}')}. Rank {register.rank} waits "
            f"{wait.what} instead. All ranks must run that line, and each layer that communicates."
        )
        self.may_be_deadlocked = True
        register.store.set(_VERDICT, verdict)
        logger.error(f"fsdpc: {verdict}")
        deadlocks.break_connections()

    def _tell(self, wait: Wait) -> None:
        register, place = self.register, wait.place
        try:
            if not register.may_speak(place):
                return
            missing = set(wait.ranks or register.ranks) - register.present(place) - {register.rank}
            if not (missing := missing and missing - register.present(_COMPILING)):
                return
            who = _named(sorted(missing))
        except RuntimeError:
            who = "Some rank has"
        if wait not in self.table and all(wait is not each for each, _ in list(self.queued)):
            return  # it ended meanwhile, and the others may have signed out
        alike = {each: seen for each, seen in self.seen.items() if each.place == place}
        for seen in alike.values():
            seen.told = True
        logger.warning(
            f"fsdpc: rank {register.rank} has waited over {PATIENCE_SECONDS:g} s "
            f"{', and '.join(dict.fromkeys(each.what for each in alike))}. {who} not come. "
            "It goes on waiting, which is fine if that is only slow work, such as loading data. "
            "Otherwise look for something that only some ranks do: an evaluation, a read of a "
            "parameter, or more batches than the others have."
        )


def _named(ranks: list[int]) -> str:
    listed, more = ", ".join(map(str, ranks[:_MOST_NAMED])), len(ranks) - _MOST_NAMED
    if len(ranks) == 1:
        return f"Rank {listed} has"
    return f"Ranks {listed}{f' and {more} more' * (more > 0)} have"
