"""Writes a process's stdin and collects its output."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio
import anyio.lowlevel
from anyio.abc import ByteReceiveStream, Process

from runtime.execution.process.throttle import Throttle

Sink = Callable[[bytes], object]

_DRAIN_TIMEOUT = 0.25


class TailBuffer:
    """A `Sink` that keeps the last `size` bytes."""

    def __init__(self, size: int = 8192) -> None:
        self._size = size
        self._data = b""

    def __call__(self, chunk: bytes) -> None:
        self._data = (self._data + chunk)[-self._size :]

    def __str__(self) -> str:
        return self._data.decode(errors="replace").strip()


def summarize_output(output: str) -> str:
    """Return the end of `output` on one line, for an error message."""
    return " ".join(output.split())[-300:]


async def communicate(process: Process, stdout: Sink, stderr: Sink, stdin: Iterable[bytes] = ()) -> int:
    """Return the exit code, without waiting for a background process that keeps the pipes open."""
    assert process.stdin and process.stdout and process.stderr
    scopes = (anyio.CancelScope(), anyio.CancelScope())

    async def drain(stream: ByteReceiveStream, sink: Sink, scope: anyio.CancelScope) -> None:
        throttle = Throttle()
        with scope:
            async for chunk in stream:
                sink(chunk)
                if (
                    isinstance(sink, TailBuffer) and process.returncode is None
                ):  # data, such as a git pack, needs full speed
                    await throttle.acquire()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(drain, process.stdout, stdout, scopes[0])
        tasks.start_soon(drain, process.stderr, stderr, scopes[1])
        with suppress(anyio.BrokenResourceError):
            for chunk in stdin:
                await process.stdin.send(chunk)
        await process.stdin.aclose()
        code = await process.wait()
        # Wait for event loop iterations too: under load, the timeout may expire before the pipes are read.
        for _ in range(8):
            await anyio.lowlevel.checkpoint()
        for scope in scopes:
            scope.deadline = anyio.current_time() + _DRAIN_TIMEOUT
    return code
