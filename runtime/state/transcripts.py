"""A run's transcript: one file of JSON lines, with secrets masked."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from runtime.domain.text.formatting import mask_secrets

MAX_BYTES = 20 * 2**20
_MAX_BUFFER_LENGTH = 16_384


class Line(msgspec.Struct, frozen=True):
    at: float
    kind: str
    text: str


class Transcript:
    """Buffers text up to whole lines, so that a secret that is split between two chunks is still masked."""

    def __init__(self, path: Path | None, secrets: Sequence[str], now: Callable[[], float]) -> None:
        self._path, self._secrets, self._now = path, secrets, now
        self._kind, self._buffer, self._size = "", "", 0

    def add_text(self, kind: str, text: str) -> None:
        if self._path is None or self._size > MAX_BYTES:
            return
        if kind != self._kind:
            self.flush()
        self._kind, self._buffer = kind, self._buffer + text
        if kind in ("prompt", "tool", "call"):
            self.flush()
        elif "\n" in text or len(self._buffer) > _MAX_BUFFER_LENGTH:
            masked = mask_secrets(self._buffer, self._secrets)
            cut = masked.rfind("\n") + 1 or len(masked) - _MAX_BUFFER_LENGTH // 4
            self._buffer = masked[:cut]
            self.flush()
            self._buffer = masked[cut:]

    def flush(self) -> None:
        text, self._buffer = mask_secrets(self._buffer, self._secrets), ""
        if text and self._path:
            line = self._encode_line(text)
            self._size += len(line)
            if self._size > MAX_BYTES:
                line = self._encode_line("The rest is left out: the transcript has passed 20 MB.")
            with suppress(OSError), self._path.open("ab", buffering=0) as file:  # a full disk must not fail the run
                file.write(line)

    def _encode_line(self, text: str) -> bytes:
        return msgspec.json.encode(Line(self._now(), self._kind, text.encode(errors="replace").decode())) + b"\n"


def get_path(directory: Path, run_id: str) -> Path:
    return directory / f"{run_id}.jsonl"


def find_tail_offset(path: Path, line_count: int, max_bytes: int) -> int:
    """Return the offset of the last `line_count` complete lines, or of fewer once they exceed `max_bytes`."""
    with (
        suppress(FileNotFoundError, ValueError),  # an empty file cannot be mapped
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        start = end = content.rfind(b"\n", 0) + 1
        while start and line_count and end - start < max_bytes:
            start, line_count = content.rfind(b"\n", 0, start - 1) + 1, line_count - 1
        return start
    return 0


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[Line, int]]:
    """Yield each complete line of `path` from the byte `offset`, with the offset of the next line."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        for raw in file:
            if not raw.endswith(b"\n"):
                return
            offset += len(raw)
            with suppress(ValueError):
                yield msgspec.json.decode(raw, type=Line), offset
