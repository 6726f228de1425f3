from dataclasses import replace

import pytest
from msgspec import structs

from runtime.domain.errors import LimitExceeded
from runtime.domain.ports.executor import DEFAULT_LIMITS
from tests.support.sandbox import open_launcher

pytestmark = pytest.mark.anyio
FORK = "for n in $(seq 30); do sleep 60 & done; wait"


async def test_setup_and_verify_run_within_the_workspaces_limits(git_env):
    limits = structs.replace(DEFAULT_LIMITS, processes=20)
    async with open_launcher(git_env.directory / "limited", sandbox="none") as launcher:
        with pytest.raises(LimitExceeded, match=r"setup.* did not finish.*limits\.run_processes is 20"):
            await git_env.workspaces.open(replace(git_env.build_spec(setup=FORK), launcher=launcher, limits=limits))
        workspace = await git_env.workspaces.open(
            replace(git_env.build_spec(verify=FORK), launcher=launcher, limits=limits)
        )
        with pytest.raises(LimitExceeded, match=r"verify did not finish.*limits\.run_processes is 20"):
            await workspace.verify()
