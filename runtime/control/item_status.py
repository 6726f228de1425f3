"""What an item's state alone does not tell: how it ended, why it is held, and whether it can be read."""

from runtime.control.views import Resolution
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Entry
from runtime.domain.model.records import Record
from runtime.domain.model.writes import Post
from runtime.domain.ports.tracker import ReadErrors
from runtime.domain.rules import expectations, timeline
from runtime.domain.text import signature, wording
from runtime.domain.text.formatting import mask_secrets, truncate_to_line
from runtime.tracker.board import Board


def get_resolution(board: Board, entry: Entry) -> Resolution | None:
    """Return None if the item is open, or if neither its tracker nor its claim shows why it was closed."""
    item = entry.item
    if item.open:
        return None
    if item.is_merged:
        return "merged"
    if item.state_type == "canceled":
        return "canceled"
    if board.traits.has_canceled_state and not item.is_pull:
        return "completed"
    top = board.get_top_claim(item.id)
    return "completed" if top and top.note.source == "agent" and top.note.text.startswith(wording.DONE) else None


def get_read_error(board: Board, item_id: str) -> str | None:
    """Return why the tracker cannot read the item, of which the mirror then has an old version or none."""
    error = board.client.get_read_error(item_id) if isinstance(board.client, ReadErrors) else None
    return error and truncate_to_line(mask_secrets(error, board.secrets), 1000)


def find_hold_reason(board: Board, entry: Entry, job: Job | None) -> str:
    """Return the reasons that the fleet and the operator gave for the item's current hold, or ""."""
    posts = [post for post in _list_posts_since_release(board, entry) if expectations.is_hold_reason(post[1])]
    latest = {record.operator: wording.parse_hold_reason(text) for text, record in posts}
    fleet_reason = job.reason if job and job.phase == "held" and job.claim.hold_key else latest.get(False)
    return " · ".join(filter(None, (fleet_reason, latest.get(True))))


def _list_posts_since_release(board: Board, entry: Entry) -> list[tuple[str, Record]]:
    """Return the text and record of each trusted or queued comment since a hold was last lifted, oldest first."""
    clock, item_id = board.clock, entry.item.id
    notes = sorted(board.mirror.get_record_index(item_id).list_notes(), key=lambda note: (note.position, note.id))
    posts = [
        (note.text, note.record)
        for note, time in zip(notes, timeline.list_local_times(notes, clock.offset, clock.local()), strict=True)
        if note.record and note.source in ("agent", "person") and time + clock.offset >= entry.hold_lifted_at
    ]
    operations = (write.operation for write in board.writes.list_writes(item_id))
    queued = (signature.parse_post(operation.body) for operation in operations if isinstance(operation, Post))
    return posts + [(post.text, post.record) for post in queued if post.record]
