import warnings

import pytest
from omegaconf import OmegaConf
from torch import nn

from fsdpc.runtime.model.units import find_units, parse_layer_names
from tests.support import models


def cuts(model, names=None, role="layer"):
    names = None if names is None else parse_layer_names(names, "layers")
    return [cut.name for cut in find_units(model, names) if cut.role == role]


BLOCKS = ["blocks.0", "blocks.1", "blocks.2"]


@pytest.mark.parametrize(
    "names",
    [
        "Block",
        models.Block,
        ["Block"],
        ("Block",),
        {"Block", models.Block},
        OmegaConf.create(["Block"]),
    ],
)
def test_forms_of_the_option(names):
    assert cuts(models.Net(), names) == BLOCKS


@pytest.mark.parametrize("names", [3, [], [3], b"Block", {"Block": 1}, int, nn.Linear(1, 1)])
def test_bad_option(names):
    with pytest.raises(ValueError, match="Give a class name"):
        parse_layer_names(names, "layers")


def test_outermost_repeated_blocks():
    stage = lambda: nn.ModuleList([models.Block(), models.Block()])  # noqa: E731
    model = nn.Module()
    model.stages = nn.ModuleList([stage(), stage()])
    assert cuts(model) == ["stages.0.0", "stages.0.1", "stages.1.0", "stages.1.1"]
    nested = nn.Sequential(nn.Embedding(3, 12), models.Net(), models.Net())
    assert cuts(nested) == ["1", "2"]


def test_what_lies_outside_is_grouped_by_use():
    model, _ = models.llama(2)
    assert cuts(model) == ["model.layers.0", "model.layers.1"]
    assert cuts(model, role="part") == ["model.embed_tokens", "model.norm", "lm_head"]


def test_no_split_modules_may_be_a_string_and_the_option_overrides_it():
    model = models.Net()
    model._no_split_modules = "Linear"
    assert len(cuts(model)) == 7
    assert cuts(model, "Block") == BLOCKS


def test_a_layer_owns_the_layers_inside_it():
    assert cuts(models.Net(), ["Block", "Linear"]) == [*BLOCKS, "head"]


def test_a_class_may_list_modules_that_the_model_does_not_use():
    model = models.Net()
    for listed in (["Block", "TextBlock"], ["VisionBlock"]):
        model._no_split_modules = listed
        with warnings.catch_warnings(action="error"):
            assert cuts(model) == BLOCKS


def test_missing_names_in_the_option_give_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cuts(models.Net(), ["Block", "TextBlock", "VisionBlock"]) == BLOCKS
    (message,) = [str(each.message) for each in caught]
    assert "skipped 'TextBlock', 'VisionBlock'" in message and "layers are 'Block'" in message


def test_no_name_found_lists_the_closest_classes():
    with pytest.raises(
        ValueError, match="asks for 'Blok'.*closest classes in the model are 'Block'"
    ):
        cuts(models.Net(), "Blok")


def test_every_tower_that_lists_its_layers_is_split():
    model = nn.Module()
    model.vision, (model.text, _) = models.Net(depth=1), models.llama(2)
    model.vision._no_split_modules = ["Block"]
    assert cuts(model) == ["vision.blocks.0", "text.model.layers.0", "text.model.layers.1"]
