"""A long sweep tries a seeded sample of its points. FSDPC_SWEEPS=all tries every one.

The seed comes from the commit, so a run can be repeated, and no case is left out for ever.
"""

import itertools
import os
import random
import subprocess


def _seed_of_the_commit():
    """0 outside a clone."""
    command = ["git", "rev-parse", "HEAD"]
    found = subprocess.run(command, cwd=os.path.dirname(__file__), capture_output=True, text=True)
    return str(int(found.stdout[:7], 16) if found.returncode == 0 else 0)


# Workers and ranks inherit it.
SETTING = os.environ["FSDPC_SWEEPS"] = os.environ.get("FSDPC_SWEEPS") or _seed_of_the_commit()
if SETTING != "all" and not SETTING.isdecimal():
    raise ValueError(f"FSDPC_SWEEPS is {SETTING!r}. Set it to 'all', or to a sample's number.")
EVERY_POINT = SETTING == "all"


def points(stride, name):
    """Rising integers without end, one of every `stride`, and the same on every rank.

    The gaps vary, because a fixed one could meet the same point of every layer.
    """
    chance, stride = random.Random(f"{SETTING} {name}"), 1 if EVERY_POINT else stride
    return (start + chance.randrange(stride) for start in itertools.count(0, stride))


def share(cases, index, count, name):
    """The cases for one of `count` tests that differ little. Between them they try all."""
    cases = list(cases)
    random.Random(f"{SETTING} {name}").shuffle(cases)
    return cases if EVERY_POINT else cases[index::count]


def sample(cases, count, name, seed=SETTING):
    """`count` of them. A count below 1 is the chance of taking one."""
    if count <= 0:
        raise ValueError(f"{name} is sampled({count}), so it would never run. Give 0.2 or more.")
    chance = random.Random(f"{seed} {name}")
    taken = count if count >= 1 else int(chance.random() < count)
    return chance.sample(list(cases), min(taken, len(cases)))
