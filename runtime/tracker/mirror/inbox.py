"""Classifies the authors of incoming comments, and queues the new trusted comments for the router."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from runtime.domain.model.items import Comment, normalize_name
from runtime.domain.model.messages import CommentsArrived
from runtime.domain.model.mirror import DESCRIPTION_ID, Entry, InboxEntry, Note, build_item_key, split_key
from runtime.domain.model.repositories import get_repository_id
from runtime.domain.ports.tracker import Client
from runtime.domain.rules import comment_edits, comments
from runtime.domain.rules.identity import Trust
from runtime.domain.text import signature
from runtime.domain.text.formatting import truncate_text
from runtime.domain.text.mentions import Mentions, find_mentions
from runtime.tracker.dependencies import TrackerDependencies
from runtime.tracker.mirror.metadata import BoardMetadata
from runtime.tracker.mirror.permissions import PermissionCache

MAX_COMMENT_LENGTH = 65_536
CHANGES_REQUESTED = "Changes were requested."
"""The text of a request for changes that has none."""


class Inbox:
    """The only writer of the inbox table."""

    def __init__(
        self, tracker: str, metadata: BoardMetadata, dependencies: TrackerDependencies, now: Callable[[], float]
    ) -> None:
        self._tracker, self._metadata, self._now = tracker, metadata, now
        self._table, self._bus = dependencies.store.inbox, dependencies.bus

    def configure_trust(self, client: Client, trust: Trust, retention: float) -> None:
        """Call it before any other method. `retention` is the seconds for which the mirror keeps a closed item."""
        self.trust, self._retention = trust, retention
        self.permissions = PermissionCache(client, trust, self._now)

    def __iter__(self) -> Iterator[InboxEntry]:
        return (entry for entry in self._table if split_key(entry.key)[0] == self._tracker)

    def remove_entry(self, entry: InboxEntry) -> None:
        self._table.delete(entry.key, entry.id + entry.only_prefix)

    def clear_entries(self, item_id: str) -> None:
        self._table.clear(build_item_key(self._tracker, item_id))

    async def build_notes(self, incoming: Sequence[Comment], *, review: bool = False) -> list[Note]:
        """Look up each author at most once in a repository. If that fails, raise, so the comments are read again."""
        keys = [(get_repository_id(each.item_id), each.author, each.author_can_write) for each in incoming]
        latest = dict(sorted(zip(keys, incoming, strict=True), key=lambda pair: _get_action_time(pair[1])))
        trusted = {
            key: await self.permissions.is_trusted(
                each.author, each.author_can_write, _get_action_time(each), item_id=each.item_id
            )
            for key, each in latest.items()
        }
        return [self.build_note(each, trusted[key], review=review) for key, each in zip(keys, incoming, strict=True)]

    def build_note(self, comment: Comment, is_trusted: bool, *, review: bool = False) -> Note:
        post = signature.parse_post(comment.body)
        source = self.trust.classify_author(
            comment.author, can_write=is_trusted, marked=bool(post.handle), is_bot=comment.author_is_bot
        )
        is_operator = bool(post.record and post.record.operator) and self.trust.is_listed(comment.author)
        is_request = comment.verdict and comment.verdict.state == "changes_requested"
        text = truncate_text(post.text, MAX_COMMENT_LENGTH, comment.url) or (CHANGES_REQUESTED if is_request else "")
        is_person, recipient = is_operator or source == "person", normalize_name(comment.recipient)
        addressees = {*comments.find_addressed_names(text, self.trust), recipient} - {""} if is_person else set()
        return Note(
            id=comment.id,
            author="operator" if is_operator else comment.author,
            source="person" if is_operator else source,
            text="" if source == "outsider" else text,
            position=comment.position,
            created_at=comment.created_at,
            updated_at=comment.updated_at,
            url=comment.url,
            handle="" if is_operator else post.handle,
            record=post.record,
            review=review,
            verdict=comment.verdict,
            anchor=None if source == "outsider" else comment.anchor,
            addressees=tuple(sorted(addressees)),
            recipient=recipient,
        )

    def queue_if_new(self, item_id: str, note: Note, old: Note | None, *, had_all_comments: bool) -> None:
        """Queue `note` if it is new, or is an edit of `old` that adds lines or mentions or replaces its text."""
        if not _is_routable(note):
            return
        if old is None:
            if self.is_new(item_id, note.created_at, had_all_comments=had_all_comments):
                self._put_entry(note.id, item_id, note, find_mentions(note.text))
        elif note.text != old.text and old.source != "outsider":
            edit_id, mentions = comments.build_edit_id(note), find_mentions(note.text)
            if old.gone:
                self._put_entry(edit_id, item_id, note, mentions)
            elif note.source == "person" and note.text.startswith(old.text + "\n"):
                # In a file, a person comments by appending lines. The earlier ones may open a quote or a code block.
                tail = find_mentions(note.text[len(old.text) :])
                self._put_entry(edit_id, item_id, note, Mentions(mentions.slash & tail.slash, mentions.at & tail.at))
            elif _is_replaced(old, note):
                self._put_entry(edit_id, item_id, note, mentions)
            else:
                old_mentions = find_mentions(old.text)
                added = Mentions(mentions.slash - old_mentions.slash, mentions.at - old_mentions.at)
                if added.slash or added.at:
                    self._put_entry(edit_id, item_id, note, added, is_edit=True)

    def queue_description(self, entry: Entry, only_prefix: str = "") -> None:
        """Queue the item's description if it addresses an agent. The poller then checks its author."""
        item, is_operator = entry.item, bool(entry.record and entry.record.operator)
        if not is_operator and (entry.record or normalize_name(item.author) in self.trust.machines):
            return
        if item.open and self.is_agent_mentioned(mentions := find_mentions(item.body)):
            key = build_item_key(self._tracker, item.id)
            queued = _build_entry(DESCRIPTION_ID, key, DESCRIPTION_ID, mentions)
            self._store_entry(replace(queued, only_prefix=only_prefix, is_unverified=True))

    def settle_description(self, entry: InboxEntry, *, is_trusted: bool) -> None:
        if is_trusted:
            self._store_entry(replace(entry, is_unverified=False))
        else:
            self.remove_entry(entry)

    def is_agent_mentioned(self, mentions: Mentions) -> bool:
        return bool((mentions.slash | mentions.at) & self.trust.handles or mentions.at & self.trust.machines)

    def requeue_comment(self, item_id: str, note: Note, prefix: str, entry_id: str = "") -> None:
        """Queue `note` for the agent `prefix` alone, or with "" for any. The router drops it if it is answered.

        `entry_id` is the id of one of its edits, if that is to be answered.
        """
        if _is_routable(note):
            self._put_entry(entry_id or note.id, item_id, note, find_mentions(note.text), only_prefix=prefix)

    def is_new(self, item_id: str, created_at: float, *, had_all_comments: bool = False) -> bool:
        """Return True if a comment or item that the mirror lacks was created since its repository's first sync."""
        cursor = self._metadata.get_cursor()
        if cursor is None or not cursor.is_synced:
            return cursor is not None and created_at > cursor.since
        # A pruned thread is read again when its item changes, and its old comments must not count as new.
        served_since = (self._metadata.get_value("served_since") or {}).get(get_repository_id(item_id), 0)
        return had_all_comments or created_at >= max(int(cursor.since), served_since, self._now() - self._retention)

    def _put_entry(
        self, entry_id: str, item_id: str, note: Note, mentions: Mentions, is_edit: bool = False, only_prefix: str = ""
    ) -> None:
        if note.recipient and not is_edit:
            mentions = Mentions(mentions.slash, mentions.at | {note.recipient})
        entry = _build_entry(entry_id, build_item_key(self._tracker, item_id), note.id, mentions)
        self._store_entry(replace(entry, is_edit=is_edit, only_prefix=only_prefix))

    def _store_entry(self, entry: InboxEntry) -> None:
        self._table.put(entry.key, entry, entry.id + entry.only_prefix)
        self._bus.publish(CommentsArrived())


def _get_action_time(comment: Comment) -> float:
    return max(comment.created_at, comment.updated_at)


def _build_entry(entry_id: str, key: str, note_id: str, mentions: Mentions) -> InboxEntry:
    slash, at = tuple(sorted(mentions.slash)), tuple(sorted(mentions.at))
    return InboxEntry(id=entry_id, key=key, note=note_id, slash_mentions=slash, at_mentions=at)


def _is_replaced(old: Note, new: Note) -> bool:
    if new.anchor and not old.anchor:  # schema 1 stored an inline comment's position in its text
        return False
    if new.source == "bot":
        return comment_edits.has_new_finding(old.text, new.text)
    return new.source == "person" and comment_edits.is_replaced(old.text, new.text)


def _is_routable(note: Note) -> bool:
    return bool(note.text) and not (note.record and (note.record.notice or note.record.claim))
