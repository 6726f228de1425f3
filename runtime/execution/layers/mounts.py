"""Mounts a workspace's overlay on demand, once for all processes, where the host's own mount table does not show it.

A holder process mounts the overlay in a private mount namespace. Sandboxes enter that namespace, and the fleet reads
through /proc/PID/root. Two file locks, which the kernel releases after `kill -9` too, coordinate the processes:

- The holder has `mount.lock`, so there is never a second mount, which the kernel leaves undefined.
- Each process that uses the mount shares `users.lock`. The holder waits for it exclusively, and then exits.

A sandbox keeps its mount if the holder is killed, so mounting and flattening require that both locks are free.
"""

import fcntl
import os
import re
import subprocess
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from io import FileIO
from pathlib import Path

import anyio.to_thread

from runtime.domain.errors import WorkspaceError
from runtime.execution.disk import convert_disk_errors
from runtime.execution.layers.errors import MountFailed
from runtime.execution.layers.overlay import Namespace, Overlay, is_overlay
from runtime.execution.layers.programs import find_program, get_environment

IDLE_TIMEOUT = 5.0
"""Seconds for which an unused overlay stays mounted. Unmounting makes the kernel sync the file system."""
MAX_IDLE_COUNT = 32
"""With more unused mounts, as while all workspaces are listed, the next one is released at once."""
LOCK_TIMEOUT = 30.0
_POLL_INTERVAL = 0.02
# Relative paths need no escaping. Without `index` and `metacopy`, the layers may be copied and merged without a mount.
_OPTIONS = "lowerdir=result/files,upperdir=upper,workdir=scratch,index=off,metacopy=off"
_NAMESPACE_OPTIONS: dict[Namespace, str] = {"trusted": "redirect_dir=on", "user": "userxattr"}
_HOLDER_SCRIPT = 'trap "" HUP INT TERM; mount -n -t overlay -o "$0" overlay merged && exec flock 0 >/dev/null 2>&1'
"""It ignores a signal to the whole service, after which the fleet still saves unfinished work."""
_HOLDER_KILLED = "the process that held the workspace's overlay was killed."
_REQUIRED_PROGRAMS = ("unshare", "nsenter", "mount", "flock")


class _Mount:
    """This process's use of one workspace's mount. `_registry_lock` guards `user_count` and `idle_timer`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.user_count = 0
        self.idle_timer: threading.Timer | None = None
        self.locks: ExitStack | None = None
        """Set while this process keeps the overlay mounted."""
        self._attach_lock = threading.Lock()

    def is_attached(self) -> bool:
        return self.locks is not None and _find_holder(Overlay(self.directory)) is not None

    def attach(self, *, is_checked: bool) -> None:
        overlay = Overlay(self.directory)
        with self._attach_lock:
            if self.is_attached():
                if is_checked:
                    overlay.check_layers()
                return
            if self.locks and self.user_count > 1:  # a sandbox may still have the old mount
                raise WorkspaceError(_HOLDER_KILLED)
            self.detach()
            for _ in _poll_until_timeout():
                with ExitStack() as locks:
                    mount_lock = _acquire_locks(overlay, locks)
                    if not is_overlay(self.directory):  # another process has flattened it
                        return
                    if mount_lock:
                        _start_holder(overlay, mount_lock)
                    elif _find_holder(overlay):
                        overlay.check_layers()
                    else:
                        continue
                    self.locks = locks.pop_all()
                    return

    def detach(self) -> None:
        locks, self.locks = self.locks, None
        if locks:
            locks.close()


_mounts: dict[Path, _Mount] = {}
_registry_lock = threading.Lock()


@asynccontextmanager
async def use_files(directory: Path, *, is_checked: bool = False) -> AsyncIterator[None]:
    """Keep `work` and `home` in the workspace's `directory` accessible during the block, even if it creates them.

    Raise `MountFailed`, `FilesMissing` or another `WorkspaceError`. The layers are checked when they are mounted, and
    with `is_checked` in any case.
    """
    with _registry_lock:
        mount = _mounts.setdefault(directory, _Mount(directory))
        mount.user_count += 1
        if mount.idle_timer:
            mount.idle_timer.cancel()
    try:
        if is_overlay(directory) and (is_checked or not mount.is_attached()):
            with convert_disk_errors("mounting the workspace"):
                await anyio.to_thread.run_sync(lambda: mount.attach(is_checked=is_checked))
        yield
        if mount.locks and not mount.is_attached():  # in the block, the files may have appeared to be deleted
            raise WorkspaceError(_HOLDER_KILLED)
    finally:
        with _registry_lock:
            mount.user_count -= 1
            if not mount.user_count:
                _schedule_release(mount)


def _schedule_release(mount: _Mount) -> None:
    if mount.locks and sum(not other.user_count for other in _mounts.values()) <= MAX_IDLE_COUNT:
        mount.idle_timer = threading.Timer(IDLE_TIMEOUT, _release_idle_mount, [mount.directory])
        mount.idle_timer.daemon = True
        mount.idle_timer.start()
    else:
        del _mounts[mount.directory]
        mount.detach()


def _release_idle_mount(directory: Path) -> None:
    with _registry_lock:
        if (mount := _mounts.get(directory)) and not mount.user_count:
            del _mounts[directory]
            mount.detach()
            if mount.idle_timer:
                mount.idle_timer.cancel()


def release_mount(directory: Path) -> None:
    """Stop using the mount of the workspace `directory`, which is about to be deleted or renamed."""
    if mount := _mounts.get(directory):
        mount.detach()
        _release_idle_mount(directory)


@contextmanager
def prevent_mounts(overlay: Overlay) -> Iterator[None]:
    """Block until `overlay` is not mounted, and keep it so. Raise `WorkspaceError` if it stays in use."""
    for _ in _poll_until_timeout():
        _release_idle_mount(overlay.directory)
        with ExitStack() as locks:
            if _acquire_locks(overlay, locks) or not is_overlay(overlay.directory):
                yield
                return


def build_entry_command(directory: Path) -> list[str]:
    """Return the prefix of a command that must see the workspace's overlay, if it has one. It needs `use_files`."""
    if not is_overlay(directory):
        return []
    if (pid := _find_holder(Overlay(directory))) is None:
        raise WorkspaceError(_HOLDER_KILLED)
    user_options = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return [find_program("nsenter") or "nsenter", f"--target={pid}", *user_options, "--mount", "--"]


def _poll_until_timeout() -> Iterator[None]:
    """The time that the caller blocks between two polls does not count towards `LOCK_TIMEOUT`."""
    for _ in range(round(LOCK_TIMEOUT / _POLL_INTERVAL)):
        yield
        time.sleep(_POLL_INTERVAL)
    raise WorkspaceError(f"another process kept using the workspace's overlay for {LOCK_TIMEOUT:g} seconds.")


def _acquire_locks(overlay: Overlay, locks: ExitStack) -> FileIO | None:
    """Share `users.lock` until `locks` is closed. Return `mount.lock`, locked, if no process has or uses a mount.

    This waits without a timeout for a holder that is exiting: on a busy disk, its sync of the file system can be slow.
    """
    try:
        users_lock = locks.enter_context(FileIO(overlay.path / "users.lock", "a"))
        mount_lock = locks.enter_context(FileIO(overlay.path / "mount.lock", "a"))
    except FileNotFoundError:  # another process has flattened or removed the workspace
        return None
    fcntl.flock(users_lock, fcntl.LOCK_SH)
    if not _try_lock(mount_lock):
        return None
    is_unused = _try_lock(users_lock)
    fcntl.flock(users_lock, fcntl.LOCK_SH)
    return mount_lock if is_unused else None


def _try_lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _find_holder(overlay: Overlay) -> int | None:
    """Return the pid of the holder. In a copy of the state directory, `view` may lead to the original's mount."""
    with suppress(OSError):
        match = re.fullmatch(r"/proc/(\d+)/root(/.*)", os.readlink(overlay.view), re.DOTALL)
        if match and match[2] == f"{overlay.path}/merged" and os.path.isdir(overlay.view / "home"):
            return int(match[1])
    return None


def _start_holder(overlay: Overlay, mount_lock: FileIO) -> None:
    if overlay.flattened.exists():
        raise MountFailed("its conversion to an ordinary directory was interrupted")
    options = f"{_OPTIONS},{_NAMESPACE_OPTIONS[overlay.check_layers()]}"
    if missing := [name for name in _REQUIRED_PROGRAMS if not find_program(name)]:
        raise MountFailed(f"{missing[0]}, from util-linux, is not installed")
    user_options = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
    with FileIO(overlay.path / "users.lock") as users_lock:
        holder = subprocess.Popen(  # not a child of the event loop, which a command-line call ends between two uses
            ["unshare", *user_options, "--mount", "--propagation=slave", "/bin/sh", "-c", _HOLDER_SCRIPT, options],
            stdin=users_lock,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[mount_lock.fileno()],
            cwd=overlay.path,
            env=get_environment(),
            start_new_session=True,
        )
    threading.Thread(target=holder.wait, name="overlay-holder", daemon=True).start()
    assert holder.stdout is not None
    with holder.stdout:
        output = holder.stdout.read().decode(errors="replace")
    overlay.view.unlink(missing_ok=True)
    overlay.view.symlink_to(f"/proc/{holder.pid}/root{overlay.path}/merged")
    if _find_holder(overlay) is None:
        raise MountFailed(output.strip().partition("\n")[0].rstrip(".") or f"{overlay.view} cannot be read")
    (overlay.path / "scratch/work").chmod(0o700)  # with the kernel's mode 0, the owner's `cp -a` and `rm -r` fail
