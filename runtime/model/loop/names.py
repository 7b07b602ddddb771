"""Lists the names that a function's code uses, so that `reach.py` knows what to watch."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_NAMING = ("LOAD", "STORE", "DELETE", "IMPORT_FROM")  # the starts of instructions' names
_INLINE = ("comp>", "<genexpr>")


class Names(NamedTuple):
    used: frozenset[str]
    logs: frozenset[str]  # those that it only appends to, in one place
    imports: frozenset[str]  # of modules, without the dots of a relative import


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType, nested: bool = True) -> Names:
    """Without `nested`, the functions that it defines are left out, but not its comprehensions."""
    uses, appends, imports = Counter[str](), set[str](), set[str]()
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        if each.opname == "IMPORT_NAME":
            imports.add(each.argval)
        elif isinstance(each.argval, str) and each.opname.startswith(_NAMING):
            uses[each.argval] += 1
            if following.argval == "append":
                appends.add(each.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and (nested or inner.co_name.endswith(_INLINE)):
            found = names_in(inner, nested)
            uses.update([*found.used] * 2)
            imports |= found.imports
    logs = frozenset(name for name in appends if uses[name] == 1)
    return Names(frozenset(uses), logs, frozenset(imports))


def imported_modules(function: types.FunctionType, imports: Iterable[str]) -> list[object]:
    """The loaded modules that these imports may mean, absolute or relative to the function."""
    package = str(function.__globals__.get("__package__") or "").split(".")
    starts = [package[:length] for length in range(len(package) + 1)]
    paths = {".".join([*start, name]).strip(".") for name in imports for start in starts}
    paths |= {name.partition(".")[0] for name in imports}
    return [sys.modules[path] for path in sorted(paths) if path in sys.modules]
