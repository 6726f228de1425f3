"""Creates the clone of a new workspace: from a prepared result if the repository has a `setup`."""

import errno
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from runtime.domain.errors import WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import WorkspaceSpec
from runtime.domain.rules.pull_sources import AGENT_INPUT_PATTERNS
from runtime.execution.git.cache import RemoteTips, RepositoryCache
from runtime.execution.git.submodules import Submodule, fetch_submodules
from runtime.execution.layers import can_mount, is_overlay, read_origin, start_from_result
from runtime.execution.names import format_names
from runtime.execution.workspace.checkout import Checkout
from runtime.execution.workspace.directory import RecordFile, WorkspaceDirectory
from runtime.execution.workspace.external import ExternalContent
from runtime.execution.workspace.preparation import Preparation, PreparedStart
from runtime.execution.workspace.scripts import ScriptRunner
from runtime.execution.workspace.setup_cache.cache import SetupCache
from runtime.execution.workspace.setup_cache.inputs import list_changed_paths, select_changed_inputs

_STATUS_FILES = (".gitignore", ".gitattributes")
"""A change to one of these may reveal more of what set-up wrote."""


@dataclass(frozen=True)
class CloneCreator:
    directory: WorkspaceDirectory
    spec: WorkspaceSpec
    repo: RepoSettings
    cache: RepositoryCache
    setup_cache: SetupCache
    records: RecordFile
    checkout: Checkout
    scripts: ScriptRunner
    external: ExternalContent

    async def create_clone(self, tips: RemoteTips) -> None:
        self.directory.incomplete_marker.touch()
        record, repo, hooks = self.records.read(), self.repo, self.repo.hooks
        base, tip = record.base_commit, record.live_commit or record.base_commit
        # Set-up may reach almost any host, so it never runs code that an agent has pushed.
        start = base if repo.setup or hooks.after_create else tip
        self.records.update(published=start)
        is_recorded = await self._check_out(tips, start)
        if repo.setup:
            self.records.update(setup_path=self._get_visible_path())
        await self.scripts.run_script("the after_create hook", hooks.after_create, hooks.timeout, "setup")
        is_recorded &= not hooks.after_create
        if start != tip:
            await self.external.fetch_lfs_objects(tip)
            await self.checkout.switch_branch(tip)
            self.records.update(published=tip)
            await self.external.update_submodules()
            await self._report_changed_inputs(start, tip)
        if start != tip or not is_recorded:
            await self.scripts.record_all_changes()
        self.directory.incomplete_marker.unlink()

    async def _check_out(self, tips: RemoteTips, commit: str) -> bool:
        """Check out `commit` with the result of `setup`. Return False if the record may lack some of its changes."""
        repo, problems = self.repo, list[str]()
        await replace(self.external, report_problem=problems.append).fetch_lfs_objects(commit)
        for problem in problems:
            self.external.report_problem(problem)
        preparation = Preparation(self.setup_cache, self.spec, repo, self.cache, self.external.remote, tips)
        if repo.setup and commit:
            missing = _list_missing(await fetch_submodules(self.cache, self.external.remote, commit))
            async with preparation.open_result([*missing, *(["Git LFS"] if problems else [])]) as start:
                if start.result.is_usable_with(self.spec.launcher):
                    return await self._start_from_result(start, tips)
        self.directory.work.mkdir()
        omitted = AGENT_INPUT_PATTERNS if self.spec.pull and not self.spec.pull.is_trusted else ()
        await self.checkout.create_clone(self.cache.path, tips, commit, omitted)
        await self.external.update_submodules()
        if repo.setup:
            await preparation.report_stage("running")
            await self.scripts.run_script("setup", repo.setup, repo.setup_timeout, "setup")
        return not repo.setup

    async def _start_from_result(self, start: PreparedStart, tips: RemoteTips) -> bool:
        """Return the same as `_check_out`."""
        checkout, prepared, path, launcher = self.checkout, start.record, self.directory.path, self.spec.launcher
        self.records.update(
            setup_hosts=prepared.setup_hosts,
            setup_changes=prepared.setup_changes,
            submodules=prepared.submodules,
            is_built=prepared.is_built,
        )
        try:
            async with self.setup_cache.spares.take_copy(start.entry.id) as copy:
                rewritten = await start_from_result(
                    start.result, path, launcher, allow_overlay=self.repo.setup_overlay, copy=copy
                )
            await checkout.write_config(self.cache.path)
            branches = dict.fromkeys((f"refs/heads/{tips.base}", checkout.ref), tips.base_commit)
            await checkout.update_remote_refs(tips, branches)
            if start.drift:
                await checkout.switch_branch(tips.base_commit)
            else:  # this reads neither the index nor the files
                await checkout.git("symbolic-ref", "HEAD", checkout.ref)
        except WorkspaceError as error:
            if os.strerror(errno.ENOSPC) not in str(error):  # a damaged result would fail every item
                self.setup_cache.store.discard_result(start.entry.id)
            raise
        await self.external.update_submodules()
        if not is_overlay(path):
            self.setup_cache.start_spare_copy(start.result, launcher)
        return prepared.setup_changes.keys().isdisjoint(rewritten) and not _has_status_file(start.drift)

    def _get_visible_path(self) -> str:
        """Return the path of the workspace's directory in the sandbox."""
        origin = read_origin(self.directory.path) if can_mount(self.spec.launcher) else None
        return str(origin or self.directory.path)

    def report_changed_path(self) -> None:
        """Tell the agent and the log if the absolute paths that `setup` wrote no longer lead to this workspace."""
        if (old := self.records.read().setup_path) and old != (new := self._get_visible_path()):
            self.external.report_problem(
                f"This workspace was set up at {old} and is now at {new}, since the executor's sandbox or the state "
                "directory has changed. Virtual environments, editable installs and build caches may name the old "
                "path. Unless that has been done, delete them and install them again."
            )

    @asynccontextmanager
    async def report_incoming_inputs(self, merge_base: bool) -> AsyncIterator[None]:
        """Tell the agent of the inputs of `setup` that other people's commits change during the block, a refresh."""
        old = self.records.read().published
        try:
            yield
        finally:
            record = self.records.read()
            with suppress(WorkspaceError):  # the block reports a damaged repository
                await self._report_changed_inputs(old, record.published)
                if merge_base and self.repo.setup:
                    ancestor = await self.cache.git.find_merge_base(record.published, record.base_commit)
                    await self._report_changed_inputs(ancestor, record.base_commit)

    async def _report_changed_inputs(self, old: str, new: str) -> None:
        if not (self.repo.setup and old and new):
            return
        changed_paths = await list_changed_paths(self.cache, old, new)
        if changed_paths and self.records.read().is_built:
            self.external.report_problem(
                f"What set-up built or installed from this repository may be for another version of "
                f"{format_names(list(changed_paths))}. If the work uses it, build or install it again."
            )
        if paths := select_changed_inputs(self.repo, changed_paths):
            self.external.report_problem(
                f"The dependencies here were installed for another version of {format_names(paths)}. "
                "If the work needs the difference, install them again."
            )


def _list_missing(submodules: list[Submodule]) -> list[str]:
    """Return the paths of the submodules that could not be fetched."""
    inner = [f"{module.path}/{path}" for module in submodules for path in _list_missing(module.submodules)]
    return [*(module.path for module in submodules if module.error), *inner]


def _has_status_file(paths: Mapping[str, bool]) -> bool:
    return any(path.endswith(_STATUS_FILES) for path in paths)
