"""The communicators of one data-parallel mesh."""

from __future__ import annotations

from dataclasses import dataclass, field

from fsdpc.runtime.comm.communicator import Communicator, Peers

# Groups over the same ranks share their communicators, and so their costs.
Link = tuple[Communicator, Communicator | None]


@dataclass(eq=False)
class MeshComms:
    """One mesh's communicators. A `Group` has a set for its own mesh and for each expert mesh."""

    table: list[list[int]]  # a row of ranks for each replica, with this rank among them
    divisor: int  # the ranks whose losses a summed gradient covers

    comm: Communicator = field(init=False)  # over the ranks that hold the other shards
    replica_comm: Communicator | None = None  # over the ranks that hold the same shard
    inner_comm: Communicator | None = None  # for an integer `reshard_after_forward`
    gather_comm: Communicator = field(init=False)
    reduce_comm: Communicator = field(init=False)

    @property
    def replicas(self) -> int:
        return 1 if self.replica_comm is None else self.replica_comm.size

    @property
    def link(self) -> Link:
        return self.comm, self.replica_comm

    def connect(self, peers: Peers, reshard_to: bool | int | None) -> MeshComms:
        table = self.table
        self.comm = self.gather_comm = self.reduce_comm = peers.comm_over(table)
        if len(table) > 1:
            columns = list(map(list, zip(*table, strict=True)))
            self.replica_comm = peers.comm_over(columns, own_queue=True)
        if reshard_to and reshard_to is not True:
            starts = range(0, len(table[0]), reshard_to)
            parts = [row[start : start + reshard_to] for row in table for start in starts]
            self.inner_comm = peers.comm_over(parts)
        return self
