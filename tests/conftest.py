import gc

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.fleets", "tests.support.gitea"]

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # at the default, collections scan the thousands of collected tests too often


@pytest.fixture
def anyio_backend():
    return "asyncio"
