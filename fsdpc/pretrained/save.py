"""Streams a sharded model through the first rank into a folder."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdpc.pretrained import folder as folders
from fsdpc.pretrained import shards
from fsdpc.pretrained.adapters import adapter_names, needs_only_adapters, write_adapters
from fsdpc.pretrained.checkpoint import DIFFUSERS
from fsdpc.pretrained.conversions import Conversion, is_diffusers, is_transformers, match, revert
from fsdpc.pretrained.skeleton import Skeleton, on_meta
from fsdpc.pretrained.storage.files import Stored
from fsdpc.pretrained.together import listing, settled_state, together
from fsdpc.runtime import compat
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.params.weight import check_not_quantized
from fsdpc.runtime.tensors.owners import weight_of

_WHAT = "fsdpc.save_pretrained"


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes what `from_pretrained` loads, or a PEFT model's adapters. Call it on every rank.

    The first rank writes. The folder's previous save stays whole until the new one is.
    """
    model_state, staging = settled_state(model, _WHAT), None
    model = compat.unwrap(model)
    try:
        with torch.no_grad(), compat.no_torch_function():
            with together(model_state, _WHAT):
                if empty := list(on_meta(model)):
                    raise ValueError(
                        f"There are no values to save for {listing(empty)}, on 'meta'. "
                        "Load or initialise the model first."
                    )
                if dist.get_rank() == model_state.peers.ranks[0]:
                    staging = folders.begin(folder)
            if needs_only_adapters(model):
                write_adapters(model_state, model, staging, _WHAT)
            else:
                _write_model(model_state, model, staging)
        with together(model_state, _WHAT):
            if staging is not None:
                folders.commit(staging)
    finally:
        if staging is not None:
            folders.discard(staging)


@dataclass
class _Piece:
    """As much of the model as the first rank holds at once."""

    names: list[str]
    rows: range | None = None
    key: str | None = None  # its key in the file, if it needs no converter
    keys: dict[str, str] | None = None  # where one expert goes, which converts as if it were first


def _write_model(model_state: ModelState, model: nn.Module, staging: Path | None) -> None:
    stored: dict[str, Stored] = {}
    with together(model_state, _WHAT):
        check_not_quantized(map(weight_of, model.parameters()), "be saved by this function")
        skeleton = Skeleton(model)
        root, state = skeleton.root, skeleton.saved_state()
        if not state:
            raise ValueError(
                f"This {type(root).__name__} has an empty state dict, so the save would hold no "
                "tensors. Give the whole model."
            )
        layout = revert(root, dict(state))
        pieces = list(_pieces(skeleton, state, layout))
        if staging is not None:
            stored = folders.lay_out(staging, layout, DIFFUSERS * is_diffusers(root))
            if is_diffusers(root):
                root.save_config(staging)
            if is_transformers(root):
                _write_configs(root, staging, bool(adapter_names(model_state.model)))
    for piece in pieces:
        gathered = {
            n: shards.gather(model_state, skeleton.real(state[n]), piece.rows) for n in piece.names
        }
        with together(model_state, _WHAT):
            if staging is not None:
                _write_piece(root, piece, gathered, stored)
        del gathered


def _write_piece(
    root: Any, piece: _Piece, gathered: dict[str, Tensor], stored: dict[str, Stored]
) -> None:
    if piece.key is not None:
        stored[piece.key].write(gathered[piece.names[0]], piece.rows.start if piece.rows else 0)
        return
    for key, tensor in revert(root, gathered).items():
        stored[piece.keys[key] if piece.keys else key].write(tensor)


def _pieces(
    skeleton: Skeleton, state: dict[str, Tensor], layout: dict[str, Tensor]
) -> Iterator[_Piece]:
    names = {id(tensor): name for name, tensor in state.items()}
    left = dict(layout)
    for key, tensor in layout.items():
        if id(tensor) in names:
            del left[key]
            for rows in shards.slabs(tensor, shards.all_rows(tensor)):
                yield _Piece([names[id(tensor)]], rows, key)
    if not left:
        return
    # How the file will be loaded tells which tensors must be converted together.
    for recipe in match(skeleton.root, state, list(layout)):
        if any(key in left for key in recipe.keys):
            yield from _converted(recipe, layout)
            left = {key: tensor for key, tensor in left.items() if key not in recipe.keys}
    if left:
        raise ValueError(
            f"transformers would save {listing(list(left))}, but could not load them again. "
            "Save this model with torch.distributed.checkpoint."
        )


def _converted(recipe: Conversion, layout: dict[str, Tensor]) -> Iterator[_Piece]:
    names = list(recipe.run(layout.__getitem__))
    if not recipe.stacks:
        yield _Piece(names)
        return
    for row in range(len(recipe.keys) // len(recipe.sources)):
        keys = dict(zip(recipe.row(0).keys, recipe.row(row).keys, strict=True))
        yield _Piece(names, range(row, row + 1), keys=keys)


def _write_configs(root: Any, staging: Path, had_adapters: bool) -> None:
    config = copy.deepcopy(root.config)
    if had_adapters and getattr(config, "tie_word_embeddings", False):
        # PEFT notes a tie that it has cut by comparing addresses, and a DTensor has none.
        ties, state = root.all_tied_weights_keys.items(), root.state_dict(keep_vars=True)
        config.tie_word_embeddings = all(state.get(a) is state.get(b) for a, b in ties)
    config.architectures, config.dtype = [type(root).__name__], root.dtype
    if root.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(root, staging, config=config)
    config.save_pretrained(staging)
    if root.can_generate():
        root.generation_config.save_pretrained(staging)
