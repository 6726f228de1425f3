"""Reads and durable writes of files that other programs may write concurrently. Only `rewrite_file` is async."""

import errno
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress

import anyio
import anyio.to_thread
from msgspec import Struct

from adapters.trackers.local import linux
from adapters.trackers.local.front_matter import MalformedFile

MAX_BYTES = 8_000_000
_LEASE_TIMEOUT = 1.0
_REWRITE_TIMEOUT = 10.0
_MAX_INLINE_EDIT_LENGTH = 32_000
"""A longer text is edited in a thread, because parsing it would stall the event loop."""

Signature = tuple[int, int, int]


class UnfinishedSave(MalformedFile):
    """A defect that a save in progress explains: an editor has truncated the file, or is giving it another name."""


class Snapshot(Struct, frozen=True):
    text: str
    status: os.stat_result

    @property
    def mtime(self) -> float:
        """Truncated to milliseconds, the precision of a comment's mark."""
        return self.status.st_mtime_ns // 1_000_000 / 1000


def get_signature(status: os.stat_result) -> Signature:
    """Use ctime: unlike mtime, it cannot be set back, and a rename also updates it."""
    return status.st_ctime_ns, status.st_ino, status.st_size


def is_settled(changed_ns: int, at_ns: int) -> bool:
    """Return True if a change after `at_ns` would get a time other than `changed_ns`. File times are coarse."""
    return changed_ns < at_ns - (50_000_000 if changed_ns % 10_000_000 else 2_000_000_000)


def replace_nul(text: str) -> str:
    """Return `text` without NUL characters, which would make its file unreadable."""
    return text.replace("\0", "\ufffd")


def read_snapshot(path: str) -> Snapshot:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return _read_descriptor(fd)
    finally:
        os.close(fd)


def _read_descriptor(fd: int) -> Snapshot:
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        raise MalformedFile("is not a regular file")
    if status.st_size > MAX_BYTES:
        raise MalformedFile(f"is larger than {MAX_BYTES:,} bytes")
    try:
        text = os.pread(fd, status.st_size, 0).decode()
    except UnicodeDecodeError as error:
        raise MalformedFile("is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise MalformedFile("has a NUL character; save it as UTF-8 text")
    if not text.strip():
        raise UnfinishedSave("is empty")
    return Snapshot(text, status)


async def rewrite_file(path: str, edit: Callable[[Snapshot], str]) -> Snapshot:
    """Replace the file at `path` with the result of `edit`. After a concurrent write, retry on the new content.

    The steps that wait for a sync or for an editor run in a thread, and the others do not: after each system call, a
    thread has to take the interpreter lock back from the event loop. `edit` must be safe to call in a thread.
    """
    if os.path.islink(path):
        path = os.path.realpath(path)
    started_at = time.monotonic()
    while time.monotonic() - started_at < _REWRITE_TIMEOUT:
        with suppress(BlockingIOError), ExitStack() as stack:
            if result := await _try_rewrite(stack, path, edit):
                return result
        await anyio.sleep(0.002)
    raise TimeoutError("another program keeps it locked or keeps changing it")


async def _try_rewrite(stack: ExitStack, path: str, edit: Callable[[Snapshot], str]) -> Snapshot | None:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    stack.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # against other Boardmate processes; editors take no locks
    old = _read_descriptor(fd)
    text = edit(old) if len(old.text) < _MAX_INLINE_EDIT_LENGTH else await anyio.to_thread.run_sync(edit, old)
    if text == old.text:
        return old
    temporary_path, temporary_fd = _write_temporary_file(stack, os.path.dirname(path), text, template=old.status)
    status = await anyio.to_thread.run_sync(_replace_file, path, fd, old, temporary_path, temporary_fd)
    return Snapshot(text, status) if status else None


def _replace_file(path: str, fd: int, old: Snapshot, temporary_path: str, temporary_fd: int) -> os.stat_result | None:
    """Durably move the temporary file to `path`, and return its status. Return None if `path` is no longer `old`."""
    os.fsync(temporary_fd)
    with closing(_acquire_lease(fd)) as lease:
        if get_signature(os.stat(path)) != get_signature(old.status) or _read_descriptor(fd).text != old.text:
            return None
        if not (is_exchanged := linux.exchange_files(temporary_path, path)):
            os.replace(temporary_path, path)
        has_displaced_save = is_exchanged and os.stat(temporary_path).st_ino != old.status.st_ino
        if not has_displaced_save:
            sync_directory(os.path.dirname(path))
        # The lease is checked last, for an editor that resolved the path before the exchange and opens it late.
        if has_displaced_save or (is_exchanged and lease.has_waiting_writer()):
            _undo_exchange(temporary_path, path, os.fstat(temporary_fd).st_ino)
            return None
    return os.fstat(temporary_fd)


def _acquire_lease(fd: int) -> linux.Lease:
    """Wait up to `_LEASE_TIMEOUT` for editors to close the file. NFS always refuses leases, as if it were open."""
    deadline = time.monotonic() + _LEASE_TIMEOUT
    while (lease := linux.Lease(fd)).is_refused and time.monotonic() < deadline:
        time.sleep(0.002)
    return lease


def _undo_exchange(displaced_path: str, path: str, our_inode: int) -> None:
    """Restore the editor's save that an exchange displaced. Repeat if that displaces a newer save."""
    expected_inode = our_inode
    while True:
        restored_inode = os.stat(displaced_path).st_ino
        if not linux.exchange_files(displaced_path, path) or os.stat(displaced_path).st_ino == expected_inode:
            return
        expected_inode = restored_inode


def create_file(directory: str, names: Iterator[str], text: str) -> tuple[str, Snapshot]:
    """Write `text` under the first of `names` that does not exist in `directory`."""
    with ExitStack() as stack:
        temporary_path, fd = _write_temporary_file(stack, directory, text)
        os.fsync(fd)
        for name in names:
            with suppress(FileExistsError):
                os.link(temporary_path, os.path.join(directory, name))  # unlike a rename, it never overwrites
                break
        else:
            raise FileExistsError(errno.EEXIST, "another program has just taken its name")
        sync_directory(directory)
        return name, Snapshot(text, os.fstat(fd))


def _write_temporary_file(
    stack: ExitStack, directory: str, text: str, template: os.stat_result | None = None
) -> tuple[str, int]:
    """Write `text` to a hidden file, and return its path and fd. It is locked until `stack` closes and deletes it.

    The caller must sync it.
    """
    path = os.path.join(directory, f".boardmate-{secrets.token_hex(8)}.tmp")
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if template else 0o666)
    stack.callback(os.close, fd)
    stack.callback(_remove_file, path)
    fcntl.flock(fd, fcntl.LOCK_EX)
    if template:
        with suppress(PermissionError):
            os.fchown(fd, template.st_uid, template.st_gid)
        os.fchmod(fd, stat.S_IMODE(template.st_mode))
    data = text.encode()
    while data:
        data = data[os.write(fd, data) :]
    return path, fd


def _remove_file(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def sync_directory(directory: str) -> None:
    fd = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
