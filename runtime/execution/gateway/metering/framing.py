"""Splits a reply's body into JSON documents as it arrives, in bounded memory."""

import re
from collections.abc import Iterator

MAX_DOCUMENT_SIZE = 4 * 1024 * 1024
"""A document that grows past this loses its base64 data. If over half still remains, the document is dropped."""

_UTF8_BOM = b"\xef\xbb\xbf"
_STRING_CONTENT = re.compile(rb'[^"\\]*+(?:\\.[^"\\]*+)*+', re.DOTALL)
_BASE64_RUN = re.compile(rb"(?<![A-Za-z0-9+/])([A-Za-z0-9+/]{16})[A-Za-z0-9+/]{1000,}+")
_STRUCTURE = re.compile(rb'["{}]')


class _BoundedBuffer:
    def __init__(self) -> None:
        self._content = bytearray()
        self._is_dropping = False
        self.dropped_size = 0

    def append(self, data: bytes) -> None:
        self._content += data
        if len(self._content) > MAX_DOCUMENT_SIZE and not self._is_dropping:
            self._content = bytearray(_BASE64_RUN.sub(rb"\1", bytes(self._content)))
            self._is_dropping = len(self._content) > MAX_DOCUMENT_SIZE // 2
        if self._is_dropping:
            self.dropped_size += len(self._content)
            self._content.clear()

    def pop_content(self) -> bytes:
        content = bytes(self._content)
        self._content.clear()
        self._is_dropping = False
        return content


class EventSplitter:
    """Yields the data of each server-sent event."""

    def __init__(self) -> None:
        self.buffer = _BoundedBuffer()
        self._is_line_open = False
        self._is_after_carriage_return = False

    def split(self, chunk: bytes) -> Iterator[bytes]:
        if self._is_after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._is_after_carriage_return = chunk.endswith(b"\r")
        if not chunk:
            return
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if chunk.startswith(b"\n") and not self._is_line_open:
            yield self.flush()
        self._is_line_open = not chunk.endswith(b"\n")
        *event_ends, remainder = chunk.split(b"\n\n")
        for event_end in event_ends:
            self.buffer.append(event_end)
            yield self.flush()
        self.buffer.append(remainder)

    def flush(self) -> bytes:
        """Return the data of the buffered event. Gemini sends an error as bare JSON, which is returned whole."""
        event = self.buffer.pop_content()
        return b"\n".join([line[5:] for line in event.split(b"\n") if line.startswith(b"data:")]) or event


class ObjectSplitter:
    """Yields each outermost JSON object: the whole of a plain reply, or each element of an array."""

    def __init__(self) -> None:
        self.buffer = _BoundedBuffer()
        self._depth = 0
        self._is_in_string = False
        self._is_after_backslash = False

    def split(self, chunk: bytes) -> Iterator[bytes]:
        start = 0
        index = 1 if self._is_after_backslash else 0
        self._is_after_backslash = False
        while index < len(chunk):
            if self._is_in_string:
                content = _STRING_CONTENT.match(chunk, index)
                assert content is not None
                index = content.end() + 1
                delimiter = chunk[index - 1 : index]
                self._is_in_string = delimiter != b'"'
                self._is_after_backslash = delimiter == b"\\"
                continue
            if (token := _STRUCTURE.search(chunk, index)) is None:
                break
            index = token.end()
            if token[0] == b'"':
                self._is_in_string = True
            elif token[0] == b"{":
                if self._depth == 0:
                    start = token.start()
                self._depth += 1
            elif self._depth > 0:
                self._depth -= 1
                if self._depth == 0:
                    self.buffer.append(chunk[start:index])
                    yield self.flush()
        if self._depth > 0:
            self.buffer.append(chunk[start:])

    def flush(self) -> bytes:
        return self.buffer.pop_content()


class BodySplitter:
    """Chooses the framing by the first byte of the body, since proxies often send a wrong Content-Type."""

    def __init__(self) -> None:
        self._splitter: EventSplitter | ObjectSplitter | None = None

    @property
    def dropped_size(self) -> int:
        return self._splitter.buffer.dropped_size if self._splitter else 0

    def split(self, chunk: bytes) -> Iterator[bytes]:
        if self._splitter is None:
            chunk = chunk.lstrip(_UTF8_BOM + b" \t\r\n")
            if not chunk:
                return
            self._splitter = ObjectSplitter() if chunk[0] in b"[{" else EventSplitter()
        if chunk:
            yield from self._splitter.split(chunk)

    def flush(self) -> bytes:
        """Return the document that the end of the body left unterminated."""
        return self._splitter.flush() if self._splitter else b""
