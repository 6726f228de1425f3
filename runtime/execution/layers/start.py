"""Gives a new workspace the files of a prepared result."""

import os
from pathlib import Path

import anyio.to_thread
import structlog

from runtime.domain.ports.executor import Launcher
from runtime.execution.disk import convert_disk_errors, delete_tree
from runtime.execution.layers.errors import MountFailed
from runtime.execution.layers.modes import AUTOMATIC_REFLINK_OPTION, Support, detect_support
from runtime.execution.layers.mounts import use_files
from runtime.execution.layers.origin import can_mount, write_origin
from runtime.execution.layers.overlay import Overlay
from runtime.execution.layers.programs import run_program
from runtime.execution.layers.relocation import relocate_files
from runtime.execution.layers.results import FILES_NAME, TREE_NAMES, PreparedResult, check_files

MIN_OVERLAY_SIZE = 4_000_000
"""A smaller result is copied: that takes about as long as a mount, and gives ordinary directories."""

log = structlog.get_logger()
_support: dict[tuple[Path, bool], Support] = {}
"""By the directory of the workspaces, and whether the sandbox can mount."""


async def start_from_result(
    result: PreparedResult, directory: Path, launcher: Launcher, *, allow_overlay: bool = True, copy: Path | None = None
) -> list[str]:
    """Create `work` and `home` in the workspace's `directory`, which must have neither. Use them within `use_files`.

    `launcher` will start the workspace's processes. Return the paths, relative to `work`, of the files in which an
    absolute path was rewritten: a fingerprint that was taken of one in the result no longer matches. If the files
    must be copied and `copy_trees` has filled the directory `copy`, they are moved from there.

    Raise `FilesMissing`, before anything is created, if `result` is incomplete; or another `WorkspaceError`.
    """
    origin = Path(result.manifest.origin)
    relocated = [] if can_mount(launcher) else result.manifest.text_references
    support = await _get_support(directory.parent, launcher) if result.size >= MIN_OVERLAY_SIZE else None
    with convert_disk_errors("starting from the prepared workspace"):
        await anyio.to_thread.run_sync(check_files, result.path, origin)
        if can_mount(launcher) and directory != origin:
            write_origin(directory, origin)
        if not (allow_overlay and support and support.mode == "overlay" and await _try_overlay(result, directory)):
            if copy:
                for name in TREE_NAMES:
                    (copy / name).rename(directory / name)
            else:
                await copy_trees(result, directory, launcher)
            await anyio.to_thread.run_sync(relocate_files, directory, relocated, origin)
        async with use_files(directory):
            os.utime(directory / "work")  # the files have the times of the result, but the workspace is new
    return [name.removeprefix("work/") for name in relocated if name.startswith("work/")]


async def copy_trees(result: PreparedResult, directory: Path, launcher: Launcher) -> None:
    """Copy `work` and `home` to `directory`, which is beside the workspaces. Raise `OSError` or `WorkspaceError`."""
    has_reflinks = result.size >= MIN_OVERLAY_SIZE and (await _get_support(directory.parent, launcher)).has_reflinks
    options = [AUTOMATIC_REFLINK_OPTION] if has_reflinks else []
    await run_program("cp", "-a", *options, *(result.path / FILES_NAME / name for name in TREE_NAMES), directory)


async def _get_support(root: Path, launcher: Launcher) -> Support:
    if (key := (root, can_mount(launcher))) not in _support:
        support = await detect_support(root, launcher)
        if _support.setdefault(key, support) is support and support.overlay_error:
            log.info(f"Prepared workspaces start by {support.mode}. Overlays cannot be used: {support.overlay_error}.")
    return _support[key]


async def _try_overlay(result: PreparedResult, directory: Path) -> bool:
    overlay = Overlay(directory)
    overlay.create(result.path)
    try:
        async with use_files(directory):
            return True
    except MountFailed as error:
        log.warning(f"Copying the prepared workspace to {directory}, since an overlay cannot be mounted: {error}.")
    for path in (overlay.note, *(directory / name for name in TREE_NAMES)):
        path.unlink()
    delete_tree(overlay.path)
    return False
