"""Running a fleet in this process: the event loop, the signals and the terminal."""

import os
import signal
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import structlog
import typer
from msgspec.structs import replace

from runtime.agent.services import Mode
from runtime.agent.startup import list_missing_dependencies
from runtime.app.fleet import open_fleet, run_fleet
from runtime.app.reload import Reloader, read_file_signature
from runtime.cli.garbage_collection import resume_collection
from runtime.control.access import format_address
from runtime.control.fleet import Fleet
from runtime.control.items import find_board_item
from runtime.domain.errors import BoardmateError, SettingsError, get_innermost_error
from runtime.domain.model.settings import AgentSettings, ServerSettings, Settings
from runtime.domain.rules.lifecycle import FINAL_PHASES
from runtime.domain.text.formatting import remove_invisible_characters
from runtime.settings.load import load_settings
from runtime.telemetry import logs
from runtime.tracker.board import Board
from runtime.tracker.sync import poller

START_UP_TIMEOUT = 30
"""Seconds after which garbage collection resumes although the fleet is not ready."""
log = structlog.get_logger()


def run_foreground(path: Path, style: logs.Style, *, dry_run: bool, once: bool) -> None:
    renderer = logs.configure_logging(style)
    reloader = Reloader(read_file_signature(path), partial(setattr, renderer, "secrets"))

    async def run_main(settings: Settings) -> None:
        async with _open_with_signals(settings, Mode(dry_run=dry_run, once=once), reloader) as fleet:
            assert fleet.listener is not None
            agents = ", ".join(settings.agents) if len(settings.agents) <= 8 else f"{len(settings.agents)} agents"
            log.info(f"Starting {agents} on {', '.join(settings.trackers)}, serving {format_address(fleet.listener)}")
            await run_fleet(fleet)
        log.info("Stopped.")
        if once and (missing := list_missing_dependencies(fleet)):
            raise BoardmateError(f"Some work was left undone, as {' and '.join(missing)} could not be read.")

    _run_event_loop(run_main, path, renderer)


def run_single_item(path: Path, name: str, agent: str) -> int:
    """Work on the item `name` and return the exit code. This is a separate instance, so it can run beside the fleet:
    claims keep the two from taking the same item.
    """

    async def run_main(settings: Settings) -> int:
        settings = replace(settings, state_dir=settings.state_dir / "work", server=ServerSettings(port=0), actors=())
        async with _open_with_signals(settings, Mode(once=True, terminal=_Terminal())) as fleet:
            key, agent_settings = await _select_job(fleet, name, agent)
            fleet.boards.settings = replace(settings, agents={agent_settings.prefix: agent_settings})
            fleet.boards.selected_key = key
            await run_fleet(fleet)
            job = fleet.jobs.get_job(key)
            board, item_id = fleet.boards.locate_item(key)
            item = board.mirror.item(item_id)
            if job and job.phase not in FINAL_PHASES:
                print(f"{fleet.boards.get_reference(key)} is {job.phase}: {remove_invisible_characters(job.reason)}")
                return 0 if job.phase in ("planned", "review") else 1
            print(f"{fleet.boards.get_reference(key)} is {item.state if item else 'deleted'}.")
            return 0 if fleet.store.runs.get_group(key) else 1

    return _run_event_loop(run_main, path, logs.configure_logging("text"))


async def _select_job(fleet: Fleet, name: str, agent_name: str) -> tuple[str, AgentSettings]:
    agents = [agent for agent in fleet.settings.agents.values() if not agent.schedule]
    if agent_name and not (agents := [agent for agent in agents if agent is fleet.settings.find_agent(agent_name)]):
        raise BoardmateError(f"There is no agent {agent_name}; the fleet has {', '.join(fleet.settings.agents)}.")
    for tracker in dict.fromkeys(agent.tracker for agent in agents):
        board = fleet.boards[tracker]
        await poller.poll_board(board, lambda count: log.info(f"Reading the board: {count:,} items so far."))
        await board.flush()  # an identifier is looked up in the committed rows
        item_id = _find_item_id(fleet, board, name)
        if item_id and (entry := await board.read(item_id)):
            key = fleet.boards.selected_key = board.mirror.key(entry.item.id)
            job, candidates = fleet.jobs.get_job(key), [agent for agent in agents if agent.tracker == tracker]
            top_claim = board.get_top_claim(entry.item.id)
            claimant = top_claim.claim.prefix if top_claim and top_claim.claim.state != "released" else None
            owner = job.prefix if job else claimant
            agent = min(candidates, key=lambda a: (a.prefix != owner, not all(map(entry.item.has, a.labels))))
            decision = fleet.boards.decide_claim(entry, agent)
            reason = (
                fleet.boards.get_blocker_reason(agent.prefix, entry.item, board)
                if decision.is_allowed
                else decision.reason
            )
            if reason:
                raise BoardmateError(f"{name} cannot be worked now: {reason}.")
            for other in fleet.jobs:  # left by an earlier `work`; their state can be recovered from the board
                if other.key != key:
                    fleet.jobs.remove_job(other.key)
            return key, agent
    raise BoardmateError(f"There is no open item {name}.")


def _find_item_id(fleet: Fleet, board: Board, name: str) -> str | None:
    """`site#12` also names an item that the mirror lacks."""
    entry = find_board_item(fleet, board, name)
    return entry.item.id if entry else board.names.parse_reference(name)


class _Terminal:
    async def ask(self, heading: str, question: str, options: Sequence[str], default: str) -> str:
        """Return the typed answer, or "" at the end of input."""
        lines = [heading, "", question, *(f"  {number}. {option}" for number, option in enumerate(options, 1))]
        print("\n" + remove_invisible_characters("\n".join(lines)))
        while True:
            prompt = f"Your answer [{default}]: " if default else "Your answer: "
            print(remove_invisible_characters(prompt), end="", flush=True)
            if not (line := await _read_line()):
                return ""
            if answer := line.strip() or default:
                return answer


async def _read_line() -> str:
    """Read a line of standard input without a thread, which Ctrl-C could not interrupt."""
    line = b""
    while not line.endswith(b"\n"):
        if os.isatty(0) or stat.S_ISFIFO(os.fstat(0).st_mode):
            await anyio.wait_readable(0)
        if not (byte := os.read(0, 1)):
            break
        line += byte
    return line.decode(errors="replace")


@asynccontextmanager
async def _open_with_signals(settings: Settings, mode: Mode, reloader: Reloader | None = None) -> AsyncIterator[Fleet]:
    """Open the fleet. A signal cancels the start-up, and later stops the fleet. SIGHUP requests a reload."""
    started: list[Fleet] = []
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    async def handle_signals() -> None:
        async for signal_number in signals:
            closed = [descriptor for descriptor in terminals if not os.isatty(descriptor)]
            for descriptor in closed:  # the terminal hung up, so writing to it would fail
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            if signal_number == signal.SIGHUP and reloader and not closed:
                reloader.request_reload()
                continue
            if not started:
                tasks.cancel_scope.cancel()
                return
            if not started[0].stop.is_set():
                log.info("Stopping: runs are suspended, and go on at the next start.")
            started[0].stop.set()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(handle_signals)
            async with open_fleet(settings, mode) as fleet:
                started.append(fleet)
                tasks.start_soon(_resume_collection_when_ready, fleet)
                async with anyio.create_task_group() as reloads:
                    if reloader:
                        reloads.start_soon(reloader.watch_file, fleet)
                    yield fleet
                    reloads.cancel_scope.cancel()
            tasks.cancel_scope.cancel()
    if not started:
        raise typer.Exit


async def _resume_collection_when_ready(fleet: Fleet) -> None:
    with anyio.move_on_after(START_UP_TIMEOUT):
        await fleet.ready.wait()
    resume_collection()


def _run_event_loop[T](main: Callable[[Settings], Awaitable[T]], path: Path, renderer: logs.Renderer) -> T:
    settings = load_settings(path)
    renderer.secrets = settings.secrets
    try:
        return anyio.run(main, settings, backend_options={"use_uvloop": True})
    except* SettingsError as group:
        raise SettingsError(f"{path}: {get_innermost_error(group)}") from None
