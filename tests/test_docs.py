"""Every block of code in the docs runs, every link leads somewhere, and the manual is short."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import yaml

from tests.integrations import jobs
from tests.integrations.launching import in_new_ranks
from tests.test_project import ROOT

FOR_USERS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*FOR_USERS, *sorted(ROOT.glob("docs/internals/*.md"))]
NAME = "Qwen/Qwen3-8B"  # a folder of that name holds a tiny model


def blocks(page, *kinds):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [code for kind, code in found if kind in kinds]


def with_blocks(kind):
    pages = [page for page in PAGES if blocks(page, kind)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def test_the_pages_for_users_are_short():
    assert sum(len(page.read_text().split()) for page in FOR_USERS) <= 15_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_blocks_say_what_they_are(page):
    for path, _, anchor in (each.partition("#") for each in re.findall(LINK, page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], path
    # Text and MLIR are what programs print. test_dump.py compares those of its page with a dump.
    known = blocks(page, "python", "sh", "yaml", "json", "text", "mlir")
    assert 2 * len(known) == len(re.findall(r"^```", page.read_text(), re.MULTILINE))


LINK = r"\]\((?!https:)([^)]+)\)"


@pytest.fixture
def folder(tmp_path):
    """A working directory with what the pages name."""
    model = jobs.model()
    model.save_pretrained(tmp_path / NAME)
    jobs.tokenizer().save_pretrained(tmp_path / NAME)
    (data := tmp_path / "trl-lib/Capybara").mkdir(parents=True)
    rows = (json.dumps({"text": each}) for each in jobs.sentences(64, 0))
    (data / "train.jsonl").write_text("\n".join(rows))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


# What a page's Python takes for granted.
GIVEN = f"""
import lightning, torch, torch.distributed as dist, torch.nn.functional as F
from accelerate import Accelerator
from datasets import Dataset
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import fsdpc
from tests.integrations import jobs

name, device, ranks, sent = {NAME!r}, "cpu", dist.get_world_size(), {{}}
send_to_engine = sent.__setitem__
plain_model, model = jobs.model(), jobs.model()
ids = torch.randint(37, (2, 8))
batch = dict(input_ids=ids, labels=ids)
microbatches, loader = [batch] * 2, torch.utils.data.DataLoader(jobs.examples(8, 0), 2)
data = Dataset.from_dict(dict(text=jobs.sentences(8, 0)))
model.compile(backend="fsdpc")
model(**batch).loss.backward()
(optimizer := torch.optim.AdamW(model.parameters())).step()
if "SFTTrainer" in code:
    args = SFTConfig(**jobs.settings("out", max_steps=2))
"""


def run_python(folder, page):
    os.chdir(folder)
    os.environ["TORCHELASTIC_RUN_ID"] = "docs"  # so that Lightning starts no processes
    for code in blocks(page, "python"):
        with jobs.launched():
            exec(GIVEN, names := {"code": code, "__name__": "page"})
            exec(compile(code, page, "exec"), names)
            if "options" in names:  # the block only makes them
                compiled = torch.compile(jobs.model(), backend="fsdpc", options=names["options"])
                compiled(**names["batch"]).loss.backward()
        dist.barrier()


@with_blocks("python")
def test_python(folder, page):
    in_new_ranks(2, run_python, folder, page)


# The pages' jobs, made small.
SMALLER = {
    r"--nproc-per-node [28]": "--standalone --nproc-per-node 2",
    r"--nproc-per-node 4": "--standalone --nproc-per-node 1",
    r"max_steps: 1000": "max_steps: 4",
    r"save_steps: 500": "save_steps: 2",
    r"checkpoint-500": "checkpoint-2",
}
SHELL = f"""
set -e
make() {{ command make -n -C {ROOT} "$@" > /dev/null; }}
pip() {{ grep -q "^$(sed 's/.*\\[\\(.*\\)]/\\1/' <<< "$2") = " {ROOT}/pyproject.toml; }}
fsdpc() {{ python -m fsdpc "$@"; }}
scontrol() {{ echo localhost; }}
srun() {{
    shift
    export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2
    SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
    SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
    wait $!
}}
"""
STEP = "model(torch.ones(2)).sum().backward(); assert torch.distributed.get_world_size() == 2"
SCRIPTS = {
    "train.py": "import accelerate; model = accelerate.Accelerator().prepare({})",
    "loop.py": "import fsdpc; model = torch.compile({}, backend='fsdpc')",
}


def smaller(code):
    for pattern, replacement in SMALLER.items():
        code = re.sub(pattern, replacement, code)
    return code


def run_shell(folder, script, **variables):
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        port = str(probe.getsockname()[1])
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    variables |= dict(PATH=path, PYTHONPATH=str(ROOT), MASTER_PORT=port, CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.sampled(2)
@with_blocks("sh")
def test_shell(folder, page):
    for code in blocks(page, "yaml"):
        assert yaml.safe_load(code)
        (folder / code.split()[1]).write_text(smaller(code))
    for name, line in SCRIPTS.items():
        (folder / name).write_text(f"import torch; {line.format('torch.nn.Linear(2, 2)')}; {STEP}")
    # Compiling would take most of the time. A forecast needs its graphs.
    eager = {} if page.name in ("forecast.md", "dumps.md") else {"TORCHDYNAMO_DISABLE": "1"}
    done = run_shell(folder, SHELL + smaller("".join(blocks(page, "sh"))), **eager)
    if page.name == "forecast.md":
        [shown] = blocks(page, "text")
        assert all(line in done.stdout for line in shown.splitlines() if line != "...")


@with_blocks("json")
def test_device_files(tmp_path, page):
    from fsdpc.compiler.offline.devices import find_device

    for code in blocks(page, "json"):
        (path := tmp_path / "device.json").write_text(code)
        assert find_device(str(path)).memory_bytes == json.loads(code)["memory_gib"] << 30


@pytest.mark.sampled(0.5)
def test_the_demo_prints_only_its_own_lines(tmp_path):
    done = run_shell(tmp_path, f"python {ROOT}/examples/demo.py")
    assert done.stderr == "" and "step 40/40" in done.stdout and "tokens/s" in done.stdout
