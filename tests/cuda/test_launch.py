"""Start-up, a distributed checkpoint and exit, with two ranks under torchrun."""

import pytest

from tests.runtime.cluster.test_launch import torchrun

MODULE = "tests.cuda.launched"


@pytest.fixture
def rank():
    """In place of the one in conftest.py, since this process is no rank."""


def test_each_rank_takes_its_own_device_and_exits_cleanly(tmp_path):
    status, output = torchrun(2, str(tmp_path), module=MODULE)
    assert status == 0 and "destroy_process_group" not in output, output
    assert "rank 0 has contexts on [0]" in output and "rank 1 has contexts on [1]" in output, output
    assert len(list(tmp_path.glob("*.distcp"))) == 2


def test_a_failing_rank_ends_the_job(tmp_path):
    status, output = torchrun(2, str(tmp_path), "fail", module=MODULE)
    assert status == 1 and "ValueError: bad batch" in output and "Timeout (" not in output, output
