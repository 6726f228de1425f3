"""Collects the agent's work on the item's branch, on top of the remote branch, which takes precedence."""

from collections.abc import Sequence
from dataclasses import dataclass

import anyio

from runtime.domain.errors import PublishRefused
from runtime.execution.git.history import list_foreign_commits
from runtime.execution.names import format_names
from runtime.execution.publish.findings import describe_dropped_commits
from runtime.execution.workspace import rewriting
from runtime.execution.workspace.attribution import Attribution
from runtime.execution.workspace.checkout import Checkout
from runtime.execution.workspace.directory import RecordFile
from runtime.execution.workspace.rewriting import CheckoutUpdate, Snapshot
from runtime.execution.workspace.status import WorkTreeStatus

_CONFLICT_REMEDY = (
    "Edit each file to resolve it; a `<<<<<<<` marker starts your side. Aborting or resetting would discard your "
    "uncommitted changes to them."
)


class MergeConflict(PublishRefused):
    """The working tree has conflicts for the agent to resolve."""

    def __init__(self, cause: str, paths: Sequence[str]) -> None:
        super().__init__(f"{cause} {format_names(paths)}. {_CONFLICT_REMEDY}")
        self.paths = paths


@dataclass
class CollectedWork:
    snapshot: Snapshot
    status: WorkTreeStatus
    is_rewrite: bool = False
    """Pushing it replaces commits of the remote's branch."""
    is_rewrite_undone: bool = False


class ItemBranch:
    def __init__(self, checkout: Checkout, records: RecordFile) -> None:
        self._checkout, self._git, self._records = checkout, checkout.git, records

    async def check_conflicts(self, status: WorkTreeStatus, *, has_agent_run: bool) -> None:
        """Raise `MergeConflict` if any conflict is left.

        If `has_agent_run`, one without markers, as in a binary file, counts as resolved.
        """
        record = self._records.read()
        unmerged = [change.path for change in status.changes if change.state == "UU"]
        marked = await self._checkout.list_marked_files([*record.conflicts, *unmerged], record.base_commit)
        conflicts = list(dict.fromkeys(marked if has_agent_run else marked + unmerged))
        self._records.update(conflicts=tuple(conflicts))
        if conflicts:
            raise MergeConflict("Conflicts are left in", conflicts)

    async def collect_work(self, status: WorkTreeStatus, *, is_finished: bool) -> CollectedWork:
        """Stage the agent's changes and bring its commits onto the item's branch. Raise `PublishRefused`."""
        checkout, record = self._checkout, self._records.read()
        if checkout.has_git_path("rebase-merge", "rebase-apply"):
            command = "am" if checkout.has_git_path("rebase-apply/applying") else "rebase"
            raise PublishRefused(f"`git {command}` is unfinished. Run it with `--continue`, or with `--abort`.")
        await self.check_conflicts(status, has_agent_run=is_finished)
        await checkout.stage_changes(status)
        if any(change.is_gitlink and change.is_new for change in status.excluded):
            status = await checkout.read_status(record)  # the gitlink hid the files under it
            await checkout.stage_changes(status)
        tree = await self._git("write-tree")
        snapshot = await rewriting.take_snapshot(self._git, status.head, tree, await checkout.get_merge_head())
        if status.branch != checkout.branch:
            snapshot = await self._return_to_branch(snapshot)
        return await self._reconcile_with_remote(CollectedWork(snapshot, status))

    async def _return_to_branch(self, snapshot: Snapshot) -> Snapshot:
        """Switch back from another branch or a detached HEAD, keeping the commits of both."""
        previous = await self._git.resolve_revision(self._checkout.ref)
        if await self._git.contains_commit(snapshot.commit, previous):
            await self._checkout.move_branch(snapshot.head, snapshot.merge_head)
            return snapshot
        return await self.merge_commit(snapshot, previous, self._checkout.branch)

    async def merge_commit(self, snapshot: Snapshot, other: str, name: str) -> Snapshot:
        update = await rewriting.merge_commit(self._git, snapshot, other, name)
        return await self._apply_update(snapshot, update, f"Merging {name} left conflicts in")

    async def _reconcile_with_remote(self, collected: CollectedWork) -> CollectedWork:
        git, record, snapshot = self._git, self._records.read(), collected.snapshot
        published, live, base = record.published, record.live_commit, record.base_commit
        is_rewritten = snapshot.head != published and not (
            await git.contains_commit(snapshot.commit, published) or await git.contains_commit(base, published)
        )
        has_obsolete_commits = bool(record.obsolete) and (
            await git.list_commits([snapshot.commit], [base, live])
            != await git.list_commits([snapshot.commit], [base, live, *record.obsolete])
        )
        if has_obsolete_commits or (published != live and (is_rewritten or published in record.obsolete)):
            collected.snapshot = await self._replay_work(snapshot, published if is_rewritten else None)
            collected.is_rewrite_undone = is_rewritten and bool(live)
        elif is_rewritten:
            collected.is_rewrite = True
        elif live and live != published:
            if not await git.contains_commit(snapshot.commit, live):
                update = await rewriting.merge_commit(git, snapshot, live, f"origin/{record.branch}")
                deleted = [path for path in update.files.conflicts if not await git.resolve_revision(f"{live}:{path}")]
                self._records.update(contested=record.contested.union(deleted))
                cause = f"Someone pushed to {record.branch}, and merging that left conflicts in"
                collected.snapshot = await self._apply_update(snapshot, update, cause)
            if not collected.snapshot.merge_head:
                self._records.update(published=live)
        elif base and not (published or live or await git.find_merge_base(snapshot.commit, base)):
            collected.snapshot = await self.merge_commit(snapshot, base, record.base)  # the remote was empty
        return collected

    async def _replay_work(self, snapshot: Snapshot, rewritten: str | None) -> Snapshot:
        git, record = self._git, self._records.read()
        target, name = (record.live_commit, record.branch) if record.live_commit else (record.base_commit, record.base)
        if not target:
            raise PublishRefused(f"The remote no longer has the branch {name}. Ask a person to restore it.")
        known = [record.base_commit, record.live_commit, *record.obsolete]
        if (
            rewritten
            and not await git.contains_commit(snapshot.commit, target)
            and (dropped := await list_foreign_commits(git, rewritten, [snapshot.commit]))
        ):
            raise PublishRefused(*describe_dropped_commits(dropped, name))
        update = await rewriting.replay_work(git, snapshot, target, known, record.base_commit, rewritten)
        if record.removed:
            self._records.update(contested=record.contested.union(update.files.conflicts))
        cause = (
            f"Commits that your work was built on were merged, or removed by a person. Your work is now on top of "
            f"origin/{name}; do not bring back what is gone. That left conflicts in"
        )
        return await self._apply_update(snapshot, update, cause, published=target)

    async def _apply_update(
        self, snapshot: Snapshot, update: CheckoutUpdate, cause: str, **record_changes: str
    ) -> Snapshot:
        conflicts = list(dict.fromkeys([*update.files.conflicts, *(update.staged.conflicts if update.staged else ())]))
        with anyio.CancelScope(shield=True):
            self._records.update(conflicts=tuple(conflicts))
            await self._checkout.apply_update(snapshot, update)
            self._records.update(**record_changes)
        if conflicts:
            raise MergeConflict(cause, conflicts)
        return await rewriting.take_snapshot(self._git, update.head, update.files.tree, update.merge_head)

    async def neutralize_closing_keywords(self, snapshot: Snapshot, references: Sequence[str]) -> Snapshot:
        record = self._records.read()
        known = [record.base_commit, record.branch_commit]
        if snapshot.head in ("", record.published, *known):
            return snapshot
        if (
            head := await rewriting.neutralize_closing_keywords(self._git, snapshot.head, known, references)
        ) == snapshot.head:
            return snapshot
        await self._checkout.move_branch(head, snapshot.merge_head)
        return await rewriting.take_snapshot(self._git, head, snapshot.tree, snapshot.merge_head)

    async def attribute_commits(self, head: str, attribution: Attribution) -> str:
        """Replace the unpublished commits up to `head`, which is checked out, and return the new head."""
        record = self._records.read()
        known = [record.base_commit, record.branch_commit, record.published, *record.obsolete]
        copies = await attribution.rewrite_commits(self._git, head, known, record.signed)
        provisional = record.provisional and tuple(copies.get(commit, commit) for commit in record.provisional)
        signed = frozenset(copies.values() if attribution.sign_commit else ())
        with anyio.CancelScope(shield=True):
            if copies.get(head, head) != head:
                await self._checkout.move_branch(copies[head], "")
            self._records.update(provisional=provisional, signed=signed)
        return copies.get(head, head)

    async def undo_provisional_commit(self) -> None:
        """Turn the fleet's unpushed commit back into uncommitted changes."""
        if provisional := self._records.read().provisional:
            commit, parent, merge_head = provisional
            with anyio.CancelScope(shield=True):
                if (
                    await self._git.resolve_revision("HEAD")
                    == commit
                    == await self._git.resolve_revision(self._checkout.ref)
                ):
                    await self._checkout.move_branch(parent, merge_head)
                    await self._checkout.unstage_new_files()
                self._records.update(provisional=None, saved_for="")
