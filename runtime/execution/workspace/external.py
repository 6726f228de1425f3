"""Content that commits only point to: submodules and Git LFS objects. Missing content does not stop the work."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from runtime.domain.errors import RemoteUnavailable, WorkspaceError
from runtime.execution.git.cache import RepositoryCache
from runtime.execution.git.command import GITLINK_MODE, Git
from runtime.execution.git.remote import Remote, get_pinned_ref
from runtime.execution.git.submodules import Submodule, fetch_submodules
from runtime.execution.workspace.checkout import INCLUDED_CONFIG, Checkout
from runtime.execution.workspace.directory import RecordFile


@dataclass(frozen=True)
class ExternalContent:
    """Fetches that content into caches. The commands in the clone run in the sandbox, and reach no remote."""

    cache: RepositoryCache
    remote: Remote
    checkout: Checkout
    records: RecordFile
    report_problem: Callable[[str], None]

    async def fetch_lfs_objects(self, *commits: str) -> None:
        for commit in commits:
            try:
                await self.cache.fetch_lfs_objects(self.remote, commit, self.records.read().base_commit)
            except (WorkspaceError, RemoteUnavailable) as error:
                self.report_problem(f"Some files in Git LFS are only pointers here: {error}")

    async def update_submodules(self) -> None:
        """Move each submodule to the commit in the index, unless the agent has moved it elsewhere."""
        submodules = await fetch_submodules(self.cache, self.remote, self.records.read().base_commit)
        await self._update_recursively(self.checkout.git, submodules, "")

    async def _update_recursively(self, git: Git, submodules: Sequence[Submodule], prefix: str) -> None:
        for submodule in submodules:
            path = prefix + submodule.path
            try:
                if submodule.error:
                    raise WorkspaceError(submodule.error)
                if submodule.is_checked_out and await self._update_submodule(git, submodule, path):
                    await self._update_recursively(
                        git.with_options("-C", submodule.path), submodule.submodules, f"{path}/"
                    )
            except (WorkspaceError, RemoteUnavailable) as error:
                self.report_problem(f"The submodule {path} could not be checked out: {error}")

    async def _update_submodule(self, git: Git, submodule: Submodule, path: str) -> bool:
        """Return True if the submodule is checked out."""
        mode, commit, *_ = (await git("ls-files", "--stage", "--", submodule.path)).split() or ("", "")
        if mode != GITLINK_MODE:
            return False
        inner, cache, commits = git.with_options("-C", submodule.path), submodule.cache, self.records.read().submodules
        current = await inner.resolve_revision("HEAD") if os.path.lexists(self.checkout.work / path / ".git") else ""
        if current != commit:
            if current not in ("", commits.get(path)):
                return True
            await submodule.require_commit(commit)
            with suppress(WorkspaceError):  # the files stay pointers
                await cache.fetch_lfs_objects(submodule.remote, commit, submodule.commit)
            await git("config", f"submodule.{submodule.name}.url", cache.path.as_uri())
            if current:
                await inner("fetch", "--quiet", "--tags", "--force", "origin")
            config = self.checkout.work / INCLUDED_CONFIG
            settings = ("-c", "protocol.file.allow=always", "-c", f"include.path={config}")
            options = ("--init", "--checkout", "--no-recommend-shallow", "--reference", str(cache.path))
            await git.with_options(*settings)("submodule", "update", *options, "--", submodule.path)
            await inner("config", "--replace-all", "include.path", str(config))
        if await cache.git.resolve_revision(get_pinned_ref(commit)):  # moving away from any other commit could lose it
            self.records.update(submodules=commits | {path: commit})
        return True
