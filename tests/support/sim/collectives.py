"""NCCL's rules over gloo: the same collectives on every rank, one at a time on a communicator."""

import json
import weakref
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.sim.hazards import Hazard

# Each writes its first argument, and has arguments of the same sizes on every rank.
SYMMETRIC = {
    "c10d::_allgather_base_",
    "c10d::_reduce_scatter_base_",
    "c10d::allgather_",
    "c10d::allgather_into_tensor_coalesced_",
    "c10d::allreduce_",
    "c10d::allreduce_coalesced_",
    "c10d::broadcast_",
    "c10d::reduce_scatter_",
    "c10d::reduce_scatter_tensor_coalesced_",
}
_NOTE_BYTES = 2048


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _finished_work():
    (future := torch.futures.Future()).set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


class Collectives:
    def __init__(self, hazards):
        self.hazards = hazards
        self.patience = 150.0  # seconds; a peer may be compiling
        self.latest = weakref.WeakKeyDictionary()  # by group: its stream, number and place
        self.notes = weakref.WeakKeyDictionary()  # by group: what each rank issued last

    def run(self, op, args, kwargs, stream, place):
        group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
        self._take_turn(group, stream, place)
        if group.size() > 1 and group._get_backend_name() != "fake":
            sizes = [f"{tensor.numel()} {tensor.dtype}" for tensor in _tensors(args)]
            self._compare(group, f"{op._schema.name}({', '.join(sizes)})", place)
        # gloo's threads drop their tensors late, which would hide a buffer that is freed early.
        copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args)
        result = op(*copies, **kwargs)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        for target, copy in zip(_tensors(args[0]), _tensors(copies[0]), strict=True):
            target.data.copy_(copy)
        # gloo's own handle would keep the copies, and touch them again if the caller waited for it.
        return (args[0], _finished_work()) if isinstance(result, tuple) else _finished_work()

    def _take_turn(self, group, stream, place):
        other, count, other_place = self.latest.get(group, (stream, 0, None))
        if not stream.clock.covers(other, count):
            self.hazards.add(
                "a race between two collectives of one communicator",
                f"on {other.name} at {other_place}",
                f"on {stream.name} at {place}",
            )
        self.latest[group] = (stream, stream.clock[stream], place)

    def _compare(self, group, call, place):
        """Notes are all of one size, so this exchange pairs up whatever the ranks issue."""
        text = json.dumps([zlib.crc32(call.encode()), f"{call[:500]} at {str(place)[:1000]}"])
        mine = torch.frombuffer(bytearray(text.encode().ljust(_NOTE_BYTES)), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(group.size())]
        try:
            group.allgather([everyone], [mine]).wait(timedelta(seconds=self.patience))
        except RuntimeError as error:
            if "timed out" not in str(error).lower():
                raise  # a peer has died
            last = self.notes.get(group, ["nothing"] * group.size())
            raise self._mismatch(
                f"rank {group.rank()} waited in vain in {call} at {place}",
                *(f"rank {r} last issued {n}" for r, n in enumerate(last) if r != group.rank()),
            ) from None
        hashes, notes = zip(*(json.loads(each.numpy().tobytes()) for each in everyone), strict=True)
        self.notes[group] = notes
        if len(set(hashes)) > 1:
            raise self._mismatch(*(f"rank {r} issued {note}" for r, note in enumerate(notes)))

    def _mismatch(self, *details):
        return Hazard(self.hazards.add("ranks that issue different collectives", *details))
