"""These tests run the engine on the fake driver, and so need no GPU."""

import pytest

from support.fake_gpu import checked, fake_process


@pytest.fixture(scope="session")
def shared_process():
    with fake_process() as host:
        yield host


@pytest.fixture
def gpu(shared_process):
    with checked(shared_process):
        yield shared_process
