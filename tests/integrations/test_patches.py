"""runtime/compat/patches.py names every place where fsdpc puts its code into another library."""

import functools
import re
import sys
from collections import defaultdict

import fsdpc
from fsdpc.runtime.compat import patches
from tests.integrations import jobs
from tests.support.places import is_fsdpc
from tests.support.ranks import Ranks

LIBRARIES = ("torch", "transformers", "accelerate", "trl", "peft")


def is_ours(value):
    """Through any wrapper, since `functools.wraps` gives a function another's name."""
    kind = type(value)  # `isinstance` would wake lazy objects
    if issubclass(kind, functools.partial):
        return is_ours(value.func)
    if issubclass(kind, property):
        return is_ours(value.fget)
    if kind.__name__ in ("method", "staticmethod", "classmethod"):
        return is_ours(value.__func__)
    if kind.__name__ == "function":
        return is_fsdpc(value.__code__.co_filename) or is_ours(vars(value).get("__wrapped__"))
    return str((value if issubclass(kind, type) else kind).__module__).startswith("fsdpc")


def holds_ours(value):
    """A table of hooks, types or backends counts too."""
    if issubclass(type(value), dict):
        return any(map(is_ours, [*dict.keys(value), *dict.values(value)]))
    return any(map(is_ours, value)) if type(value) in (list, set) else is_ours(value)


def changed_names(folder):
    """For each change, the names under which the libraries hold it."""
    with jobs.launched():
        trainer = jobs.plain(folder, max_steps=2, save_strategy="no")
        fsdpc.prepare(trainer, jobs.EAGER)
        trainer.train()
        modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in LIBRARIES]
        values = [each for module in modules for each in list(vars(module).values())]
        classes = {each for each in values if issubclass(type(each), type) and not is_ours(each)}
        objects = [trainer, trainer.accelerator, trainer.optimizer.optimizer]
        objects += trainer.model.modules()
        tables = [dict(vars(each)) for each in (*modules, *classes, *objects)]
        aliases = defaultdict(set)
        for name, value in (item for table in tables for item in table.items()):
            if holds_ours(value):
                aliases[id(value)].add(name)
        # A prepared trainer or accelerator gets a class of ours beneath its own.
        kinds = filter(is_ours, (*type(trainer).__mro__, *type(trainer.accelerator).__mro__))
        overrides = {name for kind in kinds for name in vars(kind) if hasattr(kind.__base__, name)}
        return [*aliases.values(), *({name} for name in overrides if name[:2] != "__")]


def test_the_list_of_patches_is_complete(tmp_path):
    pool = Ranks(2)  # fresh, since earlier tests leave compiled code of ours in Dynamo's caches
    try:
        changed = pool.run(changed_names, tmp_path)[0]
    finally:
        pool.stop()
    assert set().union(*changed) >= {
        "optimize",
        "_call_impl",
        "_get_total_norm",
        "_save",
        "save_state",
    }
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", patches.__doc__))))
    assert [names for names in changed if not names & listed] == []
