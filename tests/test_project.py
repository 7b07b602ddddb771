"""The layout's rules, and the wheel."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from tests.support import sweeps

ROOT = Path(__file__).parent.parent
FOLDERS = ("compiler", "passes", "runtime")
NAMED_TUPLE = {"_replace", "_asdict", "_make"}


def sources(folder):
    if folder == "fsdpc":  # its links to the other folders are left out
        return sorted(
            [
                *ROOT.glob("fsdpc/*.py"),
                *ROOT.glob("fsdpc/pretrained/**/*.py"),
                *ROOT.glob("fsdpc/streaming/*.py"),
                *ROOT.glob("fsdpc/cli/*.py"),
                *ROOT.glob("fsdpc/integrations/*.py"),
            ]
        )
    return sorted((ROOT / folder).rglob("*.py"))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_folder_has_many_files():
    folders = Counter(path.parent for each in ("fsdpc", *FOLDERS) for path in sources(each))
    assert max(folders.values()) <= 15, folders.most_common(1)  # with its __init__.py


def assigned(node, on_self):
    return {
        each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        if (getattr(each.value, "id", "") == "self") == on_self
    }


def test_no_class_of_the_runtime_has_many_mutable_fields():
    """A field counts if a method sets it, or if any code sets an attribute of its name."""
    runtime, compiler = (
        [ast.parse(p.read_text()) for p in sources(f)] for f in ("runtime", "compiler")
    )
    from_outside = {name for tree in (*runtime, *compiler) for name in assigned(tree, False)}
    for kind in (n for tree in runtime for n in ast.walk(tree) if isinstance(n, ast.ClassDef)):
        declared = {each.target.id for each in kind.body if isinstance(each, ast.AnnAssign)}
        methods = (each for each in kind.body if getattr(each, "name", "") != "__init__")
        mutable = {name for each in methods for name in assigned(each, True)}
        mutable |= from_outside & (declared | assigned(kind, True))
        assert len(mutable) <= 15, (kind.name, sorted(mutable))


@pytest.mark.parametrize("folder", ["fsdpc", "compiler", "runtime"])
def test_private_torch_apis_are_in_one_folder(folder):
    for path in sources(folder):
        if path.parent.name == "compat" or path.name == "internals.py":
            continue
        tree = ast.parse(path.read_text())
        assert not [name for name in imports(tree) if re.match(r"torch.*\._", name)], path
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
                own = isinstance(node.value, ast.Name) and node.value.id == "self"
                assert own or node.attr in NAMED_TUPLE, f"{path}:{node.lineno}"


@pytest.mark.installed
def test_the_wheel_holds_every_source_under_fsdpc(tmp_path):
    for name in ("fsdpc", *FOLDERS):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        names = wheel.namelist()
        entry_points = wheel.read(next(n for n in names if n.endswith("entry_points.txt"))).decode()
    expected = {f"fsdpc/{path.relative_to(ROOT)}" for each in FOLDERS for path in sources(each)}
    expected |= {"fsdpc/py.typed", *(str(path.relative_to(ROOT)) for path in sources("fsdpc"))}
    assets = [path for path in (ROOT / "compiler").rglob("*") if path.suffix in (".css", ".js")]
    expected |= {f"fsdpc/{path.relative_to(ROOT)}" for path in assets}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "[torch_dynamo_backends]\nfsdpc = " in entry_points


@pytest.mark.parametrize("count", [0.2, 2])
def test_every_sampled_case_runs_at_some_commit(count):
    samples = [sweeps.sample(range(6), count, "a test", seed) for seed in range(300)]
    assert {case for each in samples for case in each} == set(range(6))
    assert sum(map(len, samples)) == pytest.approx(300 * count, rel=0.25)
    with pytest.raises(ValueError, match="never run"):
        sweeps.sample(range(6), 0, "a test")
