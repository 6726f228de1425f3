"""Lists, selects and removes the workspaces on this host."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec import Struct, field

from runtime.control import offline_fleet
from runtime.control.workspaces import get_workspace_root, get_workspace_users
from runtime.domain.errors import BoardmateError, WorkspaceError
from runtime.domain.model.settings import ExecutorSettings, Settings
from runtime.domain.ports.executor import Launcher
from runtime.execution import layers
from runtime.execution.launcher import LauncherFactory
from runtime.execution.workspace import Workspaces
from runtime.execution.workspace.directory import WorkspaceDirectory


class WorkspaceRow(Struct, frozen=True):
    directory: str = field(name="folder")
    """Unique, unlike `name`: a directory that was moved aside keeps its item's name."""
    name: str
    path: str
    branch: str
    unpushed: bool
    unpublished: tuple[str, ...]
    """A description of each piece of work that no remote has. `unpushed` says whether there is any."""
    in_use: str
    """A description of the job, reply or schedule that uses it; empty if there is none."""
    modified_at: float
    """The Unix time of the last change to its files."""
    is_overlay: bool = False
    """If True, `path` has the files only after `flatten_workspace`."""


def list_workspaces(settings: Settings) -> list[WorkspaceRow]:
    """List every workspace. The users are read after the slow listing, so that `in_use` is current."""
    found = anyio.run(Workspaces(get_workspace_root(settings)).list_workspaces, partial(_get_launcher, settings))
    listing = [(workspace, _find_last_modification(layers.get_changed_files(workspace.path))) for workspace in found]
    users = _read_users(settings)
    return [
        WorkspaceRow(
            directory=workspace.path.parent.name,
            name=workspace.name,
            path=str(workspace.path),
            branch=workspace.branch,
            unpushed=bool(workspace.unpublished),
            unpublished=workspace.unpublished,
            in_use=users.get(workspace.path.parent.name, ""),
            modified_at=modified_at,
            is_overlay=layers.is_overlay(workspace.path.parent),
        )
        for workspace, modified_at in listing
    ]


def _get_launcher(settings: Settings, executor: str) -> Launcher:
    """Return the launcher of `executor`, or any with a sandbox if it is unknown: git runs what a clone configures."""
    fallback = min(
        settings.executors.values(), key=lambda other: other.sandbox == "none", default=ExecutorSettings(kind="")
    )
    launchers = LauncherFactory(settings.hidden_paths, secrets.token_hex(8))
    return launchers.create_launcher(settings.executors.get(executor, fallback))


def _read_users(settings: Settings) -> dict[str, str]:
    with offline_fleet.open_snapshot(settings) as fleet:
        return get_workspace_users(fleet)


def _find_last_modification(work_directory: Path) -> float:
    """Return the newest mtime under `work_directory`. `.git` is skipped, since inspecting a repository writes there."""
    newest = 0.0
    for parent, directories, files in os.walk(work_directory):
        directories[:] = [name for name in directories if name != ".git"]
        for name in (".", *files):
            with suppress(OSError):  # a running agent deleted it
                newest = max(newest, os.lstat(os.path.join(parent, name)).st_mtime)
    return newest


def select_workspaces(
    rows: Sequence[WorkspaceRow], names: Sequence[str], *, unused: bool, modified_before: float | None
) -> list[WorkspaceRow]:
    """Return the `rows` that satisfy every given criterion. `modified_before` implies `unused`.

    Each of `names` is a directory's name, or an item's display name. Raises `BoardmateError` for workspace that
    matches no row or several rows.
    """
    selected = list(dict.fromkeys(_find_workspace(rows, name) for name in names) if names else rows)
    if modified_before is not None:
        return [row for row in selected if not row.in_use and row.modified_at < modified_before]
    return [row for row in selected if not (unused and row.in_use)]


def _find_workspace(rows: Sequence[WorkspaceRow], name: str) -> WorkspaceRow:
    item = name.removeprefix("#").casefold()
    found = [row for row in rows if row.directory == name]
    found = found or [row for row in rows if item in (row.name.casefold(), row.name.partition("/")[2].casefold())]
    if not found or not item:
        raise BoardmateError(f"There is no workspace {name!r}; `boardmate workspaces` lists them.")
    if len(found) > 1:
        raise BoardmateError(f"{name!r} fits several; name one of {', '.join(row.directory for row in found)}.")
    return found[0]


def flatten_workspace(row: WorkspaceRow) -> None:
    """Give the workspace of `row` ordinary directories. Raises `BoardmateError`."""
    try:
        anyio.run(layers.flatten_overlay, Path(row.path).parent)
    except WorkspaceError as error:
        raise BoardmateError(f"{row.name} cannot be flattened: {error}") from None


def remove_workspace(settings: Settings, row: WorkspaceRow) -> None:
    """Delete the directory of `row`. Raises `BoardmateError` if that fails, or if a job has started to use it."""
    if user := _read_users(settings).get(row.directory):
        raise BoardmateError(f"It is now in use ({user}); cancel its item first.")
    try:
        anyio.run(WorkspaceDirectory(Path(row.path).parent).delete)
    except OSError as error:
        raise BoardmateError(f"{row.path} cannot be removed ({error.strerror}).") from None
