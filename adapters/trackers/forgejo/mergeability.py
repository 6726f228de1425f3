"""Finds out if a pull request conflicts with its base, or must be updated. The payload shows neither exactly."""

from msgspec import Struct

from adapters.forge.cache import VersionedCache
from adapters.forge.payloads import decode_rows
from adapters.trackers.forgejo.api import InternalServerError, Options
from adapters.trackers.forgejo.draft_conflicts import DraftConflicts
from adapters.trackers.forgejo.payloads import ForgejoPull
from runtime.api import Connection, Http, Rejected, build_path

CONFLICT_DELAY = 10
"""Seconds before "not mergeable" counts as a conflict. The server also reports that while it is still checking."""


class _Commit(Struct):
    sha: str


class _Branch(Struct):
    effective_branch_protection_name: str = ""
    """Empty unless the account is an administrator of the repository."""


class _Protection(Struct):
    block_on_outdated_branch: bool = False


class Mergeability(DraftConflicts):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._unmergeable_since = VersionedCache[float]()
        self._is_update_required = VersionedCache[bool]()
        self._has_draft_conflict = VersionedCache[bool]()
        self._strict_branches: set[str] = set()

    async def detect_conflict(self, pull: ForgejoPull) -> bool:
        if pull.state != "open" or pull.mergeable or (pull.draft and not await self._detect_draft_conflict(pull)):
            self._unmergeable_since.discard(pull.number)
            return False
        commits, now = (pull.head.sha, pull.base.sha), self.connection.now()
        if (since := self._unmergeable_since.get(pull.number, commits)) is None:
            since = self._unmergeable_since.put(pull.number, now, commits)
        return now - since >= CONFLICT_DELAY

    async def _detect_draft_conflict(self, pull: ForgejoPull) -> bool:
        """A draft is never reported as mergeable."""
        version = pull.head.sha, pull.merge_base, pull.base.sha
        if not all(version) or pull.merge_base == pull.base.sha:
            return False
        if (has_conflict := self._has_draft_conflict.get(pull.number, version)) is None:
            try:
                has_conflict = await self.has_conflicting_file(pull)
            except Rejected, InternalServerError, OSError:  # a fork's head is not copied yet, or git is missing
                return False
        return self._has_draft_conflict.put(pull.number, has_conflict, version)

    async def is_behind_base(self, pull: ForgejoPull) -> bool:
        if pull.merge_base == pull.base.sha:
            return False
        # `merge_base` is stale until the server has checked the latest push.
        query = {"sha": pull.base.sha, "not": pull.head.sha, "limit": "1"}
        query |= dict.fromkeys(("stat", "files", "verification"), "false")
        return bool(decode_rows(await self.request_repo("GET", "commits", params=query), _Commit))

    async def is_update_required(self, pull: ForgejoPull) -> bool:
        if pull.state != "open" or pull.base.sha in ("", pull.merge_base):
            return False
        is_strict = pull.base.ref in self._strict_branches
        version = pull.head.sha, pull.base.sha, pull.base.ref, is_strict
        if (is_required := self._is_update_required.get(pull.number, version)) is None:
            is_strict = is_strict or await self._blocks_outdated_branches(pull.base.ref)
            is_required = is_strict and await self.is_behind_base(pull)
        return self._is_update_required.put(pull.number, is_required, version)

    def mark_branch_strict(self, branch: str) -> None:
        """Record that the server refused to merge an outdated pull request into `branch`."""
        self._strict_branches.add(branch)

    async def _blocks_outdated_branches(self, branch: str) -> bool:
        reply = await self.request_repo("GET", build_path("branches", branch))
        if not (rule_name := reply.json(_Branch).effective_branch_protection_name):
            return False
        reply = await self.request_repo("GET", build_path("branch_protections", rule_name), allow=(403, 404))
        return reply.status == 200 and reply.json(_Protection).block_on_outdated_branch
