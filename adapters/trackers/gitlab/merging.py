"""Rebases and merges merge requests. Every merge names its commit, and GitLab aborts a scheduled one on a push."""

from typing import Literal

import anyio

from adapters.trackers.gitlab.errors import build_refusal
from adapters.trackers.gitlab.pull_payloads import Commit, MergeRequestDetail, build_pull_path
from adapters.trackers.gitlab.pulls import Pulls
from runtime.api import Rejected, Reply, TrackerError, Unavailable
from runtime.domain.text.signature import parse_post

REBASE_POLL_DELAYS = (0.5, 1, 2, 4, 8)
_TRANSIENT_STATUSES = ("checking", "unchecked", "preparing", "approvals_syncing")
_REFUSAL_REASONS = {
    "ci_must_pass": "its pipeline must succeed",
    "commits_status": "it has no commits, or one of its branches is missing",
    "conflict": "it conflicts with its target branch",
    "discussions_not_resolved": "all of its threads must be resolved",
    "draft_status": "it is a draft",
    "merge_request_blocked": "it depends on another merge request",
    "merge_time": "it may be merged only after a set time",
    "need_rebase": "it must be rebased",
    "not_approved": "it lacks an approval that the project requires",
    "requested_changes": "a reviewer has requested changes",
    "status_checks_must_pass": "its external status checks must pass",
}


class Merges(Pulls):
    async def update_branch(self, pull_id: str, expected_head: str) -> None:
        """GitLab can only rebase. The route takes no head, but a rebase keeps a commit that is pushed meanwhile."""
        merge_request = await self.get_merge_request(pull_id)
        await self._check_open_at(merge_request, expected_head)
        if merge_request.diverged_commits_count == 0:
            return
        if merge_request.is_conflicted:
            raise Rejected(f"Merge request !{merge_request.iid} conflicts with {merge_request.target_branch}.")
        if not merge_request.rebase_in_progress:
            await self._check_own_commits(merge_request)
            reply = await self.request_repo("PUT", f"{build_pull_path(pull_id)}/rebase", allow=(409,))
            if reply.status == 409:
                raise Unavailable(f"Merge request !{merge_request.iid} is locked, so its rebase was not started.")
        for delay in REBASE_POLL_DELAYS:
            await anyio.sleep(delay)
            if not (merge_request := await self.get_merge_request(pull_id)).rebase_in_progress:
                if merge_request.merge_error and merge_request.diverged_commits_count:
                    raise Rejected(f"Merge request !{merge_request.iid}: {_get_merge_error(merge_request)}.")
                return

    async def _check_own_commits(self, merge_request: MergeRequestDetail) -> None:
        """Raise `Rejected` if a rebase might rewrite a person's commit."""
        user, pull = await self.get_current_user(), merge_request.to_pull()
        if pull.author == user.username and parse_post(pull.body).handle:
            commits = await self.list_rows(f"{build_pull_path(pull.id)}/commits", Commit)
            if len({(commit.author_email or "").lower() for commit in commits}) <= 1:
                return
        raise Rejected(
            f"GitLab can update merge request !{merge_request.iid} only by a rebase, which might rewrite a person's "
            "commits. Rebase it yourself."
        )

    async def merge_pull(self, pull_id: str, expected_head: str) -> Literal["merged", "scheduled"]:
        merge_request = await self.get_merge_request(pull_id)
        if expected_head == merge_request.sha and (outcome := _get_outcome(merge_request)):
            return outcome
        await self._check_open_at(merge_request, expected_head)
        fields = {"sha": expected_head, "squash": bool(merge_request.squash_on_merge)}
        if merge_request.detailed_merge_status == "ci_still_running":  # GitLab waits for more than `required_checks`
            # The last two are the names that the two routes had before GitLab 17.11.
            fields |= {"auto_merge": True, "merge_when_pipeline_succeeds": True, "when_pipeline_succeeds": True}
        if (await self.get_forge_settings()).has_merge_trains:  # the `merge` route would bypass the train
            method, target = "POST", f"merge_trains/{build_pull_path(pull_id)}"
        else:
            method, target = "PUT", f"{build_pull_path(pull_id)}/merge"
        reply = await self.request_repo(method, target, fields, allow=(400, 401, 405, 406, 409, 422))
        merge_request = await self.get_merge_request(pull_id)
        if expected_head == merge_request.sha and (outcome := _get_outcome(merge_request)):
            return outcome
        await self._check_open_at(merge_request, expected_head)
        raise await self._build_merge_error(merge_request, reply)

    async def _build_merge_error(self, merge_request: MergeRequestDetail, reply: Reply) -> TrackerError:
        status, prefix = merge_request.detailed_merge_status, f"Merge request !{merge_request.iid} cannot be merged"
        if reply.status == 401:  # the token was accepted by the request that followed
            return Rejected(
                f"{prefix} by {await self.whoami()}. Allow its role to merge in the branch rule of "
                f"{merge_request.target_branch}, or give it the Maintainer role."
            )
        if status in _TRANSIENT_STATUSES or status == "ci_still_running":
            return Unavailable(f"{prefix} yet: its status is {status}.")
        if status not in (None, "mergeable"):
            return Rejected(f"{prefix}: {_REFUSAL_REASONS.get(status or '', f'its status is {status}')}.")
        if merge_request.merge_error:
            return Rejected(f"{prefix}: {_get_merge_error(merge_request)}.")
        if reply.status < 400:
            return Rejected(f"{prefix}: GitLab accepted the request, but has neither merged nor scheduled it.")
        return build_refusal(reply, await self.get_token())

    async def _check_open_at(self, merge_request: MergeRequestDetail, expected_head: str) -> None:
        """Raise unless `merge_request` is open at `expected_head`. The branch is read too, as `sha` lags a push."""
        name, head = f"merge request !{merge_request.iid}", merge_request.sha
        if merge_request.state == "locked":
            raise Unavailable(f"GitLab is merging {name}.")
        if not merge_request.is_open:
            raise Rejected(f"The state of {name} is {merge_request.state}.")
        if head == expected_head and not merge_request.is_from_fork:
            head = await self.find_branch_tip(merge_request.source_branch)
        if not expected_head or head != expected_head:
            raise Rejected(f"The head of {name} is {head or 'missing'}, not {expected_head or 'empty'}.")

    async def cancel_merge(self, pull_id: str) -> None:
        """The route also removes a merge request from its train. It reports a failure with HTTP 201."""
        if not (await self.get_merge_request(pull_id)).is_merge_scheduled:
            return
        target = f"{build_pull_path(pull_id)}/cancel_merge_when_pipeline_succeeds"
        reply = await self.request_repo("POST", target, kind="idempotent", allow=(401, 406))
        if (merge_request := await self.get_merge_request(pull_id)).is_merge_scheduled:
            message = f"The auto-merge of merge request !{merge_request.iid} was not cancelled"
            raise (
                Rejected(f"{message}: the account may not merge it.")
                if reply.status == 401
                else Unavailable(f"{message}.")
            )


def _get_outcome(merge_request: MergeRequestDetail) -> Literal["merged", "scheduled"] | None:
    return "merged" if merge_request.state == "merged" else "scheduled" if merge_request.is_merge_scheduled else None


def _get_merge_error(merge_request: MergeRequestDetail) -> str:
    return " ".join((merge_request.merge_error or "").split())[:250].rstrip(".")
