"""Brings the cache, the workspace's record and the clone's `origin/...` refs up to date with the remote."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from runtime.domain.errors import WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.execution.concurrency import run_both
from runtime.execution.git.cache import RemoteTips, RepositoryCache
from runtime.execution.git.remote import Remote
from runtime.execution.workspace import upstream
from runtime.execution.workspace.checkout import Checkout, is_clone
from runtime.execution.workspace.directory import RecordFile
from runtime.execution.workspace.external import ExternalContent
from runtime.execution.workspace.scripts import ScriptRunner
from runtime.execution.workspace.status import StatusListing, WorkTreeStatus, read_listing

REPLACEMENT_NOTICE = "The directory is kept, and the next attempt starts from a new clone."
_MAX_LISTING_AGE = 10
"""Seconds for which the commit reuses the listing of the remote that the check made. The push lists it again."""


@dataclass(frozen=True)
class Synchronizer:
    spec: WorkspaceSpec
    repo: RepoSettings
    cache: RepositoryCache
    remote: Remote
    records: RecordFile
    checkout: Checkout
    scripts: ScriptRunner
    external: ExternalContent

    async def sync_cache(self, max_age: float = 0) -> RemoteTips:
        """See `RepositoryCache.sync` for `max_age`."""
        tips = await self.cache.sync(self.remote, self.repo, self.spec.branch, max_age)
        record = await upstream.apply_tips(self.cache.git, self.records.read(), tips, is_pull=bool(self.spec.pull))
        if self.records.write(record).is_unusable:
            raise WorkspaceError(f"{tips.base} on the remote shares no history with this clone. {REPLACEMENT_NOTICE}")
        return tips

    @asynccontextmanager
    async def open_checkout(self) -> AsyncIterator[None]:
        """Run the block's git commands in one sandbox. Raise `WorkspaceError` if the clone is gone."""
        if not is_clone(self.checkout.work):
            raise WorkspaceError(
                f"the .git directory was deleted or replaced, so nothing can be pushed. {REPLACEMENT_NOTICE}"
            )
        if not all(directory.exists() for directory in self.cache.shared_directories):
            await self.sync_cache()  # a sandbox does not see a directory that is created after its start
        async with self.checkout.git.share_sandbox():
            yield

    async def sync_checkout(
        self, listing: StatusListing | None = None, *, follows_check: bool = False
    ) -> tuple[RemoteTips, WorkTreeStatus]:
        """Fetch the remote's branches and make them available in the clone.

        The working tree is read meanwhile, unless there is a current `listing`. `follows_check` means that the check
        at `finish` has just listed the remote and refreshed the index.
        """
        tips, listing = await run_both(
            partial(self.sync_cache, _MAX_LISTING_AGE if follows_check else 0),
            partial(self._read_listing, listing, writes_index=not follows_check),
        )
        await self.checkout.update_remote_refs(tips)
        await self.external.fetch_lfs_objects(self.records.read().live_commit, tips.base_commit)
        if self._may_move_work(listing):
            # Moving the work to other commits overwrites files, so what was written during the fetch must be known.
            listing = await read_listing(self.checkout.git)
        await self.scripts.record_setup_changes(listing)
        return tips, await self.checkout.read_status(self.records.read(), listing)

    def _may_move_work(self, listing: StatusListing) -> bool:
        """Return False only if `ItemBranch.collect_work` will merge and replay nothing."""
        record = self.records.read()
        is_behind = record.live_commit not in ("", record.published) or not record.published
        return is_behind or bool(record.obsolete) or listing.branch != self.checkout.branch

    async def _read_listing(self, known: StatusListing | None, *, writes_index: bool) -> StatusListing:
        await self.checkout.delete_locks()
        git = self.checkout.git
        return known or await read_listing(git if writes_index else git.with_options("--no-optional-locks"))
