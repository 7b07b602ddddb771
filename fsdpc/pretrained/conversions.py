"""Pairs a checkpoint's keys with a model's, by transformers' own renamings and converters."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


def is_transformers(module: nn.Module) -> bool:
    """Without importing it: a model of its classes has done so already."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_diffusers(module: nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(module, library.ModelMixin)


@dataclass
class Conversion:
    """Makes one or more of the model's tensors from one or more of the checkpoint's."""

    model: Any
    name: str
    converter: Any = None  # None if the one key is only renamed
    sources: dict[str, list[str]] = field(default_factory=dict)  # keys, by converter's pattern

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.sources.values() for key in keys]

    @property
    def stacks(self) -> bool:
        """Whether row i comes from each pattern's i-th key alone, as with merged experts."""
        if self.converter is None or len({len(keys) for keys in self.sources.values()}) > 1:
            return False
        first, *rest = [
            (type(op).__name__, getattr(op, "dim", 0)) for op in self.converter.operations
        ]
        return first == ("MergeModulelist", 0) and all(
            kind == "Concatenate" and dim > 0 for kind, dim in rest
        )

    def row(self, index: int) -> Conversion:
        sources = {pattern: [keys[index]] for pattern, keys in self.sources.items()}
        return Conversion(self.model, self.name, self.converter, sources)

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(self.keys[0])}
        converter = copy.deepcopy(self.converter)  # it collects its inputs in itself
        for pattern, keys in self.sources.items():
            for key in keys:
                converter.add_tensor(self.name, key, pattern, read(key))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def as_named(model: Any, state: Mapping[str, Tensor], keys: list[str]) -> list[Conversion]:
    return [Conversion(model, key, None, {"": [key]}) for key in keys if key in state]


def match(model: Any, state: Mapping[str, Tensor], keys: list[str]) -> list[Conversion]:
    """Leaves out the keys that the model has no use for."""
    if not is_transformers(model):
        return as_named(model, state, keys)
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    prefix = model.base_model_prefix
    recipes: dict[tuple[str, str], Conversion] = {}
    # Natural order puts expert 10 after expert 9.
    for key in sorted(keys, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            converter = next(
                (c for c in reversed(converters) if pattern in c.source_patterns), None
            )
            recipe = recipes.setdefault(
                (name, "" if converter else key), Conversion(model, name, converter)
            )
            recipe.sources.setdefault(pattern or "", []).append(key)
    return list(recipes.values())


def revert(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The keys and layout that the model's published checkpoints have."""
    if not is_transformers(model):
        return state
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)
