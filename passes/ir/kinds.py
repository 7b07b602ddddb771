"""The types that attributes are declared with. Each says which values it allows."""

import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.formulas import evaluate

_LARGEST = 1 << 63


class Kind(NamedTuple):
    wanted: str  # as an error says it
    holds: Callable[[Any], bool]
    symbol: str = ""  # if given, the value may be a formula of this, and its result must hold
    item: "Kind | None" = None  # if given, the value is a list of these

    def allows(self, value: Any, symbols: Mapping[str, int]) -> bool:
        if self.item is not None:
            is_list = isinstance(value, (list, tuple))
            return is_list and all(self.item.allows(each, symbols) for each in value)
        if self.symbol and isinstance(value, str):
            try:
                value = evaluate(value, **{self.symbol: symbols[self.symbol]})
            except InvalidIR:
                return False
        return self.holds(value)


def _number(least: int, below: int = _LARGEST) -> Callable[[Any], bool]:
    return lambda value: type(value) in (int, float) and least <= value < below


def _integer(least: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and value >= least


def one_of(*names: str) -> Kind:
    return Kind(f"one of {', '.join(names)}", lambda value: value in names)


def list_of(item: Kind) -> Kind:
    return Kind(f"a list, each item {item.wanted}", bool, item=item)


_FORMULA = "a number, or arithmetic (+ - * /) on"
Count = Annotated[int, Kind("an i64 of 0 or more", _integer(0))]
Positive = Annotated[int, Kind("an i64 of 1 or more", _integer(1))]
Amount = Annotated[float, Kind("a finite number of 0 or more", _number(0))]
Share = Annotated[float, Kind("a number from 0 to below 1", _number(0, 1))]
Name = Annotated[str, Kind("a string that is not empty", lambda v: isinstance(v, str) and v != "")]
Goal = Annotated[str, one_of("bytes", "auto", "min")]  # only "bytes" can refuse a job
CodeType = Annotated[str, one_of("int8", "float8_e4m3fn", "float8_e5m2")]
# N is the number of elements in a microbatch's inputs, and M the number of microbatches.
OfElements = Annotated[str | float, Kind(f"{_FORMULA} N, and not negative", _number(0), "N")]
OfMicrobatches = Annotated[str, Kind(f"{_FORMULA} M", _number(-_LARGEST), "M")]

_PLAIN: dict[Any, Kind] = {
    int: Kind("an i64", _integer(-_LARGEST)),
    bool: Kind("true or false", lambda value: type(value) in (bool, int) and value in (0, 1)),
    str: Kind("a string", lambda value: isinstance(value, str)),
    dict: Kind("a dictionary", lambda value: isinstance(value, dict)),
}


def kind_of(hint: Any) -> Kind:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return arguments[1]
    if origin is Sequence:
        return list_of(kind_of(arguments[0]))
    return kind_of(arguments[0]) if NoneType in arguments else _PLAIN[origin or hint]


@functools.cache
def declared(owner: type) -> dict[str, Kind]:
    """The attributes that a class and its bases annotate."""
    return {k: kind_of(hint) for k, hint in get_type_hints(owner, include_extras=True).items()}


def fault(attrs: Mapping[str, Any], kinds: Mapping[str, Kind], **symbols: int) -> str:
    """What is wrong with the first bad attribute, if any. Undeclared ones may hold anything."""
    for name, value in attrs.items():
        if name in kinds and not kinds[name].allows(value, symbols):
            return f"has {name} = {reprlib.repr(value)}, which must be {kinds[name].wanted}"
    return ""
