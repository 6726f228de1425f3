"""The publish gate: inspects every commit that the remote lacks, and pushes only after that."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio.to_thread
from msgspec.structs import replace

from runtime.domain.errors import PublishRefused, WorkspaceError
from runtime.domain.model.patches import Patch
from runtime.domain.model.settings import RepoSettings
from runtime.domain.ports.workspace import Approval, PublishPolicy
from runtime.domain.text.formatting import format_code_block, mask_secrets, reveal_invisible_characters, truncate_text
from runtime.domain.text.patch_parsing import MAX_PROTECTED_BYTES, MAX_PROTECTED_FILES, parse_file_patch
from runtime.execution.disk import convert_disk_errors
from runtime.execution.git import history, lfs
from runtime.execution.git.cache import RemoteTips, RepositoryCache
from runtime.execution.git.command import GITLINK_MODE, Git, join_lines
from runtime.execution.git.history import FileChange
from runtime.execution.git.remote import Proposal, Remote
from runtime.execution.git.submodules import fetch_submodules, parse_submodule_paths
from runtime.execution.names import format_names
from runtime.execution.publish import findings
from runtime.execution.publish.credentials import read_login_credentials
from runtime.execution.publish.outgoing import ObjectSource, OutgoingObjects, Quarantine, open_quarantine

_MAX_DIFF_LENGTH = 6000


@dataclass(frozen=True, kw_only=True)
class PublishGate:
    cache: RepositoryCache
    remote: Remote
    repo: RepoSettings
    branch: str
    policy: PublishPolicy
    item_home: Path | None = None

    async def inspect(self, source: ObjectSource, proposal: Proposal, tips: RemoteTips) -> Approval | None:
        """Raise `PublishRefused`, or return the changes that still need a person's approval."""
        with convert_disk_errors("inspecting the commits"), open_quarantine(self.cache) as quarantine:
            return (await self._inspect_proposal(quarantine, source, proposal, tips))[1]

    async def push(
        self, source: ObjectSource, proposal: Proposal, tips: RemoteTips, allowed: Callable[[], bool]
    ) -> bool:
        """Raise `PublishRefused`, `BranchMoved` or the remote's error. Return False if `allowed()` is false."""
        with convert_disk_errors("inspecting the commits"), open_quarantine(self.cache) as quarantine:
            outgoing, approval = await self._inspect_proposal(quarantine, source, proposal, tips)
            if approval:
                raise PublishRefused(f"nothing was pushed, because {approval.description}")
            quarantine.move_to_cache()
        lfs_url = await lfs.read_url(self.cache.git, tips.base_commit) if outgoing.lfs_oids else ""
        is_pushed = await self.remote.push(self.branch, proposal, sorted(outgoing.lfs_oids), lfs_url, allowed)
        if is_pushed:
            await self.cache.record_push(self.branch, proposal.head)
        return is_pushed

    async def _inspect_proposal(
        self, quarantine: Quarantine, source: ObjectSource, proposal: Proposal, tips: RemoteTips
    ) -> tuple[OutgoingObjects, Approval | None]:
        if self.branch in (tips.base, tips.default):
            raise WorkspaceError(f"{self.branch} is the base or default branch, which is never pushed to.")
        git, secrets = quarantine.git, await self._list_secrets()
        outgoing = await quarantine.read_outgoing(source, proposal.head, tips, secrets)
        if self.policy.is_append_only:
            await _check_appends(git, proposal.head, tips, self.branch)
        boundaries = outgoing.list_boundaries()
        if tips.base_commit not in ("", *boundaries) and not await git.find_merge_base(proposal.head, tips.base_commit):
            remedy = f"Run `git merge --allow-unrelated-histories origin/{tips.base}`."
            raise PublishRefused(f"The work shares no history with {tips.base}. {remedy}")
        groups = [
            findings.list_protected_changes(outgoing, self.repo.protected_paths),
            findings.list_restoring_changes(outgoing, proposal),
            [change for change in outgoing.changes if change.mode == GITLINK_MODE],
        ]
        if any(groups):
            commits = [tips.base_commit, tips.branch_commit]
            commits.append(await git.find_merge_base(*commits))
            entries = [await history.list_entries(git, commit) for commit in commits]
            groups = [[change for change in group if findings.is_new(change, *entries)] for group in groups]
        protected, restoring, gitlinks = groups
        dangling, unverified = await self._check_gitlinks(git, proposal.head, gitlinks, tips)
        dropped = [] if tips.branch_commit in boundaries else await _list_dropped_commits(git, proposal.head, tips)
        refusals = [
            *findings.find_secrets(outgoing, await _list_public_secrets(git, outgoing, tips.base_commit)),
            *findings.find_oversized_files(outgoing),
            *findings.find_lfs_errors(outgoing),
            *findings.find_removed_commits(outgoing, proposal),
            *findings.find_closing_keywords(outgoing, self.policy.references),
            *findings.describe_gitlinks(dangling),
            *findings.describe_dropped_commits(dropped, self.branch),
        ]
        if refusals:
            raise PublishRefused(mask_secrets("\n".join(refusals), secrets))
        reasons = {
            "changes protected paths": protected,
            "adds a submodule": unverified,
            "restores or changes what a person removed from the remote": restoring,
        }
        pending = {
            reason: [change for change in changes if findings.get_approval_key(change) not in self.policy.approved]
            for reason, changes in reasons.items()
        }
        return outgoing, await _build_approval(git, pending, {change.path for change in restoring}, secrets)

    async def _list_secrets(self) -> set[str]:
        read = partial(read_login_credentials, self.policy.login_files, self.item_home, self.policy.login_directories)
        return {*self.policy.secrets, *(await anyio.to_thread.run_sync(read) if self.policy.login_files else ())}

    async def _check_gitlinks(
        self, git: Git, head: str, gitlinks: Sequence[FileChange], tips: RemoteTips
    ) -> tuple[list[str], list[FileChange]]:
        """Return the paths whose commit no remote has, and the new submodules, whose address is not contacted."""
        if not gitlinks:
            return [], []
        known = {module.path: module for module in await fetch_submodules(self.cache, self.remote, tips.base_commit)}
        config = await history.read_config(git, head, ".gitmodules")
        declared = parse_submodule_paths(config).values()
        dangling, unverified = [], []
        for change in gitlinks:
            if module := known.get(change.path):
                if not await module.cache.fetch_commit(module.remote, change.oid):
                    dangling.append(change.path)
            elif change.path in declared:
                unverified.append(change)
            else:
                dangling.append(change.path)
        return dangling, unverified


async def _check_appends(git: Git, head: str, tips: RemoteTips, branch: str) -> None:
    if not tips.branch_commit:
        raise PublishRefused("The pull request's branch was deleted from the remote, and is not created again.")
    if not await git.contains_commit(head, tips.branch_commit):
        remedy = f"Run `git reset --soft origin/{branch}`, which keeps your files, and commit on top."
        raise PublishRefused(f"The branch is a person's, so its commits are never rewritten or dropped. {remedy}")


async def _list_dropped_commits(git: Git, head: str, tips: RemoteTips) -> list[str]:
    """Return the commits of the remote branch that `head` drops, that a person made, and that were not merged."""
    tip, base = tips.branch_commit, tips.base_commit
    dropped = await history.list_foreign_commits(git, tip, [head, base]) if tip else []
    return [] if dropped and await history.is_merged(git, tip, base) else dropped


async def _list_public_secrets(git: Git, outgoing: OutgoingObjects, base: str) -> set[str]:
    public = set()
    for secret in {secret for found in outgoing.secrets.values() for secret in found} if base else ():
        search = ("grep", "--quiet", "--text", "--fixed-strings", "-f", "-", base)  # on stdin, so not in `ps`
        if "\n" not in secret and (await git.run(*search, stdin=join_lines([secret]), ok_codes=(0, 1))).code == 0:
            public.add(secret)
    return public


async def _build_approval(
    git: Git, reasons: Mapping[str, Sequence[FileChange]], hidden_paths: Collection[str], secrets: Collection[str]
) -> Approval | None:
    """Return the approval that `reasons` require, or None. The description has the diff, except `hidden_paths`.

    The approver cannot see the changes on the remote.
    """
    pending = {findings.get_approval_key(change): change for changes in reasons.values() for change in changes}
    if not pending:
        return None
    summary = ", and ".join(
        f"{reason} ({format_names(sorted({change.path for change in changes}))})"
        for reason, changes in reasons.items()
        if changes
    )
    shown = [change for change in pending.values() if change.path not in hidden_paths][:MAX_PROTECTED_FILES]
    options = ("-p", "-r", "--root", "-m", "--first-parent", "--no-commit-id", "--no-ext-diff", "--no-textconv")
    patches = [(await git.try_run("diff-tree", *options, c.commit, "--", c.path)).data for c in reversed(shown)]
    text = mask_secrets(b"".join(patches).decode(errors="surrogateescape"), secrets)
    diff = reveal_invisible_characters(text.replace("\r\n", "\n"))
    parts = [f"the work {mask_secrets(summary, secrets)}, which needs a person's approval."]
    parts += [format_code_block(truncate_text(diff, _MAX_DIFF_LENGTH))] if diff else []
    if len(shown) < len(pending) or len(diff) > _MAX_DIFF_LENGTH:
        parts.append("Not every change is shown here. `boardmate workspaces` gives the directory that has them all.")
    paths = [change.path for change in reversed(shown)]
    patch = await anyio.to_thread.run_sync(_build_patch, list(zip(paths, patches, strict=True)), len(pending), secrets)
    return Approval(tuple(pending), "\n\n".join(parts), patch)


def _build_patch(patches: Sequence[tuple[str, bytes]], file_count: int, secrets: Collection[str]) -> Patch:
    """`patches` has the path and the patch of each change that is shown, out of `file_count` changes."""
    files, remaining = [], MAX_PROTECTED_BYTES
    for path, data in patches:
        file = parse_file_patch(path, data, secrets, max_bytes=remaining)
        files.append(file if data else replace(file, is_truncated=True))  # git could not show it
        remaining = max(remaining - len(data), 0)
    return Patch(
        files=tuple(files),
        file_count=file_count,
        added_count=sum(file.added_count for file in files),
        deleted_count=sum(file.deleted_count for file in files),
    )
