"""Submits reviews, and answers and resolves inline threads."""

from contextlib import suppress

from runtime.domain.errors import TrackerError
from runtime.domain.model.writes import ReplyToThread, ResolveThread, ReviewOperation, SubmitReview, Write, WriteResult
from runtime.domain.ports.forge import Reviewing
from runtime.tracker.board import Board
from runtime.tracker.forge.clients import get_forge_client
from runtime.tracker.forge.review_feed import refresh_reviews

UNRESOLVED = "unresolved"
"""The `WriteResult.answer` of a `ResolveThread` on a forge whose API cannot resolve threads."""


async def is_review_posted(board: Board, write: Write) -> bool:
    """Return True if the review or thread reply `write` is on the forge. The feed lacks both, so this asks for it."""
    notes = await refresh_reviews(board, write.ordering_key, write.prefix)
    return any(note.source == "agent" and note.record and note.record.key == write.key for note in notes)


async def perform_review_write(board: Board, write: Write, operation: ReviewOperation) -> WriteResult:
    client, pull_id = get_forge_client(board, write.prefix, Reviewing), write.ordering_key
    match operation:
        case SubmitReview(review=review):
            await client.submit_review(pull_id, review)
        case ReplyToThread(thread=thread, body=body):
            await client.reply_to_thread(pull_id, thread, body)
        case ResolveThread(thread=thread):
            return WriteResult("sent", answer="" if await client.resolve_thread(pull_id, thread) else UNRESOLVED)
    with suppress(TrackerError):  # the write succeeded, and the next read stores it
        await refresh_reviews(board, pull_id, write.prefix)
    return WriteResult("sent")
