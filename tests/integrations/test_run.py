"""`fsdpc run` on scripts that do not mention fsdpc, against the same scripts in one process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fsdpc.cli.main import main
from tests.integrations import jobs
from tests.integrations.jobs import assert_same
from tests.integrations.launching import in_new_ranks, run, run_alone
from tests.test_project import ROOT

SCRIPTS = Path(__file__).parent / "scripts"


def trl_job(folder, name, ranks, **changes):
    """A YAML file as users write it. Returns the arguments."""
    if not (folder / "model").exists():
        jobs.model().save_pretrained(folder / "model")
        jobs.tokenizer().save_pretrained(folder / "model")
        columns = ("text",) if name == "sft" else ("prompt", "chosen", "rejected")
        rows = zip(*(jobs.sentences(72, seed) for seed in range(len(columns))), strict=True)
        (folder / "data").mkdir()
        lines = (json.dumps(dict(zip(columns, row, strict=True))) for row in rows)
        (folder / "data/train.jsonl").write_text("\n".join(lines))
    settings = (
        dict(model_name_or_path=folder / "model", dataset_name=folder / "data", report_to="none")
        | dict(per_device_train_batch_size=6 // ranks, gradient_accumulation_steps=2, bf16="false")
        | dict(max_steps=6, save_steps=3, logging_steps=1, learning_rate=0.01, adam_epsilon=0.0001)
        | dict(output_dir=folder / str(ranks), disable_tqdm="true", dtype="float32")
        | changes
    )
    (path := folder / "job.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))
    return "-m", f"trl.scripts.{name}", "--config", path


def export(folder):
    from transformers import AutoModelForCausalLM

    if (adapters := folder / "adapter_model.safetensors").exists():
        return load_file(adapters)
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [file] = folder.rglob("events.out.*")
    return set(EventAccumulator(str(file)).Reload().Tags()["scalars"])


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize(
    ("name", "load", "changes"),
    [
        ("sft", "sharded", {}),
        ("dpo", "sharded", {}),
        pytest.param("sft", "sharded", dict(use_peft="true"), marks=pytest.mark.sampled(1)),
        pytest.param("sft", "auto", {}, marks=pytest.mark.sampled(1)),
        pytest.param(
            "dpo", "sharded", dict(precompute_ref_log_probs="true"), marks=pytest.mark.sampled(1)
        ),
    ],
    ids=str,
)
def test_trls_scripts_from_yaml(tmp_path, monkeypatch, name, load, changes):
    """The ranks get the file of a job that ran under FSDP2."""
    if "use_peft" in changes:
        changes = changes | dict(lora_dropout=0, lora_target_modules="[q_proj, v_proj]")
    run_alone(*trl_job(tmp_path, name, 1, **changes))
    fsdp = dict(fsdp="true", report_to="tensorboard")
    run(2, "--load", load, *trl_job(tmp_path, name, 2, **changes, **fsdp))
    assert_same(export(tmp_path / "2"), expected := export(tmp_path / "1"))
    assert {"train/loss", "train/fsdpc/tokens_per_second"} <= scalars(tmp_path / "2")
    changes = changes | dict(resume_from_checkpoint=tmp_path / "2/checkpoint-3")
    run(3, "--load", load, *trl_job(tmp_path, name, 3, **changes))
    assert_same(export(tmp_path / "3"), expected)


def unet(folder):
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = dict(down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2)
    sizes = dict(block_out_channels=(8, 8), norm_num_groups=2, layers_per_block=1)
    (model := UNet2DModel(8, 1, 1, **blocks, **sizes)).save_pretrained(folder / "unet")
    return model


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("flags", [(), ("--lora",)], ids=["whole", "lora"])
def test_a_script_in_the_style_of_diffusers(tmp_path, flags):
    from diffusers import DDPMPipeline

    def command(name):
        folders = "--pretrained", tmp_path, "--output_dir", tmp_path / name
        return SCRIPTS / "diffusion.py", *folders, *flags

    def results(folder):
        found = torch.load(folder / "last.pt") | load_file(folder / "sample.safetensors")
        exported = {} if flags else DDPMPipeline.from_pretrained(folder).unet.state_dict()
        return found | {f"averaged {name}": each for name, each in exported.items()}

    unet(tmp_path)
    run_alone(*command("1"))
    run(2, "--load", "sharded", *command("2"))
    run(
        3,
        "--load",
        "sharded",
        *command("3"),
        "--resume_from_checkpoint",
        tmp_path / "2/checkpoint-2",
    )
    for name in "23":
        assert_same(results(tmp_path / name), results(tmp_path / "1"), 1e-4)
    assert {"train_loss", "fsdpc/step_seconds"} <= scalars(tmp_path / "2")


LOOP = """
import os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
import huggingface_hub.constants, neighbour, torch
from accelerate import Accelerator

assert huggingface_hub.constants.HF_HUB_OFFLINE and __name__ == "__main__"
accelerator = Accelerator()
model = torch.nn.Linear(4, 4).bfloat16()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
accelerator.backward(model(torch.ones(4).bfloat16()).sum())
optimizer.step()
if accelerator.is_main_process:
    torch.save(model.state_dict(), "weights.pt")
    print("ran", sys.argv[1:], accelerator.num_processes, type(model.weight).__name__)
"""
FSDP2_CONFIG = """
distributed_type: FSDP
num_processes: 2
mixed_precision: bf16
fsdp_config: {fsdp_version: 2, fsdp_cpu_ram_efficient_loading: true}
"""


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_under_the_real_launchers(tmp_path, launcher):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").touch()
    (tmp_path / "code/train.py").write_text(LOOP)
    (tmp_path / "fsdp2.yaml").write_text(FSDP2_CONFIG)
    launch = {
        "torchrun": "torch.distributed.run --standalone --nproc-per-node 2",
        "accelerate": "accelerate.commands.launch --config_file fsdp2.yaml --main_process_port 0",
    }[launcher]
    ours = "-m fsdpc run --kernels eager --memory-budget 60M code/train.py --lr 1e-5 -m x --dump y"
    done = subprocess.run(
        [sys.executable, "-m", *launch.split(), *ours.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=200,
    )
    expected = "ran ['--lr', '1e-5', '-m', 'x', '--dump', 'y'] 2 ShardedTensor"
    assert done.returncode == 0 and expected in done.stdout, done.stderr
    assert ("in place of the FSDP" in done.stderr) == (launcher == "accelerate")
    # Accelerate's FSDP keeps float32 masters under mixed precision, and its DDP does not.
    weight = torch.load(tmp_path / "weights.pt")["weight"]
    dtype = torch.float32 if launcher == "accelerate" else torch.bfloat16
    assert (weight.shape, weight.dtype) == ((4, 4), dtype)


ENDINGS = """
import sys, torch, torch.distributed as dist
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

folder = sys.argv[1]
data = [{"input_ids": torch.arange(8) + i, "labels": torch.arange(8) + i} for i in range(8)]
args = TrainingArguments(folder, max_steps=2, save_strategy="no", report_to=[])
trainer = Trainer(AutoModelForCausalLM.from_pretrained(f"{folder}/base"), args, train_dataset=data)
trainer.train()
trainer.save_model(f"{folder}/all")
if trainer.is_world_process_zero():
    trainer.save_model(f"{folder}/alone")
dist.barrier()
if trainer.is_world_process_zero():
    trainer.model.save_pretrained(f"{folder}/last")
    trainer.model.save_pretrained(f"{folder}/by position", True, trainer.model.state_dict())
dist.destroy_process_group()
"""


def test_the_first_rank_saves_alone_as_under_ddp(tmp_path):
    jobs.model().save_pretrained(tmp_path / "base")
    (tmp_path / "train.py").write_text(ENDINGS)
    run(2, tmp_path / "train.py", tmp_path)
    for name in ("alone", "last", "by position"):
        assert_same(export(tmp_path / name), export(tmp_path / "all"), 0)


def outcome(folder, code, *arguments):
    """The exit status or the error, and what was written to stderr."""
    import contextlib
    import io

    os.chdir(folder)
    Path("train.py").write_text(code)
    with jobs.launched(), contextlib.redirect_stderr(errors := io.StringIO()):
        try:
            return main(["run", *arguments]), errors.getvalue()
        except (Exception, SystemExit) as error:
            return repr(error), errors.getvalue()


ARGUMENTS = "from transformers import TrainingArguments as T; T('x', {}); raise KeyError"
LAYOUT = "from accelerate import *; Accelerator(parallelism_config=ParallelismConfig({}))"
OWN_LINE = "import torch; torch.compile(torch.nn.Linear(2, 2), backend='fsdpc'); exit()"
OWN_BUDGET = """import fsdpc, torch
model = torch.compile(torch.nn.Linear(2, 2), backend="fsdpc", options={})
model(torch.ones(2)).sum().backward()
exit(str(fsdpc.explain(model)))"""
OWN_OPTIONS = "import accelerate, fsdpc; fsdpc.prepare(accelerate.Accelerator(), {}); exit(7)"


@pytest.mark.parametrize(
    ("code", "arguments", "status", "message"),
    [
        ("", "train.py", 1, "no model was sharded.*add model = torch.compile"),
        ("import accelerate; accelerate.Accelerator(); exit(0)", "-m train", 1, "no model was"),
        (OWN_LINE, "-- train.py", 0, "^$"),
        (OWN_BUDGET.format({"kernels": "eager"}), "--memory-budget 77M train.py", "77.0 MiB", ""),
        (OWN_BUDGET.format({"memory_budget": 9}), "--memory-budget 7M train.py", "Remove one", ""),
        ("exit(3)", "train.py", "SystemExit(3)", "^$"),
        ("raise BrokenPipeError", "train.py", "BrokenPipeError", "^$"),
        (OWN_LINE, "--layers Blok --layers Linear train.py", 0, "skipped 'Blok'"),
        ("exit()", "train.py --help", "SystemExit(None)", "^$"),
        ("", "", 1, "Give a script"),
        ("", "trian.py", 1, "There is no file 'trian.py'"),
        ("", "-m trl.script.sft", 1, "There is no module 'trl.script.sft'"),
        ("", "--memory-budget 60 gigs train.py", 1, "--memory-budget is '60', .* Add a unit"),
        ("", "--memory-budget 60Gx train.py", 1, "--memory-budget is '60Gx'. Give"),
        (ARGUMENTS.format("deepspeed='a.json'"), "train.py", "Remove deepspeed=", ""),
        (ARGUMENTS.format("save_on_each_node=True"), "train.py", "save_on_each_node=True", ""),
        (LAYOUT.format("cp_size=2"), "train.py", "cp_size=2", ""),
        (OWN_OPTIONS.format({"recompute": False}), "--kernels eager train.py", "Exit(7)", ""),
        (OWN_OPTIONS.format({"kernels": "inductor"}), "--kernels eager train.py", "before", ""),
    ],
)
def test_how_it_ends(tmp_path, code, arguments, status, message):
    import re

    [(found, errors)] = in_new_ranks(1, outcome, tmp_path, code, *arguments.split())
    assert str(status) in str(found) and type(status) is type(found), (found, errors)
    assert re.search(message, errors), errors
