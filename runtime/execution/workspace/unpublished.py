"""Lists the work in a clone that its remote lacks. `finish`, `boardmate workspaces` and removal all rely on it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import anyio.to_thread

from runtime.execution.git.command import GITLINK_MODE, Git
from runtime.execution.layers import read_origin
from runtime.execution.names import format_names
from runtime.execution.workspace.checkout import Checkout
from runtime.execution.workspace.directory import WorkspaceRecord
from runtime.execution.workspace.status import WorkTreeStatus, is_blob_content, read_status

_MAX_DEPTH = 8
_MAX_COMPARED_REFS = 20
"""Further refs are listed without checking whether the item's branch has their changes."""
_GITLINK = re.compile(rf"\0\S {GITLINK_MODE} \w+ \d\t([^\0]*)")
_HIDDEN_FILE = re.compile(r"\0[a-zS] 100\d+ (\w+) \d\t([^\0]*)")


class OmittedWork(NamedTuple):
    """Work that no push would include, and that makes `finish` fail."""

    description: str
    remedy: str


async def list_unpublished_work(checkout: Checkout, record: WorkspaceRecord, status: WorkTreeStatus) -> list[str]:
    """Compare the clone with the remote as `record` last saw it, and describe each difference."""
    git, head, work = checkout.git, status.head, []
    if status.changes:
        work.append(f"Changed files: {format_names([c.path for c in status.changes])}")
    if status.build_output:
        work.append(f"Uncommitted build output: {format_names(status.build_output)}")
    index = await _list_index(git)
    if hidden := await anyio.to_thread.run_sync(_list_hidden_edits, checkout.work, index):
        work.append(f"Edits that an index flag hides from git: {format_names(hidden)}")
    published = _list_published_tips(record)
    if head not in ("", *published) and await git.list_commits([head], published, "-1"):
        work.append("Commits that are not pushed")
    omitted = await list_omitted_work(checkout, record, status, head, _parse_gitlinks(index))
    return work + [entry.description for entry in omitted]


async def list_omitted_work(
    checkout: Checkout, record: WorkspaceRecord, status: WorkTreeStatus, head: str, gitlinks: Sequence[str]
) -> list[OmittedWork]:
    """Return the unpublished work that a push of `head` leaves. `gitlinks` has the submodules' paths."""
    git, work = checkout.git, []
    worktrees = await _list_worktrees(git) if checkout.has_git_path("worktrees") else {}
    refs = await _list_refs(git) | {f"the worktree {path}": commit for path, commit in worktrees.items()}
    # A removed commit is not work just because another ref still has it.
    known = [*_list_published_tips(record), *record.obsolete]
    if refs := {name: commit for name, commit in refs.items() if commit not in (head, *known)}:
        # Commits that the agent fetched from a remote of its own are published there.
        other_remotes = ("--not", "--exclude=origin/*", "--remotes", "--not")
        commits = set(await git.list_commits(refs.values(), known, *other_remotes))
        work += await _list_unmerged_refs(git, {n: c for n, c in refs.items() if c in commits}, head, known)
    for path in worktrees:
        if not await _is_readable(git, path):
            remedy = (
                "A directory outside the workspace is lost when your process ends. Commit its changes now, merge them "
                "into the item's branch, and run `git worktree remove` or `git worktree prune`."
            )
            work.append(OmittedWork(f"Whatever is in the worktree {path}", remedy))
        elif paths := await _list_working_tree(git, Path(path), record):
            remedy = "Commit them and merge them into the item's branch, or run `git worktree remove --force`."
            work.append(OmittedWork(f"Changes in the worktree {path}: {format_names(paths)}", remedy))
    sandbox_path = (read_origin(checkout.work.parent) or checkout.work.parent) / checkout.work.name
    if nested := [path for path in status.nested_repositories if str(sandbox_path / path) not in worktrees]:
        remedy = "Git leaves its files out. Delete its .git directory to include them, or add it to .gitignore."
        work.append(OmittedWork(f"A nested git repository: {format_names(nested)}", remedy))
    remedy = "The fleet cannot push there. Undo the change, or call `ask` so that a person takes it from the workspace."
    for path, description in await _list_submodule_work(git, checkout.work, gitlinks, 1):
        if path not in nested:
            work.append(OmittedWork(f"In the submodule {format_names([path])}: {description}", remedy))
    return work


def _list_published_tips(record: WorkspaceRecord) -> list[str]:
    return [record.base_commit, record.branch_commit, *record.merged]


async def _list_index(git: Git) -> str:
    """Return the entries with a null byte before each, which a pattern finds much faster than an alternation."""
    return "\0" + await git("ls-files", "--stage", "-v", "-z")


def _parse_gitlinks(index: str) -> list[str]:
    return list(dict.fromkeys(_GITLINK.findall(index)))


def _list_hidden_edits(work: Path, index: str) -> list[str]:
    """Return the edited files that are marked `assume-unchanged` or `skip-worktree`."""
    entries = _HIDDEN_FILE.findall(index)
    return [path for oid, path in entries if os.path.lexists(work / path) and not is_blob_content(work, path, oid)]


async def _is_readable(git: Git, worktree: str) -> bool:
    """Return False for a `worktree` that is gone, as one in another sandboxed process's private /tmp is."""
    return (await git.with_options("-C", worktree).try_run("rev-parse", "--git-dir")).code == 0


async def _list_refs(git: Git) -> dict[str, str]:
    lines = (await git("for-each-ref", "--format=%(refname) %(objectname) %(*objectname)")).splitlines()
    return {name: oids[-1] for name, *oids in map(str.split, lines) if not name.startswith("refs/remotes/")}


async def _list_worktrees(git: Git) -> dict[str, str]:
    """Return the HEAD of each linked worktree, by its path."""
    entries = re.findall(r"worktree ([^\0]*)\0HEAD (\w+)", await git("worktree", "list", "--porcelain", "-z"))
    return {path: head if head.strip("0") else "" for path, head in entries[1:]}


async def _list_unmerged_refs(git: Git, refs: dict[str, str], head: str, known: Sequence[str]) -> list[OmittedWork]:
    work, names = [], []
    if refs.pop("refs/stash", None):
        work.append(OmittedWork("Stashed changes", "Run `git stash pop`, or `git stash clear`."))
    for index, (name, commit) in enumerate(refs.items()):
        if not (head and index < _MAX_COMPARED_REFS and await _has_changes_of(git, head, commit, known)):
            names.append(name.removeprefix("refs/heads/"))
    if names:
        remedy = "Merge them into the item's branch, or delete the ref if they are not needed."
        work.append(OmittedWork(f"Commits on {format_names(names)}", remedy))
    return work


async def _has_changes_of(git: Git, head: str, commit: str, known: Sequence[str]) -> bool:
    """Return True if `head` contains the changes of `commit`, as it does after a squash or a cherry-pick."""
    if await git.contains_commit(head, commit):
        return True
    merged = await git.merge_trees(await git.list_boundaries(commit, [head, *known]), commit, head)
    return merged == (await git.resolve_tree(head), [])


async def _list_working_tree(git: Git, directory: Path, record: WorkspaceRecord) -> list[str]:
    status = await read_status(git.with_options("-C", str(directory)), directory, record)
    return [change.path for change in status.changes] + status.nested_repositories + status.build_output


async def _list_submodule_work(git: Git, work: Path, gitlinks: Sequence[str], depth: int) -> list[tuple[str, str]]:
    """Return the path and a description of the work under each gitlink, which `git status` does not show."""
    found = []
    for path in gitlinks:
        directory = work / path
        if os.path.islink(directory) or not os.path.isdir(directory) or not (names := os.listdir(directory)):
            continue
        if ".git" not in names or depth > _MAX_DEPTH:
            found.append((path, f"files in a directory that is not checked out ({format_names(sorted(names))})"))
            continue
        inner = git.with_options("-C", str(directory))
        status = await read_status(inner, directory, WorkspaceRecord(path))
        if paths := [c.path for c in status.changes if not c.is_gitlink] + status.nested_repositories:
            found.append((path, f"changed files ({format_names(paths)})"))
        if await inner("rev-list", "-1", "--all", "--not", "--remotes", "--tags", "--"):
            found.append((path, "commits that its remote does not have"))
        nested = await _list_submodule_work(inner, directory, _parse_gitlinks(await _list_index(inner)), depth + 1)
        found += [(f"{path}/{inner_path}", description) for inner_path, description in nested]
    return found
