"""Verifies, before any run, that the credential can open and merge merge requests."""

import re

from msgspec import Struct

from adapters.forge.pulls import PROBE_BRANCH
from adapters.trackers.gitlab.errors import Forbidden
from adapters.trackers.gitlab.pulls import Pulls
from runtime.api import Rejected

_ADMINISTRATOR = 60


class MergeGrant(Struct, frozen=True):
    """A role, or on a paid tier an account, a group or a custom role."""

    access_level: int | None = None
    user_id: int | None = None
    group_id: int | None = None
    member_role_id: int | None = None

    def may_include(self, user_id: int, access_level: int) -> bool:
        """Return False only if the account certainly lacks the grant. The level 0 means "No one"."""
        if self.user_id:
            return self.user_id == user_id
        is_unknown = self.group_id or self.member_role_id or self.access_level in (None, _ADMINISTRATOR)
        return bool(is_unknown) or 0 < (self.access_level or 0) <= access_level


class BranchRule(Struct, frozen=True):
    name: str
    merge_access_levels: list[MergeGrant] | None = None

    def matches_branch(self, branch: str) -> bool:
        return bool(re.fullmatch(".*".join(map(re.escape, self.name.split("*"))), branch))


class PullAccessCheck(Pulls):
    async def check_pull_permission(self) -> None:
        """Request a merge request from a branch into itself. GitLab checks role and token before it refuses that."""
        if (await self.get_forge_settings()).merge_requests_access_level == "disabled":
            raise Rejected(f"Merge requests are disabled in {self.repo_name}; enable them under Settings > General.")
        fields = {"source_branch": PROBE_BRANCH, "target_branch": PROBE_BRANCH, "title": "Permission check"}
        try:
            await self.request_repo("POST", "merge_requests", fields, kind="read", allow=(400, 409, 422))
        except Forbidden:
            raise Rejected(f"{await self.whoami()} needs the Developer role in {self.repo_name}.") from None

    async def check_merge_access(self, branch: str) -> None:
        """An account may merge if it may push. Of several rules that match `branch`, the most permissive applies."""
        if (found := await self.find_branch(branch)) is None or found.can_push:
            return
        try:
            rules = await self.list_rows("protected_branches", BranchRule)
        except Forbidden:
            return
        user, matches = await self.get_current_user(), [rule for rule in rules if rule.matches_branch(branch)]
        access_level = await self.get_access_level(user.username)
        grants = (grant for rule in matches for grant in rule.merge_access_levels or ())
        if matches and access_level and not any(grant.may_include(user.id, access_level) for grant in grants):
            raise Rejected(
                f"{user.username} may not merge into {branch} of {self.repo_name}. Allow its role to merge in the "
                f"branch rule {matches[0].name}, or give it a role that the rule allows."
            )
