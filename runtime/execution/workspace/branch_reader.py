"""Reads a remote branch for a person's review. It uses only the fleet's cache, which no agent can write."""

from runtime.domain.errors import RemoteUnavailable, WorkspaceError
from runtime.domain.model.patches import Patch
from runtime.domain.ports.workspace import BranchState, PatchRequest, RemoteBranch
from runtime.execution.disk import convert_disk_errors
from runtime.execution.git import patches
from runtime.execution.git.cache import RemoteTips, RepositoryCache
from runtime.execution.git.pull_remote import create_direct_remote


async def read_branch(
    cache: RepositoryCache, branch: RemoteBranch, previous: BranchState | None, max_age: float
) -> BranchState:
    """See `BranchSource.read_branch`."""
    tips = await _sync_cache(cache, branch, max_age)
    head, base = tips.branch_commit, tips.base_commit
    if previous and (previous.head, previous.base, previous.base_commit) == (head, tips.base, base):
        return previous
    is_merged = bool(head) and await cache.git.contains_commit(base, head)
    is_conflicted = bool(head and base) and not is_merged and bool((await cache.git.merge_commits(base, head)).stages)
    return BranchState(head=head, base=tips.base, base_commit=base, is_merged=is_merged, is_conflicted=is_conflicted)


async def read_patch(cache: RepositoryCache, branch: RemoteBranch, request: PatchRequest) -> Patch:
    """See `BranchSource.read_patch`."""
    base, has_head = request.base_commit, await _has_commit(cache, request.head)
    has_base = await _has_commit(cache, base)
    if request.may_fetch and not (has_head and has_base):
        try:
            tips = await _sync_cache(cache, branch, 0)
        except RemoteUnavailable:
            if not has_head:
                raise
        else:
            has_head = await _has_commit(cache, request.head)
            base = base if await _has_commit(cache, base) else tips.base_commit
            has_base = True
    if not has_head:
        cause = "is no longer on the branch" if request.may_fetch else "has not been fetched; start the fleet"
        raise WorkspaceError(f"Commit {request.head[:12]} {cause}.")
    if not has_base:  # it was fetched no earlier than the branch, so it gives the same merge base
        base = await cache.resolve_branch(request.base) if request.base else ""
        if not base:
            raise WorkspaceError("The base branch has not been fetched.")
    start = await cache.git.find_merge_base(request.head, base) or await _hash_empty_tree(cache)
    return await patches.read_patch(cache.git, start, request.head, request.secrets)


async def _sync_cache(cache: RepositoryCache, branch: RemoteBranch, max_age: float) -> RemoteTips:
    with convert_disk_errors("reading the branch"):
        return await cache.sync(create_direct_remote(branch, cache.path), branch.repo, branch.branch, max_age)


async def _has_commit(cache: RepositoryCache, commit: str) -> bool:
    return bool(commit and cache.path.exists() and await cache.git.resolve_revision(f"{commit}^{{commit}}"))


async def _hash_empty_tree(cache: RepositoryCache) -> str:
    """Its id depends on the repository's object format."""
    return await cache.git("hash-object", "-t", "tree", "--stdin")
