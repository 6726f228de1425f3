"""Accepts the connections of a sandboxed process."""

import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import override

import anyio
import anyio.lowlevel
import structlog
from anyio.abc import ByteStream

from runtime.execution.gateway.errors import ClientDisconnected
from runtime.execution.process.agents import STREAM_ERRORS

MAX_CONNECTIONS = 512
"""For each address of one process. Further connections wait."""
MAX_READ_SIZE = 32 * 1024
"""Bytes that one listener's connections read in one event loop iteration, which limits the time to parse them."""
_ACCEPT_RETRY_DELAY = 0.5

type ConnectionHandler = Callable[[ByteStream], Awaitable[None]]

log = structlog.get_logger()


def raise_open_file_limit() -> None:
    """Each connection takes two file descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


async def accept_connections(listener: socket.socket, handle: ConnectionHandler) -> None:
    """Run `handle` for each connection until cancelled. An error ends only its own connection."""
    slots = anyio.Semaphore(MAX_CONNECTIONS, fast_acquire=True)
    read_lock = anyio.Lock()

    async def serve_connection(connection: socket.socket) -> None:
        try:
            with connection, suppress(ClientDisconnected, *STREAM_ERRORS):
                await handle(_AcceptedStream(connection, read_lock))
        except Exception:
            log.exception("The gateway failed to serve a connection.")
        finally:
            slots.release()

    listener.setblocking(False)
    async with anyio.create_task_group() as tasks:
        while True:
            await slots.acquire()
            await anyio.wait_readable(listener)
            try:
                tasks.start_soon(serve_connection, listener.accept()[0])
            except OSError:  # no file descriptor is free, or the client has gone
                slots.release()
                await anyio.sleep(_ACCEPT_RETRY_DELAY)


class _AcceptedStream(ByteStream):
    """Reads only on request. On asyncio, anyio's own accepted stream buffers without limit until a read has to wait."""

    def __init__(self, connection: socket.socket, read_lock: anyio.Lock) -> None:
        """Acquiring `read_lock` is a checkpoint, so the streams that share it read once per event loop iteration."""
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._read_lock = connection, read_lock

    @override
    async def receive(self, max_bytes: int = 65536) -> bytes:
        while True:
            try:
                async with self._read_lock:
                    data = self._socket.recv(min(max_bytes, MAX_READ_SIZE))
            except BlockingIOError:
                await anyio.wait_readable(self._socket)
            else:
                if not data:
                    raise anyio.EndOfStream
                return data

    @override
    async def send(self, item: bytes) -> None:
        remaining = memoryview(item)
        while remaining:
            try:
                remaining = remaining[self._socket.send(remaining) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)
        await anyio.lowlevel.checkpoint()

    @override
    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    @override
    async def aclose(self) -> None:
        self._socket.close()
