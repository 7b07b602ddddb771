import os

import pytest

from tests.support import sweeps
from tests.support.ranks import DEVICE, PLATFORM, Ranks

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that it builds
os.environ["FSDPC_CACHE"] = "off"  # a test must not start with the plan of another
# Inductor would try each vector instruction set in a new Python, in every process that compiles.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_collection_modifyitems(config, items):
    """Keeps `make test` short. FSDPC_SWEEPS=all, or naming a test, leaves nothing out."""
    is_named = config.option.keyword or any("::" in each for each in config.args)
    if sweeps.EVERY_POINT or is_named or "FSDPC_SEEDS" in os.environ:
        return
    families, left_out = {}, set()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            families.setdefault((item.nodeid.partition("[")[0], *marker.args), []).append(item)
    for (name, count), cases in families.items():
        left_out.update(set(cases) - set(sweeps.sample(cases, count, name)))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"To run the same cases again, set FSDPC_SWEEPS={sweeps.SETTING}")


@pytest.fixture(scope="session")
def pools():
    yield (found := {})
    for each in found.values():
        each.stop()


@pytest.fixture(autouse=True)
def rest_pools(pools):
    yield
    for each in pools.values():
        each.rest()


@pytest.fixture(scope="session")
def ranks(pools):
    """`ranks(2).run(function, ...)` calls a module-level function on two ranks.

    `ranks(2, "sim")` are on the simulated accelerator, where a hazard fails the call. With
    FSDPC_TEST_DEVICE=cuda they are on the GPU, like all others.
    """

    def pool(size, platform=PLATFORM):
        platform = "cuda" if DEVICE == "cuda" else platform
        return pools.setdefault((size, platform), Ranks(size, platform=platform))

    return pool
