"""Lets layers that differ only in their place in transformers' KV cache share one trace.

`cache.layers[self.layer_idx]` makes Dynamo guard on the index. So the index is traced as a symbol,
and the cache is lent a list that hands out the layer's own entry after comparing two symbols. The
guard is then that they are equal. Any other use of the index gets Dynamo's usual guards.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fsdpc.runtime.model.boundary import Body

_INDEX = "layer_idx"


class _Entries:
    """A cache's list of layers. Only `__getitem__` reaches one, so no entry has two sources."""

    def __init__(self, entries: list[Any], index: int) -> None:
        self.entries, self.own, self.layer_idx = entries, entries[index], index

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self.entries))[index]]
        if (index + len(self.entries) if index < 0 else index) == self.layer_idx:
            return self.own
        return self.entries[index]

    def __setitem__(self, index: Any, entry: Any) -> None:
        self.entries[index] = entry
        self.own = self.entries[self.layer_idx]

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])

    def append(self, entry: Any) -> None:
        self.entries.append(entry)


class LendCacheEntry:
    def __init__(self, body: Body, kind: type, indexed: nn.Module) -> None:
        self.body, self.kind, self.indexed = body, kind, indexed

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache: Any = next((x for x in (*args, *kwargs.values()) if isinstance(x, self.kind)), None)
        entries, index = getattr(cache, "__dict__", {}).get("layers"), getattr(self.indexed, _INDEX)
        if type(entries) is not list or type(index) is not int or not 0 <= index < len(entries):
            return self.body(module, args, kwargs)
        config = torch.compiler.config
        sources = config.dynamic_sources
        cache.layers = lent = _Entries(entries, index)
        config.dynamic_sources = rf"{sources},.*\.{_INDEX}$"
        try:
            return self.body(module, args, kwargs)
        finally:
            config.dynamic_sources = sources
            if cache.layers is lent:
                cache.layers = entries


@functools.cache
def _only_passes_index(kind: type) -> bool:
    """Whether the class only passes, compares or indexes with `layer_idx`, outside `__init__`.

    Other uses may not trace on a symbol: `str(self.layer_idx)` would break the graph.
    """
    methods = (
        inspect.unwrap(each)
        for base in kind.__mro__
        for name, each in vars(base).items()
        if inspect.isfunction(each) and name != "__init__"
    )
    for method in methods:
        if _INDEX not in getattr(getattr(method, "__code__", None), "co_names", ()):
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError):
            return False
        for node in ast.walk(tree):
            reads = any(getattr(each, "attr", "") == _INDEX for each in ast.iter_child_nodes(node))
            builtin = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("str", "repr")
            passes = isinstance(node, (ast.Call, ast.keyword, ast.Subscript, ast.Compare))
            if reads and (builtin or not passes):
                return False
    return True


def with_cache_entry(body: Body, modules: Sequence[nn.Module]) -> Body:
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    indexed = [each for each in modules if type(vars(each).get(_INDEX)) is int]
    if kind is None or not indexed or not all(map(_only_passes_index, map(type, indexed))):
        return body
    return LendCacheEntry(body, kind, indexed[0])
