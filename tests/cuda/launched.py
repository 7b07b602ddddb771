"""What torchrun starts on the stand-in: -m tests.cuda.launched FOLDER [fail]

These ranks are real processes, so fsdpc makes its own groups and its hosts talk over gloo.
"""

import os
import sys

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.support.cuda import values
from tests.support.cuda.card import card


def main(folder, fails=False):
    rank = int(os.environ["LOCAL_RANK"])
    layers = (nn.Linear(256, 256) for _ in range(4))
    model = torch.compile(nn.Sequential(*layers), backend="fsdpc", options={"kernels": "eager"})
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        model(torch.ones(4, 256)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if fails and (rank, step) == (1, 3):
            raise ValueError("bad batch")
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    print(f"rank {rank} has contexts on {card.devices_with_a_context()}\n", end="", flush=True)


if __name__ == "__main__":
    with values.computing():
        main(*sys.argv[1:])
