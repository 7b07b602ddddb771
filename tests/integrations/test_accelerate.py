"""`fsdpc.prepare(accelerator)` against the same loop in one process."""

import copy

import pytest
import torch
import torch.distributed as dist

import fsdpc
from tests.integrations import jobs
from tests.integrations.jobs import EAGER, assert_same, launched
from tests.integrations.test_trainers import exported
from tests.support.oracle import traffic
from tests.support.ranks import DEVICE


def loop(folder, options=EAGER, resume=None, clips_each=False):
    from accelerate import Accelerator

    with launched(), traffic() as seen:
        accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2)
        if options is not None:
            fsdpc.prepare(accelerator, options)
        model = jobs.model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
        rows = [example["input_ids"] for example in jobs.examples(66, 0)]
        loader = torch.utils.data.DataLoader(rows, jobs.ROWS // dist.get_world_size())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if resume:
            accelerator.load_state(resume)
        norms, reductions = [], []
        for index, ids in enumerate(accelerator.skip_first_batches(loader, 4 if resume else 0)):
            seen.reduces.clear()
            seen.requests.clear()
            with accelerator.accumulate(model):
                accelerator.backward(model(input_ids=ids, labels=ids).loss)
                if accelerator.sync_gradients or clips_each:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.3).item())
                optimizer.step()
                optimizer.zero_grad()
            reductions.append(bool(seen.reduces))
            if index == 3 and not resume:
                accelerator.save_state(folder / "state")
        requests = list(seen.requests)
        accelerator.unwrap_model(model).save_pretrained(
            folder / "final",
            is_main_process=accelerator.is_main_process,
            state_dict=accelerator.get_state_dict(model),
        )
        if options is not None:
            with pytest.raises(FileNotFoundError, match="no state for model 0"):
                accelerator.load_state(folder)
        return dict(weights=jobs.weights(model), norms=norms, reduced=reductions, requests=requests)


def test_a_loop_matches_one_process_and_resumes_and_exports(ranks, tmp_path):
    [alone] = ranks(1).run(loop, tmp_path / "alone", None)
    found, _ = ranks(2).run(loop, tmp_path / "a")
    assert_same(found["weights"], alone["weights"])
    assert found["norms"] == pytest.approx(alone["norms"], rel=1e-4)
    # The data ends on an odd microbatch.
    assert found["reduced"][-5:] == [False, True, False, True, True] and not found["requests"]
    [loaded] = ranks(1).run(exported, tmp_path / "a/final", False)
    assert_same(loaded, found["weights"], 0)
    for size, source, tolerance in ((2, "a", 1e-6), (3, "a", 2e-5), (2, "alone", 2e-5)):
        again = ranks(size).run(loop, tmp_path / "b", resume=tmp_path / source / "state")
        assert_same(again[0]["weights"], found["weights"], tolerance)


@pytest.mark.parametrize(("budget", "clips_each"), [("min", False), ("auto", True)])
def test_gradients_stay_local_only_where_that_can_work(ranks, tmp_path, budget, clips_each):
    [alone] = ranks(1).run(loop, tmp_path / "alone", None, clips_each=clips_each)
    options = EAGER | {"memory_budget": budget}
    found, _ = ranks(2).run(loop, tmp_path / "a", options, clips_each=clips_each)
    assert all(found["reduced"])
    assert_same(found["weights"], alone["weights"])


def short_loop(folder, options, event):
    from accelerate import Accelerator

    with launched():
        accelerator = Accelerator(cpu=DEVICE == "cpu")
        if options is not None:
            fsdpc.prepare(accelerator, options)
        model = jobs.model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
        model, optimizer = accelerator.prepare(model, optimizer)

        def save(models, weights, folder):
            assert models == [model] and len(weights) == 1
            if accelerator.is_main_process and event == "hooks take over":
                torch.save(weights.pop(), f"{folder}/own.pt")

        def load(models, folder):
            assert models == [model]
            if event == "hooks take over":
                models.pop().load_state_dict(torch.load(f"{folder}/own.pt"))

        def train():
            for seed in range(3):
                ids = jobs.examples(1, seed)[0]["input_ids"][None].to(DEVICE)
                accelerator.backward(model(input_ids=ids, labels=ids).loss)
                optimizer.step()
                optimizer.zero_grad()

        if event.startswith("hooks"):
            accelerator.register_save_state_pre_hook(save)
            accelerator.register_load_state_pre_hook(load)
        random = torch.get_rng_state()
        if event != "nothing":
            accelerator.save_state(folder)
            dist.barrier()
        assert torch.equal(random, torch.get_rng_state()) and not optimizer.state
        if event not in ("nothing", "save"):
            train()
            accelerator.load_state(folder)
        train()
        return jobs.weights(model)


@pytest.mark.parametrize("event", ["save", "load", "hooks look", "hooks take over"])
def test_a_save_before_the_first_step_leaves_no_trace(ranks, tmp_path, event):
    [alone] = ranks(1).run(short_loop, tmp_path, None, "nothing")
    assert_same(ranks(2).run(short_loop, tmp_path, EAGER, event)[0], alone)


def log_each_microbatch(options):
    from accelerate import Accelerator

    with launched():
        accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2)
        if options is not None:
            fsdpc.prepare(accelerator, options)
        model, norms = accelerator.prepare(jobs.model()), []
        for row in jobs.examples(4, 0):
            with accelerator.accumulate(model):
                ids = row["input_ids"][None].to(DEVICE)
                accelerator.backward(model(input_ids=ids, labels=ids).loss)
                norms.append(model.lm_head.weight.grad.norm().item())
        return norms


def test_a_script_may_read_its_gradients_after_each_microbatch(ranks):
    [alone] = ranks(1).run(log_each_microbatch, None)
    assert ranks(2).run(log_each_microbatch, EAGER)[0] == pytest.approx(alone, rel=1e-4)


class Timed(torch.nn.Sequential):
    def forward(self, x, time):
        return super().forward(x), time


def call_a_copy_with_a_timestep():
    from accelerate import Accelerator

    with launched():
        accelerator = Accelerator(cpu=DEVICE == "cpu", mixed_precision="bf16")
        fsdpc.prepare(accelerator, EAGER)
        average = copy.deepcopy(accelerator.prepare(Timed(torch.nn.Linear(4, 4))))
        return average(torch.ones(4), torch.tensor(999.0))[1].item()


def test_a_copy_of_a_prepared_model_rounds_no_timestep(ranks):
    assert ranks(2).run(call_a_copy_with_a_timestep) == [999, 999]
