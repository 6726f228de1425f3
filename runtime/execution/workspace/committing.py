"""The steps from the agent's `finish` call to a commit that can be pushed: the check, the commit and `verify`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from runtime.domain.errors import PublishRefused, WorkspaceError
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import CommitResult, WorkspaceSpec
from runtime.domain.text.closing_keywords import disarm_closing_keywords
from runtime.execution.git import history
from runtime.execution.git.command import Signatories
from runtime.execution.names import format_names
from runtime.execution.workspace import plain_commit
from runtime.execution.workspace.artifacts import ArtifactKind
from runtime.execution.workspace.attribution import Attribution, add_sign_off
from runtime.execution.workspace.branch import CollectedWork, ItemBranch, MergeConflict
from runtime.execution.workspace.checkout import Checkout, is_clone
from runtime.execution.workspace.directory import RecordFile
from runtime.execution.workspace.external import ExternalContent
from runtime.execution.workspace.inspection import WorkInspector
from runtime.execution.workspace.rewriting import Snapshot
from runtime.execution.workspace.scripts import ScriptRunner
from runtime.execution.workspace.status import StatusListing, WorkTreeStatus
from runtime.execution.workspace.syncing import Synchronizer


@dataclass(kw_only=True)
class Committer:
    """Implements `check`, `commit` and `verify` of the `Workspace` port."""

    spec: WorkspaceSpec
    repo: RepoSettings
    signatories: Signatories
    records: RecordFile
    checkout: Checkout
    branch: ItemBranch
    scripts: ScriptRunner
    external: ExternalContent
    synchronizer: Synchronizer
    inspector: WorkInspector
    _follows_check: bool = False
    _status_after_commit: WorkTreeStatus | None = None
    _listing_after_verify: StatusListing | None = None
    """Each of these two saves the next step a pass over the working tree."""

    def forget_working_tree(self) -> None:
        """Make the next step read the working tree. Call this before anything else may write to it."""
        self._status_after_commit = self._listing_after_verify = None

    async def check_work(self) -> None:
        self._follows_check = False
        self.forget_working_tree()
        self.inspector.forget_results()
        async with self.synchronizer.open_checkout():
            tips, status = await self.synchronizer.sync_checkout()
            async with self._undo_on_refusal():
                collected, problems = await self._collect_work(status, is_finished=True), []
                if collected.is_rewrite_undone:
                    problems.append(
                        f"Someone pushed to {self.spec.branch} meanwhile, so its history was not rewritten. Your "
                        "changes are on top of it. Check `git log`, and say so in your summary."
                    )
                problems += self._report_artifacts(collected.status)
                reported, commit = self.records.read().reported, collected.snapshot.commit
                approval = await self.inspector.inspect_commit(commit, tips, collected.status, problems)
                if approval and self.records.read().removed and not reported.issuperset(approval.changes):
                    self.records.update(reported=reported.union(approval.changes))
                    remedy = "Take that out of the work, or leave it as it is to have the item held for that approval."
                    raise PublishRefused(f"{approval.description.partition('\n')[0]} {remedy}")
        self._follows_check = True

    def _report_artifacts(self, status: WorkTreeStatus) -> list[str]:
        """Report each artifact once, and once more if the agent then stages it, which does not commit it."""
        reported, staged = self.records.read().reported, [c.path for c in status.excluded if c.is_staged]
        keys = {
            path: f"{path}\0staged" if path in reported and any(name.startswith(path) for name in staged) else path
            for path in _list_artifacts(status)
        }
        if not (paths := [path for path, key in keys.items() if key not in reported]):
            return []
        self.records.update(reported=reported.union(keys.values()))
        return [
            f"These look like dependencies, build output or a hook's output, and will not be committed: "
            f"{format_names(paths)}. If they belong to the work, run `git commit` yourself; staging is not enough."
        ]

    async def commit_work(self, message: str, is_finished: bool, closes_item: bool = True) -> CommitResult:
        message = self._disarm_keywords(message.replace("\0", "").strip(), closes_item) or "Save work"
        follows_check, self._follows_check = self._follows_check, False
        listing = self._listing_after_verify
        self.forget_working_tree()
        async with self.synchronizer.open_checkout():
            # The working tree is read again even after a check, since the agent may have written to it since.
            tips, status = await self.synchronizer.sync_checkout(listing, follows_check=follows_check)
            async with self._undo_on_refusal():
                record = self.records.read()
                if record.provisional and (status.changes or record.saved_for != record.get_remote_version()):
                    await self.branch.undo_provisional_commit()
                    status = await self._read_status()
                collected = await self._collect_work(status, is_finished=is_finished)
                if collected.is_rewrite and not is_finished:
                    raise PublishRefused(
                        "The agent has rewritten pushed commits, which is published only when it finishes."
                    )
                head = await self._commit_and_attribute(collected.snapshot, message, is_finished, closes_item)
                approval = await self.inspector.inspect_commit(
                    head, tips, collected.status if is_finished else None, []
                )
            if self.spec.pull:
                is_changed = head != tips.branch_commit
            else:
                is_changed = head not in ("", tips.base_commit) and await history.has_changes(
                    self.checkout.git, head, tips.base_commit
                )
            if is_changed and not approval:
                await self.inspector.source.prepare_pack(head, tips.list_commits())
        record = self.records.update(
            saved=head,
            saved_for=self.records.read().get_remote_version(),
            is_changed=is_changed,
            message=format_names([message]),
            is_finished=is_finished,
        )
        self._status_after_commit = replace(collected.status, changes=[])
        artifacts = tuple(format_names([path]) for path in _list_artifacts(status))
        reverts_branch = not is_changed and record.live_commit not in ("", head)
        return CommitResult(head, is_changed, approval, artifacts, reverts_branch)

    async def verify_work(self) -> None:
        status = self._status_after_commit
        self.forget_working_tree()
        async with self._undo_on_refusal():
            self._listing_after_verify = await self.scripts.run_setup(
                "verify", self.repo.verify, self.repo.verify_timeout, is_verify=True, status=status
            )

    @asynccontextmanager
    async def _undo_on_refusal(self) -> AsyncIterator[None]:
        """Undo the fleet's commit and its staging if the block raises `WorkspaceError`."""
        try:
            yield
        except MergeConflict:
            raise
        except WorkspaceError:
            with suppress(WorkspaceError):
                await self.branch.undo_provisional_commit()
                if is_clone(self.checkout.work):
                    await self.checkout.unstage_new_files()
            raise

    async def _read_status(self) -> WorkTreeStatus:
        return await self.checkout.read_status(self.records.read())

    async def _collect_work(self, status: WorkTreeStatus, *, is_finished: bool) -> CollectedWork:
        published, references = self.records.read().published, self.spec.policy.references
        collected = await self.branch.collect_work(status, is_finished=is_finished)
        collected.snapshot = await self.branch.neutralize_closing_keywords(collected.snapshot, references)
        if self.records.read().published != published:
            await self.external.update_submodules()
        return collected

    def _disarm_keywords(self, message: str, closes_item: bool) -> str:
        return disarm_closing_keywords(message, self.spec.policy.references, closes_item=closes_item)

    async def _commit_and_attribute(
        self, snapshot: Snapshot, message: str, is_finished: bool, closes_item: bool
    ) -> str:
        """Commit the index, sign the unpublished commits as the settings require, and return HEAD."""
        sign_off, sign_commit = self.repo.commit.sign_off, self.spec.sign_commit
        # The repository's `commit-msg` hook may require the trailer.
        full_message = add_sign_off(message, self.signatories.author) if sign_off else message
        head = await self._commit_staged(snapshot, full_message, is_finished)
        if not (head and (sign_off or sign_commit or not closes_item)):
            return head
        disarm = partial(self._disarm_keywords, closes_item=closes_item)
        attribution = Attribution(
            signatories=self.signatories, sign_off=sign_off, sign_commit=sign_commit, edit_message=disarm
        )
        return await self.branch.attribute_commits(head, attribution)

    async def _commit_staged(self, snapshot: Snapshot, message: str, is_finished: bool) -> str:
        """Commit with the repository's hooks, and return HEAD."""
        git = self.checkout.git
        if snapshot.commit == snapshot.head:
            return snapshot.head
        if not await plain_commit.needs_git_commit(self.checkout):
            head = self._record_provisional(
                await plain_commit.create_commit(self.checkout, snapshot, message), snapshot
            )
            await git("update-ref", "-m", f"commit: {message.partition('\n')[0]}", "HEAD", head, snapshot.head)
            return head
        await self.scripts.commit_index(message, snapshot.tree, self.repo.hooks.timeout, is_finished=is_finished)
        status = await self._read_status()
        self._record_provisional(status.head, snapshot)
        if not status.changes:
            return status.head
        # A hook has changed files without staging them, or git has applied the autostash of a merge.
        await self.branch.check_conflicts(status, has_agent_run=False)
        await self.checkout.stage_changes(status)
        await git("commit", "--quiet", "--amend", "--no-edit", "--allow-empty")
        return self._record_provisional(await git.resolve_revision("HEAD"), snapshot)

    def _record_provisional(self, commit: str, snapshot: Snapshot) -> str:
        self.records.update(provisional=(commit, snapshot.head, snapshot.merge_head))
        return commit


def _list_artifacts(status: WorkTreeStatus) -> list[str]:
    return [path for path, kind in status.artifacts.items() if kind is not ArtifactKind.CACHE]
