"""Finds the attachments that a run may have: those of trusted comments, and of a trusted or offered description."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from runtime.agent.services import Services
from runtime.domain.model.items import Attachment, Comment, Item
from runtime.domain.model.mirror import Note
from runtime.domain.ports.tracker import Attachments
from runtime.domain.rules.attachments import compute_attachment_id

MAX_COMMENT_COUNT = 40
"""How many of an item's newest comments are searched, besides those that the run must act on."""


@dataclass(frozen=True)
class ListedAttachment:
    attachment: Attachment
    client: Attachments
    key: str
    """The key of its item."""
    note: Note | None
    """Its comment, or None for the description."""

    @property
    def id(self) -> str:
        return compute_attachment_id(self.attachment)


class AttachmentIndex:
    """Asks the tracker about each version of a comment once in a run."""

    def __init__(self, services: Services, prefix: str) -> None:
        self._services, self._prefix = services, prefix
        self._descriptions: dict[str, tuple[Item, list[Attachment]]] = {}
        self._comments: dict[tuple[str, Note], list[Attachment]] = {}

    def clear(self) -> None:
        self._descriptions, self._comments = {}, {}

    async def list_attachments(
        self, key: str, description: str | None, reviews: Sequence[Note], pending: Container[tuple[str, str]]
    ) -> list[ListedAttachment]:
        """Return the attachments of the item `key`. Those of its description are omitted if `description` is None.

        `reviews` are comments that the mirror may lack. `pending` has the item key and id of each comment that the run
        must act on. Raises `TrackerError`.
        """
        board, item_id = self._services.boards.locate_item(key)
        client, item = board.get_client(self._prefix), board.mirror.item(item_id)
        if item is None or not isinstance(client, Attachments):
            return []
        item = replace(item, body=description or "")
        by_id = {note.id: note for note in (*reviews, *board.mirror.notes(item_id)) if note.source in ("person", "bot")}
        notes = sorted(by_id.values(), key=lambda note: (note.created_at, note.position))
        notes = [note for note in notes[:-MAX_COMMENT_COUNT] if (key, note.id) in pending] + notes[-MAX_COMMENT_COUNT:]
        unlisted = [note for note in notes if (key, note) not in self._comments]
        if unlisted or (description is not None and self._descriptions.get(key, (None,))[0] != item):
            found = await client.list_attachments(item, [_build_comment(item_id, note) for note in unlisted])
            self._descriptions[key] = item, _select_attachments(found, None)
            self._comments |= {(key, note): _select_attachments(found, note.id) for note in unlisted}
        in_description = [] if description is None else self._descriptions[key][1]
        return [
            *(ListedAttachment(attachment, client, key, None) for attachment in in_description),
            *(ListedAttachment(each, client, key, note) for note in notes for each in self._comments[key, note]),
        ]


def _select_attachments(attachments: Sequence[Attachment], comment_id: str | None) -> list[Attachment]:
    return [attachment for attachment in attachments if attachment.comment_id == comment_id]


def _build_comment(item_id: str, note: Note) -> Comment:
    names = ("id", "author", "position", "created_at", "updated_at", "url", "verdict", "anchor")
    return Comment(item_id=item_id, body=note.text, **{name: getattr(note, name) for name in names})
