"""A batch of any kind of mapping is changed in a copy, and the script's own stays as it was."""

from collections import OrderedDict, UserDict
from collections.abc import MutableMapping

import pytest
import torch

from fsdpc.runtime.compat.nested import map_tensors


class Wraps(MutableMapping):
    def __init__(self, items):
        self.inner = dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Attributes(dict):
    def __init__(self, *items):
        super().__init__(*items)
        self.__dict__ = self


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, Wraps, Attributes])
def test_a_mapping_is_copied(kind):
    rows, names = torch.eye(2, requires_grad=True) * 2, ["a", "b"]
    batch = kind({"x": rows, "names": names})
    parts = [map_tensors(batch, lambda each, at=at: each[at]) for at in range(2)]
    assert batch["x"] is rows
    assert [each["x"].tolist() for each in parts] == [[2, 0], [0, 2]]
    for each in parts:
        assert type(each) is kind and each["names"] is names
        assert getattr(each, "x", each["x"]) is each["x"]
