"""Reads the inputs of `setup` from a repository's cache, which no agent can change."""

import io
from collections.abc import Mapping

import anyio.to_thread

from runtime.domain.errors import WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.rules.setup_builds import BUILD_MANIFESTS, find_build_step
from runtime.domain.rules.setup_inputs import SetupInputs
from runtime.execution.git import history
from runtime.execution.git.cache import RepositoryCache
from runtime.execution.git.command import GITLINK_MODE, join_lines

_MAX_SCRIPT_SIZE, _MAX_SCRIPT_COUNT = 256 << 10, 200
type TreeEntries = Mapping[str, tuple[str, str]]
"""The mode and object id of each path."""


async def read_inputs(cache: RepositoryCache, repo: RepoSettings, commit: str) -> TreeEntries:
    entries, inputs = await history.list_entries(cache.git, commit), SetupInputs(repo.setup, repo.setup_inputs)

    def select_inputs() -> TreeEntries:
        return {p: entry for p, entry in entries.items() if inputs.includes(p, is_submodule=entry[0] == GITLINK_MODE)}

    return await anyio.to_thread.run_sync(select_inputs)


async def read_build_step(cache: RepositoryCache, setup: str, inputs: TreeEntries) -> str | None:
    """Return the `find_build_step` of `setup`, whose scripts and manifests are among `inputs`."""
    selector = SetupInputs(setup, None)
    paths = [
        path
        for path, (mode, _) in inputs.items()
        if mode.startswith("100") and (path.rpartition("/")[2] in BUILD_MANIFESTS or selector.is_named(path))
    ]
    blobs = {path: inputs[path][1] for path in sorted(paths, key=lambda path: path.count("/"))[:_MAX_SCRIPT_COUNT]}
    files = {}
    if blobs:
        sizes = (await cache.git.run("cat-file", "--batch-check=%(objectsize)", stdin=join_lines(blobs.values()))).data
        blobs = {p: blobs[p] for p, size in zip(blobs, sizes.split(), strict=True) if int(size) <= _MAX_SCRIPT_SIZE}
        result = await cache.git.run("cat-file", "--batch=%(objectsize)", stdin=join_lines(blobs.values()))
        stream = io.BytesIO(result.data)
        files = {path: stream.read(int(stream.readline()) + 1).decode(errors="replace") for path in blobs}
    return await anyio.to_thread.run_sync(find_build_step, setup, files)


async def list_changed_paths(cache: RepositoryCache, old: str, new: str) -> dict[str, bool]:
    """Return the paths that differ between two commits, each with True if it is, or was, a submodule."""
    if old == new:
        return {}
    fields = (await cache.git("diff-tree", "-r", "-z", "--raw", "--no-renames", old, new)).split("\0")
    return {path: GITLINK_MODE in details[:14] for details, path in zip(fields[::2], fields[1::2], strict=False)}


def select_changed_inputs(repo: RepoSettings, changed_paths: Mapping[str, bool]) -> list[str]:
    inputs = SetupInputs(repo.setup, repo.setup_inputs)
    return [path for path, is_submodule in changed_paths.items() if inputs.includes(path, is_submodule=is_submodule)]


class InputReader:
    """Remembers each repository's last inputs, so that a later commit costs only a look at its changed files."""

    def __init__(self) -> None:
        self._latest: dict[RepositoryCache, tuple[object, str, TreeEntries]] = {}

    async def read_inputs(self, cache: RepositoryCache, repo: RepoSettings, commit: str) -> TreeEntries:
        selector = repo.setup, repo.setup_inputs
        known_selector, known_commit, inputs = self._latest.get(cache, (None, "", {}))
        if known_selector != selector or not await _has_same_inputs(cache, repo, known_commit, commit):
            inputs = await read_inputs(cache, repo, commit)
        self._latest[cache] = selector, commit, inputs
        return inputs


async def _has_same_inputs(cache: RepositoryCache, repo: RepoSettings, old: str, new: str) -> bool:
    try:
        return not select_changed_inputs(repo, await list_changed_paths(cache, old, new))
    except WorkspaceError:  # the cache was deleted, and the remote no longer has `old`
        return False
