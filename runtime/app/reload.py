"""Watches the fleet file. An edit is validated completely, and then applied atomically."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import anyio
import anyio.to_thread
import structlog

from runtime.agent.services import ExecutorBinding
from runtime.agent.startup import select_checked_repo
from runtime.app.fleet import load_tool_packs
from runtime.app.mcp_servers import check_mcp_servers
from runtime.control.fleet import Fleet
from runtime.domain.errors import RepoUnreachable, SettingsError, TrackerError, Unauthorized, Unavailable
from runtime.domain.model.messages import AnnouncementsChanged, BlockersChanged, SettingsChanged
from runtime.domain.model.settings import Settings
from runtime.domain.ports.forge import Forge
from runtime.domain.rules import reloading
from runtime.domain.text.formatting import mask_secrets
from runtime.settings.load import load_settings
from runtime.state.file_watcher import open_subscription
from runtime.telemetry import nudges
from runtime.tracker.board import Board
from runtime.tracker.connect import reconnect_board

POLL_INTERVAL = 3.0
"""Seconds between two `stat` calls when no event arrives, as on a network mount."""
DEBOUNCE_DELAY = 0.5
"""Seconds for which a changed file must stay the same, so that a partly written file is not loaded."""
RETRY_INTERVAL = 30
"""Seconds until an edit is retried whose validation failed because a tracker or repository was unreachable."""
BAD_EDIT, RESTART = "fleet file", "restart"
"""The subjects in `Fleet.problems`."""
FileSignature = tuple[int, ...]
log = structlog.get_logger()


def read_file_signature(path: Path) -> FileSignature:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Reloader:
    def __init__(
        self, signature: FileSignature, on_secrets: Callable[[Sequence[str]], object] = lambda secrets: None
    ) -> None:
        """`signature` is from before the file was loaded. `on_secrets` receives the values that logs must mask."""
        self._signature, self._on_secrets = signature, on_secrets
        self._secrets: set[str] = set()
        self._is_requested = False
        self._retry_at = float("inf")
        self._wait_scope: anyio.CancelScope | None = None

    def request_reload(self) -> None:
        """Reload even if the file is unchanged, because a secret that it references may have changed."""
        self._is_requested = True
        if self._wait_scope:
            self._wait_scope.cancel()

    async def watch_file(self, fleet: Fleet, *, watch: bool = True) -> None:
        """Reload whenever the file's signature changes. With `watch=False`, poll and start no watch thread."""
        path = fleet.settings.file
        async with open_subscription() as subscription:
            while not fleet.stop.is_set():
                if watch:  # any event there prompts a `stat`: a ConfigMap update renames a link with another name
                    subscription.set_directories(path.parent, os.path.dirname(os.path.realpath(path)))
                subscription.take_changes()
                if (
                    self._is_requested
                    or read_file_signature(path) != self._signature
                    or anyio.current_time() > self._retry_at
                ):
                    while (current := read_file_signature(path)) != self._signature:
                        self._signature = current
                        await anyio.sleep(DEBOUNCE_DELAY)
                    self._is_requested, self._retry_at = False, float("inf")
                    await self._reload_settings(fleet, path)
                else:
                    with anyio.move_on_after(POLL_INTERVAL) as self._wait_scope:
                        await subscription.wait_for_changes()

    async def _reload_settings(self, fleet: Fleet, path: Path) -> None:
        self._secrets.update(fleet.settings.secrets)
        try:
            new = await anyio.to_thread.run_sync(load_settings, path, abandon_on_cancel=True)
            self._secrets.update(new.secrets)
            self._on_secrets(tuple(self._secrets))
            await apply_settings(fleet, new)
        except Exception as error:  # no edit may stop the fleet, even if a plugin raises
            if isinstance(error, Unavailable | RepoUnreachable) and not isinstance(error, Unauthorized):
                self._retry_at = anyio.current_time() + RETRY_INTERVAL
            expected = isinstance(error, SettingsError | TrackerError)
            cause = str(error).removeprefix(f"{path}: ").rstrip(".") if expected else repr(error)
            problem = mask_secrets(f"{path}: {cause}. The last good settings stay in force.", self._secrets)
            fleet.problems[BAD_EDIT] = problem
            log.error(problem, exc_info=None if expected else error)
        else:
            fleet.problems.pop(BAD_EDIT, None)


async def apply_settings(fleet: Fleet, new: Settings) -> None:
    """Apply `new`. If it raises `SettingsError` or `TrackerError`, nothing has changed."""
    try:
        applied = False
        while not applied:
            applied = await _try_apply(fleet, new)
    finally:
        for board in _list_connected(fleet):
            assert board.pool is not None
            board.pool.close_unused(list(board.clients.values()))


async def _try_apply(fleet: Fleet, new: Settings) -> bool:
    """Return False if an agent left or a tracker connected during validation, which invalidates the plan."""
    old = fleet.settings
    plan = reloading.plan_reload(old, new)
    settings = plan.settings
    for agent in new.agents.values():
        fleet.prompts.check(agent)
    await anyio.to_thread.run_sync(nudges.check_targets, settings.nudge.urls)
    packs = {name: load_tool_packs(tracker) for name, tracker in settings.trackers.items()}
    bindings = await _bind_changed_executors(fleet, new)
    await check_mcp_servers(new, fleet.executors | bindings)
    dependencies, connected = fleet.boards.get_dependencies(settings), _list_connected(fleet)
    # An offline board is connected by its poller, with the settings that are then in force.
    accesses = {board.name: await reconnect_board(board, old, dependencies) for board in connected}
    used = {agent.repo: old.repos[agent.repo] for agent in old.agents.values() if agent.repo}
    for agent in {agent.repo: agent for agent in new.agents.values() if agent.repo}.values():
        if (repo := new.repos[agent.repo]) != used.get(agent.repo):
            if repo.forge and repo.forge not in accesses:
                raise Unavailable(f"repos.{repo.name} cannot be checked while the tracker {repo.forge} is offline")
            client = accesses[repo.forge].clients.get(agent.prefix) if repo.forge else None
            authorization = client.git_authorization if isinstance(client, Forge) else None
            if checked := select_checked_repo(settings, repo, fleet.boards.by_name.get(repo.forge)):
                await (fleet.executors | bindings)[agent.executor].workspaces.check(checked, authorization)
    if fleet.settings is not old or _list_connected(fleet) != connected:
        return False

    # Nothing is awaited from here on, so no actor sees half of the edit.
    fleet.boards.settings = settings
    fleet.leadership.set_departures(plan.draining_agents)
    fleet.packs.update(packs)
    fleet.executors.update(bindings)
    for board in fleet.boards:
        board.settings, board.secrets = settings.trackers[board.name], settings.secrets
    for board in connected:
        accesses[board.name].apply_to_board(board, dependencies)
    for name in bindings:
        fleet.breaker.reset_executor(name)  # the edit may have fixed the cause of its pause
    for message in (SettingsChanged(), BlockersChanged(), AnnouncementsChanged()):
        fleet.bus.publish(message)
    log.info(f"Reloaded {settings.file}.")
    fleet.problems.pop(RESTART, None)
    if plan.deferred_keys:
        fleet.problems[RESTART] = (
            f"The change to {', '.join(plan.deferred_keys)} needs a restart. The rest is in force."
        )
        log.warning(fleet.problems[RESTART])
    return True


def _list_connected(fleet: Fleet) -> list[Board]:
    return [board for board in fleet.boards if board.is_connected]


async def _bind_changed_executors(fleet: Fleet, new: Settings) -> dict[str, ExecutorBinding]:
    changed = {}
    for name in new.list_used_executors():
        if name not in fleet.executors or fleet.executors[name].settings != new.executors[name]:
            binding, old = await fleet.bind_executor(new.executors[name]), fleet.executors.get(name)
            if binding.pool or (old and old.pool):  # it has a port, and runs that outlive their worker
                if old is None or old.settings.options != binding.settings.options:
                    raise SettingsError(f"executors.{name} is a pool, so adding or changing it needs a restart")
                binding = replace(old, settings=binding.settings, tool_hint=binding.tool_hint)
            if binding != old:
                changed[name] = binding
    return changed
