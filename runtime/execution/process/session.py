"""Starts a child process in a session of its own."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from signal import Signals

import anyio
from anyio.abc import Process

EXIT_TIMEOUT = 5
"""Seconds to wait for a process to exit after SIGKILL."""


@asynccontextmanager
async def open_session_leader(
    command: Sequence[str], directory: Path, environment: Mapping[str, str], inherited_fds: Sequence[int] = ()
) -> AsyncIterator[Process]:
    """Run `command` with piped streams and no terminal, so that it does not receive the operator's Ctrl-C.

    If the process is still running when the block ends, its process group is killed.
    """
    with anyio.CancelScope(shield=True):  # cancelling a half-finished start would kill the leader but not its group
        process = await anyio.open_process(
            command, cwd=directory, env=environment, start_new_session=True, pass_fds=inherited_fds
        )
    try:
        yield process
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, Signals.SIGKILL)
        with anyio.move_on_after(EXIT_TIMEOUT, shield=True):
            await process.aclose()
