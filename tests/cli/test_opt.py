"""`fsdpc opt`, called in this process."""

import ast
import errno
import io
import os
import random
import re
import sys
from pathlib import Path

import pytest

from fsdpc.cli.main import main
from fsdpc.compiler.schedule.emitter import emit
from fsdpc.passes.ir.step import Step
from fsdpc.passes.pipeline import BY_NAME, customised, run_passes
from tests.support import ir, mutations
from tests.support.mutations import stages


@pytest.fixture
def opt(tmp_path, capsys, monkeypatch):
    """Returns the output, or with `fails` the error's line of the input, its rule and its text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(text, *flags, fails=False):
        Path("in.mlir").write_bytes(text if isinstance(text, bytes) else text.encode())
        status = main(["opt", "in.mlir", *flags])
        out, err = capsys.readouterr()
        assert fails is None or status == fails, err
        if not status:
            return out
        found = re.match(r"fsdpc opt: error: in\.mlir:(\d+):\d+: \[([a-z-]+)\] ", err)
        assert not out
        return (int(found[1]), found[2], err) if found else (0, "", err)

    yield call
    sys.modules.pop("mine", None)


def line_of(text, part):
    return next(n for n, line in enumerate(text.splitlines(), 1) if re.search(part, line))


def without(text, *parts):
    lines = text.splitlines()
    gone = {line_of(text, part) - 1 for part in parts}
    return "\n".join(line for index, line in enumerate(lines) if index not in gone)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_every_stage_verifies_and_leads_to_the_same_end(opt, microbatches):
    texts = stages(microbatches)
    program = emit(Step.parse(texts["verify"]))
    previous = texts["import"]
    for name, text in texts.items():
        assert opt(text) == text
        assert name == "import" or opt(previous, f"--{name}") == text
        assert opt(text, "--start-after", name) == texts["verify"]
        assert opt(text, "--start-after", name, "--emit-python") == program
        previous = text
    assert opt(texts["import"], "--passes", "all") == texts["verify"]


def test_passes_run_in_the_order_given(opt):
    texts = stages(1)
    flags = [
        "--defer-products",
        "--bucket",
        "--passes",
        "peel,insert-all-gathers",
        "--insert-reduce-scatters",
    ]
    assert opt(texts["import"], *flags) == texts["insert-reduce-scatters"]
    line, rule, error = opt(texts["insert-all-gathers"], "--bucket", fails=True)
    assert (line, rule) == (line_of(texts["insert-all-gathers"], "fsdp.bucket"), "precondition")
    assert "in the pass bucket" in error


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_pass_that_is_moved_up_is_refused_or_changes_nothing(opt, microbatches):
    texts, (*names, _) = stages(microbatches), BY_NAME
    program, refused = emit(Step.parse(texts["verify"])), 0
    for late in range(1, len(names)):
        for early in (late - 1, late // 2):
            order = list(names)
            order.insert(early, order.pop(late))
            result = opt(texts["import"], "--passes", ",".join(order), "--emit-python", fails=None)
            refused += result != program
            assert result == program or f"{names[late]} needs what" in result[2], ",".join(order)
    assert refused >= len(names)


def test_a_pass_is_refused_while_one_that_it_needs_is_pending(opt):
    _, rule, error = opt(stages(1)["bucket"], "--assign-streams", fails=True)
    assert rule == "precondition" and "Run insert-all-gathers before it" in error


def test_streams_and_files(opt, monkeypatch, capsys):
    text = stages(1)["verify"]
    assert opt(text, "-o", "out.mlir", "--no-locations") == ""
    bare = Path("out.mlir").read_text()
    assert bare == Step.parse(text).text() == opt(bare)
    opt("nonsense", "-o", "out.mlir", fails=True)
    assert Path("out.mlir").read_text() == bare
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["opt", "-"]) == 0 and capsys.readouterr().out == text
    assert main(["opt", "absent.mlir"]) == 1 and "cannot read absent" in capsys.readouterr().err
    assert "cannot write" in opt(text, "-o", "absent/out.mlir", fails=True)[2]
    assert main(["opt", "--list-passes"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(BY_NAME)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_finished_module_cannot_lose_anything(opt, microbatches):
    text = stages(microbatches)["verify"]
    last = re.findall(r'(%\d+) = "fsdp.reduce_scatter"', text)[-1]
    head, _, tail = text.rpartition(f'{last} = "fsdp.reduce_scatter"')
    unreduced = head + "//" + tail.replace(f'"fsdp.wait"({last})', "//")
    no_streams = re.sub(r'stream = "[a-z-]+"(, )?', "", text).replace(", }", "}")
    for edited, rules in [
        (without(text, '"fsdp.reshard"'), "leak budget"),
        (without(text, r'^ *"fsdp.wait"'), "stream-race reduce-once"),
        (without(text, '= "fsdp.wait"'), "syntax"),
        (no_streams, "stream-race"),
        (unreduced, "reduce-once"),
        (text.replace("budget = 1000", "budget = 500", 1), "budget"),
    ]:
        for flags in ([], ["--emit-python"], ["--prefetch"]):
            assert opt(edited, *flags, fails=True)[1] in rules.split()
    assert opt(no_streams, fails=True)[0] == line_of(text, "fsdp.all_gather")
    assert "stream =" not in opt(no_streams, "--no-verify")
    assert "drop --no-verify" in opt(text, "--no-verify", "--emit-python", fails=True)[2]


def test_an_unfinished_module_follows_the_rules_that_apply(opt):
    texts = stages(1)
    assert opt(without(texts["prefetch"], '"fsdp.reshard"'), fails=True)[1] == "leak"
    assert opt(without(texts["plan"], r'^ *"fsdp.wait"'), fails=True)[1] == "stream-race"
    assert opt(texts["bucket"], "--verify", fails=True)[1] == "use-before-wait"
    assert "still needs insert-all-gathers" in opt(texts["bucket"], "--emit-python", fails=True)[2]


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ('"fsdp.loss"()', '"fsdp.loss"(', "syntax"),
        ('"fsdp.loss"()', '"fsdp.lost"()', "dialect"),
        ('"fsdp.reshard"', '"fsdp.wait"', "dialect"),
        ("bytes = 100 : i64", 'bytes = "many"', "dialect"),
        ("bytes = 100", "bytes = -100", "attribute"),
        ("bytes = 100 : i64", f"bytes = {1 << 100} : i128", "attribute"),
        ("ranks = 2", "ranks = 0", "attribute"),
        ("ranks = 2", "rank = 2", "attribute"),
        ("ranks = 2", "ranks = loc(unknown)", "syntax"),
        ("ranks = 2", "ranks = #loc1", "syntax"),
        ("ranks = 2", "ranks = " + "[" * 100_000, "syntax"),
        ("live = 100 : i64", 'live = "N/0"', "attribute"),
        ("live = 100 : i64", f'live = "{"-" * 100_000}1"', "attribute"),
        ('fqn = "l1"', 'fqn = "l0"', "structure"),
        ('fqn = "l1"', r'fqn = "\FF"', "syntax"),
        ("{stream", "{retain, stream", "attribute"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_give_the_line_in_the_file(opt, old, new, rule):
    text = stages(1)["verify"]
    line = line_of(text, re.escape(old))
    assert opt(text.replace(old, new, 1), fails=True)[:2] == (line, rule)


@pytest.mark.parametrize("name", ["wait", "bucket", "all_gather", "reshard", "backward", "loss"])
def test_ops_of_the_wrong_shape(opt, name):
    text = ir.text("loss")
    for shape in ["() : () -> index", "(%i, %i) : (index, index) -> ()", "() ({}) : () -> ()"]:
        edited = re.sub(r'"fsdp.loss".*', f'"fsdp.{name}"{shape}', text)
        assert opt(edited, fails=True)[0] == line_of(text, "fsdp.loss")


def test_a_budget_that_no_plan_meets(opt):
    text = stages(1)["import"].replace("budget = 1000", "budget = 10")
    line, rule, error = opt(text, "--passes", "all", fails=True)
    assert (line, rule) == (line_of(text, "budget"), "budget") and "least that would do" in error


def test_sizes_whose_sum_is_too_large(opt):
    text = stages(1)["import"].replace('"bytes"', '"auto"').replace("= 100 :", f"= {1 << 62} :")
    _, rule, error = opt(text, "--passes", "all", fails=True)
    assert rule == "attribute" and "64 bits" in error


def test_files_that_are_no_step(opt):
    assert opt(b"", fails=True)[:2] == (1, "structure")
    assert opt(b"\n\nML\xefR", fails=True)[:2] == (3, "syntax")
    assert opt("\nfunc.func private @step(index)", fails=True)[:2] == (2, "structure")
    assert "not a region's" in opt("func.func private @f(!torch.int)", fails=True)[2]
    for growth in ("[#a{0}]", "[#a{0}, #a{0}]"):
        chain = [f"#a{n + 1} = {growth.format(n)}" for n in range(1000)]
        assert opt("\n".join(["#a0 = 1", *chain]), fails=True)[1] == "syntax"


def test_damaged_modules_get_an_error_or_a_valid_result(opt):
    outcomes = set()
    for seed in range(120):
        text, flags = mutations.case(random.Random(seed))
        result = opt(text, *flags, fails=None)
        if isinstance(result, str):
            (ast.parse if "--emit-python" in flags else Step.parse)(result)
            outcomes.add("valid")
        else:
            assert 1 <= result[0] <= text.count("\n") + 1, (seed, result)
            outcomes.add(result[1])
    assert outcomes >= {"valid", "syntax", "dialect", "attribute", "precondition", "stream-race"}


def test_names_stay_data_in_the_program(opt):
    name = 'x\')\n"""; marker() # é'
    quoted = "".join(f"\\{byte:02X}" for byte in name.encode())
    text = re.sub(r'"(l0|gather)"', lambda _: f'"{quoted}"', stages(1)["verify"])
    nodes = list(ast.walk(ast.parse(opt(text, "--emit-python"))))
    assert name in [node.value for node in nodes if isinstance(node, ast.Constant)]
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    assert {each.partition(".")[0] for each in called} == {"rt", "range"}


def test_a_users_pass(opt):
    Path("mine.py").write_text(
        "def unstream(step):\n"
        "    print('noise')\n"
        "    for op in step.ops():\n"
        "        op.set(stream=None)\n"
        "def divide(step):\n"
        "    1 / 0\n"
    )
    text = stages(1)["verify"]
    assert opt(text, "--passes", "mine:unstream,assign-streams") == text
    assert "after the pass unstream" in opt(text, "--passes", "mine:unstream", fails=True)[2]
    for name, message in [
        ("mine:divide", "divide raised ZeroDivisionError"),
        ("mine:absent", "has no attribute 'absent'"),
        ("absent:f", "No module named 'absent'"),
        ("mine:__name__", "Name a function"),
        ("prefech", "no pass 'prefech'"),
    ]:
        assert message in opt(text, "--passes", name, fails=True)[2]


def test_the_documented_pass(opt):
    page = (Path(__file__).parents[2] / "docs" / "passes.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("mine.py").write_text(code)
    exec(code, names := {})
    texts = {}
    passes = customised(names["options"]["passes"], "options")
    step = ir.chain(6, microbatches=4, gather_seconds_per_byte=2e-2, budget=1500)
    run_passes(step, passes, lambda name, step: texts.update({name: step.text()}))

    def furthest(name):
        return max(map(int, re.findall(r"ahead = (\d+)", texts[name])))

    assert furthest("plan") > furthest("prefetch-one-site") == 1
    (flags,) = re.findall(r"`fsdpc opt FILE (--passes mine:.*?)`", page)
    assert opt(texts["plan"], *flags.split()) == texts["verify"]


def test_a_planned_module_is_not_planned_again(opt):
    assert opt(stages(1)["plan"], "--plan", fails=True)[1] == "precondition"


@pytest.mark.parametrize("setting", ["resident", "sync = false"])
def test_a_buckets_weights_agree_and_an_older_modules_take_the_firsts(opt, setting):
    step = ir.parse("forward a %sa %sb; loss; backward a %sa %sb -> %sa %sb")
    text = ir.run(step, BY_NAME["bucket"]).text().replace('fqn = "a"', f'fqn = "a", {setting}')
    line, rule, error = opt(text, fails=True)
    assert (line, rule) == (line_of(text, "fsdp.bucket"), "attribute")
    assert f"'a' and 'b', which differ in {setting.split()[0]}" in error
    older = without(re.sub(r", fsdp.version = 3 : i64", "", text), "fsdp.update")
    assert sum(setting in line for line in opt(older).splitlines() if "fqn" in line) == 2


def test_paths_and_files_as_users_have_them(opt, monkeypatch, tmp_path):
    text = stages(1)["verify"]
    assert opt(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == text
    monkeypatch.setenv("HOME", str(tmp_path))
    (kept := Path("kept.mlir")).touch(0o640)
    (link := Path("link.mlir")).symlink_to(kept)
    opt(text, "--output=~/link.mlir")
    assert link.is_symlink() and kept.read_text() == text and kept.stat().st_mode & 0o777 == 0o640
    with pytest.raises(SystemExit):
        opt(text, "-o", "folder/")
    assert not Path("folder").exists()
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        opt(text, "-o", "pipe")
        assert pipe.read() == text


def test_a_full_disk_leaves_the_output_as_it_was(opt, monkeypatch):
    def fill_up(path, *_, **__):
        path.write_bytes(b"modu")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_up)
    assert "No space" in opt(text := stages(1)["verify"], "-o", "in.mlir", fails=True)[2]
    assert os.listdir() == ["in.mlir"] and Path("in.mlir").read_text() == text
