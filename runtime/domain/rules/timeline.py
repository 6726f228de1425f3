"""Converts a comment's time to the local clock, so that it can be ordered among the fleet's own events.

A tracker may truncate times to whole seconds, and its clock may differ. `Note.local_time` is therefore an upper bound
that is no later than when the fleet first saw the comment: it follows the comment's causes and precedes its effects.
"""

from collections.abc import Sequence
from math import inf

from runtime.domain.model.mirror import Note

TRUNCATION_MARGIN = 1
"""Seconds by which a tracker's timestamp may precede the true time."""


def is_progress_note(note: Note) -> bool:
    """Return True if the fleet edits `note` in place, so that its text dates from its last change."""
    return bool(note.record and (note.record.claim or note.record.progress))


def compute_local_time(note: Note, old: Note | None, clock_offset: float, now: float) -> float:
    """Return the local time of `note`. `old` is its stored version, and `now` is by the local clock."""
    is_progress = is_progress_note(note)
    if old and old.local_time is not None and (not is_progress or old.text == note.text):
        return old.local_time
    tracker_time = max(note.created_at, note.updated_at) if is_progress else note.created_at
    return min(tracker_time - clock_offset + TRUNCATION_MARGIN, now) if tracker_time else now


def list_local_times(notes: Sequence[Note], clock_offset: float, now: float) -> list[float]:
    """Return the local time of each of `notes`, which are in thread order. Only a progress note leaves that order."""
    times, limit = [], inf
    for note in reversed(notes):
        time = compute_local_time(note, note, clock_offset, now)
        if not is_progress_note(note):
            time = limit = min(time, limit)
        times.append(time)
    return times[::-1]
