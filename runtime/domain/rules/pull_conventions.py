"""Where a summary is posted, which parts of its pull request the fleet may still edit, and whom it asks to review."""

from collections.abc import Iterable, Sequence
from typing import Literal

from runtime.domain.model.items import normalize_name
from runtime.domain.model.mirror import Note
from runtime.domain.model.outcomes import Finished
from runtime.domain.model.pulls import Pull
from runtime.domain.model.records import Delivered
from runtime.domain.rules.comments import PULL_ID_PREFIX
from runtime.domain.rules.write_keys import compute_write_key
from runtime.domain.text.formatting import normalize_newlines
from runtime.domain.text.mentions import Mentions, find_mentions
from runtime.domain.text.signature import parse_post

SummaryTarget = Literal["description", "pull", "claim", "item"]
"""The pull request's description, a comment on the pull request, the claim comment, or a comment on the item."""


def compute_text_digest(text: str) -> str:
    return compute_write_key(text.strip())[:12]


def is_unedited(body: str) -> bool:
    """Return True if the description `body` is still what the fleet last wrote.

    The digest covers only the visible text. The fleet writes no hidden markup, so an HTML comment is an edit too.
    """
    post = parse_post(body)
    is_verbatim = normalize_newlines(body).startswith(f"{post.text}\n\n—")
    return bool(is_verbatim and post.record and post.record.text_digest == compute_text_digest(post.text))


def list_pull_answers(finished: Finished) -> list[str]:
    """Return the ids, on the pull request's own thread, of the comments that `finished` answers."""
    return [each.removeprefix(PULL_ID_PREFIX) for each in finished.answers if each.startswith(PULL_ID_PREFIX)]


def select_summary_target(finished: Finished, *, has_pull: bool, is_pull_open: bool) -> SummaryTarget:
    """Choose for a summary that is not a pull request's description. An answer goes to where it was asked.

    An edit of the claim comment notifies nobody, so it takes only a hand-off that addresses and answers no one,
    and a summary that a review or thread replies have already given.
    """
    if finished.is_posted and find_mentions(finished.summary) == Mentions():
        return "claim"
    if len(list_pull_answers(finished)) < len(finished.answers):
        return "item"
    if is_pull_open or (has_pull and finished.answers):
        return "pull"
    is_silent = finished.hand_to and not finished.answers and find_mentions(finished.summary) == Mentions()
    return "claim" if is_silent else "item"


def is_persons_draft(pull: Pull, previous: Delivered | None) -> bool:
    """Return True if `pull` is a draft, and the delivery `previous` did not make it one for a hand-off."""
    return bool(pull.is_draft and previous and (previous.keeps_draft or not previous.hand_to))


def decide_draft(pull: Pull, finished: Finished, *, keeps_draft: bool) -> bool | None:
    """Return the new draft state, or None if it is unchanged."""
    is_draft = keeps_draft or bool(finished.hand_to)
    return None if is_draft == pull.is_draft else is_draft


def list_change_requests(reviews: Iterable[Note], after: float) -> list[Note]:
    """Return each person's latest verdict among `reviews`, if it requests changes and is newer than `after`."""
    latest = {normalize_name(note.author): note for note in reviews if note.verdict and note.source == "person"}
    return [
        note
        for note in latest.values()
        if note.verdict and note.verdict.state == "changes_requested" and note.created_at > after
    ]


def list_new_reviewers(pull: Pull, candidates: Sequence[str]) -> tuple[str, ...]:
    """Return the `candidates` who are not the author of `pull`, and whose review is not requested already."""
    excluded = set(map(normalize_name, ("", pull.author, *pull.requested_reviewers)))
    return tuple({normalize_name(name): name for name in candidates if normalize_name(name) not in excluded}.values())
