"""Determines how the remote has changed since a workspace's last sync. It reads only the cache."""

from msgspec.structs import replace

from runtime.execution.git import history
from runtime.execution.git.cache import RemoteTips
from runtime.execution.git.command import Git
from runtime.execution.workspace.directory import WorkspaceRecord


def apply_push(record: WorkspaceRecord, head: str) -> WorkspaceRecord:
    """Return `record` after a successful push of `head`."""
    return replace(
        record,
        published=head,
        branch_commit=head,
        is_branch_merged=False,
        pushed="",
        provisional=None,
        contested=frozenset(),
    )


async def apply_tips(git: Git, record: WorkspaceRecord, tips: RemoteTips, *, is_pull: bool = False) -> WorkspaceRecord:
    """Return `record` with `tips` as its remote, and with what is no longer there marked as merged or removed.

    With `is_pull`, the workspace stays at the branch even if the base has its changes.
    """
    if record.pushed not in ("", record.published) and await _was_push_applied(git, record, tips):
        record = apply_push(record, record.pushed)
    record = replace(record, base=tips.base, pushed="")
    base, tip = tips.base_commit, tips.branch_commit
    if (base, tip) == (record.base_commit, record.branch_commit):
        return record
    if record.base_commit not in ("", base) and base and not await git.find_merge_base(record.base_commit, base):
        return replace(record, is_unusable=True)
    before = record
    is_merged = bool(tip) and not is_pull and await history.is_merged(git, tip, base)
    record = replace(record, base_commit=base, branch_commit=tip, is_branch_merged=is_merged)
    for commit in dict.fromkeys((before.base_commit, before.branch_commit, before.published)):
        if commit not in ("", base, record.live_commit):
            record = await _classify_former_tip(git, record, commit)
    if not record.live_commit and not await git.contains_commit(before.base_commit, before.published):
        # New work starts from the base.
        record = replace(record, obsolete=_append_commit(record.obsolete, before.published))
    return record


async def _classify_former_tip(git: Git, record: WorkspaceRecord, commit: str) -> WorkspaceRecord:
    if not await git.list_commits([commit], [record.base_commit, record.live_commit], "-1"):
        return record
    record = replace(record, obsolete=_append_commit(record.obsolete, commit))
    tips = [record.base_commit, record.branch_commit]
    commits = await git.list_commits([commit], tips)
    if not commits or await history.is_merged(git, commit, record.base_commit):
        return replace(record, merged=_append_commit(record.merged, commit))
    blobs = await history.list_new_blobs(git, [commit], tips) - await history.list_new_blobs(git, tips, [commit])
    return replace(record, removed=record.removed.union(commits, blobs))


async def _was_push_applied(git: Git, record: WorkspaceRecord, tips: RemoteTips) -> bool:
    """Return True if the push with an unknown result reached the remote, where a person may have changed it since."""
    old, new = [record.base_commit, record.branch_commit], [tips.base_commit, tips.branch_commit]
    if old == new or not await git.resolve_revision(f"{record.pushed}^{{commit}}"):  # it had not passed the gate
        return False
    if not await git.list_commits([record.pushed], new, "-1"):
        return tips.branch_commit == record.pushed or bool(await git.list_commits([record.pushed], old, "-1"))
    if tips.branch_commit == record.branch_commit:
        return await history.is_merged(git, record.pushed, tips.base_commit)
    sent = await history.list_new_blobs(git, [record.pushed], old)
    sent -= await history.list_new_blobs(git, [record.branch_commit], [record.base_commit])
    return bool(sent & await history.list_new_blobs(git, new, old))


def _append_commit(commits: tuple[str, ...], commit: str) -> tuple[str, ...]:
    return commits if commit in ("", *commits) else (*commits, commit)
