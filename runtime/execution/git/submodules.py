"""The submodules of a base commit, each with a cache of its own. No address is read from an agent's files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from runtime.domain.errors import RemoteUnavailable, WorkspaceError
from runtime.execution.git.cache import RepositoryCache
from runtime.execution.git.command import GITLINK_MODE
from runtime.execution.git.history import list_entries
from runtime.execution.git.remote import Remote

MAX_DEPTH = 5


@dataclass(kw_only=True)
class Submodule:
    name: str
    path: str
    """Relative to its superproject."""
    commit: str
    """The commit that the base branch records."""
    cache: RepositoryCache
    remote: Remote
    is_checked_out: bool
    """False for `update = none`."""
    error: str | None = None
    """Why `commit` could not be fetched."""
    submodules: list[Submodule] = field(default_factory=list)

    async def require_commit(self, commit: str) -> None:
        """Fetch `commit` into the cache. Raise `WorkspaceError` if the remote does not have it."""
        if not await self.cache.fetch_commit(self.remote, commit):
            raise WorkspaceError(f"its remote does not have the commit {commit[:12]}.")


def parse_submodule_paths(config: Mapping[str, str]) -> dict[str, str]:
    """Return the path of each submodule in the `.gitmodules` keys `config`, by name."""
    return {match[1]: path for key, path in config.items() if (match := re.fullmatch(r"submodule\.(.*)\.path", key))}


async def fetch_submodules(
    cache: RepositoryCache, remote: Remote, commit: str, prefix: str = "", depth: int = 1
) -> list[Submodule]:
    """Return the submodules of `commit`. `prefix` is the path of their superproject, ending in a slash.

    A submodule that cannot be fetched gets an `error` and does not stop the work, which may not need it.
    """
    config = await cache.read_gitmodules(commit) if commit and depth <= MAX_DEPTH else {}
    entries = await list_entries(cache.git, commit) if config else {}
    submodules = []
    for name, declared_path in parse_submodule_paths(config).items():
        mode, pinned = entries.get(path := str(PurePosixPath(declared_path)), ("", ""))
        if mode != GITLINK_MODE or not (url := config.get(f"submodule.{name}.url")):
            continue
        module_cache = cache.get_submodule(url)
        module = Submodule(
            name=name,
            path=path,
            commit=pinned,
            cache=module_cache,
            remote=remote.get_submodule(prefix + path, url, module_cache.path),
            is_checked_out=config.get(f"submodule.{name}.update") != "none",
        )
        submodules.append(module)
        if not module.is_checked_out:
            continue
        try:
            await module.require_commit(pinned)
        except (WorkspaceError, RemoteUnavailable) as error:
            module.error = str(error)
        else:
            inner_prefix = f"{prefix}{path}/"
            module.submodules = await fetch_submodules(module_cache, module.remote, pinned, inner_prefix, depth + 1)
    return submodules


def find_submodule(submodules: list[Submodule], path: str) -> Submodule | None:
    """Return the submodule at `path`, at any depth."""
    for submodule in submodules:
        if path == submodule.path:
            return submodule
        if path.startswith(f"{submodule.path}/"):
            return find_submodule(submodule.submodules, path.removeprefix(f"{submodule.path}/"))
    return None
