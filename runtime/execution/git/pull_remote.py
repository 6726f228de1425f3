"""A remote that shows a pull request's head, which may be in a fork, as one of its own branches."""

from collections.abc import Callable, Sequence
from pathlib import Path

from runtime.domain.errors import WorkspaceError
from runtime.domain.ports.workspace import RemoteBranch, WorkspaceSpec
from runtime.execution.git import addresses
from runtime.execution.git.remote import DirectRemote, Proposal


class PullRemote(DirectRemote):
    """Maps `spec.branch` to the fork's branch if `spec.pull` has a fork, and otherwise to its read-only ref."""

    def __init__(self, spec: WorkspaceSpec | RemoteBranch, git_dir: Path) -> None:
        assert spec.repo and spec.pull
        super().__init__(spec.repo.url, spec.authorization, git_dir, get_moved_url=spec.get_moved_url)
        self._alias, self._pull = spec.branch, spec.pull
        self._head_remote: DirectRemote = self
        self._head_ref = spec.pull.ref or ""
        if spec.pull.fork_url:
            url = addresses.resolve_fork_url(spec.repo.url, spec.pull.fork_url)
            self._head_remote = DirectRemote(url, spec.authorization, git_dir)
            self._head_ref = f"refs/heads/{spec.pull.branch}"

    async def list_refs(self) -> str:
        alias_ref, remote = f"refs/heads/{self._alias}", self._head_remote
        lines = [line for line in (await super().list_refs()).split("\n") if not line.endswith(f"\t{alias_ref}")]
        for line in (await remote._run_git("ls-remote", "--", remote.url, self._head_ref)).split("\n"):
            commit, _, ref = line.partition("\t")
            if ref == self._head_ref:
                lines.append(f"{commit}\t{alias_ref}")
        return "\n".join(lines)

    async def fetch_branch(self, branch: str, ref: str) -> None:
        if branch != self._alias:
            return await super().fetch_branch(branch, ref)
        await self._head_remote._fetch_refs(f"+{self._head_ref}:{ref}", "--no-tags")

    async def push(
        self, branch: str, proposal: Proposal, lfs_oids: Sequence[str], lfs_url: str, allowed: Callable[[], bool]
    ) -> bool:
        if self._head_remote is self:
            raise WorkspaceError(f"{self._head_ref} is read-only.")
        return await self._head_remote.push(self._pull.branch, proposal, lfs_oids, lfs_url, allowed)


def create_direct_remote(spec: WorkspaceSpec | RemoteBranch, git_dir: Path) -> DirectRemote:
    """Return the remote of the workspace `spec`, for the cache in `git_dir`."""
    assert spec.repo is not None
    if spec.pull and spec.pull.is_aliased:
        return PullRemote(spec, git_dir)
    return DirectRemote(spec.repo.url, spec.authorization, git_dir, get_moved_url=spec.get_moved_url)
