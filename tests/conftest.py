import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function, ...)` calls a module-level function on two ranks."""
    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size))
    for pool in pools.values():
        pool.stop()
