"""Opens drafts, edits pull requests, requests reviews, and names the account's commits."""

from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from adapters.forge.labels import list_missing_names
from adapters.forge.payloads import User
from adapters.trackers.github.limits import PermissionDenied, reject_if_denied
from adapters.trackers.github.payloads import COPILOT_DISPLAY_LOGIN, COPILOT_REVIEWER_LOGIN, GitHubPull
from adapters.trackers.github.pulls import Pulls
from runtime.api import CommitIdentity, Pull, PullChange, Rejected, build_path, normalize_name


def _is_draft_refusal(error: Rejected) -> bool:
    """Some plans have no drafts in private repositories."""
    return "draft" in (message := str(error).lower()) and "not supported" in message


class PullEdits(Pulls):
    _commit_identity: CommitIdentity | None = None

    async def open_draft_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        try:
            return await self.create_or_find_pull(
                {"head": branch, "base": base, "title": title, "body": body, "draft": True}
            )
        except Rejected as error:
            if not _is_draft_refusal(error):
                raise
        return await self.open_pull(branch, base, title, body)

    async def edit_pull(self, pull_id: str, change: PullChange) -> Pull:
        """Only what differs is written, so a repeated change costs no write and sends no notification."""
        pull = await self.get_pull_request(pull_id)
        texts = (("title", change.title, pull.title), ("body", change.body, pull.body or ""))
        if patch := {name: text for name, text, current in texts if text not in (None, current)}:
            pull = (await self.request_repo("PATCH", f"pulls/{pull.number}", patch)).json(GitHubPull)
        if pull.state == "open":
            if change.is_draft not in (None, pull.draft):
                pull = await self._toggle_draft(pull)
            if change.add_reviewers:
                pull = await self._add_reviewers(pull, change.add_reviewers)
        return await self.build_pull(pull)

    async def _toggle_draft(self, pull: GitHubPull) -> GitHubPull:
        mutation = "markPullRequestReadyForReview" if pull.draft else "convertPullRequestToDraft"
        try:
            with reject_if_denied():
                await self.mutate(mutation, pullRequestId=pull.node_id)
        except Rejected as error:
            if not _is_draft_refusal(error):
                raise
            return pull
        return replace(pull, draft=not pull.draft)

    async def _add_reviewers(self, pull: GitHubPull, reviewers: Sequence[str]) -> GitHubPull:
        """A reviewer is a login, or a team as `organisation/slug`. One refused reviewer would fail a joint request."""
        requested = [user.login for user in pull.requested_reviewers or () if user]
        requested += (f"{self.repo_name.partition('/')[0]}/{team.slug}" for team in pull.requested_teams or ())
        if COPILOT_DISPLAY_LOGIN in requested:
            requested.append(COPILOT_REVIEWER_LOGIN)
        for name in list_missing_names(dict.fromkeys(map(normalize_name, reviewers)), (*requested, pull.author)):
            login = COPILOT_REVIEWER_LOGIN if name == normalize_name(COPILOT_DISPLAY_LOGIN) else name
            fields = {"team_reviewers": [name.partition("/")[2]]} if "/" in name else {"reviewers": [login]}
            with suppress(Rejected, PermissionDenied):
                reply = await self.request_repo("POST", f"pulls/{pull.number}/requested_reviewers", fields)
                pull = replace(pull, requested_reviewers=reply.json(GitHubPull).requested_reviewers)
        return pull

    async def get_commit_identity(self) -> CommitIdentity:
        """An address with the account's id stays valid when the account is renamed."""
        if self._commit_identity is None:
            path = build_path("users", await self.whoami()) if self.app else "user"
            user, host = (await self.send_request("GET", path)).json(User), urlsplit(self.urls.site).hostname
            self._commit_identity = CommitIdentity(user.login, f"{user.id}+{user.login}@users.noreply.{host}")
        return self._commit_identity
