"""Checksums see a change of any value or of their order, in any layout."""

import random

import pytest
import torch

from fsdpc.runtime.comm.memory.bits import as_bytes, bytes_differ, checksum, digest

DTYPES = [torch.float32, torch.bfloat16, torch.uint8, torch.int64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_write_or_swap_changes_them(dtype):
    chance = random.Random(0)
    for length in (2, 7, 12, 1021 * 8, 1021 * 8 + 8, 40_001, 65_536):
        values = (torch.arange(length) % 251).to(dtype)
        for first in (0, length - 1, *(chance.randrange(length) for _ in range(5))):
            written, swapped = values.clone(), values.clone()
            written[first] += 1
            other = chance.choice((values != values[first]).nonzero().flatten().tolist())
            swapped[[first, other]] = values[[other, first]]
            for changed in (written, swapped, values.flip(0)):
                assert not torch.equal(digest(changed), digest(values))
                assert checksum(changed) != checksum(values)
        assert checksum(values.clone()) == checksum(values) and len(digest(values)) < 2 * 1021


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.0).expand(1),
        torch.arange(6.0)[::2],
        torch.arange(6.0).view(2, 3).t(),
        torch.tensor(float("nan"), requires_grad=True),
        torch.ones(0, 3),
    ],
)
def test_the_layout_does_not_matter(tensor):
    dense = torch.empty(tensor.shape).copy_(tensor.detach())
    assert as_bytes(tensor).numpy().tobytes() == dense.numpy().tobytes()
    assert checksum(tensor) == checksum(dense) and not bytes_differ(tensor, dense)
