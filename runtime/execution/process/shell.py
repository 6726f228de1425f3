"""Runs a series of commands through one `sh`, so that they share one start of the sandbox.

Each command is written to the shell's stdin, with its own input as `printf` escapes. After it, the shell prints a
random delimiter and the exit code to stdout and stderr. Only commands from POSIX are used.
"""

import os
import re
import secrets
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress

import anyio
from anyio.abc import ByteReceiveStream, Process

from runtime.execution.process.output import Sink

_SPECIAL_BYTE = re.compile(rb"[^\w ./]")
_PRINTF_SIZE = 16 << 10
"""With its escapes, this fits in one argument, in case `printf` is not built in."""
_CODE_LENGTH = 3
_EXIT_TIMEOUT = 2
_START_TIMEOUT = 10
_STDERR_TIMEOUT = 1


class Shell:
    def __init__(self, process: Process) -> None:
        """`process` is a `sh` that reads its commands from stdin."""
        assert process.stdin and process.stdout and process.stderr
        self._process, self._stdin, self._stdout, self._stderr = process, process.stdin, process.stdout, process.stderr
        self._lock = anyio.Lock(fast_acquire=True)
        self._is_usable: bool | None = None
        """None until the streams have been tested."""

    async def run_command(
        self, command: Sequence[str], stdout: Sink, stderr: Sink, stdin: Iterable[bytes]
    ) -> int | None:
        """Return the exit code of `command`, or raise `OSError` if the shell ends first. Concurrent calls queue.

        Return None and run nothing if the shell did not start, has ended or has unusable streams, and once a command
        has been interrupted.
        """
        async with self._lock:
            if self._is_usable is None:
                self._is_usable = False
                self._is_usable = await self._test_streams()
            if not self._is_usable:
                return None
            delimiter = secrets.token_hex(16).encode()
            script = _build_script(command, b"".join(stdin), delimiter)
            self._is_usable = False
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send_script, script)
                tasks.start_soon(_read_output, self._stderr, stderr, delimiter)
                code = await _read_output(self._stdout, stdout, delimiter)
            if code is None:
                raise OSError("the sandbox has ended")
            self._is_usable = True
            return code

    async def _test_streams(self) -> bool:
        """Return False if a sandbox's wrapper redirects stderr, or buffers or adds to stdout."""
        delimiter, output = secrets.token_hex(16).encode(), bytearray()
        with anyio.move_on_after(_START_TIMEOUT) as scope:
            await self._send_script(b"printf 'probe%s000' >&2; printf %s000\n" % (delimiter, delimiter))
            if await _read_output(self._stdout, output.extend, delimiter) is None or output:
                return False
            scope.deadline = anyio.current_time() + _STDERR_TIMEOUT
            return await _read_output(self._stderr, output.extend, delimiter) is not None
        return False

    async def _send_script(self, script: bytes) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # the shell has ended; stderr says why
            await self._stdin.send(script)

    async def close(self) -> None:
        """Let an idle shell exit, which is cheaper than terminating its process tree."""
        if self._is_usable is not False:
            self._is_usable = False
            with anyio.move_on_after(_EXIT_TIMEOUT):
                await self._stdin.aclose()
                await self._process.wait()


def _build_script(command: Sequence[str], stdin: bytes, delimiter: bytes) -> bytes:
    line = os.fsencode(shlex.join(command))
    if b"\0" in line:
        raise OSError("an argument contains a null byte")
    parts = (stdin[start : start + _PRINTF_SIZE] for start in range(0, len(stdin), _PRINTF_SIZE))
    writes = b"".join(
        b"printf '%s';" % _SPECIAL_BYTE.sub(lambda match: b"\\%03o" % match[0][0], part) for part in parts
    )
    line = b"{ %s } | %s" % (writes, line) if stdin else b"%s </dev/null" % line
    return b"%s; printf '%s%%03d' $?; printf %s000 >&2\n" % (line, delimiter, delimiter)


async def _read_output(stream: ByteReceiveStream, sink: Sink, delimiter: bytes) -> int | None:
    """Pass `stream` to `sink` up to `delimiter`. Return the exit code that follows it, or None if the stream ends."""
    pending, trailer_length = b"", len(delimiter) + _CODE_LENGTH
    async for chunk in stream:
        pending += chunk
        if 0 <= (index := pending.find(delimiter)) <= len(pending) - trailer_length:
            sink(pending[:index])
            code = pending[index + len(delimiter) : index + trailer_length]
            return int(code) if code.isdigit() else None
        sink(pending[:-trailer_length])
        pending = pending[-trailer_length:]
    sink(pending)
    return None
