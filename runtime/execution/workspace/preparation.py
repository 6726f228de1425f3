"""Finds or makes the prepared result that a new workspace starts from."""

import secrets
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio
import structlog
from msgspec import structs

from runtime.domain.errors import WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.model.setup_cache import CacheEntry, SetupStage
from runtime.domain.ports.executor import ProcessContext, SetupLauncher
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.domain.rules.setup_cache import MAX_DRIFT, compute_setup_key
from runtime.domain.rules.setup_inputs import list_unmatched_patterns
from runtime.domain.text.sizes import format_size
from runtime.execution import layers
from runtime.execution.git.cache import RemoteTips, RepositoryCache
from runtime.execution.git.command import Git, Signatories
from runtime.execution.git.remote import Remote
from runtime.execution.names import format_names
from runtime.execution.workspace.checkout import Checkout
from runtime.execution.workspace.directory import RecordFile, WorkspaceDirectory, WorkspaceRecord
from runtime.execution.workspace.external import ExternalContent
from runtime.execution.workspace.scripts import ScriptRunner
from runtime.execution.workspace.setup_cache.cache import SetupCache
from runtime.execution.workspace.setup_cache.inputs import list_changed_paths, read_build_step
from runtime.execution.workspace.setup_cache.store import lock_result

log = structlog.get_logger()


@dataclass(frozen=True)
class PreparedStart:
    entry: CacheEntry
    result: layers.PreparedResult
    record: WorkspaceRecord
    """That of the directory in which set-up ran."""
    drift: Mapping[str, bool]
    """The `list_changed_paths` from `entry.commit` to the base branch's commit."""


@dataclass(frozen=True)
class Preparation:
    """One workspace's request. Set-up gets its launcher, limits and gateway listener, and nothing about its item."""

    setup_cache: SetupCache
    spec: WorkspaceSpec
    repo: RepoSettings
    cache: RepositoryCache
    remote: Remote
    tips: RemoteTips

    @asynccontextmanager
    async def open_result(self, missing_content: Collection[str]) -> AsyncIterator[PreparedStart]:
        """Yield the result for the base branch's commit. It is not deleted during the block."""
        key, counts = await self._compute_key(missing_content), self.setup_cache.outcome_counts
        with ExitStack() as locks:
            start, has_run = await self._find_result(key, locks), False
            if start is None or len(start.drift) > MAX_DRIFT:
                async with self.setup_cache.lock_key(key, self.spec.name, partial(self.report_stage, "waiting")):
                    if (start := await self._find_result(key, locks)) is None:
                        locks.close()
                        start, has_run = await self._run_setup(key, locks), True
                    elif len(start.drift) > MAX_DRIFT and start.result.is_usable_with(self.spec.launcher):
                        start = await self._advance_result(start, locks)
                await self.setup_cache.evict_results()
            is_hit = not has_run and start.result.is_usable_with(self.spec.launcher)
            counts["hit" if is_hit else "miss"] += 1
            if is_hit:
                self.setup_cache.store.record_hit(start.entry.id)
            yield start

    async def report_stage(self, stage: SetupStage) -> None:
        if self.spec.report_setup:
            await self.spec.report_setup(stage)

    async def _compute_key(self, missing_content: Collection[str]) -> str:
        launcher = self.spec.launcher
        return compute_setup_key(
            repository=str(self.cache.path),  # a result names it, so a moved state directory prepares its own
            base=self.tips.base,
            setup=self.repo.setup,
            inputs=await self.setup_cache.inputs.read_inputs(self.cache, self.repo, self.tips.base_commit),
            environment=launcher.compute_setup_digest() if isinstance(launcher, SetupLauncher) else self.spec.executor,
            missing_content=missing_content,
        )

    async def _find_result(self, key: str, locks: ExitStack) -> PreparedStart | None:
        store = self.setup_cache.store
        if (entry := store.lock_current(key, self.repo.setup_max_age, locks)) is None:
            return None
        result, record = layers.read_result(path := store.get_path(entry.id)), WorkspaceDirectory(path).read_record()
        if result is None or record is None:
            return None
        try:
            drift = await list_changed_paths(self.cache, entry.commit, self.tips.base_commit)
        except WorkspaceError:  # the repository's cache was deleted, and the remote no longer has that commit
            return None
        if drift and record.is_built and self.repo.setup_inputs is None:
            return None
        # A file that both set-up and the base branch have changed is an input in effect.
        return PreparedStart(entry, result, record, drift) if record.setup_changes.keys().isdisjoint(drift) else None

    async def _run_setup(self, key: str, locks: ExitStack) -> PreparedStart:
        repo, commit, started_at = self.repo, self.tips.base_commit, time.time()
        await self.report_stage("running")
        await self.setup_cache.evict_results()
        entry = CacheEntry(
            key=key,
            repo=repo.display_name,
            base=self.tips.base,
            commit=commit,
            setup_at=started_at,
            expires_at=started_at + repo.setup_max_age,
        )
        async with self._open_clone(layers.get_setup_directory(self.setup_cache.store.root), locks) as clone:
            clone.directory.work.mkdir()
            await clone.checkout.create_clone(self.cache.path, replace(self.tips, branch_commit=commit), commit)
            await clone.external.update_submodules()
            clone.records.update(is_built=await self._inspect_inputs())
            await clone.scripts.run_script("setup", repo.setup, repo.setup_timeout, "setup")
            return await self._seal_clone(clone, entry)

    async def _inspect_inputs(self) -> bool:
        """Log what makes `setup` run more or less often than expected. Return True if it builds the sources."""
        repo = self.repo
        inputs = await self.setup_cache.inputs.read_inputs(self.cache, repo, self.tips.base_commit)
        if unmatched := list_unmatched_patterns(repo.setup_inputs or (), list(inputs)):
            log.warning(
                f"No file of {repo.display_name} matches {format_names(unmatched)} in setup_inputs, so a stale result "
                "of `setup` may be used."
            )
        if (step := await read_build_step(self.cache, repo.setup, inputs)) and repo.setup_inputs is None:
            log.info(
                f"`setup` runs again for each new commit of {repo.display_name}, since it builds its sources: {step}. "
                "To avoid that, move the step to hooks.after_create, or list the files that it reads in setup_inputs."
            )
        return step is not None

    async def _advance_result(self, old: PreparedStart, locks: ExitStack) -> PreparedStart:
        """Make a result for the base branch's commit from `old`, at the same absolute path and without set-up."""
        async with self._open_clone(Path(old.result.manifest.origin), locks) as clone:
            try:
                await layers.start_from_result(
                    old.result, clone.directory.path, self.spec.launcher, allow_overlay=False
                )
                clone.records.write(structs.replace(old.record, base_commit=self.tips.base_commit))
                await clone.checkout.switch_branch(self.tips.base_commit)
                await clone.external.update_submodules()
                return await self._seal_clone(clone, structs.replace(old.entry, commit=self.tips.base_commit))
            except WorkspaceError:
                self.setup_cache.store.discard_result(old.entry.id)
                raise

    @asynccontextmanager
    async def _open_clone(self, path: Path, locks: ExitStack) -> AsyncIterator[_SetupClone]:
        """Create the directory `path`. It is deleted unless the block seals it."""
        spec, directory = self.spec, WorkspaceDirectory(path)
        context = ProcessContext(
            workspace=directory.work,
            home=directory.home,
            variables={"GIT_CEILING_DIRECTORIES": str(path), **Signatories.from_text("").build_variables()},
            readable=self.cache.shared_directories,
            network=spec.network,
            limits=spec.limits,
        )
        git = Git.for_agent(spec.launcher, replace(context, network=None))
        checkout = Checkout(git, directory.work, self.tips.base)
        records = RecordFile(directory, WorkspaceRecord("setup", base_commit=self.tips.base_commit))
        scripts = ScriptRunner(spec.launcher, context, checkout, records)
        # Each workspace reports the missing content itself.
        external = ExternalContent(self.cache, self.remote, checkout, records, lambda _: None)
        path.mkdir(0o700)
        try:
            locks.enter_context(lock_result(path))
            yield _SetupClone(directory, checkout, records, scripts, external)
        finally:
            with anyio.CancelScope(shield=True), suppress(OSError):
                await directory.delete()

    async def _seal_clone(self, clone: _SetupClone, entry: CacheEntry) -> PreparedStart:
        store, launcher = self.setup_cache.store, self.spec.launcher
        await clone.checkout.delete_locks()
        # If set-up has made commits, their changes become uncommitted ones.
        await clone.checkout.git("update-ref", "--no-deref", "HEAD", entry.commit)
        record = await clone.scripts.record_all_changes()
        if isinstance(launcher, SetupLauncher):
            await launcher.delete_home_copies(clone.directory.home)
        result_id = f"{entry.key}-{secrets.token_hex(4)}"
        result = await layers.seal_directory(clone.directory.path, store.get_path(result_id))
        store.add_entry(entry := structs.replace(entry, id=result_id, size=result.size, used_at=time.time()))
        if not result.is_usable_with(launcher):
            log.warning(
                f"`setup` must run in each workspace of {entry.repo}: {result.manifest.relocation_obstacle} holds an "
                "absolute path that would not work in this executor's sandbox."
            )
        elif result.size > (max_size := self.setup_cache.get_max_size()):
            log.warning(
                f"The prepared result of {entry.repo} takes {format_size(result.size)}, so it is deleted whenever no "
                f"workspace uses it. Raise setup_cache_size, which is {format_size(max_size)}."
            )
        return PreparedStart(entry, result, record, {})


@dataclass(frozen=True)
class _SetupClone:
    directory: WorkspaceDirectory
    checkout: Checkout
    records: RecordFile
    scripts: ScriptRunner
    external: ExternalContent
