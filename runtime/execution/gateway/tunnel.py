"""Copies bytes between two connections. TLS is never intercepted: only the server name in its first message is read."""

import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from runtime.execution.gateway.client import CHUNK_SIZE, MAX_HEAD_SIZE
from runtime.execution.process.agents import STREAM_ERRORS

_TLS_HANDSHAKE = b"\x16"

type FirstRead = Callable[[], Awaitable[bytes | None]]
"""Returns the client's first bytes, or None to close the tunnel."""


async def run_tunnel(client: ByteStream, server: ByteStream, read_first: FirstRead | None = None) -> None:
    """Return once both directions have ended, or one has failed."""

    async def copy_stream(source: ByteStream, target: ByteStream, read_first: FirstRead | None) -> None:
        try:
            with suppress(anyio.EndOfStream):
                if (data := await read_first() if read_first else b"") is None:
                    return tasks.cancel_scope.cancel()
                while True:
                    if data:
                        await target.send(data)
                    data = await source.receive(CHUNK_SIZE)
            await target.send_eof()
        except (*STREAM_ERRORS, NotImplementedError):  # a TLS connection to a proxy cannot be half closed
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(copy_stream, client, server, read_first)
        tasks.start_soon(copy_stream, server, client, None)


async def read_client_hello(client: ByteStream, data: bytes) -> tuple[bytes, bool, str | None]:
    """Read on after `data`. Return all bytes read, whether they begin a TLS handshake, and its server name."""
    data = data or await client.receive(CHUNK_SIZE)
    if not data.startswith(_TLS_HANDSHAKE):
        return data, False, None
    names: list[str | None] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _, name, __: names.append(name)
    incoming = ssl.MemoryBIO()
    incoming.write(data)
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while not names and len(data) <= MAX_HEAD_SIZE:
        try:
            parser.do_handshake()
        except ssl.SSLWantReadError:
            incoming.write(chunk := await client.receive(MAX_HEAD_SIZE))
            data += chunk
        except ssl.SSLError:  # it has no certificate, so the handshake fails once the name has been read
            break
    return data, True, names[0] if names else None
