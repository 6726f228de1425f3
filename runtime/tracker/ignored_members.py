"""Tells the operator about members of the project whom the fleet ignores, and acts once they are trusted."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from runtime.domain.errors import Rejected, RepositoryUnavailable
from runtime.domain.model.items import normalize_name
from runtime.domain.model.nudges import Nudge
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.ports.forge import select_repository
from runtime.domain.ports.tracker import Client, Members
from runtime.domain.text.formatting import truncate_to_line
from runtime.state.nudge_queue import NudgeQueue
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.mirror.permissions import PERMISSION_TTL, PermissionCache

REPORT_DURATION = 3 * 24 * 3600
"""Seconds after a member was last ignored for which `boardmate status` shows it, and trusting them has an effect."""
MAX_REPORTED = 20
"""The maximum number of members that are reported at a time."""
MAX_REMEMBERED = 500
MAX_ACTIONS = 10
"""The number of ignored actions that are kept for each member."""
MAX_QUEUED = 200
log = structlog.get_logger()


class IgnoredAction(NamedTuple):
    item_id: str
    note_id: str = ""
    """Empty for a change of labels or assignees."""


class IgnoredMember(Struct, frozen=True):
    account: str
    description: str
    """What was last ignored, such as `a comment on #12`."""
    ignored_at: float
    actions: tuple[IgnoredAction, ...] = ()

    @property
    def subject(self) -> str:
        return f"account {self.account}"


class _Candidate(NamedTuple):
    account: str
    description: str
    is_member: bool


class IgnoredMembers:
    """The only writer of the key-value group `ignored_members`."""

    def __init__(self, tracker: str, metadata: BoardMetadata, nudges: NudgeQueue, now: Callable[[], float]) -> None:
        self._tracker, self._metadata, self._nudges, self._now = tracker, metadata, nudges, now
        self._queue: dict[tuple[str, IgnoredAction], _Candidate] = {}
        self._non_members: dict[tuple[str, str], float] = {}
        """When each was looked up, by repository id and account."""

    def queue_action(self, account: str, action: IgnoredAction, description: str, *, is_member: bool = False) -> None:
        """Record that the untrusted `account` was ignored. Set `is_member` if the action itself proves membership."""
        if account and len(self._queue) < MAX_QUEUED:
            self._queue[normalize_name(account), action] = _Candidate(account, description, is_member)

    async def report_queued(self, client: Client, permissions: PermissionCache) -> None:
        """Report the queued accounts that are members, or may be. After a `TrackerError`, the next call continues."""
        while self._queue:
            (name, action), candidate = next(iter(self._queue.items()))
            if (
                candidate.is_member
                or permissions.is_lookup_refused(candidate.account, action.item_id)
                or name in self._load_members()
                or await self._is_member(client, candidate.account, action.item_id)
            ):
                self._record_action(name, action, candidate)
            del self._queue[name, action]

    def list_reported(self) -> list[IgnoredMember]:
        since = self._now() - REPORT_DURATION
        return [member for member in self._load_members().values() if member.actions and member.ignored_at >= since]

    def clear_actions(self, account: str, actions: Collection[IgnoredAction]) -> None:
        """Stop reporting `actions`. The account is still remembered, so that there is no second nudge."""
        members, name = self._load_members(), normalize_name(account)
        remaining = tuple(action for action in members[name].actions if action not in actions)
        self._metadata.set_value("ignored_members", members | {name: replace(members[name], actions=remaining)})

    def iterate_problems(self) -> Iterator[tuple[str, str]]:
        return ((member.subject, self._format_message(member)) for member in self.list_reported())

    def _load_members(self) -> dict[str, IgnoredMember]:
        return msgspec.convert(self._metadata.get_value("ignored_members") or {}, dict[str, IgnoredMember])

    async def _is_member(self, client: Client, account: str, item_id: str) -> bool:
        now, repository_id = self._now(), get_repository_id(item_id)
        key, client = (repository_id, normalize_name(account)), select_repository(client, repository_id)
        self._non_members = {other: at for other, at in self._non_members.items() if now - at < PERMISSION_TTL}
        try:
            if key in self._non_members or not isinstance(client, Members):
                return False
            if await client.is_member(account):
                return True
        except RepositoryUnavailable:
            return False
        except Rejected:  # the permission lookup may have been refused too, so keep the action for a later one
            return True
        self._non_members[key] = now
        return False

    def _record_action(self, name: str, action: IgnoredAction, candidate: _Candidate) -> None:
        members = self._load_members()
        old, reported = members.pop(name, None), self.list_reported()
        if (old and action in old.actions) or (old not in reported and len(reported) >= MAX_REPORTED):
            return
        actions = (*(old.actions if old in reported and old else ()), action)[-MAX_ACTIONS:]
        members[name] = member = IgnoredMember(candidate.account, candidate.description, self._now(), actions)
        newest = sorted(members.items(), key=lambda pair: pair[1].ignored_at)[-MAX_REMEMBERED:]
        self._metadata.set_value("ignored_members", dict(newest))
        if old is None:
            log.warning(body := self._format_message(member))
            title = f"The fleet ignored {member.account} on the tracker {self._tracker}"
            self._nudges.add_nudge(Nudge(key=f"ignored {self._tracker} {name}", title=title, body=body))

    def _format_message(self, member: IgnoredMember) -> str:
        account = truncate_to_line(member.account, 100)
        return (
            f"The fleet ignored {member.description} by {account}, because the tracker does not confirm "
            f'that this account has write access. To trust it, add "{account}" to trackers.{self._tracker}.trusted, or '
            "give it write access. The fleet then acts on what it ignored, with no restart."
        )
