"""`fsdpc.prepare(trainer)` against the same script in one process."""

import functools
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import fsdpc
from fsdpc.runtime.model.interceptor import model_state_for
from tests.integrations import jobs
from tests.integrations.jobs import EAGER, assert_same, launched, logged, train
from tests.support.jamming import always_jam
from tests.support.ranks import DEVICE, Ranks


def exported(folder, has_adapters):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    if has_adapters:
        return jobs.weights(PeftModel.from_pretrained(jobs.model(), folder))
    return jobs.weights(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("build", [jobs.plain, jobs.sft, jobs.lora, jobs.dpo])
def test_it_matches_one_process_and_resumes_and_exports(ranks, tmp_path, build):
    [alone] = ranks(1).run(train, build, tmp_path / "alone", None)
    found, _ = ranks(2).run(train, build, tmp_path / "a")
    assert_same(found["weights"], alone["weights"])
    for key in ("loss", "grad_norm"):
        assert logged(found, key) == pytest.approx(logged(alone, key), rel=1e-3)
    assert found["requests"] == []
    assert found["wire"] <= {jobs.lora: 0.2, jobs.dpo: 3.0}.get(build, 2.0)

    again, _ = ranks(2).run(train, build, tmp_path / "b", resume=tmp_path / "a/checkpoint-3")
    # A GPU adds an embedding's rows in no fixed order.
    assert_same(again["weights"], found["weights"], 1e-7 if DEVICE == "cuda" else 0)
    [loaded] = ranks(1).run(exported, tmp_path / "a/final", build is jobs.lora)
    assert_same(loaded, found["weights"], 0)


def test_evaluation_rotation_and_the_best_model_and_other_world_sizes(ranks, tmp_path):
    changes = dict(eval_strategy="steps", eval_steps=2, save_steps=2, save_total_limit=2)
    changes |= dict(load_best_model_at_end=True, metric_for_best_model="logits")
    run = functools.partial(train, jobs.plain, greater_is_better=False, **changes)
    [alone] = ranks(1).run(run, tmp_path / "alone", None)
    found, _ = ranks(2).run(run, tmp_path / "a")
    assert logged(found, "eval_rows") == [7, 7, 7]
    assert logged(found, "eval_logits") == pytest.approx(logged(alone, "eval_logits"), rel=1e-4)
    assert sorted(each.name for each in tmp_path.glob("a/check*")) == [
        "checkpoint-2",
        "checkpoint-6",
    ]
    assert_same(found["weights"], alone["weights"])
    [best], [last] = (ranks(1).run(exported, tmp_path / f"a/checkpoint-{n}", False) for n in (2, 6))
    assert_same(found["weights"], best, 0)

    for size, source in ((3, "a"), (2, "alone")):
        resume = tmp_path / source / "checkpoint-2"
        resumed = ranks(size).run(train, jobs.plain, tmp_path / f"from-{source}", resume=resume)
        assert_same(resumed[0]["weights"], last)


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("build", [jobs.sft, jobs.dpo])
def test_it_matches_with_captured_layers_on_the_simulator(ranks, tmp_path, build):
    changes = dict(max_steps=4, pad_to_multiple_of=32)
    [alone] = ranks(1).run(train, build, tmp_path / "alone", None, **changes)
    found, _ = ranks(2, "sim").run(train, build, tmp_path / "a", traces=True, **changes)
    assert_same(found["weights"], alone["weights"])
    assert found["requests"] == []


def from_meta(folder, source, **changes):
    with torch.device("meta"):
        net = jobs.model()
    net = torch.compile(net, backend="fsdpc", options=EAGER)
    fsdpc.load_pretrained(net, source)
    return jobs.plain(folder, net, **changes)


def test_bf16_gathers_for_a_model_from_meta(ranks, tmp_path):
    jobs.model().save_pretrained(tmp_path / "start")
    [alone] = ranks(1).run(train, jobs.plain, tmp_path / "alone", None, bf16=True)
    found, _ = ranks(2).run(train, jobs.plain, tmp_path / "a", bf16=True)
    assert logged(found, "loss") == pytest.approx(logged(alone, "loss"), rel=5e-3)
    assert logged(found, "loss") != logged(alone, "loss")
    build = functools.partial(from_meta, source=tmp_path / "start")
    late, _ = ranks(2).run(train, build, tmp_path / "b", {}, bf16=True)
    assert_same(late["weights"], found["weights"], 0)
    assert ranks(2).run(gathered_dtype, tmp_path / "c") == [torch.bfloat16] * 2


def gathered_dtype(folder):
    with launched():
        fsdpc.prepare(trainer := jobs.plain(folder, bf16=True), EAGER)
        assert {param.dtype for param in trainer.model.parameters()} == {torch.float32}
        [dtype] = {weight.compute_dtype for weight in model_state_for(trainer.model).weights}
        return dtype


def regress_in_bf16(folder):
    from transformers import LlamaForSequenceClassification

    config = jobs.model().config
    config.num_labels = 1
    net = LlamaForSequenceClassification(config)
    torch.nn.init.zeros_(net.score.weight)
    with launched():
        trainer = jobs.plain(folder, net, bf16=True, max_steps=1, gradient_accumulation_steps=1)
        trainer.args.average_tokens_across_devices = False
        trainer.train_dataset = [each | {"labels": 1001.0} for each in trainer.train_dataset]
        fsdpc.prepare(trainer, EAGER)
        return trainer.train().training_loss


def test_bf16_rounds_no_label(ranks, tmp_path):
    assert ranks(2).run(regress_in_bf16, tmp_path) == [1001.0**2] * 2


def write_own_files_and_start_over(folder):
    from transformers import Trainer

    class Own(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir)
            writers.append(output_dir)

    writers = []
    with launched():
        fsdpc.prepare(trainer := jobs.plain(folder, kind=Own, max_steps=2, save_steps=9), EAGER)
        trainer.create_accelerator_and_postprocess()  # as each trial of a search does
        trainer.train()
        trainer.save_model(f"{folder}/final")
        return f"{folder}/final" in writers, jobs.weights(trainer.model)


def test_only_the_first_rank_runs_a_subclasss_writer(ranks, tmp_path):
    (first, weights), (second, _) = ranks(2).run(write_own_files_and_start_over, tmp_path)
    assert first and not second
    assert_same(ranks(1).run(exported, tmp_path / "final", False)[0], weights, 0)


def with_a_models_own_save(folder):
    net = jobs.model()

    class Own(type(net)):
        def save_pretrained(self, folder, **settings):
            super().save_pretrained(folder, **settings)
            torch.save(0.3, f"{folder}/temperature.pt")

    net.__class__ = Own
    return jobs.plain(folder, net, max_steps=1)


def test_a_models_own_save_runs(ranks, tmp_path):
    found, _ = ranks(2).run(train, with_a_models_own_save, tmp_path)
    assert torch.load(tmp_path / "final/temperature.pt") == 0.3
    assert_same(ranks(1).run(exported, tmp_path / "final", False)[0], found["weights"], 0)


def with_own_step(folder, **changes):
    from transformers import Trainer

    class Own(Trainer):
        def training_step(self, model, inputs, *rest):
            loss = super().training_step(
                model, inputs | {"input_ids": inputs["input_ids"] - 1}, *rest
            )
            assert all(param.grad is not None for param in model.parameters())
            return loss

        def save_model(self, output_dir=None, **kwargs):
            super().save_model(output_dir + "/inner", **kwargs)

    return jobs.plain(folder, kind=Own, **changes)


@pytest.mark.parametrize(("budget", "reductions"), [("auto", 1), ("min", 2)])
def test_a_subclass_keeps_its_overrides(ranks, tmp_path, budget, reductions):
    [alone] = ranks(1).run(train, with_own_step, tmp_path / "alone", None)
    found, _ = ranks(2).run(train, with_own_step, tmp_path, EAGER | {"memory_budget": budget})
    assert_same(found["weights"], alone["weights"])
    assert (found["wire"] == 2) == (reductions == 1)
    assert (tmp_path / "final/inner/model.safetensors").exists()


def run_grpo(folder):
    with launched():
        trainer = jobs.grpo(folder, max_steps=3, beta=0.0)
        fsdpc.prepare(trainer, EAGER)
        before = jobs.weights(trainer.model)
        trainer.train()
        assert all(isinstance(param, DTensor) for param in trainer.model.parameters())
        after = jobs.weights(trainer.model)
        assert all((after[name] != before[name]).any() for name in before)
        return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def test_grpo_trains(ranks, tmp_path):
    first, second = ranks(2).run(run_grpo, tmp_path)
    assert first == second and len(first) == 3 and max(first) > 0


def generated(folder, shards):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    with launched():
        changes = dict(predict_with_generate=True, generation_max_length=12)
        args = Seq2SeqTrainingArguments(
            **jobs.settings(folder, per_device_eval_batch_size=2, **changes)
        )
        trainer = Seq2SeqTrainer(jobs.model(), args)
        if shards:
            fsdpc.prepare(trainer, EAGER)
        # As under DDP, this trainer keeps the rows that fill the last batch.
        return trainer.predict(jobs.examples(7, 1)).predictions[:7].tolist()


def test_prediction_with_generation(ranks, tmp_path):
    [alone] = ranks(1).run(generated, tmp_path, False)
    assert ranks(2).run(generated, tmp_path, True) == [alone] * 2


def wrong_ways(folder):
    def sharded():
        net = jobs.model().to(DEVICE)
        net.compile(backend="fsdpc", options=EAGER)
        return net

    with launched():
        with pytest.raises(RuntimeError, match=r"fsdpc\.prepare\(trainer\)"):
            jobs.plain(folder, sharded()).train()
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*fsdpc\.prepare"):
            torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(sharded()))
        with pytest.raises(TypeError, match="got a LlamaForCausalLM"):
            fsdpc.prepare(jobs.model())
        with pytest.raises(ValueError, match="'memory_budget'.*Give the option to torch.compile"):
            fsdpc.prepare(jobs.plain(folder, sharded()), {"memory_budget": "min"})
        half = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("dp", "tp"))["dp"]
        with pytest.raises(ValueError, match="gives different data to"):
            fsdpc.prepare(jobs.plain(folder), {"mesh": half})
        for name, value in dict(fsdp=True, deepspeed="a.json", save_on_each_node=True).items():
            trainer = jobs.plain(folder)
            setattr(trainer.args, name, value)
            with pytest.raises(ValueError, match=f"{name}={value!r}"):
                fsdpc.prepare(trainer)
            assert model_state_for(trainer.model) is None
        del (trainer := jobs.plain(folder)).accelerator._optimizers
        with pytest.raises(ImportError, match="_optimizers, which accelerate .* lacks"):
            fsdpc.prepare(trainer)


def test_the_wrong_ways_get_the_right_line(ranks, tmp_path):
    ranks(2).run(wrong_ways, tmp_path)


def test_importing_fsdpc_imports_no_trainer():
    extras = {"accelerate", "bitsandbytes", "diffusers", "lightning", "peft", "transformers", "trl"}
    code = f"import fsdpc.cli.main, sys; assert not {extras} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def by_hand(folder, **changes):
    net = jobs.model().to(jobs.DEVICE)
    for module in (*net.model.layers, net):
        fsdpc.fully_shard(module)
    return jobs.plain(folder, net, **changes)


def test_a_model_keeps_the_name_that_shifts_its_labels(ranks, tmp_path):
    changes = dict(label_smoothing_factor=0.1, max_steps=2, gradient_accumulation_steps=1)
    [alone] = ranks(1).run(jobs.train, jobs.plain, tmp_path / "a", None, **changes)
    found, _ = ranks(2).run(jobs.train, by_hand, tmp_path / "b", **changes)
    expected, _ = ranks(2).run(jobs.train, jobs.plain, tmp_path / "c", **changes)
    assert jobs.logged(found, "loss") == pytest.approx(jobs.logged(expected, "loss"))
    assert jobs.logged(found, "loss")[0] == pytest.approx(jobs.logged(alone, "loss")[0], rel=0.01)


def dtypes_in_forward(folder):
    net, seen = jobs.model(), {}
    net._keep_in_fp32_modules_strict = {"gate_proj.weight"}
    for name in ("gate_proj", "up_proj"):
        getattr(net.model.layers[0].mlp, name).register_forward_hook(
            lambda module, *_, name=name: seen.update({name: module.weight.dtype})
        )
    with jobs.launched():
        trainer = jobs.plain(folder, net, bf16=True, max_steps=1)
        fsdpc.prepare(trainer, jobs.EAGER)
        trainer.train()
    return seen


def test_modules_that_must_stay_in_fp32_do(ranks, tmp_path):
    found, _ = ranks(2).run(dtypes_in_forward, tmp_path)
    assert found == {"gate_proj": torch.float32, "up_proj": torch.bfloat16}


def search_batch_size(folder):
    with jobs.launched():
        changes = dict(per_device_train_batch_size=36, auto_find_batch_size=True, max_steps=3)
        trainer = jobs.plain(folder, **changes)
        fsdpc.prepare(trainer, jobs.EAGER | {"memory_budget": 600_000})
        trainer.train()
        return trainer.state.global_step, trainer.state.train_batch_size


def test_a_batch_that_passes_the_budget_shrinks(tmp_path):
    pool = Ranks(2)  # fresh, so that no model of an earlier test counts against the budget
    try:
        found = pool.run(search_batch_size, tmp_path)
    finally:
        pool.stop()
    assert found[0] == found[1] and found[0][0] == 3 and 1 < found[0][1] < 36


def train_jammed(*args, **changes):
    with always_jam():
        return train(*args, explains=True, **changes)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("build", [jobs.plain, jobs.sft, jobs.lora, jobs.dpo])
def test_a_trainer_with_its_defaults_is_jammed(ranks, tmp_path, build):
    changes = dict(gradient_accumulation_steps=3, save_strategy="no")
    [alone] = ranks(1).run(train, build, tmp_path / "alone", None, **changes)
    found, _ = ranks(2).run(train_jammed, build, tmp_path / "a", **changes)
    assert_same(found["weights"], alone["weights"])
    for key in ("loss", "grad_norm", "num_tokens"):
        assert logged(found, key) == pytest.approx(logged(alone, key), rel=1e-3)
    assert "groups of 3" in found["text"] and found["requests"] == [], found["text"]
    # DPO switches checkpointing off and on around its reference model.
    assert ("backward alone" in found["text"]) == (build is jobs.dpo), found["text"]


def with_a_last_term(folder, **changes):
    from transformers import Trainer

    class Own(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (1 + self.accelerator.sync_gradients)

    return jobs.plain(folder, kind=Own, **changes)


def test_each_jammed_microbatch_has_its_own_sync_flag(ranks, tmp_path):
    [alone] = ranks(1).run(train, with_a_last_term, tmp_path / "alone", None)
    found, _ = ranks(2).run(train_jammed, with_a_last_term, tmp_path / "a")
    assert "groups of 2" in found["text"]
    assert_same(found["weights"], alone["weights"])


def count_unscalings(folder):
    with launched(), mock.patch("transformers.trainer.has_mixed_dtensor", lambda _: True):
        fsdpc.prepare(trainer := jobs.plain(folder, max_steps=2, save_strategy="no"), EAGER)
        with mock.patch.object(trainer.accelerator, "unscale_gradients") as unscale:
            trainer.train()
        return unscale.call_count


def test_gradients_on_several_meshes_are_unscaled_before_clipping(ranks, tmp_path):
    if not hasattr(pytest.importorskip("transformers.trainer"), "has_mixed_dtensor"):
        pytest.skip("this transformers has one way to clip")
    assert ranks(2).run(count_unscalings, tmp_path) == [2, 2]
