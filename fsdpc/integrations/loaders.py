"""Has a rank serve the others before a data loader of Accelerate's waits for them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

from accelerate.data_loader import DataLoaderDispatcher

from fsdpc.integrations import internals

_serving: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def serving(loader: Any, serve: Callable[[], None]) -> Any:
    """A shuffled loader broadcasts its seed in each epoch, and a dispatcher each of its batches.

    Between epochs the first rank is often validating alone. See Note [Lone ranks].
    """
    is_dispatcher = type(loader) is DataLoaderDispatcher
    if is_dispatcher or getattr(loader, "synchronized_generator", None) is not None:
        _wrap(cast(Hashable, type(loader)))
        _serving[loader] = weakref.WeakMethod(serve)
    return loader


@functools.cache
def _wrap(kind: Hashable) -> None:
    internals.wrap(kind, "__iter__", _iterate)


def _iterate(stock: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    serve = _serving.get(loader, lambda: None)() or (lambda: None)
    serve()
    for batch in stock(loader):
        yield batch
        if type(loader) is DataLoaderDispatcher:
            serve()
