"""Derives reviews from what GitLab stores: notes, approvals, reviewers and diff versions.

| Verdict | Comes from | Ends when |
| --- | --- | --- |
| Approval | The list of approvals | It leaves that list |
| Request for changes | A system note | Its author approves, withdraws it, or is removed as a reviewer |

GitLab stores no commit with either, so the commit is the head of the diff version that was current at that time.

A review's summary is an ordinary note to GitLab. The adapter starts its own with a hidden header, which tells it from
the conversation and holds its verdict. A header can request changes, but counts as an approval only with a real one.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from msgspec import Struct

from adapters.trackers.gitlab.payloads import REVIEW_HEADER, Note, User
from adapters.trackers.gitlab.pull_payloads import Reviewer
from runtime.api import Verdict

APPROVAL_NOTE_DELAY = 30
"""The seconds by which a background job may write the system note of an approval after the approval."""
SAME_REVIEW_INTERVAL = 60
"""The seconds within which a system note follows the summary of the same review."""
APPROVED, CHANGES_REQUESTED = "approved this merge request", "requested changes"
_REVIEWER_CHANGE = re.compile(r"(?:requested review from (.*?))?(?: and )?(?:removed review request for (.*))?")
_USERNAME = re.compile(r"@([\w.-]+)")


class Version(Struct, frozen=True):
    id: int
    created_at: datetime
    head_commit_sha: str | None = None
    base_commit_sha: str | None = None
    start_commit_sha: str | None = None


class Approval(Struct, frozen=True):
    user: User | None = None
    approved_at: datetime | None = None
    """Absent in GitLab 18.2 and earlier."""


class Approvals(Struct, frozen=True):
    approved_by: list[Approval] | None = None


class DatedApproval(NamedTuple):
    user: User
    approved_at: datetime
    max_delay: float
    """The seconds by which the approval may precede `approved_at`."""


def format_review_header(state: Literal["approved", "changes_requested"] | None, commit: str) -> str:
    return f"<!-- boardmate-review {state or 'commented'} {commit if commit.isalnum() else 'unknown'} -->"


def parse_summary_verdict(note: Note) -> Verdict | None:
    """Return the verdict in the header of `note`, if it is a review's summary."""
    match = REVIEW_HEADER.match(note.body or "") if note.is_review_summary else None
    if match is None or match["state"] == "commented":
        return None
    return Verdict("approved" if match["state"] == "approved" else "changes_requested", match["commit"])


def find_head_at(versions: Sequence[Version], time: float, max_delay: float = 0) -> str:
    """Return the head at `time`, less `max_delay`: if a push came in between, the earlier head is the safe answer."""
    ordered = sorted(versions, key=lambda version: version.id)
    earlier = [version for version in ordered if version.created_at.timestamp() <= time - max_delay] or ordered[:1]
    return (earlier[-1].head_commit_sha or "") if earlier else ""


def date_approvals(approvals: Approvals, notes: Sequence[Note]) -> list[DatedApproval]:
    """Return each approval with its time. One whose time is not known yet is left out."""
    note_times = {note.author.id: note.created_at for note in notes if note.author and _is_system_note(note, APPROVED)}
    dated = []
    for approval in approvals.approved_by or ():
        if approval.user and (approved_at := approval.approved_at or note_times.get(approval.user.id)):
            dated.append(DatedApproval(approval.user, approved_at, 0 if approval.approved_at else APPROVAL_NOTE_DELAY))
    return dated


def has_change_request_note(notes: Sequence[Note]) -> bool:
    return any(_is_system_note(note, CHANGES_REQUESTED) for note in notes)


def list_change_requests(
    notes: Sequence[Note], approvals: Sequence[DatedApproval], reviewers: Sequence[Reviewer]
) -> list[Note]:
    """Return the system notes and summaries among `notes`, oldest first, whose request for changes stands."""
    requests: dict[str, list[Note]] = {}
    # A withdrawal leaves no note. It makes the state `unreviewed`, as otherwise only a review request does.
    may_be_withdrawn: set[str] = set()
    for note in notes:
        author, verdict = note.author_name, parse_summary_verdict(note)
        if verdict and verdict.state == "changes_requested":
            requests.setdefault(author, []).append(note)
        elif _is_system_note(note, CHANGES_REQUESTED):
            may_be_withdrawn.add(author)
            if not _follows_summary(note, requests.setdefault(author, [])):
                requests[author].append(note)
        elif _is_system_note(note, APPROVED):
            requests.pop(author, None)
        elif note.system and (change := _REVIEWER_CHANGE.fullmatch(note.body or "")):
            may_be_withdrawn.difference_update(_USERNAME.findall(change[1] or ""))
            for username in _USERNAME.findall(change[2] or ""):
                requests.pop(username, None)
    withdrawn = may_be_withdrawn & {each.user.username for each in reviewers if each.state == "unreviewed"}
    approval_times = {approval.user.username: approval.approved_at for approval in approvals}
    return [
        note
        for author, own_requests in requests.items()
        for note in own_requests
        if author not in withdrawn and note.created_at >= approval_times.get(author, note.created_at)
    ]


def _is_system_note(note: Note, body: str) -> bool:
    return bool(note.system) and note.body == body


def _follows_summary(note: Note, requests: Sequence[Note]) -> bool:
    """Return True if the system note `note` records the verdict of the summary at the end of `requests`."""
    if not requests or requests[-1].system:
        return False
    return (note.created_at - requests[-1].created_at).total_seconds() <= SAME_REVIEW_INTERVAL
