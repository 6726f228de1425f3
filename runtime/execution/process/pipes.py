"""Byte streams over the pipes of a process that another process has started, for which anyio has no API."""

import os
from typing import override

import anyio
import anyio.lowlevel
from anyio.abc import ByteReceiveStream, ByteSendStream


class _Pipe:
    def __init__(self, descriptor: int) -> None:
        """The stream owns `descriptor`."""
        os.set_blocking(descriptor, False)
        self._descriptor: int | None = descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            anyio.notify_closing(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    async def aclose(self) -> None:
        self.close()
        await anyio.lowlevel.checkpoint()

    def _get_descriptor(self) -> int:
        if self._descriptor is None:
            raise anyio.ClosedResourceError
        return self._descriptor


class PipeReader(_Pipe, ByteReceiveStream):
    @override
    async def receive(self, max_bytes: int = 65536) -> bytes:
        while True:
            await anyio.wait_readable(self._get_descriptor())
            try:
                data = os.read(self._get_descriptor(), max_bytes)
            except BlockingIOError:
                continue
            if not data:
                raise anyio.EndOfStream
            return data


class PipeWriter(_Pipe, ByteSendStream):
    """Items are never interleaved or truncated: the next `send` first writes what a cancelled one has left."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._lock = anyio.Lock()
        self._unsent = bytearray()

    @override
    async def send(self, item: bytes) -> None:
        async with self._lock:
            self._unsent += item
            while self._unsent:
                try:
                    del self._unsent[: os.write(self._get_descriptor(), self._unsent)]
                except BlockingIOError:
                    await anyio.wait_writable(self._get_descriptor())
                except OSError as error:
                    self._unsent.clear()
                    raise anyio.BrokenResourceError from error
