"""Each link is measured, and shows in the module, in `explain` and in the report."""

import json
import re
from pathlib import Path

import torch
import torch.distributed as dist

import fsdpc
from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import WeightOp
from fsdpc.passes.ir.step import Step
from fsdpc.runtime.model.interceptor import model_state_for
from tests.support.oracle import shard
from tests.support.parallel import Experts, Stack, mesh_of, split_experts, stack_loss
from tests.support.ranks import DEVICE


def experts_on_a_link_of_their_own(folder):
    torch.manual_seed(0)
    model = Stack(Experts).to(DEVICE)
    split_experts(model, mesh_of(efsdp=2, ep=2)["ep"])
    sharded = shard(model, None, dump=folder)
    stack_loss(sharded, dist.get_rank()).backward()
    with fsdpc.record(sharded, folder):
        stack_loss(sharded, dist.get_rank()).backward()
    model_state, explanation = model_state_for(sharded), fsdpc.explain(sharded)
    return list(model_state.measurements.links.values()), str(explanation)


def test_experts_have_a_link_of_their_own(ranks, tmp_path):
    (measured, text), *others = ranks(4).run(experts_on_a_link_of_their_own, str(tmp_path))
    assert all(each[0] == measured for each in others) and measured[0] != measured[1]
    assert re.search(r"\n0 +4 .* a GiB.*\n1 +2, in each of 2 parts +2.2 KiB ", text), text
    assert re.search(r"\nblocks.0.*, link 1 ", text), text
    step = Step.parse(next(Path(tmp_path).glob("rank0/plan0/*verify.mlir")).read_text())
    assert Costs.of(step).link(1).gather_latency == measured[1].gather_latency
    found = {(w.fqn.endswith(("up", "down")), w.link, w.parts) for w in step.find(WeightOp)}
    assert found == {(False, 0, 1), (True, 1, 2)}
    page = (tmp_path / "rank0/step0/report.html").read_text()
    assert "2, in each of 2 parts" in page and "1 microbatch on 4 ranks" in page
    assert json.loads((tmp_path / "rank0/step0/calibration.json").read_text())["ranks"] == 4
