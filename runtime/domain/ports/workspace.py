"""The workspace port: the directory that an agent works in. Methods raise `WorkspaceError` or `RemoteUnavailable`."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct

from runtime.domain.model.diffs import PullDiff
from runtime.domain.model.patches import Patch
from runtime.domain.model.pulls import PullSource
from runtime.domain.model.review_state import Mergeability
from runtime.domain.model.settings import RepoSettings, Settings
from runtime.domain.model.setup_cache import SetupStage
from runtime.domain.ports.executor import DEFAULT_LIMITS, Launcher, ProcessContext, ResourceLimits
from runtime.domain.ports.gateway import NetworkAccess

SignCommit = Callable[[bytes], Awaitable[bytes]]
"""Returns the signature of a raw commit object."""


@dataclass(frozen=True, kw_only=True)
class PublishPolicy:
    """The publish gate's inputs other than the repository's settings."""

    secrets: Sequence[str] = field(default=(), repr=False)
    """Values that no pushed object may contain."""
    login_files: Sequence[str] = ()
    """An executor's `home_files` and `login_files`. The credentials in them count as `secrets`."""
    login_directories: Sequence[Path] = ()
    """The stores of those logins' renewals. Their recent versions count as `secrets` too."""
    references: Sequence[str] = ()
    """The references to the item, such as `#12`. A closing keyword before any other one is neutralized."""
    approved: Sequence[str] = ()
    """The `Approval.changes` that a person has approved."""
    is_append_only: bool = False
    """The branch is a person's: a push may only add commits to it, and never creates it."""


@dataclass(frozen=True, kw_only=True)
class WorkspaceSpec:
    name: str
    """Any text. Equal names map to the same directory."""
    launcher: Launcher
    executor: str = ""
    """The name of the executor that `launcher` belongs to."""
    item_identity: str = ""
    """Distinguishes items that had the same name. A workspace of another item is archived, never reused."""
    variables: Mapping[str, str] = field(default_factory=dict)
    repo: RepoSettings | None = None
    """None selects a plain directory."""
    branch: str = ""
    """The item's branch; see `build_branch_name`. It starts from the remote branch if that exists."""
    pull: PullSource | None = None
    """Set if `branch` is the head of this pull request. Only commits that the branch lacks are then `changed`."""
    author: str = "Boardmate"
    """The author's name, unless `repo.commit` has one."""
    sign_commit: SignCommit | None = None
    """Set if commits are signed. `repo.commit.signing_key` is empty, so that a spec can be sent to another host."""
    authorization: Callable[[], Awaitable[str]] | None = None
    """Returns the forge's credential. If None, git uses the operator's configuration."""
    get_moved_url: Callable[[], str | None] | None = None
    """Returns the address that replaces `repo.url`, if the repository has been renamed since."""
    policy: PublishPolicy = PublishPolicy()
    network: NetworkAccess = field(default_factory=NetworkAccess)
    """For the agent, `verify` and the hooks. The workspace adds the hosts that its set-up used."""
    limits: ResourceLimits = DEFAULT_LIMITS
    """For each command in the workspace."""
    report_setup: Callable[[SetupStage], Awaitable[None]] | None = None
    """Called when `WorkspaceSource.open` starts to run `setup`, or to wait for another workspace that runs it."""


class PullTemplate(Struct, frozen=True):
    path: str
    text: str | None
    """None if it is too large, or is not text."""


class RefreshResult(Struct, frozen=True):
    conflicts: tuple[str, ...] = ()
    """Files that the agent must resolve."""
    notices: tuple[str, ...] = ()
    """Other messages for the agent about its workspace."""
    pull_template: PullTemplate | None = None
    """The base branch's."""


class WorkspaceCommits(Struct, frozen=True):
    """A commit id is empty if its branch has no commit."""

    head: str
    base: str
    base_commit: str


class Approval(Struct, frozen=True):
    """Changes that are pushed only after a person has approved them."""

    changes: tuple[str, ...]
    """One digest for each path and content."""
    description: str
    patch: Patch | None = None
    """The content of `changes`, as far as it may be shown."""


class CommitResult(Struct, frozen=True):
    head: str = ""
    changed: bool = False
    """True if the branch differs from its merge base with the base branch."""
    approval: Approval | None = None
    """If set, `push` refuses this commit until the policy lists these changes."""
    artifacts: tuple[str, ...] = ()
    """Dependencies and build output that were not committed."""
    reverts_branch: bool = False
    """True if it is not `changed` but the remote branch still has changes, so it must be pushed."""


class Workspace(Protocol):
    """Without a repository, the git methods do nothing and `CommitResult.changed` is always False."""

    @property
    def process_context(self) -> ProcessContext: ...

    @property
    def base(self) -> str:
        """The branch that work starts from and is merged into."""

    async def run_hook(self, name: Literal["before_run", "after_run"]) -> None: ...

    async def refresh(self, merge_base: bool = False) -> RefreshResult:
        """Move the unpublished work onto the remote branch, and merge the base branch if `merge_base`."""

    async def read_commits(self) -> WorkspaceCommits | None:
        """Return the checked-out commit and the base as last fetched, or None if there is no readable repository."""

    async def add_files(self, files: Mapping[str, str]) -> None:
        """Write `files`, which maps relative paths to text, without following symbolic links."""

    async def add_attachment(self, name: str, content: bytes) -> str:
        """Write the read-only file `name` to the attachment directory, also during a turn. Return its path."""

    async def prune_attachments(self, prefixes: Sequence[str]) -> dict[str, int]:
        """Delete the attachments whose names start with none of `prefixes`. Return the others' sizes, by path."""

    async def check(self) -> None:
        """Raise `PublishRefused` if any part of the work cannot be published. Called when the agent calls `finish`.

        Uncommitted dependencies and build output cause a refusal only the first time that they are found.
        """

    async def commit(self, message: str, is_finished: bool = True, closes_item: bool = True) -> CommitResult:
        """Commit the uncommitted changes. Raise `PublishRefused` if the publish gate refuses the result.

        If `is_finished`, work that a push would omit, such as a stash, also causes a refusal. Without `closes_item`,
        no unpublished commit keeps a closing keyword for the item itself.
        """

    async def verify(self) -> None:
        """Run the repository's `verify` command, if it has one."""

    async def push(self, allowed: Callable[[], bool]) -> bool:
        """Push the last `commit` through the publish gate. Return False if `allowed()` is false at the last moment.

        Nothing is pushed if the remote has that commit, or has no such branch and the commit changes nothing.
        """

    async def remove(self, force: bool = False) -> bool:
        """Delete the workspace and return True if `force` is set or it has no unpublished work.

        Every file in a plain directory counts as unpublished.
        """


@runtime_checkable
class DiffSource(Protocol):
    """A `Workspace` that can describe its branch. Without this, a review has no inline comments."""

    async def read_diff(self) -> PullDiff | None:
        """Return the changes of the remote's branch, as last fetched, or None if there is no such branch."""


class WorkspaceSource(Protocol):
    async def open(self, spec: WorkspaceSpec) -> Workspace:
        """Return the workspace of `spec`, creating it if it does not exist."""

    async def find_existing(self, spec: WorkspaceSpec) -> Workspace | None: ...

    async def has_branch(self, spec: WorkspaceSpec) -> bool:
        """Return True if the remote has `spec.branch`."""

    async def check(self, repo: RepoSettings, authorization: Callable[[], Awaitable[str]] | None) -> None:
        """Raise `SettingsError` if `repo` cannot be read. Called at start-up."""

    async def read_markdown_files(
        self, repo: RepoSettings, authorization: Callable[[], Awaitable[str]] | None, directory: str
    ) -> Mapping[str, bytes]:
        """Return the Markdown files under `directory` on the base branch, by relative path."""


@runtime_checkable
class PushAccess(Protocol):
    """An optional addition to `WorkspaceSource`."""

    async def check_push_access(self, repo: RepoSettings, authorization: Callable[[], Awaitable[str]] | None) -> None:
        """Raise `PushForbidden` if the remote refuses the credential's pushes, and `RemoteUnavailable` in an outage."""


@dataclass(frozen=True, kw_only=True)
class RemoteBranch:
    """Where the commits of a workspace are published. The fields are those of `WorkspaceSpec`."""

    repo: RepoSettings
    branch: str
    pull: PullSource | None = None
    authorization: Callable[[], Awaitable[str]] | None = None
    get_moved_url: Callable[[], str | None] | None = None


class BranchState(Struct, frozen=True, kw_only=True):
    head: str
    """Empty if the remote has no such branch."""
    base: str
    base_commit: str
    is_merged: bool = False
    is_conflicted: bool = False

    @property
    def mergeability(self) -> Mergeability:
        if not self.head:
            return "deleted"
        return "merged" if self.is_merged else "conflicted" if self.is_conflicted else "clean"


@dataclass(frozen=True, kw_only=True)
class PatchRequest:
    head: str
    base: str = ""
    base_commit: str = ""
    """The base branch and its tip. Either may be empty if it is unknown."""
    secrets: Sequence[str] = field(default=(), repr=False)
    may_fetch: bool = True


@runtime_checkable
class BranchSource(Protocol):
    """An optional addition to `WorkspaceSource`. It needs no workspace. Without it, the operator sees no diff."""

    async def read_branch(self, branch: RemoteBranch, previous: BranchState | None, max_age: float) -> BranchState:
        """Return the state of `branch` at most `max_age` seconds ago: `previous`, if no commit has changed."""

    async def read_patch(self, branch: RemoteBranch, request: PatchRequest) -> Patch:
        """Return the changes of the commit `request.head` since its merge base, fetching `branch` only if needed."""


@runtime_checkable
class WorkspaceProvider(Protocol):
    """An executor that supplies its own workspaces, because its agents do not run in the local ones."""

    def get_workspace_source(self) -> WorkspaceSource: ...


@dataclass(frozen=True, kw_only=True)
class Coordinator:
    """The fleet's services for a `RemoteExecutor`."""

    settings: Settings
    instance: str
    """Unique to the state directory. A copy of the directory has a different id."""
    workspaces: WorkspaceSource
    """The local workspaces."""
    get_values: Callable[[str], MutableMapping[str, Any]]
    """Returns the persistent dictionary with the given name. `flush` waits until it is on disk."""
    flush: Callable[[], Awaitable[None]]
    is_stopping: Callable[[], bool]
    report_problem: Callable[[str], None]
    """Shows the operator why runs are waiting. An empty string clears the problem."""


@runtime_checkable
class RemoteExecutor(WorkspaceProvider, Protocol):
    """An executor whose agents run on other hosts."""

    def serve(self, fleet: Coordinator) -> AbstractAsyncContextManager[None]:
        """Accept hosts during the block, which spans the fleet's lifetime. Raise `SettingsError`."""

    def reserve_host(self, spec: WorkspaceSpec, run: str = "") -> AbstractAsyncContextManager[bool]:
        """Wait for a host and reserve it during the block. Raise `HostLost` if the host is lost.

        If `run` is empty, no agent is started, and only the host that has the workspace qualifies. Yield True if `run`
        survived a restart or a lost link and its agent has a turn to rejoin.
        """
