"""Creates, finds and lists the workspaces under one directory."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread
import structlog
from msgspec import Struct
from msgspec.structs import replace

from runtime.domain.errors import RemoteUnauthorized, RemoteUnavailable, RepoUnreachable, SettingsError, WorkspaceError
from runtime.domain.model.patches import Patch
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.executor import Launcher
from runtime.domain.ports.workspace import BranchState, PatchRequest, RemoteBranch, Workspace, WorkspaceSpec
from runtime.execution.disk import convert_disk_errors, delete_tree
from runtime.execution.git.cache import RepositoryCache, list_heads
from runtime.execution.git.command import Git
from runtime.execution.git.pull_remote import create_direct_remote
from runtime.execution.git.remote import Authorization, DirectRemote, Remote
from runtime.execution.git.signing import check_signing_key
from runtime.execution.layers import SETUP_PREFIX, FilesMissing, recover_files
from runtime.execution.names import build_directory_name
from runtime.execution.publish.outgoing import QUARANTINE_PREFIX
from runtime.execution.workspace import branch_reader
from runtime.execution.workspace.checkout import is_clone
from runtime.execution.workspace.directory import TRASH_PREFIX, WorkspaceDirectory, WorkspaceRecord
from runtime.execution.workspace.layered import LayeredWorkspace
from runtime.execution.workspace.plain import PlainWorkspace
from runtime.execution.workspace.setup_cache.cache import SetupCache

log = structlog.get_logger()
_CACHE_DIRECTORY = ".repos"
_MIN_GIT_VERSION = (2, 38)
"""The first with `merge-tree --write-tree`."""
_MAX_LISTING_AGE = 30
"""Seconds for which `read_markdown_files` reuses the last listing of the remote."""


class WorkspaceSummary(Struct, frozen=True):
    name: str
    path: Path
    branch: str
    unpublished: tuple[str, ...]
    """A description of each piece of work that the remote lacks."""


class Workspaces:
    def __init__(self, root: Path, remote: Callable[[WorkspaceSpec, Path], Remote] = create_direct_remote) -> None:
        """`remote` creates the `Remote` for a workspace and a cache directory."""
        self._create_remote = remote
        self._root = Path(os.path.realpath(root))
        self._caches: dict[str, RepositoryCache] = {}
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self.setup_cache = SetupCache(self._root)
        patterns = (f"{TRASH_PREFIX}*", f"{SETUP_PREFIX}*", f"{_CACHE_DIRECTORY}/*/{QUARANTINE_PREFIX}*")
        self._temporary_directories = [path for pattern in patterns for path in self._root.glob(pattern)]
        """Those that an earlier process left."""

    def get_cache(self, repo: RepoSettings) -> RepositoryCache:
        # By id or by name, so that workspaces outlive a change of address.
        stable_name = f"{repo.forge} repository {repo.repository_id}" if repo.repository_id else repo.name
        key = stable_name or repo.url
        if key not in self._caches:
            name = build_directory_name(stable_name or DirectRemote(repo.url, None, self._root).url)
            self._caches[key] = RepositoryCache(self._root / _CACHE_DIRECTORY / f"{name}.git")
        return self._caches[key]

    def _build_workspace(self, spec: WorkspaceSpec) -> tuple[WorkspaceDirectory, WorkspaceRecord, PlainWorkspace]:
        directory = WorkspaceDirectory(self._root / build_directory_name(spec.name))
        expected = WorkspaceRecord(spec.name, item_identity=spec.item_identity, executor=spec.executor)
        if spec.repo is None:
            return directory, expected, PlainWorkspace(directory, spec)
        cache = self.get_cache(spec.repo)
        remote = self._create_remote(spec, cache.path)
        workspace = LayeredWorkspace(directory, spec, spec.repo, cache, remote, self.setup_cache)
        return directory, replace(expected, cache=cache.path.name, branch=spec.branch), workspace

    async def find_existing(self, spec: WorkspaceSpec) -> Workspace | None:
        directory, expected, workspace = self._build_workspace(spec)
        with convert_disk_errors("attaching the workspace"):
            return workspace if directory.is_ready() and await _try_reuse(directory, expected, spec.launcher) else None

    async def open(self, spec: WorkspaceSpec) -> Workspace:
        """Return the workspace of `spec`, creating it if it is missing or its creation was interrupted."""
        directory, expected, workspace = self._build_workspace(spec)
        async with self._locks.setdefault(spec.name, anyio.Lock(fast_acquire=True)):
            with convert_disk_errors("creating the workspace"):
                while self._temporary_directories:
                    await anyio.to_thread.run_sync(delete_tree, self._temporary_directories.pop())
                replaces_another = False
                if directory.is_ready():
                    if await _try_reuse(directory, expected, spec.launcher):
                        return workspace
                    replaces_another = _is_same_item(directory.read_record() or expected, expected)
                    if path := await directory.archive():
                        log.warning(f"A workspace cannot be used again, and is kept as {path}.", workspace=spec.name)
                if directory.path.exists():
                    await directory.delete()
                directory.path.mkdir(0o700, parents=True)
                directory.write_record(expected)
                await workspace.create(replaces_another=replaces_another)
        return workspace

    async def has_branch(self, spec: WorkspaceSpec) -> bool:
        if spec.repo is None:
            return False
        cache = self.get_cache(spec.repo)
        return await cache.has_branch(self._create_remote(spec, cache.path), spec.branch)

    async def read_branch(self, branch: RemoteBranch, previous: BranchState | None, max_age: float) -> BranchState:
        return await branch_reader.read_branch(self.get_cache(branch.repo), branch, previous, max_age)

    async def read_patch(self, branch: RemoteBranch, request: PatchRequest) -> Patch:
        return await branch_reader.read_patch(self.get_cache(branch.repo), branch, request)

    async def archive_workspace(self, spec: WorkspaceSpec) -> None:
        """Rename the workspace of `spec`, so that `open` creates a new one."""
        with convert_disk_errors("archiving the workspace"):
            if (directory := WorkspaceDirectory(self._root / build_directory_name(spec.name))).is_ready():
                await directory.archive()

    async def list_workspaces(self, get_launcher: Callable[[str], Launcher]) -> list[WorkspaceSummary]:
        """Compare each workspace with the remote as it was last seen. `get_launcher` takes an executor's name."""
        summaries: list[WorkspaceSummary] = []
        limiter = anyio.CapacityLimiter(os.process_cpu_count() or 1)

        async def summarize_workspace(directory: WorkspaceDirectory) -> None:
            record = directory.read_record() or WorkspaceRecord(directory.path.name)
            spec = WorkspaceSpec(name=record.name, launcher=get_launcher(record.executor), branch=record.branch)
            workspace = PlainWorkspace(directory, spec)
            if record.cache:
                cache = RepositoryCache(self._root / _CACHE_DIRECTORY / record.cache)
                remote = DirectRemote("", None, cache.path)
                workspace = LayeredWorkspace(directory, spec, RepoSettings(url=""), cache, remote, self.setup_cache)
            try:
                async with limiter:
                    unpublished = await workspace.list_unpublished()
            except WorkspaceError as error:
                unpublished = [f"Unknown, since it cannot be read: {error}"]
            summaries.append(WorkspaceSummary(record.name, directory.work, record.branch, tuple(unpublished)))

        async with anyio.create_task_group() as tasks:
            for directory in map(WorkspaceDirectory, self._root.glob("[!.]*")):
                if directory.is_ready():
                    tasks.start_soon(summarize_workspace, directory)
        return sorted(summaries, key=lambda summary: summary.path)

    async def check(self, repo: RepoSettings, authorization: Authorization) -> None:
        await check_signing_key(repo)
        try:
            version = tuple(map(int, re.findall(r"\d+", await self.get_cache(repo).git("version"))[:2]))
            if version < _MIN_GIT_VERSION:
                found, required = (".".join(map(str, numbers)) for numbers in (version, _MIN_GIT_VERSION))
                raise SettingsError(
                    f"repos.{repo.name} needs git {required} or newer, and this is {found}; upgrade git."
                )
            heads = await list_heads(DirectRemote(repo.url, authorization, self.get_cache(repo).path))
        except (WorkspaceError, RemoteUnavailable) as error:
            error_type = SettingsError if isinstance(error, WorkspaceError | RemoteUnauthorized) else RepoUnreachable
            raise error_type(f"repos.{repo.name}.url cannot be read ({str(error).rstrip('.')}).") from error
        try:
            heads.select_base(repo)
        except WorkspaceError as error:
            raise SettingsError(f"repos.{repo.name}.url answers, but {error}.") from error

    async def check_push_access(self, repo: RepoSettings, authorization: Authorization) -> None:
        with convert_disk_errors("testing the permission to push"):
            async with anyio.TemporaryDirectory(prefix="boardmate-") as directory:  # the cache may not exist yet
                await Git.for_fleet(Path(directory))("init", "--bare", "--template=")
                await DirectRemote(repo.url, authorization, Path(directory)).check_push_access()

    async def read_markdown_files(
        self, repo: RepoSettings, authorization: Authorization, directory: str
    ) -> dict[str, bytes]:
        """Return the Markdown files of up to 1 MB under `directory` on the base branch, by relative path."""
        if PurePosixPath(directory).is_absolute() or ".." in PurePosixPath(directory).parts:
            raise WorkspaceError(f"{directory} is not a directory inside the repository.")
        cache = self.get_cache(repo)
        with convert_disk_errors("reading the repository"):
            tips = await cache.sync(DirectRemote(repo.url, authorization, cache.path), repo, max_age=_MAX_LISTING_AGE)
        return await cache.read_markdown_files(tips.base_commit, directory) if tips.base_commit else {}


def _is_same_item(record: WorkspaceRecord, expected: WorkspaceRecord) -> bool:
    """Return False if the item's repository or branch has changed, or its name now belongs to another item."""
    identities = {record.item_identity, expected.item_identity} - {""}
    return (record.cache, record.branch) == (expected.cache, expected.branch) and len(identities) <= 1


async def _has_clone(directory: WorkspaceDirectory, launcher: Launcher) -> bool:
    try:
        async with recover_files(directory.path, launcher):
            return is_clone(directory.work)
    except FilesMissing as error:
        log.warning(f"The workspace {directory.path} is incomplete: {error}")
        return False


async def _try_reuse(directory: WorkspaceDirectory, expected: WorkspaceRecord, launcher: Launcher) -> bool:
    """Return True if the workspace in `directory` matches `expected`, and then record its item and executor."""
    if expected.cache and not await _has_clone(directory, launcher):
        return False
    record = directory.read_record() or expected
    if not _is_same_item(record, expected) or record.is_unusable:
        return False
    updated = replace(record, item_identity=expected.item_identity or record.item_identity, executor=expected.executor)
    if updated != record:
        directory.write_record(updated)
    return True
