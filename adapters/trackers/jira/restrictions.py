"""Which restricted comments agents may read. An agent can repeat what it reads to all readers of its own comments."""

import re

from adapters.trackers.jira.options import Visibility
from adapters.trackers.jira.payloads import RawComment
from adapters.trackers.jira.to_markdown import to_markdown
from runtime.api import normalize_name

WITHHELD_TEXT = (
    "(This comment is restricted to other readers than the fleet's comments are, so agents do not get its text. "
    "Its author can repeat it without the restriction.)"
)
_RECORD = re.compile(r"(?:^|\n)— 🤖 /\S+ `boardmate:[^`\n]+`\Z")


def is_withheld(comment: RawComment, own_visibility: Visibility | None) -> bool:
    """Return True if `comment` has another restriction than `own_visibility`. A fleet's post keeps its record."""
    if (restriction := comment.visibility) is None or not restriction.type:
        return False
    readers = restriction.type, normalize_name(restriction.value or "")
    if own_visibility and readers == (own_visibility.type, normalize_name(own_visibility.value)):
        return False
    return not _RECORD.search(to_markdown(bytes(comment.body)))
