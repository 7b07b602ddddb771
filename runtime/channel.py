"""Small messages between the ranks' hosts. They never touch the GPU."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch
import torch.distributed as dist


class Channel:
    """`group` is a gloo group that nothing else uses, or None if no other rank exists."""

    def __init__(self, group: dist.ProcessGroup | None, size: int) -> None:
        self.group, self.size = group, size

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, by rank, as JSON gives it back. Equal ones cost one digest."""
        text = json.dumps(message).encode()
        if self.group is not None:
            digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
            highest, negated_lowest, longest = self._maximum([digest, -digest, len(text)])
            if highest != -negated_lowest:
                mine = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
                texts = [torch.empty_like(mine) for _ in range(self.size)]
                dist.all_gather(texts, mine, self.group)
                return [json.loads(each.numpy().tobytes()) for each in texts]
        return [json.loads(text)] * self.size

    def _maximum(self, numbers: list[int]) -> list[int]:
        """In log2(size) rounds, where gloo's ring would take one per rank."""
        assert self.group is not None
        rank, distance = self.group.rank(), 1
        while distance < self.size:
            mine = torch.tensor(numbers, device="cpu")
            theirs = torch.empty_like(mine)
            receive = self.group.recv([theirs], (rank - distance) % self.size, 0)
            send = self.group.send([mine], (rank + distance) % self.size, 0)
            receive.wait()
            send.wait()
            numbers = list(map(max, numbers, theirs.tolist()))
            distance *= 2
        return numbers
