"""Queries on commits that read only git objects, never a ref or the index."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from runtime.execution.git.command import GITLINK_MODE, Git, is_fleet_committer, join_lines
from runtime.execution.names import compute_digest


class FileChange(NamedTuple):
    commit: str
    path: str
    mode: str
    oid: str
    """All zeros for a deletion."""

    @property
    def is_deletion(self) -> bool:
        return not self.mode.strip("0")

    @property
    def content_key(self) -> str:
        return f"{self.oid}:{compute_digest(self.path)}"

    @property
    def is_blob(self) -> bool:
        return not self.is_deletion and self.mode != GITLINK_MODE


async def list_changes(git: Git, commits: Iterable[str]) -> list[FileChange]:
    """Return the changes of each commit; for a merge, the paths that differ from every parent.

    An entry of `commits` may be followed by the commit to compare it with, in place of its parents.
    """
    options = ("--stdin", "-r", "-z", "-c", "--raw", "--root", "--no-renames", "--no-abbrev")
    fields = iter((await git.run("diff-tree", *options, stdin=join_lines(commits))).text.split("\0"))
    changes, commit = [], ""
    for field in fields:
        if field.startswith(":"):
            columns = field.split()  # the modes, then the object ids, each with the result last, then the status
            changes.append(FileChange(commit, next(fields), columns[len(columns) // 2 - 1], columns[-2]))
        else:
            commit = field
    return changes


async def list_new_blobs(git: Git, included: Sequence[str], excluded: Sequence[str]) -> set[str]:
    """Return the `content_key` of each file that the commits reachable from `included` and not `excluded` add."""
    changes = await list_changes(git, await git.list_commits(included, excluded))
    return {change.content_key for change in changes if change.is_blob}


async def list_entries(git: Git, commit: str) -> dict[str, tuple[str, str]]:
    """Return the mode and object id of each path in `commit`."""
    entries = (entry.partition("\t") for entry in await git.list_paths("ls-tree", "-r", commit)) if commit else ()
    return {path: (details[:6], details.rpartition(" ")[2]) for details, _, path in entries}


async def list_gitlinks(git: Git, commit: str) -> list[str]:
    """Return the paths of the gitlinks in `commit`. With `-d`, git lists those and the directories, but no file."""
    entries = await git.list_paths("ls-tree", "-r", "-d", commit)
    return [entry.partition("\t")[2] for entry in entries if entry.startswith(GITLINK_MODE)]


async def has_changes(git: Git, head: str, base: str) -> bool:
    """Return True if the tree of `head` differs from that of its merge base with `base`."""
    merge_base = await git.find_merge_base(head, base)
    if merge_base == head:
        return False
    return bool(await (git("diff-tree", merge_base, head) if merge_base else git("ls-tree", head)))


async def is_merged(git: Git, head: str, base: str) -> bool:
    """Return True if `base` contains the changes of `head`: merged, squashed or rebased."""
    merge_base = await git.find_merge_base(head, base)
    if merge_base in ("", head, base):
        return merge_base == head
    if not await git("diff-tree", merge_base, head):
        return False
    if await _has_changes_of(git, base, head):
        return True
    # The base may have changed the same lines again since, so find the commit that applied the changes.
    for copy in (await git.commit_tree(f"{head}^{{tree}}", [merge_base], "Squashed"), head):
        marks = (await git("rev-list", "--cherry-mark", "--right-only", "--topo-order", f"{copy}...{base}")).split()
        newest = next((mark[1:] for mark in marks if mark.startswith("=")), None)
        if newest and await _has_changes_of(git, newest, head):  # patch ids ignore white space and merge commits
            return True
    return False


async def _has_changes_of(git: Git, commit: str, other: str) -> bool:
    return await git.merge_commits(commit, other) == (await git.resolve_tree(commit), [])


async def list_foreign_commits(git: Git, tip: str, excluded: Sequence[str]) -> list[str]:
    """Return `<short id> (<committer>)` for each commit of a person that `tip` reaches and `excluded` does not."""
    lines = await git.list_commits([tip], excluded, "--no-commit-header", "--format=%h%x00%cn%x00%ce")
    rows = (line.split("\0") for line in lines)
    return [f"{row[0]} ({' '.join(row[1:2])})" for row in rows if len(row) != 3 or not is_fleet_committer(*row[1:])]


async def read_config(git: Git, commit: str | None, path: str) -> dict[str, str]:
    """Return the git configuration at `path` in `commit`, or in the working tree if `commit` is None.

    The result is empty if the file is missing or invalid.
    """
    source = ("--file", path) if commit is None else ("--blob", f"{commit}:{path}")
    result = await git.try_run("config", "--no-includes", *source, "--list", "-z")
    return dict(entry.partition("\n")[::2] for entry in result.text.split("\0")[:-1]) if result.code == 0 else {}
