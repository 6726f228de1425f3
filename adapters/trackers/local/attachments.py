"""The files that an item's text links to by a relative path, if they are in the board's own directories."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

lazy from markdown_it import MarkdownIt

from runtime.api import Attachment, Rejected

MAX_TEXT_LENGTH = 100_000
"""The number of characters of a description or comment that are searched for links."""


class _LinkCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += (value for name, value in attrs if value and (tag, name) in (("a", "href"), ("img", "src")))


def may_have_link(text: str) -> bool:
    return "[" in text or "<" in text


def _find_linked_paths(text: str) -> Iterator[str]:
    """Yield the path of each link and image in the Markdown `text` that has no scheme or host."""
    if not may_have_link(text):
        return
    collector = _LinkCollector()
    collector.feed(MarkdownIt("commonmark").render(text[:MAX_TEXT_LENGTH]))
    for target in collector.targets:
        with suppress(ValueError):
            parts = urlsplit(target)
            if parts.path and not (parts.scheme or parts.netloc) and "\0" not in (path := unquote(parts.path)):
                yield path


class AttachmentStore:
    def __init__(self, base: Path, directories: Sequence[Path], fleet_directory: Path) -> None:
        """A link is relative to `base`, and must lead into one of `directories`, each of which is `base` or in it.

        A directory that contains `fleet_directory` is excluded, as the fleet file and its state may be in it.
        """
        self._base = Path(os.path.abspath(base))
        private = fleet_directory.resolve()
        allowed = (path for path in directories if not private.is_relative_to(path.resolve()))
        self._directories = [Path(os.path.abspath(path)) for path in allowed]

    def resolve_link(self, link: str) -> Sequence[str]:
        """Return the paths, relative to the base, that `link` may mean, in order of preference."""
        return [link]

    def list_files(self, texts: Mapping[str | None, str]) -> list[Attachment]:
        """Return the existing files that `texts` link to. The keys are comment ids, and None for the description."""
        attachments: dict[tuple[str | None, str], Attachment] = {}
        for comment_id, text in texts.items():
            for link in dict.fromkeys(_find_linked_paths(text)):
                paths = map(posixpath.normpath, self.resolve_link(link))
                found = (self._describe_file(path, comment_id) for path in paths if self._is_allowed(path))
                if attachment := next(filter(None, found), None):
                    attachments[comment_id, attachment.url] = attachment
        return list(attachments.values())

    def read_file(self, attachment: Attachment, max_bytes: int) -> bytes:
        if not self._is_allowed(attachment.download_url):
            raise Rejected("It is not in the board's directory.")
        try:
            with self._open_file(attachment.download_url) as fd:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    raise Rejected("It is not a regular file.")
                with open(fd, "rb", closefd=False) as file:
                    content = file.read(max_bytes + 1)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENOTDIR):
                raise Rejected("Its path has a symbolic link, which is not followed.") from error
            raise Rejected(f"It cannot be read: {error.strerror}.") from error
        if len(content) > max_bytes:
            raise Rejected(f"It is larger than {max_bytes:,} bytes.")
        return content

    def _is_allowed(self, path: str) -> bool:
        """Return False for an absolute `path`, and for one with `..` or a hidden name, such as `.env`."""
        if any(not part or part.startswith(".") for part in path.split("/")):
            return False
        return any((self._base / path).is_relative_to(directory) for directory in self._directories)

    def _describe_file(self, path: str, comment_id: str | None) -> Attachment | None:
        """Return None if there is no file at `path`. One that cannot be opened is listed, so `read_file` says why."""
        url, size = (self._base / path).as_uri(), None
        try:
            with self._open_file(path) as fd:
                status = os.fstat(fd)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
                return None
        else:
            if stat.S_ISDIR(status.st_mode):
                return None
            # The core stores a URL's content once, so each version of the file needs its own.
            url, size = f"{url}#{status.st_mtime_ns:x}", status.st_size
        return Attachment(url=url, name=posixpath.basename(path), size=size, comment_id=comment_id, download_url=path)

    @contextmanager
    def _open_file(self, path: str) -> Iterator[int]:
        """Open `path` one component at a time, so that none can be a symbolic link."""
        with ExitStack() as stack:
            fd = os.open(self._base, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            for part in path.split("/"):
                fd = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=fd)
                stack.callback(os.close, fd)
            yield fd
