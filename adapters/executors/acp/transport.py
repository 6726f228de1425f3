"""Newline-delimited JSON over an agent's stdin and stdout."""

import json
import re
from collections import deque
from collections.abc import Callable
from typing import Any

import anyio
import msgspec
from anyio.abc import Process
from anyio.lowlevel import checkpoint
from anyio.streams.buffered import BufferedByteReceiveStream

from runtime.api import STREAM_ERRORS, AgentError
from runtime.execution.process.throttle import Throttle

MAX_LINE_BYTES = 32 * 2**20
MESSAGE_RATE = 1000
"""Messages per second, several times as many as a model streams."""
MAX_UNANSWERED_REQUESTS = 1000
_OBJECT_LINE = re.compile(rb"^([ \t\r]*\{.*\n)", re.MULTILINE)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

type Message = dict[str, Any]


def _decode_message(line: bytes) -> Message:
    """Raise `ValueError` unless `line` is a JSON object.

    msgspec rejects half of a surrogate pair, which JavaScript writes when it truncates text inside an emoji.
    """
    text = (
        json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace") if _SURROGATE.search(line) else line
    )
    return msgspec.json.decode(text, type=dict[str, Any])


class ProcessTransport:
    """Implements the SDK's `Transport` protocol for an anyio process.

    The SDK's own stdio transport needs asyncio streams and has no limit on the length of a line.
    `on_text` receives the lines of stdout that are not JSON objects, several at once if they follow each other.
    """

    def __init__(self, process: Process, on_text: Callable[[str], None]) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._stdin, self._stdout = process.stdin, BufferedByteReceiveStream(process.stdout)
        self._process, self._on_text = process, on_text
        self._read_throttle, self._message_throttle = Throttle(), Throttle(MESSAGE_RATE)
        self._unanswered_count = 0
        self._write_lock = anyio.Lock(fast_acquire=True)
        self._lines: deque[bytes] = deque()
        """Each is a line that starts like a JSON object, or all the lines between two of those."""
        self._drained = anyio.Event()
        self._drained.set()
        self.failure: Exception | None = None
        """The error that ended the stream. The SDK reports every end of the stream as a `ConnectionError`."""

    async def send(self, message: Message) -> None:
        try:
            async with self._write_lock:
                await self._stdin.send(msgspec.json.encode(message) + b"\n")
        except STREAM_ERRORS as error:
            raise ConnectionError("The agent closed its input") from error
        self._unanswered_count -= "method" not in message

    async def receive(self) -> Message | None:
        """Return the next message, or None at the end of the stream."""
        try:
            while True:
                # A buffered read does not yield. This lets other tasks run, among them the one that the SDK started
                # for the previous message, so updates are handled in order and their tasks do not accumulate.
                await self._wait_for_turn(self._message_throttle)
                if self.failure:
                    break
                if not self._lines:
                    await self._read_lines()
                line = self._lines.popleft()
                try:
                    message = _decode_message(line)
                except ValueError, RecursionError:
                    self._on_text(line.decode(errors="replace"))
                else:
                    self._count_request(message)
                    return message
        except anyio.IncompleteRead, anyio.ClosedResourceError, anyio.BrokenResourceError:
            pass
        except anyio.DelimiterNotFound:
            self.fail(AgentError(f"The agent wrote a line of more than {MAX_LINE_BYTES // 2**20} MB"))
        except Exception as error:
            self.fail(error)
        return None

    async def close(self) -> None:
        """Release `wait_until_drained`. The session closes stdin, and the launcher closes the other streams."""
        self._drained.set()

    def fail(self, error: Exception) -> None:
        """End the stream at the next `receive`, with `error` as its `failure`."""
        self.failure = self.failure or error
        self._drained.set()

    async def wait_until_drained(self) -> None:
        """Wait until every line of the latest read from stdout has been handled."""
        await self._drained.wait()

    def _count_request(self, message: Message) -> None:
        """The responses that an agent does not read would accumulate without limit."""
        self._unanswered_count += message.get("method") is not None and "id" in message
        if self._unanswered_count > MAX_UNANSWERED_REQUESTS:
            raise AgentError(f"The agent sent over {MAX_UNANSWERED_REQUESTS} requests without reading the responses")

    async def _wait_for_turn(self, throttle: Throttle) -> None:
        """What an exited agent has left in the pipe is read at full speed."""
        await (throttle.acquire() if self._process.returncode is None else checkpoint())

    async def _read_lines(self) -> None:
        self._drained.set()
        await self._wait_for_turn(self._read_throttle)
        data = await self._stdout.receive_until(b"\n", MAX_LINE_BYTES) + b"\n"
        if byte_count := self._stdout.buffer.rfind(b"\n") + 1:
            data += await self._stdout.receive_exactly(byte_count)
        self._lines.extend(filter(None, _OBJECT_LINE.split(data) if b"{" in data else [data]))
        self._drained = anyio.Event()
