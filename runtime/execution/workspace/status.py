"""Reads a working tree, and separates the agent's changes from those of tools, hooks and nested repositories."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple

import anyio.to_thread

from runtime.execution.git.command import GITLINK_MODE, Git, join_lines
from runtime.execution.git.history import read_config
from runtime.execution.git.submodules import parse_submodule_paths
from runtime.execution.process.files import open_inside
from runtime.execution.workspace.artifacts import ArtifactKind, list_artifact_prefixes
from runtime.execution.workspace.directory import Fingerprint, WorkspaceRecord

_WHOLE_DIRECTORY: Fingerprint = ("", 0)


class StatusEntry(NamedTuple):
    path: str
    """A nested repository ends in a slash."""
    state: str = "??"
    """The two letters of `git status`, with `UU` for any conflict."""
    is_gitlink: bool = False
    head_mode: str = ""
    head_oid: str = ""
    index_oid: str = ""
    has_new_mode: bool = False

    @property
    def is_new(self) -> bool:
        return self.state == "??" or (self.state != "UU" and "A" in self.state)

    @property
    def is_staged(self) -> bool:
        return self.state[0] not in ".?U"


class StatusListing(NamedTuple):
    """The output of `git status`, which takes one pass over the working tree."""

    head: str
    branch: str
    entries: Sequence[StatusEntry]


@dataclass
class WorkTreeStatus:
    head: str = ""
    branch: str = ""
    changes: list[StatusEntry] = field(default_factory=list)
    """The agent's changes."""
    excluded: list[StatusEntry] = field(default_factory=list)
    """All other changes, which the fleet does not commit."""
    artifacts: dict[str, ArtifactKind] = field(default_factory=dict)
    """By the path of the directory or file whose name matched."""
    nested_repositories: list[str] = field(default_factory=list)

    @property
    def build_output(self) -> list[str]:
        return [path for path, kind in self.artifacts.items() if kind is ArtifactKind.BUILD_OUTPUT]


async def read_status(git: Git, work: Path, record: WorkspaceRecord) -> WorkTreeStatus:
    return await classify_changes(git, work, record, await read_listing(git))


async def classify_changes(
    git: Git, work: Path, record: WorkspaceRecord, listing: StatusListing, merge_head: str = ""
) -> WorkTreeStatus:
    status = WorkTreeStatus(listing.head, listing.branch)
    if not listing.entries:
        return status
    changes, fingerprints, prefixes = await anyio.to_thread.run_sync(_inspect_files, work, record, listing.entries)
    commits = (status.head, merge_head, record.published, record.base_commit, record.branch_commit)
    tracked = await _list_tracked(git, {prefix for found in prefixes.values() for prefix, _ in found}, commits)
    has_new_gitlink = any(change.is_gitlink and change.is_new for change in changes)
    declared = parse_submodule_paths(await read_config(git, None, ".gitmodules") if has_new_gitlink else {}).values()
    for change in changes:
        path = change.path
        artifact = next((found for found in prefixes.get(path, ()) if found[0] not in tracked), None)
        if change.state == "UU" or (merge_head and change.is_staged and not change.is_gitlink and not artifact):
            status.changes.append(change)
            continue
        if path in fingerprints and fingerprints[path][0] == record.setup_changes[path][0]:
            if change.is_staged or fingerprints[path] != record.setup_changes[path]:  # the agent may intend it
                status.artifacts[artifact[0] if artifact else path] = ArtifactKind.BUILD_OUTPUT
        elif artifact:
            if artifact[0] not in record.setup_changes or artifact[1] is ArtifactKind.BUILD_OUTPUT:
                status.artifacts[artifact[0]] = artifact[1]
        elif path.endswith("/") or (change.is_gitlink and change.is_new and path not in declared):
            status.nested_repositories.append(path.rstrip("/"))
        elif not await _is_outdated_submodule(git, change, record):
            status.changes.append(change)
            continue
        status.excluded.append(change)
    return status


def _inspect_files(
    work: Path, record: WorkspaceRecord, changes: Sequence[StatusEntry]
) -> tuple[list[StatusEntry], dict[str, Fingerprint], dict[str, list[tuple[str, ArtifactKind]]]]:
    """Return the real changes, the fingerprints of those that set-up made, and the artifact prefixes of new files."""
    changes = [change for change in changes if not _is_untouched(work, change)]
    deleted = {change.head_oid for change in changes if change.state == "D."}
    new_paths = [change.path for change in changes if change.is_new and change.index_oid not in deleted]
    fingerprints = _get_fingerprints(work, [change for change in changes if change.path in record.setup_changes])
    return changes, fingerprints, {path: list_artifact_prefixes(path) for path in new_paths}


def _is_untouched(work: Path, change: StatusEntry) -> bool:
    """Return True if git reports `change` only because `.gitattributes` would now convert the unchanged file."""
    is_modified = change.state == ".M" and not (change.is_gitlink or change.has_new_mode)
    return is_modified and is_blob_content(work, change.path, change.head_oid)


def is_blob_content(work: Path, path: str, oid: str) -> bool:
    """Return True if `path` is a regular file with exactly the bytes of the blob `oid`."""
    try:
        with open_inside(work, PurePath(path)) as file:
            header = b"blob %d\0" % os.fstat(file.fileno()).st_size
            checksum = (hashlib.sha1 if len(oid) == 40 else hashlib.sha256)(header)
            return hashlib.file_digest(file, lambda: checksum).hexdigest() == oid
    except OSError:
        return False


async def read_listing(git: Git) -> StatusListing:
    options = ("--branch", "--no-renames", "--no-ahead-behind", "--untracked-files=all", "--ignore-submodules=dirty")
    head, branch, changes = "", "", []
    for line in (await git("status", "--porcelain=v2", "-z", *options)).split("\0"):
        if line.startswith("# branch.oid ") and not line.endswith("(initial)"):
            head = line.rpartition(" ")[2]
        elif line.startswith("# branch.head "):
            branch = line.rpartition(" ")[2]
        elif line.startswith("1 "):
            _, state, _, head_mode, index_mode, mode, head_oid, index_oid, path = line.split(" ", 8)
            changes.append(
                StatusEntry(path, state, index_mode == GITLINK_MODE, head_mode, head_oid, index_oid, mode != head_mode)
            )
        elif line.startswith("u "):
            changes.append(StatusEntry(line.split(" ", 10)[10], "UU", line.split(" ")[2] != "N..."))
        elif line.startswith("? "):
            changes.append(StatusEntry(line[2:]))
    return StatusListing(head, branch, changes)


async def _list_tracked(git: Git, paths: Iterable[str], commits: Iterable[str]) -> set[str]:
    """Return those of `paths` that any of `commits` has."""
    queries = [(commit, path) for commit in set(commits) if commit for path in paths if "\n" not in path]
    if not queries:
        return set()
    stdin = join_lines(f"{commit}:{path.rstrip('/')}" for commit, path in queries)
    lines = (await git.run("cat-file", "--batch-check=found", stdin=stdin)).text.split("\n")
    return {path for (_, path), line in zip(queries, lines, strict=False) if line == "found"}


async def _is_outdated_submodule(git: Git, change: StatusEntry, record: WorkspaceRecord) -> bool:
    """Return True if the agent moved to a commit with another gitlink, and left the submodule as the fleet set it."""
    if not (change.is_gitlink and change.state == ".M" and change.path in record.submodules):
        return False
    return await git.with_options("-C", change.path).resolve_revision("HEAD") == record.submodules[change.path]


def _get_fingerprints(work: Path, changes: Sequence[StatusEntry]) -> dict[str, Fingerprint]:
    """Identify each change by the file's content before and after it, so that further edits change the result."""
    fingerprints = {}
    for change in changes:
        digest, mtime = f"{'new' if change.is_new else change.head_oid[:12]} {_get_digest(work, change.path)}", 0
        with suppress(OSError):
            mtime = 0 if change.path.endswith("/") else os.lstat(work / change.path).st_mtime_ns
        fingerprints[change.path] = digest, mtime
    return fingerprints


def _get_digest(work: Path, path: str) -> str:
    try:
        with open_inside(work, PurePath(path)) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return f"link {os.readlink(work / path)}" if os.path.islink(work / path) else str(os.path.lexists(work / path))


def list_agent_paths(status: WorkTreeStatus, record: WorkspaceRecord) -> frozenset[str]:
    """Return the paths in `status` that the agent changed, whether or not the fleet would commit them."""
    artifacts = tuple(status.artifacts)
    paths = [c.path for c in status.excluded if c.path.startswith(artifacts) and c.path not in record.setup_changes]
    return frozenset([*paths, *(c.path for c in status.changes), *(f"{p}/" for p in status.nested_repositories)])


async def list_setup_changes(work: Path, record: WorkspaceRecord, status: WorkTreeStatus) -> dict[str, Fingerprint]:
    """Return `WorkspaceRecord.setup_changes` for the `status` after a set-up command."""
    agent_paths = record.paths_before_setup or frozenset()
    roots = [root for root, kind in status.artifacts.items() if kind is not ArtifactKind.BUILD_OUTPUT]
    roots += [root for root, fingerprint in record.setup_changes.items() if fingerprint == _WHOLE_DIRECTORY]
    prefixes = tuple(roots)
    changes = [
        change
        for change in (*status.changes, *status.excluded)
        if not (change.is_gitlink or change.path in agent_paths or change.path.startswith(prefixes))
        and (change.is_new or not record.is_verifying or change.path in record.setup_changes)
    ]
    return dict.fromkeys(roots, _WHOLE_DIRECTORY) | await anyio.to_thread.run_sync(_get_fingerprints, work, changes)
