"""The git commands that reach a remote. Only they carry the credential, and they run only in a cache."""

import base64
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

import anyio
from msgspec import Struct

from runtime.domain.errors import (
    PushForbidden,
    RemoteUnavailable,
    TrackerError,
    Unavailable,
    WorkspaceError,
)
from runtime.execution.git import addresses
from runtime.execution.git.command import Git
from runtime.execution.git.failures import classify_failure, is_access_refused

Authorization = Callable[[], Awaitable[str]] | None

_PASSWORD_URL = re.compile(r"(https?://)([^/]*)@(.*)", re.IGNORECASE)
_FETCH_OPTIONS = ("--quiet", "--update-shallow", "--no-recurse-submodules", "--no-write-fetch-head")
_PUSH_OPTIONS = ("--porcelain", "--no-verify", "--no-follow-tags", "--recurse-submodules=no")
_TIMEOUTS = {"ls-remote": 120, "fetch": 3000, "push": 1800, "lfs fetch": 3000, "lfs push": 3000}
_LFS_REMOTE = "boardmate"
_EMPTY_REFSPEC = "refs/boardmate-probe/*:refs/boardmate-probe/*"
_ADVERTISEMENT_READ = re.compile("No refs in common|hash algorithm")
"""The errors of a push of `_EMPTY_REFSPEC` to an empty remote, and to one with another object format."""


class Proposal(Struct, frozen=True, kw_only=True):
    """A commit that is to become the tip of an item's branch."""

    head: str
    expected: str
    """The branch's tip on the remote, or empty if the branch must not exist."""
    removed: frozenset[str] = frozenset()
    """The commits that a person removed from the remote, and the `content_key` of each file that went with them."""
    contested: frozenset[str] = frozenset()
    """The paths at which the work was in conflict with such a removal."""


class Remote(Protocol):
    """The remote of one cache. Methods raise `RemoteUnavailable` or `WorkspaceError`."""

    async def list_refs(self) -> str:
        """Return the output of `ls-remote --symref` for HEAD and the branches."""

    async def fetch_branch(self, branch: str, ref: str) -> None: ...

    async def fetch_commit(self, commit: str) -> None:
        """For a submodule: fetch its branches, and `commit` if the remote has it."""

    async def fetch_lfs_objects(self, commit: str, lfs_url: str) -> None:
        """Download the Git LFS objects of `commit`. An empty `lfs_url` selects the remote's own server."""

    def get_submodule(self, path: str, url: str, git_dir: Path) -> Remote:
        """Return the remote of the submodule that the base branch has at `path`, with its cache in `git_dir`."""

    async def push(
        self, branch: str, proposal: Proposal, lfs_oids: Sequence[str], lfs_url: str, allowed: Callable[[], bool]
    ) -> bool:
        """Only `PublishGate.push` calls this. Return False if `allowed()` is false; raise `BranchMoved`."""


def get_pinned_ref(commit: str) -> str:
    """Return the ref that keeps `commit` in a submodule's cache, whether or not a branch contains it."""
    return f"refs/tags/pinned-{commit}"


class DirectRemote:
    def __init__(
        self,
        url: str,
        authorization: Authorization,
        git_dir: Path,
        *,
        allows_local: bool = True,
        get_moved_url: Callable[[], str | None] | None = None,
    ) -> None:
        self._authorization, self._git_dir, self._allows_local = authorization, git_dir, allows_local
        self._header = ""
        self._url, self._get_moved_url = url, get_moved_url
        if match := _PASSWORD_URL.fullmatch(url):
            scheme, login, rest = match.groups()
            if ":" in login or authorization:
                self._url = scheme + rest
            if ":" in login:
                self._header = "Basic " + base64.b64encode(unquote(login).encode()).decode()

    @property
    def url(self) -> str:
        return (self._get_moved_url and self._get_moved_url()) or self._url

    async def list_refs(self) -> str:
        return await self._run_git("ls-remote", "--symref", "--", self.url, "HEAD", "refs/heads/*")

    async def fetch_branch(self, branch: str, ref: str) -> None:
        await self._fetch_refs(f"+refs/heads/{branch}:{ref}", "--no-tags")

    async def fetch_commit(self, commit: str) -> None:
        await self._fetch_refs("refs/heads/*:refs/heads/*", "--tags", "--force", "--prune")
        try:
            await self._fetch_refs(f"{commit}:{get_pinned_ref(commit)}", "--no-tags")
        except (WorkspaceError, RemoteUnavailable) as error:
            if not re.search("not our ref|unadvertised object", str(error)):
                raise

    async def _fetch_refs(self, refspec: str, *options: str) -> None:
        await self._run_git("fetch", *_FETCH_OPTIONS, *options, "--", self.url, refspec)

    async def fetch_lfs_objects(self, commit: str, lfs_url: str) -> None:
        await self._run_git("lfs fetch", _LFS_REMOTE, commit, lfs_url=lfs_url)

    def get_submodule(self, path: str, url: str, git_dir: Path) -> Remote:
        url = addresses.resolve_submodule_url(self.url, url)
        authorization = self._get_header if addresses.is_same_origin(url, self.url) else None
        return DirectRemote(url, authorization, git_dir, allows_local=addresses.is_local(self.url))

    async def push(
        self, branch: str, proposal: Proposal, lfs_oids: Sequence[str], lfs_url: str, allowed: Callable[[], bool]
    ) -> bool:
        if lfs_oids and not allowed():
            return False
        for oids in batched(lfs_oids, 1000, strict=False):  # git-lfs reads object ids from stdin only since 3.4
            await self._run_git("lfs push", "--object-id", _LFS_REMOTE, *oids, lfs_url=lfs_url)
        header, ref = await self._get_header(), f"refs/heads/{branch}"
        if not allowed():  # nothing is awaited between this and the command
            return False
        # Even a fast-forward needs the lease: it would restore the commits of a branch that was just rewound.
        lease = f"--force-with-lease={ref}:{proposal.expected}"
        await self._run_git("push", *_PUSH_OPTIONS, lease, "--", self.url, f"{proposal.head}:{ref}", header=header)
        return True

    async def check_push_access(self) -> None:
        """Read the remote's `receive-pack` advertisement, which needs the permission to push. Nothing is sent."""
        try:
            await self._run_git("push", "--dry-run", *_PUSH_OPTIONS, "--", self.url, _EMPTY_REFSPEC)
        except (WorkspaceError, RemoteUnavailable) as error:
            if _ADVERTISEMENT_READ.search(str(error)):
                return
            if is_access_refused(error):
                raise PushForbidden(str(error)) from None
            raise RemoteUnavailable(f"the permission to push could not be tested: {error}") from None

    async def _get_header(self) -> str:
        if not (self._authorization and addresses.is_http(self.url)):
            return self._header
        try:
            return await self._authorization() or self._header
        except TrackerError as error:
            error_type = RemoteUnavailable if isinstance(error, Unavailable) else WorkspaceError
            raise error_type(f"the forge gave no credential for git: {error}") from error

    def _build_variables(self, header: str, lfs_url: str | None) -> dict[str, str]:
        """`lfs_url` is None for a command that is not git-lfs."""
        variables = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "120"}
        if not self._allows_local:  # an address in `.gitmodules` must not name a repository on the fleet's host
            variables["GIT_PROTOCOL_FROM_USER"] = "0"
        settings, scope = {}, self.url
        if lfs_url is not None:
            endpoint = lfs_url or (addresses.get_lfs_endpoint(self.url) if addresses.is_http(self.url) else "")
            remote_url = f"file://{self.url}" if self.url.startswith("/") else self.url
            settings = {f"remote.{_LFS_REMOTE}.url": remote_url, "lfs.storage": "lfs", "lfs.transfer.maxretries": "2"}
            settings |= {"lfs.url": endpoint} if endpoint else {}
            scope = f"{endpoint.rstrip('/')}/objects/batch"  # its reply gives the headers of each transfer
        if header and addresses.is_same_origin(scope, self.url):
            settings |= {
                f"http.{scope}.extraHeader": f"Authorization: {header}",
                f"http.{scope}.followRedirects": "false",
                "credential.helper": "",
            }
            # An agent without a sandbox can write to the operator's own configuration.
            variables |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_ASKPASS": ""}
        for index, (key, value) in enumerate(settings.items()):
            variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        return variables | ({"GIT_CONFIG_COUNT": str(len(settings))} if settings else {})

    async def _run_git(
        self, command: str, *arguments: str, header: str | None = None, lfs_url: str | None = None
    ) -> str:
        header = await self._get_header() if header is None else header
        git = Git.for_fleet(self._git_dir, self._build_variables(header, lfs_url))
        with anyio.move_on_after(_TIMEOUTS[command]):
            result = await git.try_run(*command.split(), *arguments)
            if result.code == 0:
                return result.text
            output = re.sub(r"(?<=://)[^/@\s]*@", "", result.error_summary)
            raise classify_failure(command, output.replace(header.rpartition(" ")[2], "***") if header else output)
        raise RemoteUnavailable(f"git {command} did not finish in {_TIMEOUTS[command]} seconds.")
