"""The check for private torch APIs comes first, and knows every one that an import touches."""

import ast
import re
import subprocess
import sys

from fsdpc.runtime import support
from tests.test_project import ROOT, imports


def used_at_import(node):
    """The longest dotted names in `node`, outside the bodies of functions and annotations."""
    if isinstance(node, ast.Attribute | ast.Name) and re.fullmatch(r"[\w.]+", ast.unparse(node)):
        yield ast.unparse(node)
        return
    for field, value in ast.iter_fields(node):
        later = field == "body" and isinstance(node, ast.FunctionDef | ast.Lambda)
        if not later and field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from used_at_import(child)


def test_the_list_has_every_private_name_that_an_import_touches():
    tree = ast.parse("".join(path.read_text() for path in ROOT.glob("runtime/compat/*.py")))
    origins, touched = {"torch": "torch"}, set()
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias, name in zip(node.names, imports(node), strict=True):
                origins[alias.asname or alias.name] = name
                touched.add(name)
    for name in used_at_import(tree):
        first, dot, rest = name.partition(".")
        touched.add(origins.get(first, "") + dot + rest)
    private = {name for name in touched if re.match(r"torch.*\._[^_]", name)}
    assert "torch._C._storage_id" in private and "torch.utils._pytree.tree_map" in private
    listed = [path.replace(":", ".") + "." for path in support._NEEDED]
    assert not {name for name in private if not any(p.startswith(f"{name}.") for p in listed)}


ENTRIES = """
import importlib.metadata, runpy, sys, torch, torch._dynamo
del torch._C._are_functorch_transforms_active
point = importlib.metadata.EntryPoint("fsdpc", "fsdpc.compiler.backend:backend", "")
for enter in (lambda: __import__("fsdpc"), point.load, lambda: runpy.run_module("fsdpc")):
    try:
        enter()
    except RuntimeError as error:
        print(error)
    assert "fsdpc.runtime.compat" not in sys.modules
"""


def test_every_entry_checks_first():
    command = [sys.executable, "-c", ENTRIES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("needs torch._C._are_functorch_transforms_active") == 3, done.stderr
