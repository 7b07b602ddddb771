"""Loads a checkpoint's model and adapters, once all of it is known to fit."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any, cast

import torch
from torch import Tensor, nn

from fsdpc.pretrained import internals, shards
from fsdpc.pretrained.adapters import (
    adapter_filling,
    adapter_names,
    fresh_adapters,
    rewriting_scheme,
)
from fsdpc.pretrained.buffers import computed_buffers
from fsdpc.pretrained.checkpoint import open_checkpoint
from fsdpc.pretrained.conversions import as_named
from fsdpc.pretrained.filling import Filling
from fsdpc.pretrained.skeleton import Skeleton, on_meta
from fsdpc.pretrained.storage.formats import Entry
from fsdpc.pretrained.together import listing, settled_state, together
from fsdpc.runtime import compat
from fsdpc.runtime.model.materialise import is_empty
from fsdpc.runtime.params.weight import check_not_quantized
from fsdpc.runtime.tensors.owners import weight_of

_WHAT = "fsdpc.load_pretrained"
# Constants that older releases of transformers saved.
_OBSOLETE = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$"]


def load_pretrained(model: nn.Module, name_or_folder: str | os.PathLike[str]) -> None:
    """Fills a sharded model, which may be on `meta`, or its adapters. Call it on every rank.

    `name_or_folder` is a model on the Hugging Face hub, a folder, a file or an index. A checkpoint
    that does not fit raises on every rank, and leaves the model as it was.
    """
    load_weights(model, name_or_folder, resumes=False)


def load_weights(model: nn.Module, source: str | os.PathLike[str], resumes: bool) -> None:
    """A job that `resumes` keeps the values that it has in buffers which no checkpoint holds."""
    model_state = settled_state(model, _WHAT)
    with torch.no_grad(), compat.no_torch_function():
        # Drawn from a copy of the generator, so that loading does not shift the script's numbers.
        with torch.random.fork_rng(devices=[]):
            seed = model_state.coordinator.share(
                _WHAT, int(torch.randint(1 << 31, (), device="cpu"))
            )
        with together(model_state, _WHAT):
            load = _Load(compat.unwrap(model), source, seed, resumes)
        is_first = torch.distributed.get_rank() == model_state.peers.ranks[0]
        if load.unused and is_first:
            warnings.warn(
                f"The model has no place for {listing(load.unused)} of {load.source!r}.",
                stacklevel=2,
            )
        with together(model_state, _WHAT):
            load.run(model_state.peers.device)


class _Load:
    """Building one changes nothing, and raises for all that can be known beforehand."""

    def __init__(
        self, model: nn.Module, source: str | os.PathLike[str], seed: int, resumes: bool
    ) -> None:
        self.model, self.seed = model, seed
        checkpoint = open_checkpoint(source, adapter_names(model))
        self.source = os.fspath(source)
        if checkpoint.model:
            check_not_quantized(map(weight_of, model.parameters()), "be loaded by this function")
        self.unused = [f"the adapter {name}" for name in checkpoint.left_out]
        self.fillings = [self._whole(checkpoint.model)] if checkpoint.model else []
        buffers = computed_buffers(model) if checkpoint.model else []
        self.buffers = [each for each in buffers if not resumes or is_empty(each[0])]
        for name, adapter in checkpoint.adapters.items():
            self.fillings.append(adapter_filling(model, name, adapter, self.source))
        self._check_nothing_stays_on_meta(bool(checkpoint.model))

    def _whole(self, stored: dict[str, Entry]) -> Filling:
        skeleton = Skeleton(self.model, without_adapters=True)
        filling = base = Filling(skeleton, skeleton.state(), stored)
        if filling.missing():
            # A state dict that includes adapters has PEFT's wrappers in its keys.
            wrapped = Skeleton(self.model)
            other = Filling(wrapped, wrapped.state(), stored, as_named)
            filling = min(filling, other, key=lambda each: len(each.unused()))
        for name in adapter_names(self.model) if filling is base else ():
            if scheme := rewriting_scheme(vars(cast(Any, self.model).peft_config[name])):
                raise ValueError(
                    f"The adapter {name!r} has init_lora_weights={scheme!r}, which changes the "
                    f"base weights, and loading {self.source!r} would undo that. Load the base "
                    "before get_peft_model or PeftModel.from_pretrained, and then shard."
                )
        root = skeleton.root
        optional = internals.may_be_missing(root)
        missing = [name for name in filling.missing() if not _matches(optional, name)]
        if problems := filling.problems + [f"{name} is missing" for name in missing]:
            raise ValueError(
                f"The checkpoint {self.source!r} does not fit the model: {listing(problems)}. "
                "Build the model with the checkpoint's own class and config."
            )
        buffers, harmless = dict(root.named_buffers()), _OBSOLETE + internals.may_be_unused(root)
        self.unused += [
            key for key in filling.unused() if key not in buffers and not _matches(harmless, key)
        ]
        return filling

    def _check_nothing_stays_on_meta(self, has_base: bool) -> None:
        filled = {id(real) for each in self.fillings for real in each.destinations()}
        filled |= {id(real) for real, _ in self.buffers}
        filled |= {id(real) for real, _ in fresh_adapters(self.model, self.seed)}
        left = [name for name, tensor in on_meta(self.model).items() if id(tensor) not in filled]
        if left and not has_base:
            raise ValueError(
                f"{listing(left)} would stay on 'meta': {self.source!r} holds only adapters. "
                "Load the base model first."
            )
        if left:
            raise ValueError(
                f"{listing(left)} would stay on 'meta': {self.source!r} has no such values, and "
                "fsdpc cannot compute them. Call model.to_empty(device=...) and initialise them "
                "before loading."
            )

    def run(self, device: torch.device) -> None:
        def allocated(tensor: Tensor) -> Tensor:
            if tensor.is_meta:
                shards.materialise(tensor, getattr(weight_of(tensor), "home", device))
            return tensor

        for real, value in fresh_adapters(self.model, self.seed):
            shards.put(allocated(real), value)
        for real, value in self.buffers:
            shards.put(allocated(real), value)
        for filling in self.fillings:
            for real in filling.destinations():
                allocated(real)
            filling.run()


def _matches(patterns: list[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
