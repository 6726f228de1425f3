"""Checks that a tracker's stored state belongs to the board that the fleet file now names.

A server names its board with a uid, which a rename keeps. Otherwise a board is the same if its settings are, or if
it has one of the stored items, as a moved directory does.
"""

from typing import TypedDict

import structlog

from runtime.domain.errors import SettingsError
from runtime.domain.model.mirror import split_key
from runtime.domain.ports.tracker import BoardIdentity, Client
from runtime.domain.rules.item_identity import compute_digest
from runtime.tracker.board import Board

MAX_SAMPLES = 5
log = structlog.get_logger()


class StoredBoard(TypedDict):
    uid: str
    """Empty if the tracker has none."""
    location: str
    """A digest of the settings that select the board."""
    url: str


async def check_board_identity(board: Board, client: Client) -> None:
    """Record the board's identity. Raises `SettingsError` if there is unfinished work that belongs to another board."""
    tracker = board.settings
    current = StoredBoard(
        uid=await client.get_board_uid() if isinstance(client, BoardIdentity) else "",
        location=compute_digest(tracker.kind, tracker.endpoint, board.url, repr(tracker.options)),
        url=board.url,
    )
    stored: StoredBoard | None = board.metadata.get_value("boards")
    if stored == current:
        return
    if stored and stored["uid"] and current["uid"]:
        is_same = stored["uid"] == current["uid"]
    elif stored and stored["location"] == current["location"]:
        is_same = True
    else:
        is_same = await _has_stored_item(board, client, is_url_evidence=stored is None)
        if is_same and stored:  # the settings may select items that the cursor has passed
            board.metadata.request_resync()
    if not is_same:
        await _replace_board(board, stored["url"] if stored else "")
    board.metadata.set_value("boards", current)


async def _has_stored_item(board: Board, client: Client, *, is_url_evidence: bool) -> bool:
    """Return True also if nothing is stored. Schema 1 recorded no board, so its items' URLs identify it."""
    ids = [job.item_id for job in board.jobs if job.tracker == board.name][:MAX_SAMPLES]
    ids += board.cycles.list_last_item_ids()[:MAX_SAMPLES]
    ids += [entry.item.id for entry in await board.mirror.list_latest(MAX_SAMPLES)]
    samples = [item for item in map(board.mirror.item, dict.fromkeys(ids)) if item]
    if not samples or (is_url_evidence and any(_is_on_board(item.url, board.url) for item in samples)):
        return True
    return any(map(board.mirror_writer.is_stored, await client.fetch([item.id for item in samples])))


async def _replace_board(board: Board, old_url: str) -> None:
    """With no unfinished work, the state is only a copy of the old board, and is replaced by one of the new."""
    counts = {
        "jobs": sum(job.tracker == board.name or _is_on_board(job.delivery.pull_url, old_url) for job in board.jobs),
        "queued writes": len(board.writes),
        "pending comments": sum(split_key(pending.on)[0] == board.name for pending in board.comments),
        "items with a history kept only here": len(board.metadata.overlays),
    }
    found = f"trackers.{board.name} now names {board.url or 'a board'}, but the state directory belongs to " + (
        f"an earlier board at {'that address' if old_url == board.url else old_url}" if old_url else "another board"
    )
    if unfinished := ", ".join(f"{name}: {count}" for name, count in counts.items() if count):
        raise SettingsError(
            f"{found}, and has unfinished work for it ({unfinished}). Nothing was changed. Restore the tracker's "
            "settings to go on with that work, or set state_dir to a new directory for this board."
        )
    log.warning(f"{found}. It has no unfinished work, so this board is read from the start.")
    board.writes.mark_failures_stale()
    await board.mirror_writer.clear_board()


def _is_on_board(url: str, board_url: str) -> bool:
    return bool(board_url) and url.startswith(f"{board_url}/")
