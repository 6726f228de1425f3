"""Reads and writes in a directory that an agent can change, without following symbolic links."""

import os
import secrets
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path, PurePath


@contextmanager
def _open_parent(root: Path, relative: PurePath, *, create: bool = True) -> Iterator[int]:
    if relative.is_absolute() or ".." in relative.parts or not relative.parts:
        raise OSError(f"{relative} is not a path inside the directory")
    descriptor = os.open(root, os.O_DIRECTORY)
    try:
        for part in relative.parts[:-1]:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=descriptor)
            previous, descriptor = descriptor, os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(previous)
        yield descriptor
    finally:
        os.close(descriptor)


def _replace_file(parent: int, name: str, data: bytes, mode: int) -> None:
    temporary_name = f".boardmate-{secrets.token_hex(8)}"
    try:
        with open(os.open(temporary_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent), "wb") as file:
            file.write(data)
        os.rename(temporary_name, name, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary_name, dir_fd=parent)
        raise


def write_inside(root: Path, relative: PurePath, data: bytes, *, mode: int = 0o644) -> None:
    """Write `data` atomically. A link at `relative` is replaced; one among its parents raises `OSError`."""
    with _open_parent(root, relative) as parent:
        _replace_file(parent, relative.name, data, mode)


def delete_inside(root: Path, relative: PurePath) -> None:
    """Delete a file, a link or a directory, if there is one. A link among the parent directories is an `OSError`."""
    with suppress(FileNotFoundError), _open_parent(root, relative, create=False) as parent:
        if stat.S_ISDIR(os.lstat(relative.name, dir_fd=parent).st_mode):
            shutil.rmtree(relative.name, dir_fd=parent)
        else:
            os.unlink(relative.name, dir_fd=parent)


def open_inside(root: Path, relative: PurePath) -> BufferedReader:
    """Open a regular file for reading. A link anywhere in `relative`, or another kind of file, is an `OSError`."""
    with _open_parent(root, relative, create=False) as parent:
        descriptor = os.open(relative.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{relative} is not a regular file")
    return open(descriptor, "rb")


def copy_newer_files(
    source: Path, target: Path, names: Sequence[PurePath], excluded: Collection[PurePath] = ()
) -> None:
    """Copy the files and directories `names`, except for the files `excluded`. A copy that is newer is kept."""
    for name in names:
        for file in [source / name, *(source / name).rglob("*")]:
            if not file.is_file() or file.relative_to(source) in excluded:
                continue
            original = file.stat()
            with _open_parent(target, file.relative_to(source)) as parent:
                with suppress(FileNotFoundError):
                    copy = os.lstat(file.name, dir_fd=parent)
                    if stat.S_ISREG(copy.st_mode) and copy.st_mtime_ns >= original.st_mtime_ns:
                        continue
                _replace_file(parent, file.name, file.read_bytes(), original.st_mode & 0o700)


def get_file_version(path: str) -> tuple[int, int, int] | None:
    """Return a value that changes whenever the file at `path` changes, or None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
