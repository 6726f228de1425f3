"""Updates and merges pull requests. It schedules no merge, as the server would then merge any later head."""

from typing import Literal

from msgspec import Struct

from adapters.forge.pulls import check_head
from adapters.trackers.forgejo.api import InternalServerError
from adapters.trackers.forgejo.payloads import ForgejoPull
from adapters.trackers.forgejo.pulls import Pulls
from runtime.api import Rejected, Reply, Unavailable


class _MergeSettings(Struct):
    default_merge_style: str = "merge"
    default_delete_branch_after_merge: bool = False
    allow_merge_commits: bool = False
    allow_squash_merge: bool = False
    allow_rebase: bool = False
    allow_rebase_explicit: bool = False
    allow_fast_forward_only_merge: bool = False

    def select_style(self) -> str:
        """Return the default style if it is allowed, else the first that is."""
        is_allowed = {
            "merge": self.allow_merge_commits,
            "rebase": self.allow_rebase,
            "rebase-merge": self.allow_rebase_explicit,
            "squash": self.allow_squash_merge,
            "fast-forward-only": self.allow_fast_forward_only_merge,
        }
        for style in filter(is_allowed.get, (self.default_merge_style, *is_allowed)):
            return style
        raise Rejected("The repository's settings allow no merge style.")


class Merges(Pulls):
    async def update_branch(self, pull_id: str, expected_head: str) -> None:
        pull = await self.get_pull_request(pull_id)
        check_head(pull, expected_head)  # the route takes no head, but a merge of the base discards no commit
        _check_open(pull)
        if await self.is_behind_base(pull):  # otherwise the server returns HTTP 500
            await self.request_repo("POST", f"pulls/{pull.number}/update", params={"style": "merge"})

    async def merge_pull(self, pull_id: str, expected_head: str) -> Literal["merged"]:
        pull = await self.get_pull_request(pull_id)
        check_head(pull, expected_head)
        if pull.merged:
            return "merged"
        _check_open(pull)
        settings = (await self.send_request("GET", self.repo_path)).json(_MergeSettings)
        style = settings.select_style()
        if style == "fast-forward-only" and await self.is_behind_base(pull):
            self.mark_branch_strict(pull.base.ref)
            raise Rejected(f"Pull request #{pull.number} is behind {pull.base.ref}, and cannot be fast-forwarded.")
        fields = {
            "Do": style,
            "head_commit_id": expected_head,
            "delete_branch_after_merge": settings.default_delete_branch_after_merge,
        }
        try:
            reply = await self.request_repo("POST", f"pulls/{pull.number}/merge", fields, allow=(403, 405, 409))
        except InternalServerError:  # also the reply for an open dependency
            if blocker_ids := [blocker.id for blocker in await self.blockers(pull_id) if not blocker.done]:
                raise Rejected(f"Pull request #{pull.number} depends on {blocker_ids[0]}, which is open.") from None
            raise
        # Forgejo returns HTTP 403 if it has merged, but may not delete the branch.
        if reply.status >= 400 and not (reply.status == 403 and (await self.get_pull_request(pull_id)).merged):
            raise await self._build_merge_error(pull, reply)
        return "merged"

    async def _build_merge_error(self, pull: ForgejoPull, reply: Reply) -> Rejected | Unavailable:
        message = reply.message.lower()
        if "try again later" in message and await self.detect_conflict(pull):
            return Rejected(f"Pull request #{pull.number} conflicts with {pull.base.ref}.")
        if "behind the base branch" in message:
            self.mark_branch_strict(pull.base.ref)
        is_transient = any(text in message for text in ("try again later", "push out of date", "already merged"))
        return (Unavailable if is_transient else Rejected)(str(reply.error()))

    async def cancel_merge(self, pull_id: str) -> None:
        pull = await self.get_pull_request(pull_id)
        await self.request_repo("DELETE", f"pulls/{pull.number}/merge", kind="idempotent", allow=(404,))


def _check_open(pull: ForgejoPull) -> None:
    if pull.state != "open":
        raise Rejected(f"Pull request #{pull.number} is closed.")
