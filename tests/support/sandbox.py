"""Creates launchers as a fleet does, and checks whether bubblewrap works on this host."""

import os
import subprocess
import uuid
from contextlib import asynccontextmanager
from functools import cache

import anyio

from runtime.domain.model.settings import ExecutorSettings
from runtime.domain.ports.executor import Completed
from runtime.execution.launcher import LauncherFactory
from runtime.execution.process.output import TailBuffer, communicate
from runtime.execution.process.session import open_session_leader
from tests.support import components


@cache
def _is_bubblewrap_usable(bwrap, user):
    probe = [bwrap, "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return subprocess.run(probe, user=user, cwd="/", capture_output=True).returncode == 0


GIT_ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}


def require_bubblewrap(user=None):
    if not _is_bubblewrap_usable(components.find_program("bwrap"), user):
        components.report_missing("a bubblewrap that may create namespaces")


@cache
def _can_mount_overlays(user):
    script = "mount -t tmpfs none /tmp; cd /tmp; mkdir a b c; mount -t overlay -o lowerdir=a:b none c"
    probe = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script]
    return subprocess.run(probe, user=user, cwd="/", capture_output=True).returncode == 0


def require_overlays(user=None):
    require_bubblewrap(user)
    if not _can_mount_overlays(user):
        components.report_missing("a kernel that mounts overlays in a user namespace")


@asynccontextmanager
async def open_launcher(fleet_directory, **settings):
    """`fleet_directory` gets the fleet file, and the state directory `state`."""
    (fleet_directory / "state").mkdir(parents=True, exist_ok=True)
    (fleet_directory / "fleet.toml").write_text("api_key = 'tracker-secret'")
    async with LauncherFactory(
        [fleet_directory / "fleet.toml", fleet_directory, fleet_directory / "state"],
        uuid.uuid4().hex,
        fleet_directory / "state",
    ) as launchers:
        yield launchers.create_launcher(ExecutorSettings(kind="command", name="main", **settings))


class DirectLauncher:
    """Starts processes without a sandbox or a reaper."""

    async def check(self):
        """There is no sandbox to check."""

    def spawn(self, command, place):
        environment = GIT_ENVIRONMENT | {"HOME": str(place.home), **place.variables}
        return open_session_leader(command, place.workspace, environment)

    async def run(self, command, place, timeout):
        tail, code = TailBuffer(), None
        async with self.spawn(command, place) as process:
            with anyio.move_on_after(timeout):
                code = await communicate(process, tail, tail)
        return Completed(code, str(tail))
