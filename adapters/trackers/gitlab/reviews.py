"""Reads a merge request's inline threads, review summaries, approvals and requests for changes."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from adapters.forge.cache import VersionedCache
from adapters.forge.pulls import CHANGES_REQUESTED_TEXT
from adapters.trackers.gitlab import review_verdicts
from adapters.trackers.gitlab.payloads import REVIEW_HEADER, Note
from adapters.trackers.gitlab.pull_payloads import build_pull_path
from adapters.trackers.gitlab.pulls import Pulls
from adapters.trackers.gitlab.review_diffs import Comparison
from adapters.trackers.gitlab.review_verdicts import Approvals, DatedApproval, Version
from runtime.api import Anchor, Comment, Connection, Http, Rejected, Verdict


class Position(Struct, frozen=True):
    base_sha: str | None = None
    head_sha: str | None = None
    old_path: str | None = None
    new_path: str | None = None
    old_line: int | None = None
    new_line: int | None = None
    """None for a removed line. A note on an image or a whole file has neither line."""


class DiscussionNote(Note, frozen=True, kw_only=True):
    position: Position | None = None
    resolved: bool | None = None


class Discussion(Struct, frozen=True):
    id: str
    notes: list[DiscussionNote] | None = None

    @property
    def inline_notes(self) -> list[DiscussionNote]:
        return [note for note in self.notes or () if note.is_public_comment and note.is_on_diff]


def list_notes(discussions: Sequence[Discussion]) -> list[DiscussionNote]:
    """Return the notes of `discussions`, oldest first."""
    notes = (note for discussion in discussions for note in discussion.notes or ())
    return sorted(notes, key=lambda note: (note.created_at, note.id))


class ReviewReader(Pulls):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self._hunks = VersionedCache[str]()
        self._past_heads = VersionedCache[str]()

    async def list_discussions(self, pull_id: str) -> list[Discussion]:
        return await self.list_rows(f"{build_pull_path(pull_id)}/discussions", Discussion)

    async def list_versions(self, pull_id: str) -> list[Version]:
        return await self.list_rows(f"{build_pull_path(pull_id)}/versions", Version)

    async def compare_commits(self, base: str, head: str) -> Comparison:
        """Return the diff, which is empty if GitLab refuses it, as for a commit that it no longer has."""
        query = {"from": base, "to": head, "straight": "true"}
        try:
            return (await self.request_repo("GET", "repository/compare", params=query)).json(Comparison)
        except Rejected:
            return Comparison()

    async def get_approved_commits(self, pull_id: str) -> dict[int, str]:
        """Return the commit that each approval is for, by the id of its author."""
        approvals = await self._get_approvals(pull_id)
        needs_notes = not all(approval.approved_at for approval in approvals.approved_by or ())
        notes = list_notes(await self.list_discussions(pull_id)) if needs_notes else []
        return {
            each.user.id: await self._find_past_head(pull_id, each.approved_at.timestamp(), each.max_delay)
            for each in review_verdicts.date_approvals(approvals, notes)
        }

    async def list_review_comments(self, pull_id: str) -> list[Comment]:
        discussions = await self.list_discussions(pull_id)
        notes = list_notes(discussions)
        approvals = review_verdicts.date_approvals(await self._get_approvals(pull_id), notes)
        reviewers = await self.list_reviewers(pull_id) if review_verdicts.has_change_request_note(notes) else []
        requests = review_verdicts.list_change_requests(notes, approvals, reviewers)
        summaries = [note for note in notes if note.is_review_summary]
        return [
            *await self._convert_threads(pull_id, discussions),
            *await self._convert_verdicts(pull_id, summaries, approvals, requests),
        ]

    async def _get_approvals(self, pull_id: str) -> Approvals:
        return (await self.request_repo("GET", f"{build_pull_path(pull_id)}/approvals")).json(Approvals)

    async def _find_past_head(self, pull_id: str, time: float, max_delay: float = 0) -> str:
        key = pull_id, time, max_delay
        return self._past_heads.get(key) or self._past_heads.put(
            key, review_verdicts.find_head_at(await self.list_versions(pull_id), time, max_delay)
        )

    async def _convert_verdicts(
        self, pull_id: str, summaries: Sequence[Note], approvals: Sequence[DatedApproval], requests: Sequence[Note]
    ) -> list[Comment]:
        """Return each of `summaries` with the verdict that stands, and a comment for each verdict that has none."""
        verdicts = {note.id: review_verdicts.parse_summary_verdict(note) for note in requests}
        notes = [*summaries, *(note for note in requests if note.system)]
        comments = []
        for user, approved_at, max_delay in approvals:
            verdict = Verdict("approved", await self._find_past_head(pull_id, approved_at.timestamp(), max_delay))
            own_summaries = (note for note in reversed(summaries) if note.author == user and not note.imported)
            summary = next((each for each in own_summaries if review_verdicts.parse_summary_verdict(each)), None)
            if summary and review_verdicts.parse_summary_verdict(summary) == verdict:
                verdicts[summary.id] = verdict
                continue
            note = Note(id=0, author=user, created_at=approved_at, updated_at=approved_at)
            (comment,) = await self.convert_notes(pull_id, [note])
            comment_id = f"approval-{user.id}-{approved_at.timestamp() * 1000:.0f}"
            comments.append(replace(comment, id=comment_id, url=self.build_item_url(pull_id), verdict=verdict))
        for note, comment in zip(notes, await self.convert_notes(pull_id, notes), strict=True):
            if note.system:
                verdict = Verdict("changes_requested", await self._find_past_head(pull_id, comment.created_at))
                comments.append(replace(comment, body=CHANGES_REQUESTED_TEXT, verdict=verdict))
            else:
                body = REVIEW_HEADER.sub("", comment.body, count=1)
                comments.append(replace(comment, body=body, verdict=verdicts.get(note.id)))
        return comments

    async def _convert_threads(self, pull_id: str, discussions: Sequence[Discussion]) -> list[Comment]:
        threads = [
            (each.id, notes, notes[0].position or Position()) for each in discussions if (notes := each.inline_notes)
        ]
        hunks = await self._get_hunks([position for _, _, position in threads])
        comments = []
        for thread, notes, position in threads:
            path = position.new_path or position.old_path or ""
            anchor = Anchor(thread=thread, path=path, line=position.new_line, hunk=hunks[position])
            comments += [replace(comment, anchor=anchor) for comment in await self.convert_notes(pull_id, notes)]
        return comments

    async def _get_hunks(self, positions: Sequence[Position]) -> dict[Position, str]:
        """Return the hunk of each of `positions`, with one request for each pair of commits that is not cached."""
        hunks, comparisons = {}, dict[tuple[str, str], Comparison]()
        for position in positions:
            hunk, base, head = self._hunks.get(position), position.base_sha, position.head_sha
            if hunk is None and base and head and (position.old_line or position.new_line):
                if (base, head) not in comparisons:
                    comparisons[base, head] = await self.compare_commits(base, head)
                file = comparisons[base, head].find_file(position.new_path)
                hunk = self._hunks.put(position, file.extract_hunk(position.old_line, position.new_line))
            hunks[position] = hunk or ""
        return hunks
