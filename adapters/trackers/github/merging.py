"""Updates and merges pull requests. It never enables auto-merge, which would also merge a later head."""

import re
from typing import Literal

from msgspec import Struct

from adapters.forge.pulls import check_head
from adapters.trackers.github.limits import reject_if_denied
from adapters.trackers.github.options import Options
from adapters.trackers.github.payloads import GitHubPull
from adapters.trackers.github.pulls import Pulls
from runtime.api import Connection, Http, Rejected, Unavailable

MERGE_STATE_LAG = 30
"""Seconds allowed for a pull request's merge state to reflect the approval or check that just completed it."""
_METHOD_REFUSED = re.compile(r"are not allowed|must not contain merge commits|can't be rebased", re.I)
_MERGE_RACE = re.compile(r"base branch was modified|already in progress", re.I)
_REFUSAL_REASONS = {
    "behind": "it is behind",
    "blocked": "it does not meet every rule of",
    "dirty": "it conflicts with",
}
_METHODS_QUERY = """query($owner: String!, $name: String!) { repository(owner: $owner, name: $name) {
  viewerDefaultMergeMethod merge: mergeCommitAllowed squash: squashMergeAllowed rebase: rebaseMergeAllowed
} }"""


class _MergeSettings(Struct, rename="camel"):
    viewer_default_merge_method: str
    merge: bool
    squash: bool
    rebase: bool


def _check_open(pull: GitHubPull) -> None:
    if pull.state != "open":
        raise Rejected(f"Pull request #{pull.number} is closed.")


class Merges(Pulls):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._blocked_times: dict[str, float] = {}
        """For each head whose merge is being retried, when GitHub first reported it as blocked."""

    async def update_branch(self, pull_id: str, expected_head: str) -> None:
        """GitHub creates the merge commit shortly after its reply."""
        pull = await self.get_pull_request(pull_id)
        check_head(pull, expected_head)
        _check_open(pull)
        try:
            with reject_if_denied():
                await self.request_repo(
                    "PUT", f"pulls/{pull.number}/update-branch", {"expected_head_sha": expected_head}
                )
        except Rejected as error:
            if "no new commits" not in str(error):
                raise

    async def merge_pull(self, pull_id: str, expected_head: str) -> Literal["merged", "scheduled"]:
        pull = await self.get_pull_request(pull_id)
        check_head(pull, expected_head)
        if pull.merged:
            return "merged"
        _check_open(pull)
        if pull.draft:
            raise Rejected(f"Pull request #{pull.number} is a draft.")
        if pull.stack is not None:
            raise Rejected(f"Pull request #{pull.number} is part of a stack, which a person must merge.")
        with reject_if_denied():
            queue = await self.get_queue_state(pull)
            if not queue.is_merge_queue_enabled:
                self._check_rules(pull)
                await self._merge_directly(pull)
                return "merged"
            if not queue.is_in_merge_queue:  # a later push removes it from the queue
                await self.mutate("enqueuePullRequest", pullRequestId=pull.node_id, expectedHeadOid=expected_head)
        return "scheduled"

    def _check_rules(self, pull: GitHubPull) -> None:
        """GitHub would let an administrator's token, or an app on a bypass list, merge against the rules."""
        now, state = self.http.now(), pull.mergeable_state
        blocked_time = self._blocked_times.pop(pull.head.sha, now)
        if state == "blocked" and now - blocked_time < MERGE_STATE_LAG:
            self._blocked_times[pull.head.sha] = blocked_time
        elif reason := _REFUSAL_REASONS.get(state):
            raise Rejected(f"Pull request #{pull.number} cannot be merged: {reason} {pull.base.ref}.")
        if state not in ("clean", "unstable", "has_hooks"):
            raise Unavailable(f"GitHub does not show pull request #{pull.number} as mergeable yet.")

    async def _merge_directly(self, pull: GitHubPull) -> None:
        """Classic branch protection may forbid a method too, which only the refusal of a merge shows."""
        refusal = Rejected(f"The settings of {self.repo_name} allow no merge method on {pull.base.ref}.")
        for method in await self._list_merge_methods(pull.base.ref):
            try:
                await self.request_repo(
                    "PUT", f"pulls/{pull.number}/merge", {"sha": pull.head.sha, "merge_method": method}
                )
                return
            except Rejected as error:
                if _MERGE_RACE.search(str(error)):
                    raise Unavailable(str(error)) from None
                if not _METHOD_REFUSED.search(str(error)):
                    raise
                refusal = error
        raise refusal

    async def _list_merge_methods(self, base: str) -> list[str]:
        """Return the allowed methods, starting with the one that GitHub's merge button offers the account."""
        settings = await self.query_repository(_METHODS_QUERY, _MergeSettings)
        methods = [method for method in await self.list_permitted_merge_methods(base) if getattr(settings, method)]
        return sorted(methods, key=lambda method: method != settings.viewer_default_merge_method.lower())

    async def cancel_merge(self, pull_id: str) -> None:
        pull = await self.get_pull_request(pull_id)
        try:
            with reject_if_denied():
                if pull.state == "open" and pull.auto_merge is not None:
                    await self.mutate("disablePullRequestAutoMerge", pullRequestId=pull.node_id)
                if pull.state == "open" and (await self.get_queue_state(pull)).is_in_merge_queue:
                    await self.mutate("dequeuePullRequest", id=pull.node_id)
        except Rejected:
            if (await self.pull(pull_id)).is_merge_scheduled:  # otherwise it was withdrawn or merged meanwhile
                raise
