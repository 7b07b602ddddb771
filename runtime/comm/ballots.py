"""A vote that ends in a bounded time, whatever the script does on any rank.

Note [Ballots]
An agreement in `optimizer.step()` could hang: a rank that skips the step may wait in the script's
own collective for one that waits to agree. So all ranks open a ballot together, where a backward
closes, and a thread of each rank answers it. That thread sends the vote that its rank casts, or
abstains if the rank does something else first, or nothing for some seconds. A rank that learns of
a unanimous vote therefore knows that every rank has cast it, and is waiting for the same news.
"""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import weakref

from fsdpc.runtime.comm.channel import Channel, if_equal
from fsdpc.runtime.comm.streams import CpuStreams, Turn

OPEN_SECONDS = 5.0


class Ballot:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.votes: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.counted, self.unanimous = threading.Event(), False

    def count(self, _: Turn) -> None:
        vote = None
        try:
            with contextlib.suppress(queue.Empty):
                vote = self.votes.get(timeout=OPEN_SECONDS)
            # If a rank has died, the next agreement reports it.
            with contextlib.suppress(RuntimeError):
                self.unanimous = self.channel.reduce(vote, if_equal) is not None
        finally:
            self.counted.set()

    def is_carried(self) -> bool:
        """Whether all ranks cast the same vote. It waits for them."""
        self.counted.wait()
        return self.unanimous


class Ballots:
    """Opens ballots and casts this rank's votes. Their messages have a tag of their own, so they
    need no ordering against the agreements.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = Channel(channel.group, channel.size, tag=1)
        self.thread = CpuStreams()
        self.wanted_by: weakref.WeakSet[object] = weakref.WeakSet()  # models
        self.latest: Ballot | None = None
        self.is_open = False

    def open(self) -> None:
        """Opens a new ballot. All ranks must call this together, based on an agreement's result."""
        self.abstain()
        is_first, self.latest, self.is_open = self.latest is None, Ballot(self.channel), True
        self.thread.submit("ballot", self.latest.count, on_link=False)
        if is_first:
            atexit.register(self._at_exit)

    def cast(self, vote: int | None) -> Ballot | None:
        """Casts this rank's vote. Returns the ballot, or None if none was open."""
        if not self.is_open or self.latest is None:
            return None
        self.is_open = False
        self.latest.votes.put(vote)
        return self.latest

    def abstain(self) -> None:
        self.cast(None)

    def _at_exit(self) -> None:
        """Abstains, and waits for the ballot's thread. A thread that returns from gloo while Python
        shuts down aborts the process.
        """
        self.abstain()
        if self.latest is not None:
            self.latest.counted.wait(OPEN_SECONDS + 1)
