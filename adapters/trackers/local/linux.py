"""The Linux system calls that the standard library lacks. Elsewhere each reports that it is not available."""

import ctypes
import fcntl
import os
import signal
import sys
from contextlib import suppress

_libc = ctypes.CDLL(None)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def exchange_files(first: str, second: str) -> bool:
    """Swap two files atomically. Return False if that fails or is unsupported."""
    renameat2 = getattr(_libc, "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0


class Lease:
    """A read lease on `fd`. It blocks any process that opens the file for writing, and detects that one has."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._is_held = False
        self.is_refused = False
        """True if the file is already open for writing."""
        if sys.platform == "linux":
            try:
                fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # ignored by default, where SIGIO would end the process
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                self._is_held = True
            except OSError as error:
                self.is_refused = isinstance(error, BlockingIOError)

    def has_waiting_writer(self) -> bool:
        return sys.platform == "linux" and self._is_held and fcntl.fcntl(self._fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK

    def close(self) -> None:
        if sys.platform == "linux" and self._is_held:
            with suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
