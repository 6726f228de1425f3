"""Runs any agent that speaks the Agent Client Protocol, version 1.

It owns the ACP connection and session. It may import `runtime` and, lazily, the ACP SDK.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Annotated

from anyio import to_thread
from msgspec import Meta, Struct

from runtime.api import (
    ExecutorProvider,
    Listener,
    RunSpec,
    Session,
    Setup,
    check_program,
    open_background_tasks,
    resolve_command,
    start_agent,
)
lazy from adapters.executors.acp.session import AcpSession


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    mode: str = ""
    """One of the agent's session modes. Defaults to the agent's own."""
    config: dict[str, str] = {}
    """Other session options of the agent, by id, such as its reasoning effort."""


class AcpExecutor:
    def __init__(self, setup: Setup[Options]) -> None:
        self._setup = setup
        self._command = resolve_command(setup.options.command, setup.folder)

    async def check(self) -> None:
        await check_program(self._setup, self._command[0])
        # Importing the SDK takes about 0.5 s. It happens here so that the first run does not wait for it, and in a
        # thread because a reload calls this while other runs are active.
        await to_thread.run_sync(import_module, "adapters.executors.acp.session")

    @asynccontextmanager
    async def open(self, run: RunSpec, listener: Listener) -> AsyncIterator[Session]:
        options = self._setup.options
        async with start_agent(self._setup.launcher, self._command, run.place) as process:
            session = AcpSession(process, listener)
            try:
                async with open_background_tasks() as tasks:
                    session.start_tasks(tasks)
                    await session.open(run, options.mode, options.config)
                    yield session
            finally:
                await session.close()


provider = ExecutorProvider(kind="acp", options=Options, create=AcpExecutor)
