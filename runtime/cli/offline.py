"""Runs one action while the fleet is stopped. No agent starts, and no sandbox or repository is checked."""

import anyio

from runtime.agent.context import build_spec
from runtime.agent.services import Mode
from runtime.app.fleet import open_fleet
from runtime.control import handlers, offline_fleet, requests
from runtime.control.fleet import Fleet
from runtime.domain.errors import BoardmateError
from runtime.domain.model.settings import Settings
from runtime.kernel import Supervisor, System
from runtime.state.store import directory
from runtime.state.store.database import open_on_disk
from runtime.state.store.store import open_store
from runtime.tracker.board import UNREACHABLE


async def run_without_tracker(settings: Settings, action: requests.Request) -> object:
    with directory.lock_directory(settings.state_dir):
        async with (
            open_on_disk(directory.prepare_database(settings.state_dir)) as database,
            open_store(database) as store,
        ):
            return await _try_action(offline_fleet.build_fleet(settings, store), action)


async def run_with_tracker(settings: Settings, action: requests.Request) -> object:
    """Poll every board first, so that `action` sees current data, and run the outboxes until it returns."""
    async with open_fleet(settings, Mode(offline=True)) as fleet, anyio.create_task_group() as tasks:
        supervisor = Supervisor(tasks, System(fleet.bus))
        for board in fleet.boards:
            supervisor.spawn(build_spec(fleet, "inbox-poller", board.name, tracker=board.name))
        for board in fleet.boards:
            while board.polled_at is None:
                if cause := board.problems.get(UNREACHABLE):
                    raise BoardmateError(f"Nothing was done, as the tracker {board.name} cannot be read: {cause}")
                await anyio.sleep(0.02)
        for board in fleet.boards:
            await supervisor.spawn(build_spec(fleet, "outbox", board.name, tracker=board.name)).wait_until_started()
        result = await _try_action(fleet, action)
        fleet.stop.set()
        await supervisor.stop_all()
        tasks.cancel_scope.cancel()
    return result


async def _try_action(fleet: Fleet, action: requests.Request) -> object:
    """Return a `BoardmateError` instead of raising it, so that the store still commits what was read and sent."""
    try:
        return await handlers.handle_request(fleet, action)
    except BoardmateError as error:
        return error
