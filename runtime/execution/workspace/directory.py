"""The layout of one workspace on disk. The agent gets `work`, `home` and `attachments`, and never the record."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio.to_thread
import msgspec
import structlog
from msgspec import Struct

from runtime.domain.errors import WorkspaceError
from runtime.execution.disk import convert_disk_errors, delete_tree
from runtime.execution.layers import flatten_overlay, is_overlay, release_mount

log = structlog.get_logger()
TRASH_PREFIX = ".trash-"
type Fingerprint = tuple[str, int]
"""A digest of a change, and the mtime of its file."""


class WorkspaceRecord(Struct, frozen=True, omit_defaults=True):
    """The stored state of a workspace. An empty commit id means that there is no such commit."""

    name: str
    cache: str = ""
    """The directory of the repository's cache; empty for a plain directory."""
    branch: str = ""
    item_identity: str = ""
    executor: str = ""
    is_unusable: bool = False
    """Its repository is damaged, or unrelated to the remote's. The next `open` archives it."""

    # The remote, as last seen. The cache has these commits.
    base: str = ""
    base_commit: str = ""
    branch_commit: str = ""
    is_branch_merged: bool = False
    published: str = ""
    """The commit of the remote that the work in the clone is built on."""
    pushed: str = ""
    """The commit of a push whose result is not known."""
    obsolete: tuple[str, ...] = ()
    """Former tips that were merged, or removed by a person. Work on top of one is replayed."""
    merged: tuple[str, ...] = ()
    """Those of `obsolete` whose changes the base has."""
    removed: frozenset[str] = frozenset()
    contested: frozenset[str] = frozenset()
    """See `Proposal` for these two."""

    # The last `commit`.
    saved: str = ""
    saved_for: str = ""
    """The `get_remote_version` that it was made for."""
    is_changed: bool = False
    """See `Saved.changed`."""
    message: str = ""
    is_finished: bool = True
    provisional: tuple[str, str, str] | None = None
    """The fleet's own commit, its parent and its MERGE_HEAD, until it is pushed. It is undone before the next run."""
    signed: frozenset[str] = frozenset()
    """The commits that have the fleet's signature."""

    setup_hosts: tuple[str, ...] = ()
    """The `HOST:PORT` addresses that set-up used. The agent may reach them too."""
    is_built: bool = False
    """`setup` has built or copied the repository's own sources, as far as `find_build_step` can tell."""
    setup_path: str = ""
    """The workspace's directory, as the absolute paths that `setup` wrote name it."""

    # The working tree.
    conflicts: tuple[str, ...] = ()
    """Files that were left for the agent with conflict markers."""
    setup_changes: dict[str, Fingerprint] = {}
    """The fingerprint of each path that a hook or `verify` changed."""
    paths_before_setup: frozenset[str] | None = None
    """The paths that the agent had changed, while such a command runs."""
    is_verifying: bool = False
    """That command is `verify`, whose changes to tracked files are part of the work."""
    submodules: dict[str, str] = {}
    """The last published commit that the fleet saw checked out in each submodule."""
    reported: frozenset[str] = frozenset()
    """The artifacts and `Approval.changes` that the agent has been notified of."""

    @property
    def live_commit(self) -> str:
        """The tip of the item's branch, unless that has been merged."""
        return "" if self.is_branch_merged else self.branch_commit

    def get_remote_version(self) -> str:
        """Return a value that changes whenever the work must be put on another commit."""
        return f"{self.branch_commit} {self.is_branch_merged} {len(self.obsolete)}"


def move_to_trash(path: Path, root: Path) -> Path:
    """Rename `path` to a new name in `root`, the directory of the workspaces, which a later process also deletes."""
    return path.rename(root / (TRASH_PREFIX + secrets.token_hex(8)))


class WorkspaceDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"
        self.home = path / "home"
        self.attachments = path / "attachments"
        self.incomplete_marker = path / "unfinished"
        """Exists from before `work` is created until `after_create` has succeeded, so no agent has worked there."""
        self._record_path = path / "record.json"

    def is_ready(self) -> bool:
        return (self.work.is_dir() or is_overlay(self.path)) and not self.incomplete_marker.exists()

    def read_record(self) -> WorkspaceRecord | None:
        try:
            return msgspec.convert(json.loads(self._record_path.read_bytes()), WorkspaceRecord)
        except OSError, ValueError:
            return None

    def write_record(self, record: WorkspaceRecord) -> None:
        temporary_path = f"{self._record_path}.new"
        with open(temporary_path, "wb", buffering=0) as file:
            file.write(json.dumps(msgspec.to_builtins(record)).encode())  # msgspec refuses paths that are not UTF-8
        os.replace(temporary_path, self._record_path)

    async def archive(self) -> Path | None:
        """Rename the directory and return its new path, or return None if `work` is empty."""
        await self.flatten()
        if not (is_overlay(self.path) or os.listdir(self.work)):
            return None
        release_mount(self.path)
        return self.path.rename(f"{self.path}-kept-{secrets.token_hex(4)}")

    async def flatten(self) -> None:
        """Give a workspace that is left for a person ordinary directories, if that is possible."""
        try:
            await flatten_overlay(self.path)
        except WorkspaceError as error:
            log.warning(f"The workspace {self.path} remains an overlay: {error}")

    async def delete(self) -> None:
        with suppress(OSError):  # an empty workspace needs no thread
            self.work.rmdir()
            self._record_path.unlink()
            self.path.rmdir()
        if self.path.exists():
            release_mount(self.path)
            # Renamed first, so that a crash never leaves half a workspace under its name.
            trash = move_to_trash(self.path, self.path.parent)
            await anyio.to_thread.run_sync(delete_tree, trash)


class RecordFile:
    """The record of one workspace. `default` is used if the file is missing or corrupt."""

    def __init__(self, directory: WorkspaceDirectory, default: WorkspaceRecord) -> None:
        self._directory, self._default = directory, default

    def read(self) -> WorkspaceRecord:
        return self._directory.read_record() or self._default

    def write(self, record: WorkspaceRecord) -> WorkspaceRecord:
        if record != self._directory.read_record():
            with convert_disk_errors("writing the workspace's record"):
                self._directory.write_record(record)
        return record

    def update(self, **changes: Any) -> WorkspaceRecord:
        return self.write(msgspec.structs.replace(self.read(), **changes))
