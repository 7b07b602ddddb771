"""Reads a step from text that may be wrong in any way, and keeps each op's line in that text."""

import re
from collections.abc import Iterator
from typing import Any

from torch_mlir import ir

from fsdpc.passes.ir.bindings import context, diagnosed
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.step import Step

_TOKEN = re.compile(r'//[^\r\n]*|"(?:[^"\\\n]|\\.)*"|->|\{-#|[#!%@^][\w$.-]+|[\w$.]+|\S')
_DEFINES = re.compile(r"(?:\s|//[^\r\n]*[\r\n])*=")
_JOINS = ("=", ":", "->")  # an alias's definition goes on after these
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2})|\\.")
_PLACE = re.compile(r'loc\("-":(\d+):(\d+)\)')
# MLIR's parser and printer recurse with no limit, and aliases can stand for exponential text.
_DEEPEST, _LONGEST_ALIAS = 64, 100_000
# No step has these, and each has a grammar or a payload of its own that the limits would miss.
_FOREIGN = {"affine_map", "affine_set", "dense", "dense_resource", "sparse", "{-#"}
_NO_STEP = "this dialect cannot appear in a step; give a plan's module, not a region's"


class Source:
    """A parsed text. Until `text` is called, each op's location is its place in the text, so every
    error leads there, and not to the model's source that a `loc(...)` names.
    """

    def __init__(self, text: str) -> None:
        bare = _without_locations(text)
        self.has_locations = bare != text
        self._locations: dict[str, Any] = {}
        module = _parse(bare)
        if self.has_locations:
            located = _parse(text)
            for own, given in zip(_located(module), _located(located), strict=False):
                # A terminator that the text leaves out shares its parent's place.
                self._locations.setdefault(str(own.location), given.location)
        self.step = Step(module)

    def text(self, locations: bool) -> str:
        """The step as it is now, with the locations that the text gave."""
        for each in _located(self.step.module) if locations else ():
            if (given := self._locations.get(str(each.location))) is not None:
                if isinstance(each, ir.BlockArgument):
                    each.set_location(given)
                else:
                    each.location = given
        self._locations = {}
        return self.step.text(locations)


def place_of(error: InvalidIR) -> tuple[int, int]:
    """The line and column. A fault of the whole module, or of an op that is new, is at its top."""
    found = _PLACE.search(error.location)
    return (max(int(found[1]), 1), max(int(found[2]), 1)) if found else (1, 1)


def _parse(text: str) -> Any:
    try:
        with diagnosed():
            return ir.Module.parse(text, context())
    except InvalidIR as error:
        if "unregistered dialect" in error.message:  # MLIR's advice is a flag that we do not have
            error.message = _NO_STEP
        raise


def _located(module: Any) -> Iterator[Any]:
    """Every op and block argument."""
    waiting = [module.operation]
    while waiting:
        yield (op := waiting.pop())
        for block in (block for region in op.regions for block in region.blocks):
            yield from block.arguments
            waiting += [each.operation for each in block.operations]


def _without_locations(text: str) -> str:
    """Blanks each trailing `loc(...)`, and refuses text that MLIR's parser would not survive."""

    def refuse(message: str) -> InvalidIR:
        line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
        try:  # a bracket that was left open earlier may be the real fault
            _parse("".join([*pieces, text[copied:at], "\\"]))
        except InvalidIR as earlier:
            if place_of(earlier) < (line, column):
                return earlier
        return InvalidIR(message, "syntax", f'loc("-":{line}:{column})')

    pieces: list[str] = []
    copied, depth, previous = 0, 0, ""
    blanking: int | None = None  # the depth of the location that is being passed over
    aliases: dict[str, tuple[int, int]] = {}  # each one's depth and length, written out
    alias = ""  # the one being defined
    locations: set[str] = set()  # aliases that hold one
    for match in _TOKEN.finditer(text):
        token, at = match[0], match.start()
        if token.startswith("//"):
            continue
        if token in _FOREIGN:
            raise refuse(f"{token} cannot appear in a step's module")
        if token[0] == '"' and "\\" in token and not _is_utf8(token):
            raise refuse("the escapes in this string are not UTF-8")
        if not depth and token[0] in "#!" and _DEFINES.match(text, match.end()):
            aliases[alias := token] = (0, 0)
        elif not depth and previous not in _JOINS and token not in (*_JOINS, *"([{<"):
            alias = ""
        if blanking is None and (token == "loc" or token in locations):
            if alias:
                locations.add(alias)
            elif token == "loc" and previous not in ("=", "[", ","):
                pieces.append(text[copied:at])
                copied, blanking = at, depth
            else:  # the bindings abort when they meet one
                raise refuse("a location cannot be an attribute's value")
        depth = max(depth + (token in "([{<") - (token in ")]}>"), 0)
        inner, length = aliases.get(token, (0, len(token)))
        if alias:
            deepest, total = aliases[alias]
            aliases[alias] = (max(deepest, depth + inner), total + length)
            if total + length > _LONGEST_ALIAS:
                raise refuse(f"{alias} stands for more than {_LONGEST_ALIAS} characters")
        if depth + inner > _DEEPEST:
            raise refuse(f"brackets nest more than {_DEEPEST} deep")
        if token == ")" and depth == blanking:
            pieces.append(re.sub(r"[^\n]", " ", text[copied : match.end()]))
            copied, blanking = match.end(), None
        previous = token
    return "".join([*pieces, text[copied:]])


def _is_utf8(string: str) -> bool:
    raw = _ESCAPE.sub(lambda m: bytes.fromhex(m[1].decode()) if m[1] else b" ", string.encode())
    try:
        raw.decode()
    except UnicodeDecodeError:
        return False
    return True
