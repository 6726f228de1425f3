"""Reuses supervisors, since starting one costs more than most commands do."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, Self

import anyio

from runtime.execution.process.supervised import SupervisedProcess, Supervisor
from runtime.kernel.tasks import open_background_tasks

IDLE_TIMEOUT = 60.0
"""Seconds after which an unused supervisor is closed, unless it is the last one."""
_START_TIMEOUT = 60


class _IdleEntry(NamedTuple):
    supervisor: Supervisor
    released_at: float


class SupervisorPool(anyio.AsyncContextManagerMixin):
    """It keeps idle supervisors only while it is entered."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        """`environment` is that of the supervisors themselves."""
        self._environment = environment
        self._idle: list[_IdleEntry] = []
        """The most recently used is last, and is reused first."""
        self._released: anyio.Event | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncGenerator[Self]:
        self._released = anyio.Event()
        try:
            async with open_background_tasks() as tasks:
                tasks.start_soon(self._close_unused)
                yield self
        finally:
            self._released = None
            while self._idle:
                await self._idle.pop().supervisor.close()

    @asynccontextmanager
    async def open_process(
        self, command: Sequence[str], directory: Path, environment: Mapping[str, str]
    ) -> AsyncIterator[SupervisedProcess]:
        """Run `command` with piped streams. If it is still running when the block ends, its supervisor is killed."""
        supervisor = await self._acquire()
        process = SupervisedProcess(supervisor)
        try:
            with anyio.fail_after(_START_TIMEOUT, shield=True):  # the caller cannot end a half-started command
                await process.start(command, directory, environment)
            yield process
        finally:
            process.close_streams()
            if self._released and process.release_supervisor():
                self._idle.append(_IdleEntry(supervisor, anyio.current_time()))
                self._released.set()
            else:
                await supervisor.close()

    async def _acquire(self) -> Supervisor:
        while self._idle:
            supervisor = self._idle.pop().supervisor
            if supervisor.peek_reply() is None:
                return supervisor
            await supervisor.close()  # something has killed it
        return await Supervisor.start(self._environment)

    async def _close_unused(self) -> None:
        while True:
            if len(self._idle) <= 1:
                self._released = anyio.Event()
                await self._released.wait()
            elif (delay := self._idle[0].released_at + IDLE_TIMEOUT - anyio.current_time()) > 0:
                await anyio.sleep(delay)
            else:
                await self._idle.pop(0).supervisor.close()
