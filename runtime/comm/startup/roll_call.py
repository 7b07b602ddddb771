"""How ranks that have no group yet talk: through the store, in a few operations each."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist


class RollCall:
    """Waits for all of `ranks`, and gives them a name and a part of the store for themselves."""

    def __init__(
        self, store: dist.Store, ranks: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        self.ranks, self.rank, self.timeout = sorted(ranks), rank, timeout
        self.index, self.size, self.barriers = self.ranks.index(rank), len(ranks), 0
        # torch's own names count the groups that a rank has made, which ranks need not agree on.
        stem = "fsdpc_" + hashlib.blake2b(repr(self.ranks).encode(), digest_size=8).hexdigest()
        self.store = dist.PrefixStore(stem, store)
        self.name = f"{stem}_{self._answer() if self.index else self._call()}"
        self.store = dist.PrefixStore(self.name, store)

    def _call(self) -> int:
        """The first rank opens a new round, and ends the one before. Returns its number.

        torchrun keeps the store when it restarts a job, so a round may hold the answers of ranks
        that have died. Only the rank that opened a round can accept it.
        """
        number = self.store.add("latest", 1)
        self.claim(f"{number - 1}/accepted", "no")
        self.store.set(f"{number}/open", "yes")
        self._count(f"{number}/present", f"{number}/full")
        self._await(f"{number}/full")
        self.store.set(f"{number}/accepted", "yes")
        return number

    def _answer(self) -> int:
        number = self.store.add("latest", 0)
        while True:
            if self.store.add(f"{number}/rank{self.rank}", 1) == 1:
                self._count(f"{number}/present", f"{number}/full")
                if self._await(f"{number}/accepted") == "yes":
                    return number
            number += 1
            self._await(f"{number}/open")

    def claim(self, key: str, value: str) -> str:
        """The first value that any rank gave for `key`. An empty one only reads."""
        return self.store.compare_set(key, "", value).decode()

    def barrier(self, problem: str = "") -> None:
        """Waits for every rank. If any has a problem, all raise it."""
        self.barriers += 1
        if problem:
            self.claim("problem", problem)
        self._count(f"count{self.barriers}", full := f"full{self.barriers}")
        if problem := self._await(full, problem)[1:]:
            raise RuntimeError(problem)

    def _count(self, counter: str, full: str) -> None:
        """The last rank to come sets `full`, to a colon and the first problem."""
        if self.store.add(counter, 1) == self.size:
            self.store.set(full, ":" + self.claim("problem", ""))

    def _await(self, key: str, problem: str = "") -> str:
        try:
            self.store.wait([key], self.timeout)
            return self.store.get(key).decode()
        except RuntimeError as error:
            raise RuntimeError(
                problem
                or f"Not all {self.size} ranks of the mesh came to shard the model. Look for an "
                "earlier error on another rank. Each must call torch.compile or fully_shard."
            ) from error
