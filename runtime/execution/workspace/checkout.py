"""Operations on the index, refs and files of the agent's clone, in any state. Commands run in its sandbox."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import BinaryIO

import anyio
import anyio.to_thread

from runtime.domain.errors import WorkspaceError
from runtime.execution.disk import convert_disk_errors, delete_locks
from runtime.execution.git import lfs
from runtime.execution.git.cache import RemoteTips, get_object_format_option
from runtime.execution.git.command import Git, join_lines
from runtime.execution.process.files import open_inside, write_inside
from runtime.execution.publish import outgoing
from runtime.execution.workspace.directory import WorkspaceRecord
from runtime.execution.workspace.rewriting import CheckoutUpdate, Snapshot
from runtime.execution.workspace.status import StatusListing, WorkTreeStatus, classify_changes, read_listing

INCLUDED_CONFIG = PurePath(".git/boardmate.config")
_ALTERNATES = PurePath(".git/objects/info/alternates")
_CONFLICT_MARKER = r"^(<{7}|>{7}) "
_MERGE_FILES = ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE")


def is_clone(work: Path) -> bool:
    """Return False if the agent deleted `.git`, or replaced it with another repository."""
    return os.path.isfile(work / _ALTERNATES) and os.path.isfile(work / ".git/HEAD")


class Checkout:
    """A clone's working tree and `.git`. It implements the publish gate's `ObjectSource`."""

    def __init__(self, git: Git, work: Path, branch: str) -> None:
        self.git, self.work, self.branch = git, work, branch
        self.ref = f"refs/heads/{branch}"

    async def create_clone(self, cache: Path, tips: RemoteTips, start: str, omitted: Sequence[str] = ()) -> None:
        """Paths that match `omitted` stay in the commits, but neither this nor a later merge checks them out."""
        object_format = get_object_format_option([tips.base_commit])
        await self.git("init", "--template=", f"--initial-branch={self.branch}", object_format)
        write_inside(self.work, PurePath(".git/info/exclude"), b"")
        (self.work / ".git/hooks").mkdir(exist_ok=True)
        if (cache / "shallow").exists():
            write_inside(self.work, PurePath(".git/shallow"), (cache / "shallow").read_bytes())
        await self.write_config(cache)
        if omitted:
            patterns = ["/*", *(f"!{pattern}" for pattern in omitted)]
            write_inside(self.work, PurePath(".git/info/sparse-checkout"), *join_lines(patterns))
            await self.git("config", "core.sparseCheckout", "true")
        base = {f"refs/heads/{tips.base}": tips.base_commit} if tips.base != self.branch else {}
        await self.update_remote_refs(tips, base)
        if start:
            await self.git("reset", "--quiet", "--hard", start)

    async def switch_branch(self, commit: str) -> None:
        """Check out the branch at `commit`. Changes to tracked files are kept, unless `commit` changes one of them."""
        try:
            await self.git("checkout", "--quiet", "-B", self.branch, commit)
        except WorkspaceError:
            await self.git("checkout", "--quiet", "--force", "-B", self.branch, commit)

    async def write_config(self, cache: Path) -> None:
        """Add `cache` as an alternate. The relative path survives a move, and git-lfs needs the absolute one."""
        paths = [os.path.relpath(cache / "objects", self.work / ".git/objects"), str(cache / "objects")]
        if not os.path.lexists(self.work / INCLUDED_CONFIG):
            await self.git("config", "--add", "include.path", INCLUDED_CONFIG.name)
        with convert_disk_errors("configuring the clone"):
            write_inside(self.work, _ALTERNATES, *join_lines(paths))
            write_inside(self.work, INCLUDED_CONFIG, lfs.get_filter_config())

    async def update_remote_refs(self, tips: RemoteTips, others: dict[str, str] | None = None) -> None:
        """Set the `origin/...` refs from `tips`, and the refs in `others`."""
        commits = {f"refs/remotes/origin/{tips.base}": tips.base_commit}
        commits |= {f"refs/remotes/origin/{self.branch}": tips.branch_commit, **(others or {})}
        lines = [f"update {ref} {commit}" if commit else f"delete {ref}" for ref, commit in commits.items()]
        await self.git.run("update-ref", "--stdin", stdin=join_lines(lines))

    async def delete_locks(self) -> None:
        await anyio.to_thread.run_sync(delete_locks, self.work / ".git")

    def has_git_path(self, *names: str) -> bool:
        return any(os.path.lexists(self.work / ".git" / name) for name in names)

    async def get_merge_head(self) -> str:
        return await self.git.resolve_revision("MERGE_HEAD") if self.has_git_path("MERGE_HEAD") else ""

    async def read_status(self, record: WorkspaceRecord, listing: StatusListing | None = None) -> WorkTreeStatus:
        """With a current `listing`, the working tree is not read again."""
        listing = listing or await read_listing(self.git)
        return await classify_changes(self.git, self.work, record, listing, await self.get_merge_head())

    async def list_marked_files(self, candidates: Sequence[str], base: str) -> list[str]:
        """Return the files of a conflict that still have its markers. Other files may hold such lines on purpose."""
        files = set(candidates)
        if self.has_git_path("MERGE_HEAD"):
            ours = await self.git.list_paths("diff", "--name-only", "HEAD", "--")
            files |= set(ours).intersection(await self.git.list_paths("diff", "--name-only", "MERGE_HEAD", "--"))
        if not files:
            return []
        marked = await self.git.list_paths("grep", "--untracked", "-lE", _CONFLICT_MARKER, "--", *files)
        if marked and base:
            for entry in await self.git.list_paths("grep", "-lE", _CONFLICT_MARKER, base, "--", *marked):
                # The base has such lines itself, so only added ones count.
                name = entry.partition(":")[2]
                if not await self.git("diff", "--name-only", f"-G{_CONFLICT_MARKER}", base, "--", name):
                    marked.remove(name)
        return marked

    async def stage_changes(self, status: WorkTreeStatus) -> None:
        """Make the index hold the agent's changes and no others."""
        entries = [f"{c.head_mode} {c.head_oid}\t{c.path}" for c in status.excluded if c.is_staged]
        # `update-index --remove` cannot reach a path whose directory has become a link.
        entries += [f"0 {c.head_oid}\t{c.path}" for c in status.changes if c.state[1] == "D"]
        await self._update_index(entries, "--index-info")
        paths = [change.path for change in status.changes if change.state[1] not in ".D"]
        await self._update_index(paths, "--add", "--remove", "--replace", "--stdin")

    async def _update_index(self, entries: Collection[str], *options: str) -> None:
        if entries:
            await self.git.run("update-index", "-z", *options, stdin=join_lines(entries, "\0"))

    async def unstage_new_files(self) -> None:
        """Unstage new files so that .gitignore applies to them. Ignored files that the agent added stay staged."""
        if self.has_git_path("MERGE_HEAD"):
            return
        options = ("--cached", "--name-only", "--no-renames", "--diff-filter=A", "--ignore-submodules")
        if added := await self.git.list_paths("diff", *options):
            paths = set(added).difference(await self.git.list_paths("ls-files", "-ci", "--exclude-standard"))
            await self._update_index(paths, "--force-remove", "--stdin")

    async def apply_update(self, snapshot: Snapshot, update: CheckoutUpdate) -> None:
        """Change the files, the index and the item's branch from `snapshot` to `update`, and switch to that branch."""
        with anyio.CancelScope(shield=True):
            if update.files.tree != snapshot.tree:
                await self.git("read-tree", "--reset", "-u", snapshot.tree, update.files.tree)
            await self.move_branch(update.head, update.merge_head)
            if update.staged:
                await self.git("read-tree", "--reset", update.staged.tree)
            index = update.staged or update.files
            removals = [f"0 {'0' * len(snapshot.tree)}\t{path}" for path in index.conflicts]
            await self._update_index([*removals, *index.stages], "--index-info")

    async def move_branch(self, head: str, merge_head: str) -> None:
        """Switch to the item's branch at `head`, leaving the index and the files as they are."""
        await self.git("update-ref", *((self.ref, head) if head else ("-d", self.ref)))
        await self.git("symbolic-ref", "HEAD", self.ref)
        if self.has_git_path("MERGE_HEAD"):
            await self.git("merge", "--quit")
        if merge_head:
            with convert_disk_errors("recording the merge"):
                for name, text in zip(_MERGE_FILES, (f"{merge_head}\n", "Merge\n", "no-ff"), strict=True):
                    write_inside(self.work, PurePath(".git", name), text.encode())

    async def write_pack(self, head: str, known: Sequence[str], file: BinaryIO) -> None:
        await outgoing.write_pack(self.git, head, known, file)

    async def write_lfs_object(self, oid: str, file: BinaryIO) -> None:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            open_inside(self.work, ".git" / lfs.get_object_path(oid)) as source,
        ):
            await anyio.to_thread.run_sync(lambda: file.writelines(iter(lambda: source.read(1 << 18), b"")))
