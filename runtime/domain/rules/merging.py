"""Whose verdicts count on a pull request, and what must happen before it may be merged."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from runtime.domain.model.items import normalize_name
from runtime.domain.model.jobs import Job
from runtime.domain.model.mirror import Note
from runtime.domain.model.pulls import Pull
from runtime.domain.model.settings import RepoSettings
from runtime.domain.rules.checks import CheckStatus
from runtime.domain.text.formatting import truncate_to_line

FIRST_CHECK_TIMEOUT = 120
"""Seconds for which a head with no check waits for its first, before the repository counts as having no CI."""


class Verdicts(NamedTuple):
    """The latest verdict of each trusted reviewer."""

    approvals: tuple[Note, ...] = ()
    """People's approvals of the current head."""
    outdated_approvals: tuple[Note, ...] = ()
    """People's approvals of any other commit."""
    change_requests: tuple[Note, ...] = ()
    is_accepted: bool = False
    """The operator has accepted the current head."""

    @property
    def is_approved(self) -> bool:
        return bool(self.approvals) or self.is_accepted


class PullSnapshot(NamedTuple):
    pull: Pull
    verdicts: Verdicts
    checks: CheckStatus
    has_no_ci: bool = False
    """Neither the head, after `FIRST_CHECK_TIMEOUT`, nor the base branch has a check."""


def is_by_person(note: Note) -> bool:
    """An agent that posts from a person's account leaves its marker and record."""
    return note.source == "person" and not (note.handle or note.record)


def collect_verdicts(reviews: Iterable[Note], head: str) -> Verdicts:
    """Return the verdicts that stand among `reviews`, oldest first, for the commit `head`.

    A person's request for changes stands until that person approves. An agent's or a bot's ends with its commit too.
    """
    latest = {
        (normalize_name(note.author), normalize_name(note.handle)): (note, note.verdict)
        for note in reviews
        if note.verdict and note.source != "outsider"
    }
    approvals, outdated_approvals, change_requests = [], [], []
    for note, verdict in latest.values():
        is_current = bool(head) and verdict.commit == head
        if verdict.state == "changes_requested":
            if is_current or is_by_person(note):
                change_requests.append(note)
        elif is_by_person(note) and is_current:
            approvals.append(note)
        elif is_by_person(note):
            outdated_approvals.append(note)
    return Verdicts(tuple(approvals), tuple(outdated_approvals), tuple(change_requests))


def is_merge_enabled(repo: RepoSettings, job: Job, head: str) -> bool:
    """Return True if the fleet merges the commit `head` of `job` once nothing stands in its way."""
    return repo.merge == "approved" or is_accepted(job, head)


def is_accepted(job: Job, head: str, base: str | None = None) -> bool:
    """Return True if the operator has accepted the commit `head`, and if `base` is given, for a merge into that."""
    acceptance = job.delivery.acceptance
    return acceptance is not None and acceptance.head == head and (base is None or acceptance.base in ("", base))


def list_merge_obstacles(snapshot: PullSnapshot, *, needs_approval: bool = True) -> list[str]:
    """Return what the pull request waits for, as noun phrases. It may be merged only if there is nothing."""
    pull, verdicts, checks, has_no_ci = snapshot
    requesters = [f"/{note.handle}" if note.handle else note.author for note in verdicts.change_requests]
    approval = "a new approval" if verdicts.outdated_approvals else "a person's approval"
    obstacles = [
        "the end of its draft state" if pull.is_draft else "",
        "the resolution of its conflict" if pull.conflicted else "",
        "an update of its branch" if pull.is_behind and not pull.conflicted else "",
        _format_names("a fix for the failed check", [check.name for check in checks.failed]),
        _format_names("a rerun of the cancelled check", [check.name for check in checks.cancelled]),
        _format_names("the result of the check", [*(check.name for check in checks.running), *checks.missing]),
        "its first check" if needs_approval and checks.is_absent and verdicts.is_approved and not has_no_ci else "",
        _format_names("the end of the request for changes by", requesters),
        f"{approval} of commit {pull.head[:12]}" if needs_approval and not verdicts.is_approved else "",
    ]
    return list(filter(None, obstacles))


def is_nearly_mergeable(snapshot: PullSnapshot) -> bool:
    """Return True if nothing but running checks keeps the pull request from being merged."""
    return not list_merge_obstacles(snapshot._replace(checks=snapshot.checks._replace(running=())))


def _format_names(phrase: str, names: Sequence[str]) -> str:
    return f"{phrase} {truncate_to_line(', '.join(names), 200)}" if names else ""
