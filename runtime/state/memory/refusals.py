"""The files that `Memory` refuses, each with its error message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from runtime.domain.text.formatting import UnreadableText
from runtime.state.memory.index import Source

log = structlog.get_logger()


class Refusals:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.messages: dict[Source, str] = {}

    @contextmanager
    def record_errors(self, source: Source) -> Iterator[None]:
        """Record and suppress an `UnreadableText` from the block. If it raises none, clear the entry of `source`."""
        try:
            yield
        except UnreadableText as error:
            repo, name = source
            subject = self._directory / name if repo is None else f"{name} in the decisions of the repository {repo}"
            message = f"{subject} is not used: {error}."
            if self.messages.get(source) != message:
                log.warning(message)
            self.messages[source] = message
        else:
            self.messages.pop(source, None)
