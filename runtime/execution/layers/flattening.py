"""Turns an overlay into ordinary directories. It needs no mount, so it also works on a host without overlays."""

import os
import shutil
import stat
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio.from_thread
import anyio.to_thread
import structlog

from runtime.domain.ports.executor import Launcher
from runtime.execution.disk import convert_disk_errors, delete_tree
from runtime.execution.layers.errors import MountFailed
from runtime.execution.layers.mounts import prevent_mounts, use_files
from runtime.execution.layers.origin import can_mount
from runtime.execution.layers.overlay import Namespace, Overlay, is_overlay
from runtime.execution.layers.programs import sync_file_system
from runtime.execution.layers.results import TREE_NAMES, add_permissions

log = structlog.get_logger()


@asynccontextmanager
async def recover_files(directory: Path, launcher: Launcher) -> AsyncIterator[None]:
    """Like `use_files`, but flatten an overlay that this host or the sandbox of `launcher` can no longer use."""
    async with AsyncExitStack() as stack:
        try:
            if is_overlay(directory) and not can_mount(launcher):
                raise MountFailed("its executor does not use bubblewrap")
            await stack.enter_async_context(use_files(directory, is_checked=True))
        except MountFailed as error:
            log.warning(f"Copying the files of {directory}, since its overlay cannot be mounted: {error}.")
            await flatten_overlay(directory)
        yield


async def flatten_overlay(directory: Path) -> None:
    """Make `work` and `home` in the workspace's `directory` ordinary directories, unless they are already.

    Raise `FilesMissing` or another `WorkspaceError`, and then nothing is lost. A call after a crash completes it.
    """
    if is_overlay(directory):
        with convert_disk_errors("copying the workspace's files"):
            await anyio.to_thread.run_sync(_replace_overlay, Overlay(directory))


def _replace_overlay(overlay: Overlay) -> None:
    with prevent_mounts(overlay):
        if not is_overlay(overlay.directory):  # another process was faster
            return
        if not overlay.flattened.exists():
            namespace, temporary_path = overlay.check_layers(), overlay.path / "flattening"
            delete_tree(temporary_path)
            try:
                _merge_layers(overlay, namespace, temporary_path)
                anyio.from_thread.run(sync_file_system, temporary_path)
                temporary_path.rename(overlay.flattened)
            finally:
                delete_tree(temporary_path)
        for name in TREE_NAMES:
            if (overlay.flattened / name).exists():
                (overlay.directory / name).unlink(missing_ok=True)
                (overlay.flattened / name).rename(overlay.directory / name)
        overlay.note.unlink(missing_ok=True)
        overlay.path.rename(overlay.flattened / overlay.path.name)
    delete_tree(overlay.flattened)


def _merge_layers(overlay: Overlay, namespace: Namespace, target_root: Path) -> None:
    """Create in `target_root` the tree that a mount would show, following no link."""
    pending: list[tuple[Path | None, Path | None, Path]] = [(overlay.upper, overlay.lower, target_root)]
    directories: list[tuple[Path, os.stat_result]] = []
    while pending:
        upper, lower, target = pending.pop()
        target.mkdir()
        changed = _list_entries(upper)
        for name, (source, status) in (_list_entries(lower) | changed).items():
            if stat.S_ISDIR(status.st_mode):
                directories.append((target / name, status))
                if name in changed:
                    add_permissions(str(source), status, stat.S_IRUSR | stat.S_IXUSR)
                    pending.append((source, _find_lower_directory(overlay, namespace, source, lower), target / name))
                else:
                    pending.append((None, source, target / name))
            elif name not in changed:
                shutil.copy2(source, target / name, follow_symlinks=False)
            elif not stat.S_ISCHR(status.st_mode):  # a character device is a whiteout: the file was deleted
                os.link(source, target / name, follow_symlinks=False)  # the upper layer is deleted afterwards
    for path, status in reversed(directories):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        path.chmod(stat.S_IMODE(status.st_mode))


def _list_entries(directory: Path | None) -> dict[str, tuple[Path, os.stat_result]]:
    return {path.name: (path, path.lstat()) for path in directory.iterdir()} if directory else {}


def _find_lower_directory(overlay: Overlay, namespace: Namespace, upper: Path, parent: Path | None) -> Path | None:
    """Return the directory of the result that `upper` is merged with. `parent` is the one that its parent has."""
    attributes, name = os.listxattr(upper), upper.name
    if (opaque := f"{namespace}.overlay.opaque") in attributes and os.getxattr(upper, opaque) == b"y":
        return None
    if (redirect := "trusted.overlay.redirect") in attributes:  # the directory was renamed
        name = os.fsdecode(os.getxattr(upper, redirect))
        if name.startswith("/"):
            parent, name = overlay.lower, name[1:]
    with suppress(FileNotFoundError):
        if parent and stat.S_ISDIR((parent / name).lstat().st_mode):
            return parent / name
    return None
