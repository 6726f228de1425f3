"""The ten tracking operations, on status issues and announcements."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from runtime.domain.errors import TrackerError
from runtime.domain.model.items import Change, Draft, normalize_name
from runtime.domain.model.labels import PRIORITIES, Priority
from runtime.domain.model.mirror import Announcement, Entry, Note
from runtime.domain.model.preconditions import Guard, SameHeartbeat
from runtime.domain.model.records import Condition, Record, Status
from runtime.domain.model.repositories import COORDINATION_ID, get_repository_id
from runtime.domain.model.writes import Urgency
from runtime.domain.rules import announcements
from runtime.domain.rules.status import Cycle
from runtime.domain.text.formatting import mask_secrets
from runtime.domain.text.references import quote_references
from runtime.domain.text.titles import format_announcement_title, format_status_title
from runtime.tracker.board import FLEET, Board
from runtime.tracker.boards import Boards
from runtime.tracker.fix_items import FIX_KEY_PREFIX
from runtime.tracker.write_queue import Receipt

UNTRUSTED_TEXT = "Its text is left out, because its author is not trusted."


class Notice(Struct, frozen=True, kw_only=True):
    """An announcement to make."""

    message: str
    priority: Priority
    condition: Condition
    body: str = ""
    repository_id: str | None = None
    """The repository of an organisation to post it in, if it is only for that one."""


class LastState(Struct, frozen=True):
    cycle: Cycle
    notes: Sequence[Note]
    """The trusted comments on it."""


class Review(Struct, frozen=True):
    others: Sequence[Announcement]
    """Those that the agent listens to."""
    own: Sequence[Announcement]
    closed: Sequence[Announcement]
    """Its own that had gone stale."""


@dataclass
class Tracking:
    boards: Boards

    def get_board(self, prefix: str, tracker: str = "") -> Board:
        """Return the board that has the status issues and announcements of `prefix`, or of `tracker` if given."""
        agents = self.boards.settings.agents
        agent = agents.get(prefix) or next(iter(agents.values()))
        return self.boards.get_coordination_board(tracker or agent.tracker)

    def get_last_cycle(self, prefix: str) -> Cycle | None:
        """Return the latest status issue of `prefix`, open or closed."""
        return self.get_board(prefix).cycles.get_current(prefix)

    def next_cycle(self, prefix: str) -> int:
        return self.get_board(prefix).cycles.get_last(prefix).cycle + 1

    async def last_state(self, prefix: str) -> LastState | None:
        if (cycle := self.get_last_cycle(prefix)) is None:
            return None
        board = self.get_board(prefix)
        if not cycle.entry.whole:
            await board.read(cycle.entry.item.id)
        return LastState(cycle, [note for note in board.mirror.notes(cycle.entry.item.id) if note.text])

    def create_status(self, prefix: str, role: str, body: str, state: Status | None) -> Receipt:
        board = self.get_board(prefix)
        title = format_status_title(prefix, role, self.next_cycle(prefix))
        body = body if state else quote_references(body)  # the status cycle's own body is quiet already
        draft = Draft(title=title, body=body, labels=(board.labels.tracking,))
        return board.create(prefix, draft, Record(key="", status=state), get_status_ordering_key(prefix))

    def update_status(self, prefix: str, note: str, key: str = "") -> Receipt | None:
        """Comment on the open status issue, if there is one. The note refers to no item and mentions nobody."""
        cycle = self.get_last_cycle(prefix)
        if cycle is None or not cycle.entry.item.open:
            return None
        board, item_id = self.get_board(prefix), cycle.entry.item.id
        return board.notice(prefix, item_id, quote_references(note), key, urgency=Urgency.HOUSEKEEPING)

    def close_status(self, prefix: str, cycle: Cycle, comment: str) -> Receipt:
        board, item_id, other_status = self.get_board(prefix), cycle.entry.item.id, cycle.status
        guard = None
        if other_status and not board.is_own_status(other_status):
            guard = Guard(board.mirror.key(item_id), prefix, (SameHeartbeat(other_status.at),))
        return self._close_issue(board, prefix, item_id, quote_references(comment), guard)

    def announce(self, prefix: str, notice: Notice, tracker: str = "", write_key: str = "") -> Receipt | None:
        """Create the announcement, or return None if its condition is already announced."""
        board = self.get_board(prefix, tracker) if notice.repository_id is None else self.boards[tracker]
        ordering_key, repository_id = f"announce {notice.condition.key}", notice.repository_id or COORDINATION_ID
        same = self.find_announcements(notice.condition.key, board)
        is_open = any(get_repository_id(each.item.id) in (repository_id, COORDINATION_ID) for each in same)
        if is_open or board.writes.list_writes(ordering_key):
            return None
        message, repo = mask_secrets(notice.message, board.secrets), notice.condition.repo
        draft = Draft(
            title=format_announcement_title(prefix, message, board.traits.max_title_bytes),
            body="\n\n".join(filter(None, [notice.body or message, repo and f"Repo: {repo}"])),
            labels=(board.labels.tracking, board.labels.of(notice.priority)),
            repository_id=repository_id,
        )
        condition = replace(notice.condition, instance=board.instance)
        record = Record(key=write_key, condition=condition)
        return board.create(prefix, draft, record, ordering_key)

    def find_announcements(self, key: str, board: Board | None = None) -> list[Announcement]:
        found = board.mirror.announcements.values() if board else self.boards.list_announcements()
        return [announcement for announcement in found if announcement.condition.key == key]

    def close_announcement(self, prefix: str, announcement: Announcement, reason: str) -> Receipt:
        return self._close_issue(self.boards[announcement.tracker], prefix, announcement.item.id, reason)

    def read_announcements(self, prefixes: Sequence[str] = (), lowest: Priority = "Low") -> list[Announcement]:
        """Return the open announcements of `prefixes`, or of all, from priority `lowest` up, most urgent first."""
        names = set(map(normalize_name, prefixes))
        found = [each for each in self.boards.list_announcements() if announcements.is_at_least(each.priority, lowest)]
        found = [each for each in found if not names or normalize_name(each.prefix) in names]
        return sorted(found, key=lambda each: (PRIORITIES.index(each.priority), announcements.get_age_key(each.item)))

    async def has_trusted_author(self, entry: Announcement | Entry) -> bool:
        """Return True if agents may read the text of `entry`. An untrusted account may be able to set its label."""
        try:
            return await self.boards[entry.tracker].trusts_author(entry.item)
        except TrackerError:
            return False

    async def hide_untrusted_text(self, announcement: Announcement) -> Announcement:
        if await self.has_trusted_author(announcement):
            return announcement
        return replace(announcement, prefix="", message=UNTRUSTED_TEXT, item=replace(announcement.item, body=""))

    def own_announcements(self, prefix: str) -> list[Announcement]:
        return self.read_announcements([prefix])

    def list_relevant(self, prefix: str) -> list[Announcement]:
        """Return the announcements that the agent listens to. An expired one is omitted, even while it is open."""
        listens = self.boards.settings.agents[prefix].listens
        found = [each for each in self.read_announcements() if announcements.is_relevant(each, prefix, listens)]
        return [each for each in found if each.priority == "CI-Blocker" or not self._is_expired(each)]

    def review(self, prefix: str) -> Review:
        """Read other prefixes' announcements, and close the stale ones of `prefix`."""
        own = self.own_announcements(prefix)
        closed = [announcement for announcement in own if self.close_if_stale(announcement)]
        return Review(self.list_relevant(prefix), [each for each in own if each not in closed], closed)

    def close_if_stale(self, announcement: Announcement) -> bool:
        reason = "It has expired." if self._is_expired(announcement) else ""
        if (key := announcement.condition.item) and key.partition("/")[0] in self.boards.by_name:
            board, item_id = self.boards.locate_item(key)
            if (item := board.mirror.item(item_id)) is None or not item.open:
                reason = "The item that it was about has ended."
        if reason:
            self.close_announcement(announcement.prefix, announcement, reason)
        return bool(reason)

    async def find_fix(self, announcement: Announcement) -> Entry | None:
        """Return the item that the fleet created to fix the blocker."""
        for board in self.boards:
            for entry in await board.mirror.list_created_items(get_fix_key(announcement)):
                return entry
        return None

    async def find_blocker_of(self, fix: Entry) -> Announcement | None:
        """Return the announcement, open or closed, for which the fleet created `fix`."""
        fix_key = fix.record.key if fix.record else ""
        for board in self.boards:
            for entry in await board.mirror.list_created_items(fix_key.rpartition("-")[2]):
                announcement = announcements.parse_announcement(entry, board.labels)
                if announcement and get_fix_key(announcement) == fix_key:
                    return announcement
        return None

    def get_closing_handle(self, announcement: Announcement) -> str | None:
        """Return the handle under which a fleet closed `announcement`, or None if it was closed on the tracker."""
        item_id = announcement.item.id
        note = self.boards[announcement.tracker].mirror.find_posted_note(item_id, f"closed-{item_id}")
        return note.handle if note else None

    def sync_announcement(
        self, key: str, notice: Notice | None, tracker: str = "", stamp: str = "raised", *, only_own: bool = False
    ) -> Receipt | None:
        """Keep the fleet's announcement of the condition `key` open for as long as there is a `notice`.

        One that a person closed is not made again until the condition clears or its `stamp` changes.
        """
        metadata = self.get_board(FLEET).metadata
        if notice is None:
            if not any(board.writes.list_writes(f"announce {key}") for board in self.boards):  # else it is still queued
                metadata.set_raised_stamp(key, None)
            for announcement in self.find_announcements(key):
                if not only_own or announcement.condition.instance == self.boards[announcement.tracker].instance:
                    self.close_announcement(FLEET, announcement, "The condition has cleared.")
        elif not self.has_raised(key, stamp):
            metadata.set_raised_stamp(key, stamp)
            return self.announce(FLEET, notice, tracker)
        return None

    def list_raised_keys(self) -> list[str]:
        """Return the keys of the conditions that `sync_announcement` has announced."""
        return list(self.get_board(FLEET).metadata.get_raised_stamps())

    def has_raised(self, key: str, stamp: str = "raised") -> bool:
        return self.get_board(FLEET).metadata.get_raised_stamps().get(key) == stamp

    def _is_expired(self, announcement: Announcement) -> bool:
        expires = announcement.condition.expires
        return expires is not None and self.boards[announcement.tracker].clock.now() >= expires

    def _close_issue(
        self, board: Board, prefix: str, item_id: str, comment: str, guard: Guard | None = None
    ) -> Receipt:
        board.notice(prefix, item_id, comment, f"closed-{item_id}", urgency=Urgency.HOUSEKEEPING, guard=guard)
        return board.update(prefix, item_id, Change(state_type="completed"), f"close-{item_id}", guard=guard)


def get_status_ordering_key(prefix: str) -> str:
    return f"status {prefix}"


def get_fix_key(announcement: Announcement) -> str:
    """Return the key of the write that creates a blocker's fix. Ids may be reused, and a file's time changes."""
    return f"{FIX_KEY_PREFIX}{announcement.item.id}-{announcement.write_key}"
