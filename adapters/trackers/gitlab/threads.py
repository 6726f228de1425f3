"""An item's notes, and the history of its labels, assignees and review requests."""

import re
from contextlib import aclosing, suppress

from msgspec.structs import replace

from adapters.forge.payloads import decode_rows
from adapters.forge.repository import parse_number
from adapters.trackers.gitlab.ids import build_item_path, format_reference
from adapters.trackers.gitlab.items import Items
from adapters.trackers.gitlab.label_events import LabelEvents
from adapters.trackers.gitlab.payloads import Note
from adapters.trackers.gitlab.quick_actions import escape_quick_actions
from runtime.api import Comment, Event, Item, NotFound, Reply, Thread, Unavailable

NOTE_READ_ATTEMPTS = 3
_USERNAME = r"@([\w.-]+)"
_ACCOUNT_EVENT = re.compile(rf"(assigned to|requested review from) ((?:{_USERNAME}(?:, and |, | and )?)+)")
"""The start of a system note, which is in English in every locale. REST has no other record of these events."""


def parse_account_events(note: Note) -> list[Event]:
    if not (match := note.system and _ACCOUNT_EVENT.match(note.body or "")):
        return []
    actor, position = note.author_name, note.created_at.timestamp()
    return [
        Event("assigned" if match[1] == "assigned to" else "review_requested", username, actor, position)
        for username in re.findall(_USERNAME, match[2])
    ]


class Threads(Items, LabelEvents):
    async def list_notes(self, item_id: str, since: float = 0) -> list[Note]:
        """Return the notes of every kind that were written or edited at `since` or later, oldest first."""
        target = f"{build_item_path(item_id)}/notes"
        query = {"order_by": "updated_at", "sort": "desc"} if since else {"order_by": "created_at", "sort": "asc"}
        for _ in range(NOTE_READ_ATTEMPTS):
            notes, total_counts = dict[int, Note](), set[str]()
            async with aclosing(self.iterate_pages(target, query)) as replies:
                async for reply in replies:
                    page = decode_rows(reply, Note)
                    notes |= {note.id: note for note in page if note.updated_at.timestamp() >= since}
                    total_counts.add(reply.headers.get("x-total", ""))
                    if any(note.updated_at.timestamp() < since for note in page):
                        break
            if len(total_counts) == 1:  # otherwise the pages shifted, and may have skipped a note
                return sorted(notes.values(), key=lambda note: (note.created_at, str(note.id)))
        raise Unavailable(f"The notes of {format_reference(item_id)} kept changing while their pages were read.")

    async def read(self, item: Item) -> Thread:
        item = await self.get_item(item.id)
        notes = await self.list_notes(item.id)
        comments = await self.convert_notes(item.id, [note for note in notes if note.is_conversation])
        events = await self.list_label_events(item)
        events += [event for note in notes for event in parse_account_events(note)]
        may_be_blocked = item.open and not item.has(self.connection.labels.tracking)
        blockers = tuple(await self.blockers(item.id)) if may_be_blocked else ()
        return Thread(
            replace(item, blocked_by=blockers, comment_count=len(comments)),
            tuple(comments),
            tuple(sorted(events, key=lambda event: event.position)),
        )

    async def comment(self, item_id: str, body: str, key: str) -> Comment:
        fields = {"body": escape_quick_actions(body)}
        return self._decode_own_note(
            item_id, await self.request_repo("POST", f"{build_item_path(item_id)}/notes", fields)
        )

    async def edit_comment(self, item_id: str, comment_id: str, body: str) -> Comment:
        target, fields = _build_note_path(item_id, comment_id), {"body": escape_quick_actions(body)}
        return self._decode_own_note(item_id, await self.request_repo("PUT", target, fields))

    async def delete_comment(self, item_id: str, comment_id: str) -> None:
        with suppress(NotFound):
            await self.request_repo("DELETE", _build_note_path(item_id, comment_id), kind="idempotent")

    def _decode_own_note(self, item_id: str, reply: Reply) -> Comment:
        """It sends no request, whose failure would hide that the write succeeded."""
        note = reply.json(Note)
        return note.to_comment(
            item_id, self.build_item_url(item_id), bool(note.author and note.author.is_token_account)
        )


def _build_note_path(item_id: str, comment_id: str) -> str:
    return f"{build_item_path(item_id)}/notes/{parse_number(comment_id)}"
