"""What an agent may submit as a review, and which comments of a pull request belong together."""

from collections.abc import Iterable, Sequence

from runtime.domain.model.diffs import PullDiff
from runtime.domain.model.items import normalize_name
from runtime.domain.model.mirror import Note
from runtime.domain.model.pulls import InlineComment

MAX_INLINE_COMMENTS = 30
_MAX_LISTED_RANGES = 20


def find_position_error(comment: InlineComment, diff: PullDiff) -> str | None:
    """Return why a forge cannot show `comment` in `diff`, or None if its line is in one of the hunks."""
    file = next((file for file in diff.files if file.path == comment.path), None)
    if file is None:
        return f"{comment.path!r} is not among the changed files"
    if any(first <= comment.line <= last for first, last in file.line_ranges):
        return None
    if not file.line_ranges:
        return f"the diff shows no line of the new version of {comment.path!r}"
    ranges = ", ".join(f"{first}-{last}" for first, last in file.line_ranges[:_MAX_LISTED_RANGES])
    more = " and more" if len(file.line_ranges) > _MAX_LISTED_RANGES else ""
    return f"line {comment.line} of {comment.path!r} is outside the diff, which has the lines {ranges}{more}"


def has_requested_changes(notes: Sequence[Note], account: str, handle: str) -> bool:
    """Return True if the last verdict of `account` among `notes` is the agent `handle`'s request for changes."""
    own = (note for note in reversed(notes) if normalize_name(note.author) == normalize_name(account))
    for note in own:
        if note.verdict:
            return note.verdict.state == "changes_requested" and normalize_name(note.handle) == normalize_name(handle)
    return False


def group_by_thread(notes: Iterable[Note]) -> dict[str, list[Note]]:
    """Return the inline comments among `notes` by thread id, in their order."""
    threads: dict[str, list[Note]] = {}
    for note in notes:
        if note.anchor:
            threads.setdefault(note.anchor.thread, []).append(note)
    return threads


def find_common_thread(notes: Sequence[Note]) -> str | None:
    """Return the id of the inline thread that contains all of `notes`, if there is one."""
    threads = {note.anchor.thread if note.anchor else None for note in notes}
    return threads.pop() if len(threads) == 1 else None
