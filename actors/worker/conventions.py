"""Selects what a job's run starts from: its pull request, its base branch, and the author of its commits."""

import dataclasses
from contextlib import suppress
from functools import partial

from actors.worker import claim_comment
from actors.worker.handle import JobHandle
from runtime.agent.branches import get_standard_branch
from runtime.api import Forge, PullEditing, Rejected, retry_while_unavailable
from runtime.domain.model.settings import RepoSettings
from runtime.domain.rules import base_branches
from runtime.execution.names import BRANCH_PREFIX, compute_digest


async def fetch_handed_pull(handle: JobHandle) -> None:
    """Put the pull request of the last delivery in the mirror, where recovery looks for it. The feed may lag."""
    last, forge = handle.read_recovered_job().last_delivered, handle.services.boards.get_forge(handle.prefix)
    if forge and last and last.hand_to and last.pull and forge.mirror.item(last.pull) is None:
        with suppress(Rejected):
            await retry_while_unavailable(partial(forge.fetch, [last.pull]))


async def select_base_branch(handle: JobHandle) -> str | None:
    """Store the base branch in the job, or return why the item must be held.

    Once work is built on it, it changes only with the base of the open pull request.
    """
    current = handle.delivery.base
    if handle.item.is_pull or (repo := handle.services.boards.get_repo(handle.prefix, handle.key)) is None:
        return None
    if base := await _read_changed_base(handle, repo):
        return _adopt_pull_base(handle, base)
    is_missing = bool(current) and not await _has_branch(handle, current)
    if (handle.attempt.run_serial or handle.delivery.pull_id) and not is_missing:
        return None
    names = base_branches.list_named_branches(handle.item.base_branch, _get_description(handle))
    if names == ([current] if current else []):
        return base_branches.describe_missing_branch(current) if is_missing else None
    has_work = await _has_branch(handle, handle.build_workspace_spec().branch)
    if has_work and handle.claim.is_inherited and not is_missing:
        return None
    if refusal := base_branches.describe_refusal(names, BRANCH_PREFIX):
        return refusal
    base = names[0] if names else ""
    if base and not await _has_branch(handle, base):
        return base_branches.describe_missing_branch(base)
    handle.update_delivery(base=base)
    if has_work and not is_missing:  # the commits of an earlier job would become part of the pull request
        handle.update_delivery(branch=f"{get_standard_branch(handle.board, handle.item)}--{compute_digest(base)[:8]}")
    handle.log_decision("base branch", f"the item names {base or 'none'}", quiet=not base)
    claim_comment.update_comment(handle)
    return None


async def _read_changed_base(handle: JobHandle, repo: RepoSettings) -> str | None:
    """Return the base branch of the job's open pull request, if a person or the forge has changed it."""
    delivery, forge = handle.delivery, handle.services.boards.get_forge(handle.prefix)
    if not (
        delivery.pull_id and forge and isinstance(client := forge.get_client(handle.prefix, repo.repository_id), Forge)
    ):
        return None
    try:
        pull = await client.pull(delivery.pull_id)
        current = delivery.base or repo.base or await client.default_branch()
    except Rejected:  # publishing reports a pull request that was deleted
        return None
    return pull.base if pull.state == "open" and pull.base not in ("", current) else None


def _adopt_pull_base(handle: JobHandle, base: str) -> str | None:
    if base.startswith(BRANCH_PREFIX):
        return base_branches.describe_fleet_branch(base, "the pull request has")
    handle.update_delivery(base=base)
    handle.log_decision("base branch", f"the pull request now has the base {base}")
    claim_comment.update_comment(handle)
    return None


async def select_commit_author(handle: JobHandle) -> None:
    """Store the identity of the agent's account on the forge, which is requested once for each account."""
    boards = handle.services.boards
    repo, forge = boards.get_repo(handle.prefix, handle.key), boards.get_forge(handle.prefix)
    if not (repo and forge and isinstance(client := forge.get_client(handle.prefix), PullEditing)):
        return
    if repo.commit.name and repo.commit.email:
        return
    if (account := forge.get_identity(handle.prefix).account) not in forge.commit_identities:
        with suppress(Rejected):
            forge.commit_identities[account] = await client.get_commit_identity()
    handle.update_delivery(author=forge.commit_identities.get(account))


def _get_description(handle: JobHandle) -> str:
    """No label authorizes the edits that an outsider makes after the agent was given the item."""
    attempt = handle.attempt
    return attempt.item_text[1] if attempt.item_text and not attempt.is_author_trusted else handle.item.body


async def _has_branch(handle: JobHandle, name: str) -> bool:
    """Only the repository's own branches are listed: no tag, and no head of a pull request."""
    return await handle.binding.workspaces.has_branch(dataclasses.replace(handle.build_workspace_spec(), branch=name))
