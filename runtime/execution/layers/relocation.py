"""Finds and rewrites the absolute paths that set-up wrote, for a workspace that cannot appear at set-up's path."""

import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal
from urllib.parse import quote

_MAX_TEXT_SIZE = 16 << 20
_SELF_CORRECTING_SUFFIXES = (".pyc", "/.git/index")
"""Python corrects the path in bytecode on import, and git discards an untracked cache that names another path."""


def _list_encodings(path: Path) -> tuple[bytes, bytes]:
    """Return `path` as a file name and as part of a `file:` URL."""
    return os.fsencode(path), quote(os.fsencode(path)).encode()


def classify_reference(path: str, status: os.stat_result, origin: Path) -> Literal["text", "binary"] | None:
    """Return the kind of content in which the file or link at `path` names `origin`, or None if it does not."""
    if stat.S_ISLNK(status.st_mode):
        return "text" if str(origin) in os.readlink(path) else None
    if status.st_size < len(str(origin)) or path.endswith(_SELF_CORRECTING_SUFFIXES):
        return None
    with open(path, "rb", buffering=0) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if all(content.find(encoded) < 0 for encoded in set(_list_encodings(origin))):
            return None
        return "text" if status.st_size <= _MAX_TEXT_SIZE and content.find(b"\0") < 0 else "binary"


def relocate_files(directory: Path, names: Iterable[str], origin: Path) -> None:
    """Replace `origin` with `directory` in its files and links `names`, and keep their modes and times.

    A Python module gets a later mtime: its bytecode has `origin` too, and stays valid if size and mtime are unchanged.
    No process may have run in `directory`, so that the parents of `names` are directories and not links.
    """
    for name in names:
        path = directory / name
        status = path.lstat()
        is_link = stat.S_ISLNK(status.st_mode)
        content = os.readlink(bytes(path)) if is_link else path.read_bytes()
        for old, new in zip(_list_encodings(origin), _list_encodings(directory), strict=True):
            content = content.replace(old, new)
        with make_writable(path.parent):
            path.unlink()
            if is_link:
                os.symlink(content, path)
            else:
                path.write_bytes(content)
                path.chmod(stat.S_IMODE(status.st_mode))
        mtime = status.st_mtime_ns + (10**9 if name.endswith(".py") else 0)
        os.utime(path, ns=(status.st_atime_ns, mtime), follow_symlinks=False)


@contextmanager
def make_writable(directory: Path) -> Iterator[None]:
    mode = stat.S_IMODE(directory.lstat().st_mode)
    directory.chmod(mode | stat.S_IWUSR)
    try:
        yield
    finally:
        directory.chmod(mode)
