"""What `fsdpc plan` reads, and how it refuses bad input."""

import json

import pytest
import torch

from fsdpc.compiler.offline import limits
from tests.cli.test_plan_command import CALIBRATION, HERE, Tied

SMALL = {"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
CONFIGS = {
    "mixtral": {**SMALL, "intermediate_size": 64, "num_key_value_heads": 2},
    "t5": {"d_model": 64, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0},
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", CONFIGS)
def test_hugging_face_configs(kind, plan, tmp_path):
    transformers = pytest.importorskip("transformers")
    # Kernels from a hub are code, so a config must not be able to ask for them.
    config = {"model_type": kind, "attn_implementation": "someone/kernel", **CONFIGS[kind]}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    result = plan(tmp_path, "--world-size 2 --device h100 --seq 16")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
        real = getattr(transformers, result["model"])(config)
    assert result["parameters"] == real.num_parameters() and result["layers"] == 2
    assert result["fits"] and result["wire_bytes"] >= 6 * real.num_parameters()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        ("{", "is not JSON"),
        ("[]", "must hold a JSON object"),
        ('{"model_type": "nonesuch"}', "'nonesuch'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "not a valid llama config"),
        ('{"model_type": "vit"}', "no language model"),
    ],
)
def test_a_bad_config_gets_one_line(content, words, refusal, tmp_path):
    pytest.importorskip("transformers")
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    assert words in refusal(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("kind", "counts", "words"),
    [
        ("llama", {"num_hidden_layers": 10**9}, "1,000,000,000, and the limit is 1,024 layers"),
        ("gpt2", {"n_layer": 1025}, "1,024 layers"),
        ("t5", {"num_decoder_layers": 1e9}, "1,024 layers"),
        ("qwen3", {"num_hidden_layers": 10**9}, "1,024 layers"),
        ("gpt_neo", {"attention_types": [[["global"], 10**9]]}, "1,024 layers"),
        ("gemma3", {"text_config": {"num_hidden_layers": 10**9}}, "'text_config.num_hidden_"),
        ("qwen3_5", {"vision_config": {"depth": 10**9}}, "'vision_config.depth'"),
        ("mixtral", {"num_local_experts": 10**9}, "65,536 experts"),
        ("llama", {"num_labels": 10**9}, "1,048,576 labels"),
    ],
)
def test_an_absurd_config_is_refused_before_its_class_sees_it(
    kind, counts, words, refusal, tmp_path, monkeypatch
):
    monkeypatch.delattr(pytest.importorskip("transformers").PretrainedConfig, "from_dict")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **counts}))
    assert words in refusal(tmp_path)


def test_sizes_and_counts_at_the_limit_are_accepted():
    sizes = {"vocab_size_per_layer_input": 262_144, "block_size": 8192, "expert_capacity": 10**6}
    limits.check_counts({"num_hidden_layers": 1024, "num_experts": 65_536, **sizes}, "config")


def test_a_huge_config_file_is_refused(refusal, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    with (path := tmp_path / "config.json").open("wb") as file:
        file.truncate(limits.MOST_FILE_BYTES + 1)
    monkeypatch.setattr(transformers.utils, "cached_file", lambda *_: str(path))
    assert "limit of 32 MiB" in refusal(path)
    assert "limit of 32 MiB" in refusal("someone/model")


def test_building_stops_at_too_many_tensors(refusal, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(limits, "MOST_TENSORS", 10)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SMALL}))
    assert "more than 10 parameter tensors" in refusal(tmp_path)
    Tied()  # the count has ended


def test_a_models_own_code_runs_only_if_asked(refusal, tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    assert "--trust-remote-code" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("absent", "", "cannot be imported"),
        ("WIDTH", "", "Name a function"),
        ("Tied", "", "Give --seq"),
        ("Tied", "--seq 8 --layers Blok", "'Block'"),
        ("Tied", "--batch 4096 --seq 8192", "not the whole step"),
        ("Tied", "--replicas 3", "must divide"),
        ("Tied", "--budget lots", "--budget is 'lots'"),
        ("Tied", "--budget 60", "--budget is '60'"),
        ("Tied", "--host-budget 200", "--host-budget is '200'"),
        ("Tied", "--device-memory 80", "--device-memory is '80'"),
        ("Tied", "--budget 1TB", "more than the device's"),
        ("Tied", "--report absent/plan.html", "a folder that exists"),
        ("frozen", "--seq 8", "needs a gradient"),
        ("experts", "--batch 2", "would change nothing"),
        ("branches_on_weights", "", "from the values of its weights"),
    ],
)
def test_bad_input_gets_one_line(name, flags, words, refusal):
    assert words in refusal(f"{HERE}:{name}", f"--world-size 2 --device h100 {flags}")


@pytest.mark.parametrize(
    "change",
    [{"format": 2}, {"ranks": 0}, {"link": {}}, {"memory_bytes_per_second": float("nan")}],
    ids=str,
)
def test_a_bad_calibration_gets_one_line(change, refusal, tmp_path):
    (path := tmp_path / "calibration.json").write_text(json.dumps(CALIBRATION | change))
    error = refusal(f"{HERE}:Tied", f"--world-size 2 --calibration {path}")
    assert "fsdpc.record" in error and next(iter(change)).replace("link", "gather") in error


def test_a_path_to_code_is_told_from_a_config(refusal):
    assert "Give module:function" in refusal("./examples/model.py:build")
