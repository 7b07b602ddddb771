"""Has `from_pretrained` leave a large model's weights in their files.

See Note [Deferred parameters].
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdpc.integrations import internals
from fsdpc.pretrained.conversions import Conversion
from fsdpc.pretrained.deferred import deferred
from fsdpc.pretrained.filling import Filling, follow
from fsdpc.pretrained.skeleton import Skeleton
from fsdpc.pretrained.storage.formats import Entry, read_for_later
from fsdpc.runtime.comm.platform import Platform

# A trainer puts a whole model on the device before it is sharded, and perhaps a second one.
_SHARE_OF_DEVICE = 1 / 3
_CPU = torch.device("cpu")


def most_bytes(load: str) -> float:
    """The largest model that is loaded whole."""
    if load != "auto":
        return float("inf") if load == "whole" else 0
    sizes: list[float] = [Platform(_CPU).host_bytes]
    if torch.cuda.is_available():
        sizes.append(_SHARE_OF_DEVICE * torch.cuda.get_device_properties(0).total_memory)
    return min(sizes)


def for_transformers(load: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers itself checks the keys, chooses the dtypes and initialises what is missing."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    model, state_dict, files, config, *rest = (
        inspect.signature(stock).bind(*args, **kwargs).arguments.values()
    )
    devices = set((config.device_map or {"": _CPU}).values())
    is_plain = state_dict is None and not (config.hf_quantizer or config.device_mesh or rest)
    is_plain &= len(devices) == 1 and devices.isdisjoint(("disk", "meta", torch.device("meta")))
    # A `key_mapping` pairs other keys than `Filling` would.
    is_plain &= len(config.weight_mapping or ()) == len(get_model_conversion_mapping(model))
    if is_plain and (filling := _filling_if_large(model, files, load)) is not None:
        on_meta = dataclasses.replace(config, device_map={"": torch.device("meta")})
        result = stock(model, {k: v.meta() for k, v in filling.stored.items()}, None, on_meta)
        state = model.state_dict(keep_vars=True)
        dtypes = {name: each.dtype for name, each in state.items() if internals.is_loaded(each)}
        if dtypes.keys() <= {name for _, name in filling.chosen.values()}:
            _defer(model, filling, dtypes, torch.device(devices.pop()))
            return result
    return stock(*args, **kwargs)


def for_diffusers(load: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    model, files = given["model"], given["resolved_model_file"]
    is_plain = not any(map(given.get, ("hf_quantizer", "device_map", "tp_shard_specs")))
    filling = _filling_if_large(model, files, load) if is_plain else None
    if filling is None or filling.missing() or filling.unused():
        return stock(*args, **kwargs)
    exact = set(given.get("keep_in_fp32_modules") or ())

    def dtype_of(name: str, tensor: Tensor) -> torch.dtype:
        wanted = torch.float32 if exact.intersection(name.split(".")) else given.get("dtype")
        return wanted if wanted and tensor.is_floating_point() else tensor.dtype

    _defer(model, filling, {k: dtype_of(k, v) for k, v in filling.state.items()}, _CPU)
    return model, [], [], [], None, []


def _filling_if_large(model: nn.Module, files: Iterable[str] | None, load: str) -> Filling | None:
    """None too for a checkpoint that does not fit, which the library then reports in its words."""
    if not files or sum(each.nbytes for each in model.parameters()) <= most_bytes(load):
        return None
    try:
        stored = {key: each for file in files for key, each in read_for_later(file).items()}
        filling = Filling(skeleton := Skeleton(model), skeleton.state(), stored)
    except ValueError:
        return None
    return None if filling.problems else filling


def _defer(
    model: nn.Module, filling: Filling, dtypes: Mapping[str, torch.dtype], device: torch.device
) -> None:
    made: dict[int, Tensor] = {}
    for name, dtype in dtypes.items():
        like = filling.state[name]
        if id(like) not in made:
            fill = functools.partial(_fill, filling.stored, *filling.chosen[id(like)])
            if isinstance(like, nn.Parameter):
                made[id(like)] = deferred(fill, like, dtype, device)
            else:
                fill(
                    made.setdefault(id(like), torch.empty_like(like, dtype=dtype, device=device)),
                    (),
                )
            internals.mark_loaded(made[id(like)])
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, made[id(like)])


def _fill(
    stored: Mapping[str, Entry],
    recipe: Conversion,
    name: str,
    target: Tensor,
    dtypes: Sequence[torch.dtype],
) -> None:
    follow(stored, recipe, [(name, target)], dtypes)
