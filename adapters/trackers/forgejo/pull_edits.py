"""Opens drafts, edits pull requests and requests reviews."""

from contextlib import suppress

from msgspec import Raw

from adapters.forge.labels import list_missing_names
from adapters.forge.payloads import decode_rows
from adapters.trackers.forgejo.drafts import DRAFT_PREFIX, format_title, strip_draft_prefix
from adapters.trackers.forgejo.payloads import ForgejoPull
from adapters.trackers.forgejo.pulls import Pulls
from adapters.trackers.forgejo.reviews import ReviewReader
from runtime.api import Pull, PullChange, Rejected, Verdict


class PullEdits(Pulls, ReviewReader):
    async def open_draft_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        draft_title = format_title(title, DRAFT_PREFIX)
        pull = await self.create_or_find_pull({"head": branch, "base": base, "title": draft_title, "body": body})
        if pull.title == draft_title:  # the server is configured with other prefixes
            return await self.edit_pull(pull.id, PullChange(title=title))
        return pull

    async def edit_pull(self, pull_id: str, change: PullChange) -> Pull:
        pull = await self.get_pull_request(pull_id)
        title = _compute_title(pull, change)
        pull = await self._patch_pull(pull, title, change.body)
        if change.is_draft and not pull.draft:  # the server is configured with other prefixes
            pull = await self._patch_pull(pull, strip_draft_prefix(title), None)
        if change.add_reviewers and pull.state == "open":
            requested = (await self.get_history(pull)).requested_reviewers
            # A request would make an approval of the head stop counting for branch protection.
            excluded = (*requested, pull.author, *await self._list_approvers(pull))
            for login in list_missing_names(dict.fromkeys(change.add_reviewers), excluded):
                await self._request_review(pull.number, login)
            pull = await self.get_pull_request(pull_id)
        return await self.build_pull(pull)

    async def _list_approvers(self, pull: ForgejoPull) -> list[str]:
        approval, reviews = Verdict("approved", pull.head.sha), await self.list_reviews(str(pull.number))
        return [review.author for review in reviews if review.verdict == approval and not review.dismissed]

    async def _patch_pull(self, pull: ForgejoPull, title: str, body: str | None) -> ForgejoPull:
        fields = {} if title == pull.title else {"title": title}
        if body is not None and body != (pull.body or ""):
            fields["body"] = body
        if not fields:
            return pull
        return (await self.request_repo("PATCH", f"pulls/{pull.number}", fields)).json(ForgejoPull)

    async def _request_review(self, number: int, login: str) -> None:
        """Request a review from `login` alone: the server stops at the first reviewer that it refuses."""
        target, fields = f"pulls/{number}/requested_reviewers", {"reviewers": [login]}
        with suppress(Rejected):
            if not decode_rows(await self.request_repo("POST", target, fields), Raw):
                # A review with inline comments leaves the earlier request stored, which makes a new one a no-op.
                await self.request_repo("DELETE", target, fields)
                await self.request_repo("POST", target, fields)


def _compute_title(pull: ForgejoPull, change: PullChange) -> str:
    """Return the title of `pull` after `change`. A draft keeps the prefix that it has."""
    is_draft = pull.draft if change.is_draft is None else change.is_draft
    if change.title is None and is_draft == pull.draft:
        return pull.title
    title = strip_draft_prefix(pull.title, pull.draft)
    prefix = pull.title.removesuffix(title) if pull.draft else DRAFT_PREFIX
    return format_title((title or pull.title) if change.title is None else change.title, prefix if is_draft else "")
