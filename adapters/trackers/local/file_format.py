"""What the client needs from a file format. Each edit returns the file's new text."""

from collections.abc import Iterable
from typing import Protocol

from adapters.trackers.local.document import MarkdownFile
from runtime.api import Change, Comment, Item
from runtime.domain.text.signature import parse_post


class FileFormat[Parsed: MarkdownFile](Protocol):
    def parse_document(self, text: str, /) -> Parsed:
        """Raise `MalformedFile` if `text` cannot be parsed."""

    def validate_fields(self, parsed: Parsed, /) -> None:
        """Raise `MalformedFile` if a front matter value is invalid."""

    def find_state(self, name: str, /) -> str | None:
        """Return the state `name` as `Item.state` spells it, or None if there is no such state."""

    def seal_comments(self, parsed: Parsed, time: float, /) -> Parsed:
        """Delimit the comments that people typed, so that a write cannot change them. `time` is the file's mtime."""

    def add_comment(self, parsed: Parsed, body: str, now: float, /) -> str: ...

    def replace_comment(self, parsed: Parsed, comment_id: str, body: str | None, now: float, /) -> str:
        """Replace the comment `comment_id`, if it exists. If `body` is None, delete it."""

    def apply_change(self, parsed: Parsed, change: Change, item_id: str, /) -> str: ...

    def add_blocker(self, parsed: Parsed, blocker: Item, /) -> str: ...

    def set_parent(self, parsed: Parsed, parent: Item, /) -> str:
        """Raise `Rejected` if the item has another parent."""

    def remove_blocker(self, parsed: Parsed, blocker_id: str, /) -> str: ...


def find_claimed_uid(comments: Iterable[Comment]) -> str:
    """Return the item's uid from the earliest claim in `comments` that has one, or an empty string."""
    records = (parse_post(comment.body).record for comment in comments if '"item_uid":' in comment.body)
    return next(filter(None, (record.claim.item_uid for record in records if record and record.claim)), "")
