"""An optimizer resumes with exactly the state that was saved, whatever its first step makes."""

import pytest
import torch
import torch.distributed as dist

from fsdpc.integrations import states
from tests.support import models
from tests.support.oracle import Pair


class Averages(torch.optim.Optimizer):
    """From its third step on, it pulls the weights towards their average."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            if group["steps"] == 3:
                group["pull"] = 0.5
            for param in (each for each in group["params"] if each.grad is not None):
                state = self.state[param]
                state["moment"] = 0.9 * state.get("moment", 0) + param.grad
                param.sub_(state["moment"], alpha=group["lr"])
                if "pull" in group:
                    state["average"] = (state.get("average", param) + param) / 2
                    param.lerp_(state["average"], group["pull"])


def resume_late_state(folder):
    pair = Pair(models.mlp, Averages, kernels=None).train(steps=4)
    states.save_optimizer([pair.model], pair.optimizer, folder)
    pair.optimizer = Averages(pair.model.parameters())
    assert states.load_optimizer([pair.model], pair.optimizer, folder)
    pair.train()


def test_state_that_a_later_step_made_is_loaded(ranks, tmp_path):
    ranks(2).run(resume_late_state, tmp_path)


def resume_from_one_process(folder, kind):
    def without_head(model, seed):
        model.blocks[0](models.rows(seed)).square().mean().backward()

    pair = Pair(models.mlp, lambda params: kind(params, lr=0.01), kernels=None)
    pair.train(without_head, steps=2)
    if pair.rank == 0:
        torch.save(pair.oracle_optimizer.state_dict(), folder / "optimizer.pt")
    dist.barrier()
    pair.optimizer = kind(pair.model.parameters(), lr=0.5)
    assert states.load_optimizer([pair.model], pair.optimizer, folder)
    pair.train()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_parameter_with_no_saved_state_starts_anew(ranks, tmp_path, kind):
    ranks(2).run(resume_from_one_process, tmp_path, kind)
