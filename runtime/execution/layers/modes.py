"""Finds out, by trying, how workspaces on a file system can share the files of a prepared result."""

import sys
from pathlib import Path
from typing import Literal, NamedTuple

from runtime.domain.errors import AgentError, WorkspaceError
from runtime.domain.ports.executor import Launcher, ProcessContext
from runtime.execution.disk import convert_disk_errors, delete_tree
from runtime.execution.layers.mounts import release_mount, use_files
from runtime.execution.layers.origin import can_mount, write_origin
from runtime.execution.layers.overlay import Overlay, can_rename_directories
from runtime.execution.layers.programs import get_environment, run_program
from runtime.execution.layers.results import get_setup_directory, store_result
from runtime.execution.process.output import summarize_output

REFLINK_OPTION, AUTOMATIC_REFLINK_OPTION = ("-c", "-c") if sys.platform == "darwin" else ("--reflink", "--reflink=auto")
_PROBE_TIMEOUT = 60
_PROBE_SCRIPT = "echo more >> directory/file && rm -r directory && mkdir directory && test ! -e directory/file"


class Support(NamedTuple):
    overlay_error: str | None
    """Why overlays cannot be used."""
    has_reflinks: bool
    can_rename_directories: bool = True

    @property
    def mode(self) -> Literal["overlay", "reflink", "copy"]:
        return "overlay" if self.overlay_error is None else "reflink" if self.has_reflinks else "copy"


async def detect_support(parent: Path, launcher: Launcher) -> Support:
    """Try each mode in a temporary directory under `parent`, which must exist. Raise `WorkspaceError`."""
    root = get_setup_directory(parent)
    origin, result, directory = root / "origin", root / "result", root / "workspace"
    try:
        with convert_disk_errors("testing the file system"):
            (origin / "work/directory").mkdir(parents=True)
            (origin / "work/directory/file").write_text("content")
            has_reflinks = await _try_reflink(origin / "work/directory/file", root / "reflink")
            store_result(origin)
            origin.rename(result)
            directory.mkdir()
            write_origin(directory, origin)
        if error := await _try_overlay(result, directory, launcher):
            return Support(error, has_reflinks)
        return Support(None, has_reflinks, can_rename_directories(directory))
    finally:
        release_mount(directory)
        delete_tree(root)


async def _try_reflink(source: Path, target: Path) -> bool:
    try:
        await run_program("cp", REFLINK_OPTION, source, target)
    except OSError:
        return False
    return True


async def _try_overlay(result: Path, directory: Path, launcher: Launcher) -> str | None:
    """Return the reason if a sandboxed command cannot work in an overlay on `result`."""
    if not can_mount(launcher):
        return "the sandbox is not bubblewrap"
    try:
        Overlay(directory).create(result)
        async with use_files(directory):
            context = ProcessContext(workspace=directory / "work", home=directory / "home", variables=get_environment())
            completed = await launcher.run(["/bin/sh", "-c", _PROBE_SCRIPT], context, _PROBE_TIMEOUT)
    except OSError as error:
        return f"the file system cannot hold an overlay: {error.strerror}"
    except (WorkspaceError, AgentError) as error:
        return str(error).replace(f"{directory}/overlay/", "").rstrip(".")
    return None if completed.code == 0 else summarize_output(completed.output) or "a test command failed"
