"""A workspace on a repository. It refreshes and removes the clone, and delegates the port's other methods."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import structlog

from runtime.domain.errors import PublishRefused, RemoteUnavailable, WorkspaceError
from runtime.domain.model.diffs import PullDiff
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.executor import ProcessContext
from runtime.domain.ports.workspace import CommitResult, RefreshResult, WorkspaceCommits, WorkspaceSpec
from runtime.domain.text.formatting import mask_secrets
from runtime.execution.git import diffs
from runtime.execution.git.cache import RepositoryCache
from runtime.execution.git.command import Git, Signatories
from runtime.execution.git.remote import Remote
from runtime.execution.git.templates import read_pull_template
from runtime.execution.names import format_names
from runtime.execution.publish.gate import PublishGate
from runtime.execution.workspace.branch import ItemBranch, MergeConflict
from runtime.execution.workspace.checkout import Checkout, is_clone
from runtime.execution.workspace.committing import Committer
from runtime.execution.workspace.creation import CloneCreator
from runtime.execution.workspace.directory import RecordFile, WorkspaceDirectory, WorkspaceRecord
from runtime.execution.workspace.external import ExternalContent
from runtime.execution.workspace.inspection import WorkInspector
from runtime.execution.workspace.packs import PackSource
from runtime.execution.workspace.plain import PlainWorkspace
from runtime.execution.workspace.pushing import Pusher
from runtime.execution.workspace.scripts import ScriptRunner
from runtime.execution.workspace.setup_cache.cache import SetupCache
from runtime.execution.workspace.syncing import REPLACEMENT_NOTICE, Synchronizer
from runtime.execution.workspace.unpublished import list_unpublished_work

_CORRUPTION = re.compile(
    r"not a git repository|bad object|not a valid (commit|object)|is corrupt|index file|bad config line|is empty",
    re.IGNORECASE,
)

log = structlog.get_logger()


class GitWorkspace(PlainWorkspace):
    def __init__(
        self,
        directory: WorkspaceDirectory,
        spec: WorkspaceSpec,
        repo: RepoSettings,
        cache: RepositoryCache,
        remote: Remote,
        setup_cache: SetupCache,
    ) -> None:
        super().__init__(directory, spec)
        signatories = Signatories.from_text(repo.commit.name or spec.author, repo.commit.email)
        variables = {**signatories.build_variables(), **self._context.variables}
        self._context = replace(self._context, variables=variables, readable=cache.shared_directories)
        self._spec, self._repo, self._cache = spec, repo, cache
        self._records = RecordFile(directory, WorkspaceRecord(spec.name, cache.path.name, spec.branch))
        self._git = Git.for_agent(spec.launcher, replace(self._context, network=None))
        self._checkout = Checkout(self._git, directory.work, spec.branch)
        self._branch = ItemBranch(self._checkout, self._records)
        self._scripts = ScriptRunner(spec.launcher, self._context, self._checkout, self._records)
        self._external = ExternalContent(cache, remote, self._checkout, self._records, self._add_notice)
        gate = PublishGate(
            cache=cache, remote=remote, repo=repo, branch=spec.branch, policy=spec.policy, item_home=directory.home
        )
        self._synchronizer = Synchronizer(
            spec, repo, cache, remote, self._records, self._checkout, self._scripts, self._external
        )
        inspector = WorkInspector(gate, self._checkout, self._records, PackSource(self._checkout, cache))
        self._committer = Committer(
            spec=spec,
            repo=repo,
            signatories=signatories,
            records=self._records,
            checkout=self._checkout,
            branch=self._branch,
            scripts=self._scripts,
            external=self._external,
            synchronizer=self._synchronizer,
            inspector=inspector,
        )
        self._pusher = Pusher(self._records, self._synchronizer, self._committer, inspector)
        self._creator = CloneCreator(
            directory, spec, repo, cache, setup_cache, self._records, self._checkout, self._scripts, self._external
        )
        self._notices: list[str] = []
        self._is_new = False

    @property
    def process_context(self) -> ProcessContext:
        self._committer.forget_working_tree()  # the caller may write to it
        return self._scripts.create_context("agent")

    @property
    def base(self) -> str:
        return self._repo.base or self._records.read().base

    async def create(self, *, replaces_another: bool) -> None:
        if replaces_another:
            self._notices.append("This is a new clone. The previous directory could not be used, and was set aside.")
        await self._creator.create_clone(await self._synchronizer.sync_cache())
        self._is_new = True

    def _add_notice(self, text: str) -> None:
        if (text := mask_secrets(format_names([text]), self._spec.policy.secrets)) not in self._notices:
            log.warning(text, workspace=self._spec.name)
            self._notices.append(text)

    async def run_hook(self, name: Literal["before_run", "after_run", "before_remove"]) -> None:
        description, script, timeout = f"the {name} hook", getattr(self._repo.hooks, name), self._repo.hooks.timeout
        self._committer.forget_working_tree()
        if name == "before_run":
            await self._scripts.run_setup(description, script, timeout)
            return
        try:
            await self._scripts.run_script(description, script, timeout)
        except WorkspaceError as error:
            log.warning("A hook failed.", workspace=self._spec.name, error=str(error))

    async def add_files(self, files: Mapping[str, str]) -> None:
        self._committer.forget_working_tree()
        await super().add_files(files)

    async def read_commits(self) -> WorkspaceCommits | None:
        try:
            head = await self._git.resolve_revision("HEAD")
        except WorkspaceError:
            return None
        return WorkspaceCommits(head, self.base, self._records.read().base_commit)

    async def read_diff(self) -> PullDiff | None:
        record = self._records.read()
        return await diffs.read_diff(self._cache.git, record.branch_commit, record.base_commit)

    async def refresh(self, merge_base: bool = False) -> RefreshResult:
        conflicts: tuple[str, ...] = ()
        self._committer.forget_working_tree()
        self._creator.report_changed_path()
        try:
            if merge_base or not self._is_new:
                async with self._synchronizer.open_checkout(), self._creator.report_incoming_inputs(merge_base):
                    await self._refresh_clone(merge_base)
        except MergeConflict as conflict:
            conflicts = tuple(format_names([path]) for path in conflict.paths)
            self._notices.append(str(conflict))
        except PublishRefused as refusal:
            self._notices.append(f"The remote's new commits are not in this clone yet. {refusal}")
        except WorkspaceError as error:
            if not _CORRUPTION.search(str(error)):
                raise
            self._records.update(is_unusable=True)
            raise WorkspaceError(f"the clone is damaged ({error}). {REPLACEMENT_NOTICE}") from error
        notices, self._notices, self._is_new = tuple(self._notices), [], False
        base = self._records.read().base_commit
        return RefreshResult(conflicts, notices, await read_pull_template(self._cache.git, base) if base else None)

    async def _refresh_clone(self, merge_base: bool) -> None:
        tips, status = await self._synchronizer.sync_checkout()
        await self._checkout.write_config(self._cache.path)
        if self._records.read().provisional:
            await self._branch.undo_provisional_commit()
            status = await self._checkout.read_status(self._records.read())
        record = self._records.read()
        await self._branch.check_conflicts(status, has_agent_run=False)
        if merge_base or record.published in record.obsolete or record.live_commit not in ("", record.published):
            snapshot = (await self._branch.collect_work(status, is_finished=False)).snapshot
            if self._records.read().published != record.published and record.published in record.obsolete:
                self._notices.append(
                    "Commits that your work was built on were merged, or removed by a person. The branch now follows "
                    "the remote; do not bring back what is gone."
                )
            if merge_base and not await self._git.contains_commit(snapshot.commit, tips.base_commit):
                await self._branch.merge_commit(snapshot, tips.base_commit, tips.base)
            await self._checkout.unstage_new_files()
        await self._external.update_submodules()

    async def check(self) -> None:
        await self._committer.check_work()

    async def commit(self, message: str, is_finished: bool = True, closes_item: bool = True) -> CommitResult:
        return await self._committer.commit_work(message, is_finished, closes_item)

    async def verify(self) -> None:
        await self._committer.verify_work()

    async def push(self, allowed: Callable[[], bool]) -> bool:
        return await self._pusher.push_work(allowed)

    async def list_unpublished(self) -> list[str]:
        if not is_clone(self._directory.work):
            return await super().list_unpublished()
        record = self._records.read()
        checkout = Checkout(self._git.with_options("--no-optional-locks"), self._directory.work, self._spec.branch)
        async with self._git.share_sandbox():
            found = await list_unpublished_work(checkout, record, await checkout.read_status(record))
        return [format_names([description]) for description in found]

    async def remove(self, force: bool = False) -> bool:
        if self._directory.work.exists(follow_symlinks=False):  # an overlay whose mount has ended must be checked too
            try:
                if not force:
                    await self._synchronizer.sync_cache()
                    if await self.list_unpublished():
                        return False
            except (WorkspaceError, RemoteUnavailable) as error:
                log.warning("Kept a workspace whose check failed.", workspace=self._spec.name, error=str(error))
                return False
            await self.run_hook("before_remove")
        await self._cache.delete_branch_ref(self._spec.branch)
        await super().remove(force=True)
        await self._creator.setup_cache.evict_results()
        return True
