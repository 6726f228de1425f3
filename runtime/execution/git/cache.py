"""The fleet's bare copy of a repository. Workspaces use its objects as alternates and cannot write to it."""

import io
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import anyio
import anyio.to_thread

from runtime.domain.errors import WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.execution.disk import delete_locks, delete_tree
from runtime.execution.git import history, lfs
from runtime.execution.git.command import Git, join_lines
from runtime.execution.git.remote import Remote, get_pinned_ref
from runtime.execution.names import BRANCH_PREFIX, PULL_ALIAS_PREFIX, compute_digest

# Workspaces may depend on any object that was ever here, so none is pruned.
_CONFIG = "[gc]\npruneExpire = never\ncruftPacks = true\nautoDetach = false\n[maintenance]\nautoDetach = false\n"
_MAX_LOOKUP_AGE = 2
"""Seconds for which the next `sync` of a branch may use the listing of `has_branch`."""
_MAX_MARKDOWN_FILE_SIZE = 1 << 20
_MAX_MARKDOWN_TOTAL_SIZE = 16 << 20


@dataclass(frozen=True)
class RemoteTips:
    """The remote's branches at the last listing. A commit id is empty if its branch does not exist."""

    default: str | None
    base: str
    base_commit: str
    branch_commit: str

    def list_commits(self) -> list[str]:
        return [commit for commit in (self.base_commit, self.branch_commit) if commit]


@dataclass(frozen=True)
class RemoteHeads:
    default: str | None
    commits: Mapping[str, str]

    def select_base(self, repo: RepoSettings) -> str:
        candidates = (name for name in ("main", "master") if name in self.commits)
        base = repo.base or self.default or next(candidates, "main")
        if base not in self.commits and any(not name.startswith(BRANCH_PREFIX) for name in self.commits):
            raise WorkspaceError(f"the remote has no branch {base!r}; set repos.{repo.name}.base to one that it has")
        return base


async def list_heads(remote: Remote) -> RemoteHeads:
    default, commits = None, {}
    for line in (await remote.list_refs()).split("\n"):
        value, _, ref = line.partition("\t")
        if value.startswith("ref: "):
            default = value.removeprefix("ref: refs/heads/") if ref == "HEAD" else default
        elif ref.startswith("refs/heads/"):
            commits[ref.removeprefix("refs/heads/")] = value
    return RemoteHeads(default, commits)


class _Lookup(NamedTuple):
    """A call of `has_branch`."""

    heads: RemoteHeads
    expires_at: float


class PreparedPack(NamedTuple):
    """The unverified objects that are reachable from `head` and not from `known`."""

    head: str
    known: tuple[str, ...]
    data: bytes


class RepositoryCache:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.git = Git.for_fleet(path)
        self.shared_directories = [path / "objects", path / "lfs/objects", path / "modules"]
        """The directories that a workspace may read."""
        self.prepared_packs: dict[str, PreparedPack] = {}
        """By branch, oldest first."""
        self._lock = anyio.Lock()
        self._heads: RemoteHeads | None = None
        self._listed_at = 0.0
        self._lookups: dict[str, _Lookup] = {}
        self._fetched: dict[str, str] = {}
        self._markdown_files: dict[str, tuple[str, dict[str, bytes]]] = {}
        self._submodules: dict[str, RepositoryCache] = {}
        self._gitmodules: tuple[str | None, dict[str, str]] = None, {}
        self._lfs_commits: deque[str] = deque(maxlen=64)
        """The latest commits for which no Git LFS object is missing."""
        self._commits_without_lfs: deque[str] = deque(maxlen=256)

    async def has_branch(self, remote: Remote, branch: str) -> bool:
        """List the remote. The workspace that is created next for `branch` needs no listing of its own."""
        requested_at = anyio.current_time()
        async with self._lock:
            heads = await self._list_heads(remote, branch, requested_at)
        now = anyio.current_time()
        self._lookups = {name: lookup for name, lookup in self._lookups.items() if lookup.expires_at > now}
        self._lookups[branch] = _Lookup(heads, now + _MAX_LOOKUP_AGE)
        return branch in heads.commits

    async def _list_heads(self, remote: Remote, branch: str, since: float) -> RemoteHeads:
        """Return a listing that began after the time `since`. The caller holds the lock."""
        is_alias = branch.startswith(PULL_ALIAS_PREFIX)  # only the listing of this `remote` has it
        if self._heads is None or is_alias or self._listed_at <= since:
            started_at = anyio.current_time()
            self._heads, self._listed_at = await list_heads(remote), started_at
        return self._heads

    async def sync(self, remote: Remote, repo: RepoSettings, branch: str = "", max_age: float = 0) -> RemoteTips:
        """Fetch the base branch and `branch`. Concurrent callers share one `ls-remote`.

        A listing from the last `max_age` seconds is reused.
        """
        requested_at, lookup = anyio.current_time(), self._lookups.pop(branch, None)
        async with self._lock:
            if lookup and lookup.expires_at > requested_at and lookup.heads is self._heads and self._listed_at > -inf:
                heads = lookup.heads
            else:
                heads = await self._list_heads(remote, branch, requested_at - max_age)
            base = heads.select_base(repo)
            if not self.path.exists():
                await self._create_repository(heads.commits.values())
            for directory in self.shared_directories:  # a sandbox wrapper may fail on a missing path
                directory.mkdir(parents=True, exist_ok=True)
            tips = [await self._fetch_branch(remote, name, heads.commits.get(name, "")) for name in (base, branch)]
        return RemoteTips(heads.default, base, *tips)

    async def _create_repository(self, commits: Iterable[str]) -> None:
        self._fetched.clear()
        temporary_path = self.path.with_suffix(".new")
        delete_tree(temporary_path)
        temporary_path.mkdir(parents=True)
        await Git.for_fleet(temporary_path)("init", "--bare", "--template=", get_object_format_option(commits))
        with (temporary_path / "config").open("a") as config:
            config.write(_CONFIG)
        temporary_path.rename(self.path)

    async def _fetch_branch(self, remote: Remote, branch: str, commit: str) -> str:
        if not commit or self._fetched.get(branch) == commit:
            return commit
        ref = _get_fetched_ref(branch)
        if await self.git.resolve_revision(ref) != commit:
            await anyio.to_thread.run_sync(delete_locks, self.path)
            await remote.fetch_branch(branch, ref)
            commit = await self.git.resolve_revision(ref)
        self._fetched[branch] = commit
        return commit

    async def record_push(self, branch: str, commit: str) -> None:
        """Record that `commit`, whose objects are in the cache, is the tip of `branch`, so that it is not fetched."""
        async with self._lock:
            if (await self.git.try_run("update-ref", _get_fetched_ref(branch), commit)).code == 0:
                self._fetched[branch] = commit
            self._listed_at = -inf

    async def resolve_branch(self, branch: str) -> str:
        """Return the tip of `branch` as last fetched, or an empty id."""
        return await self.git.resolve_revision(_get_fetched_ref(branch))

    async def delete_branch_ref(self, branch: str) -> None:
        async with self._lock:
            if self._fetched.pop(branch, None):
                await self.git.try_run("update-ref", "-d", _get_fetched_ref(branch))

    def get_submodule(self, url: str) -> RepositoryCache:
        return self._submodules.setdefault(url, RepositoryCache(self.path / "modules" / f"{compute_digest(url)}.git"))

    async def read_gitmodules(self, commit: str) -> dict[str, str]:
        if self._gitmodules[0] != commit:
            self._gitmodules = commit, await history.read_config(self.git, commit, ".gitmodules")
        return self._gitmodules[1]

    async def fetch_commit(self, remote: Remote, commit: str) -> bool:
        """In a submodule's cache: return True if the remote has, or once had, `commit`."""
        async with self._lock:
            if not self.path.exists():
                await self._create_repository([commit])
            elif await self.git.resolve_revision(get_pinned_ref(commit)):
                return True
            await anyio.to_thread.run_sync(delete_locks, self.path)
            await remote.fetch_commit(commit)
            return bool(await self.git.resolve_revision(get_pinned_ref(commit)))

    async def uses_lfs(self, commit: str) -> bool:
        """Return `lfs.is_used` for the object id `commit`. A negative result is cached."""
        if commit not in self._commits_without_lfs:
            if await lfs.is_used(self.git, commit):
                return True
            self._commits_without_lfs.append(commit)
        return False

    async def fetch_lfs_objects(self, remote: Remote, commit: str, base: str) -> None:
        """Download the Git LFS objects of `commit` from the server that the commit `base` names."""
        if not commit or commit in self._lfs_commits:
            return
        if await self.uses_lfs(commit):
            if not lfs.is_installed():
                raise WorkspaceError("git-lfs is not installed on the fleet's host.")
            await remote.fetch_lfs_objects(commit, await lfs.read_url(self.git, base))
        self._lfs_commits.append(commit)

    async def read_markdown_files(self, commit: str, directory: str) -> dict[str, bytes]:
        """Return the Markdown files of up to 1 MB under `directory` in `commit`, by relative path."""
        cached_commit, files = self._markdown_files.get(directory, (None, {}))
        if cached_commit == commit:
            return dict(files)
        root, blobs, total_size = PurePosixPath(directory), {}, 0
        for entry in await self.git.list_paths("ls-tree", "-r", "-l", commit, "--", f"{root}/"):
            details, _, path = entry.partition("\t")
            mode, _, blob, size = details.split()
            if mode.startswith("100") and path.lower().endswith(".md") and int(size) <= _MAX_MARKDOWN_FILE_SIZE:
                blobs[str(PurePosixPath(path).relative_to(root))] = blob
                total_size += int(size)
        if total_size > _MAX_MARKDOWN_TOTAL_SIZE:
            raise WorkspaceError(f"the Markdown files in {root} are larger than 16 MB together.")
        result = await self.git.run("cat-file", "--batch=%(objectsize)", stdin=join_lines(blobs.values()))
        stream = io.BytesIO(result.data)
        files = {name: stream.read(int(stream.readline()) + 1)[:-1] for name in blobs}
        self._markdown_files[directory] = commit, files
        return dict(files)


def _get_fetched_ref(branch: str) -> str:
    """It has a digest, since two branch names may collide as file paths."""
    return f"refs/fetched/{compute_digest(branch)}"


def get_object_format_option(commits: Iterable[str]) -> str:
    return "--object-format=" + ("sha256" if any(len(commit) == 64 for commit in commits) else "sha1")
