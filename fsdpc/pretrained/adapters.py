"""Starts, loads and saves PEFT's adapters."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdpc.pretrained import internals, shards
from fsdpc.pretrained.buffers import seeded
from fsdpc.pretrained.checkpoint import ADAPTER, Adapter
from fsdpc.pretrained.conversions import as_named, is_transformers
from fsdpc.pretrained.filling import Filling
from fsdpc.pretrained.skeleton import Skeleton
from fsdpc.pretrained.storage import files
from fsdpc.pretrained.together import listing, together
from fsdpc.runtime.model.state import ModelState

_PREFIX = "base_model.model."  # of the keys in an adapter's file
# Settings that change what an adapter's tensors mean, but not their shapes.
_SETTINGS = (
    *("peft_type", "lora_alpha", "alpha", "scaling", "alpha_pattern", "use_rslora"),
    *("trainable_token_indices", "alora_invocation_tokens"),
)
_REWRITING = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


def adapter_names(model: nn.Module) -> list[str]:
    configs = getattr(model, "peft_config", None)
    return list(configs) if isinstance(configs, Mapping) else []


def _saves_own_adapters(model: nn.Module) -> bool:
    """False if they were injected, and so its own save, if it has one, writes the base too."""
    is_added = is_transformers(model) and internals.saves_adapters(model)
    return is_added or hasattr(type(model), "get_base_model")


def needs_only_adapters(model: nn.Module) -> bool:
    """Whether to save its adapters alone. Injected ones are not enough if the base trains too."""
    if not adapter_names(model) or _saves_own_adapters(model):
        return bool(adapter_names(model))
    skeleton = Skeleton(model)
    saved = {
        id(skeleton.pairs[key][1]) for key in _saved_by_peft(skeleton.root) & skeleton.pairs.keys()
    }
    base = Skeleton(model, without_adapters=True).pairs.values()
    return not any(real.requires_grad and id(real) not in saved for _, real in base)


def rewriting_scheme(config: Any) -> str | None:
    """The config's way to start an adapter, if that subtracts the start from the base weights."""
    scheme = str(config.get("init_lora_weights"))
    return scheme if scheme.lower().startswith(_REWRITING) else None


def fresh_adapters(model: Any, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """PEFT's initial value for each LoRA weight on `meta`, one layer at a time."""
    if not adapter_names(model):
        return
    # The other schemes are computed from the base weights.
    schemes = {name: getattr(c, "init_lora_weights", None) for name, c in model.peft_config.items()}
    schemes = {name: scheme for name, scheme in schemes.items() if scheme in (True, "gaussian")}
    for index, layer in enumerate(model.modules()):
        if not hasattr(type(layer), "reset_lora_parameters"):
            continue
        skeleton = Skeleton(layer)
        base = set(map(id, skeleton.root.get_base_layer().parameters()))
        pairs = [p for key, p in skeleton.pairs.items() if key not in base and p[1].is_meta]
        for stand_in, _ in pairs:
            _fill(stand_in, torch.full_like(stand_in, torch.nan, device="cpu"))
        with seeded(seed + index):
            for name, scheme in schemes.items():
                skeleton.root.reset_lora_parameters(name, scheme)
        yield from ((real, value) for value, real in pairs if not value.isnan().any())


def adapter_filling(model: nn.Module, name: str, adapter: Adapter, source: str) -> Filling:
    """Raises unless `adapter` is a whole save of one that is built as the model's `name`."""
    skeleton = Skeleton(model)
    needed = _places(skeleton, name, embeddings=False)
    if not needed or not all(id(each) in skeleton.pairs for each in needed.values()):
        raise ValueError(
            f"The model's adapter {name!r} was unloaded, or PEFT does not save its weights as "
            f"they are. Load {source!r} with PeftModel.from_pretrained before you shard the model."
        )
    state = _unprefixed(skeleton.state()) | _places(skeleton, name, embeddings=True) | needed
    filling = Filling(skeleton, state, _unprefixed(adapter.tensors), as_named)
    problems = filling.problems + [
        f"{key} is missing" for key in filling.missing() if key in needed
    ]
    problems += [f"the model has no {key}" for key in filling.unused()]
    for setting in _SETTINGS:
        own = getattr(skeleton.root.peft_config[name], setting, None)
        if (saved := adapter.config.get(setting, own)) != own and (saved or own):
            problems.insert(0, f"{setting} is {own!r} in the model but {saved!r} in the checkpoint")
    own, saved = map(rewriting_scheme, (vars(skeleton.root.peft_config[name]), adapter.config))
    if own != saved and adapter.config:
        problems.insert(0, f"init_lora_weights is {own or saved!r} in only one of them")
    if problems:
        raise ValueError(
            f"{source!r} does not fit the model's adapter {name!r}: {listing(problems)}. Build the "
            "model with the adapter's own config, from peft.PeftConfig.from_pretrained."
        )
    return filling


def _places(skeleton: Skeleton, name: str, embeddings: bool) -> dict[str, Tensor]:
    """The skeleton's tensors, by their keys in the adapter's file."""
    from peft import get_peft_model_state_dict

    root = skeleton.root
    if root.peft_config[name].is_prompt_learning:
        # The file has the encoder's output, which is its weight if it is only a table.
        weights = list(root.prompt_encoder[name].parameters())
        return {"prompt_embeddings": weights[0]} if len(weights) == 1 else {}
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        saved = get_peft_model_state_dict(
            root, skeleton.state(), name, save_embedding_layers=embeddings
        )
        return _unprefixed(saved)
    return {}


def _unprefixed(tensors: dict[str, Any]) -> dict[str, Any]:
    """Adapters that were injected into a model have no `PeftModel` around them."""
    return {key.split(_PREFIX, 1)[-1]: tensor for key, tensor in tensors.items()}


def write_adapters(
    model_state: ModelState, model: nn.Module, staging: Path | None, what: str
) -> None:
    """Has PEFT save a skeleton whose adapters are whole. Only the first rank has `staging`."""
    skeleton = Skeleton(model)
    pairs, needed = list(skeleton.pairs.values()), None
    with together(model_state, what):
        if staging is not None:
            base = {id(real) for _, real in Skeleton(model, True).pairs.values()}
            if len(base) == len(pairs):
                raise ValueError(
                    f"This {type(skeleton.root).__name__} has no adapters left, so the save would "
                    "hold no tensors. Save the model that merge_and_unload() or unload() returned."
                )
            saved = _saved_by_peft(skeleton.root)
            needed = [i for i, p in enumerate(pairs) if id(p[0]) in saved or id(p[1]) not in base]
    for index in model_state.coordinator.share(what, needed):
        stand_in, real = pairs[index]
        _fill(stand_in, shards.gather(model_state, real))
    with together(model_state, what):
        if staging is not None:
            _write(skeleton.root, staging)
            for path in staging.rglob(ADAPTER):
                if not files.read_header(path):
                    raise ValueError(
                        f"{path.relative_to(staging)} would hold no tensors. Give that adapter "
                        "some target modules, or remove it with delete_adapter."
                    )


def _write(root: Any, staging: Path) -> None:
    from peft import get_peft_model_state_dict

    if _saves_own_adapters(root):
        root.save_pretrained(str(staging))
        return
    for name, config in root.peft_config.items():
        folder = staging if name == "default" else staging / name
        config.save_pretrained(str(folder))
        state = _unprefixed(get_peft_model_state_dict(root, adapter_name=name))
        tensors = {_PREFIX + key: tensor for key, tensor in state.items()}
        for key, stored in files.create(folder / ADAPTER, tensors).items():
            stored.write(tensors[key])


def _saved_by_peft(model: Any) -> set[int]:
    """Besides adapters, it may want the base's biases or embeddings."""
    from peft import get_peft_model_state_dict

    state, saved = model.state_dict(keep_vars=True), set[int]()
    for name in model.peft_config:
        # Methods that compute what they save fail on meta, but need only their own tensors.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            saved.update(map(id, get_peft_model_state_dict(model, state, name).values()))
    return saved


def _fill(stand_in: Tensor, value: Tensor) -> None:
    if isinstance(stand_in, nn.Parameter):
        value = nn.Parameter(value, stand_in.requires_grad)
    torch.utils.swap_tensors(stand_in, value)
