"""Finds, opens and reads merge requests."""

from typing import Any

from msgspec.structs import replace

from adapters.forge.cache import VersionedCache
from adapters.trackers.gitlab.accounts import Accounts
from adapters.trackers.gitlab.payloads import Project
from adapters.trackers.gitlab.pull_payloads import (
    Branch,
    ForgeSettings,
    MergeRequestDetail,
    Reviewer,
    build_pull_path,
    format_title,
)
from adapters.trackers.gitlab.quick_actions import escape_quick_actions
from runtime.api import Connection, Http, Pull, Unavailable, build_path

_DETAIL_QUERY = {"include_diverged_commits_count": "true", "include_rebase_in_progress": "true"}


class Pulls(Accounts):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self.pull_ids_by_head = VersionedCache[str]()

    async def get_forge_settings(self) -> ForgeSettings:
        return (await self.request_repo("GET", f"/{self.repo_path}")).json(ForgeSettings)

    async def get_merge_request(self, pull_id: str) -> MergeRequestDetail:
        """This request also starts the mergeability check, whose result a later one shows."""
        return (await self.request_repo("GET", build_pull_path(pull_id), params=_DETAIL_QUERY)).json(MergeRequestDetail)

    async def find_branch(self, branch: str) -> Branch | None:
        reply = await self.request_repo("GET", build_path("repository", "branches", branch), allow=(404,))
        return None if reply.status == 404 else reply.json(Branch)

    async def find_branch_tip(self, branch: str) -> str | None:
        return found.commit.id if (found := await self.find_branch(branch)) else None

    async def list_reviewers(self, pull_id: str) -> list[Reviewer]:
        return await self.list_rows(f"{build_pull_path(pull_id)}/reviewers", Reviewer)

    async def pull(self, pull_id: str) -> Pull:
        return await self.convert_merge_request(await self.get_merge_request(pull_id))

    async def find_pull(self, branch: str) -> Pull | None:
        if not branch:  # an empty filter would list every merge request
            return None
        rows = await self.list_rows("merge_requests", MergeRequestDetail, {"state": "opened", "source_branch": branch})
        for row in sorted(rows, key=lambda row: row.iid):
            # GitLab caches the rows of a list, so the merge request is read again.
            is_match = row.source_branch == branch and not row.is_from_fork
            if is_match and (pull := await self.pull(row.item_id)).state == "open":
                return pull
        return None

    async def open_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        return await self._create_pull(branch, base, format_title(title, is_draft=False), body)

    async def open_draft_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        return await self._create_pull(branch, base, format_title(title, is_draft=True), body)

    async def _create_pull(self, branch: str, base: str, title: str, body: str) -> Pull:
        settings = await self.get_forge_settings()
        fields = {
            "source_branch": branch,
            "target_branch": base,
            "target_project_id": (await self.get_project()).id,
            "title": title,
            "description": escape_quick_actions(body),
            # Only the web form applies these defaults of the project.
            "squash": settings.squash_option in ("default_on", "always"),
            "remove_source_branch": bool(settings.remove_source_branch_after_merge),
        }
        reply = await self.request_repo("POST", "merge_requests", fields, allow=(409,))
        if reply.status != 409:
            return await self.convert_merge_request(reply.json(MergeRequestDetail))
        if existing := await self.find_pull(branch):
            return existing
        raise Unavailable(
            f"Tracker {self.connection.name} has a merge request from {branch}, but does not list it yet."
        )

    async def convert_merge_request(self, merge_request: MergeRequestDetail) -> Pull:
        pull = merge_request.to_pull()
        if not merge_request.is_open:
            return pull
        if not (pull.head or pull.is_from_fork):
            pull = replace(pull, head=await self.find_branch_tip(pull.branch) or "")
        self.pull_ids_by_head.put(pull.head, pull.id)
        reviewers = await self.list_reviewers(pull.id) if merge_request.reviewers else ()
        return replace(
            pull,
            base_commit=await self.find_branch_tip(pull.base) or "",  # `diff_refs` has the tip as of the last push
            requested_reviewers=tuple(reviewer.user.username for reviewer in reviewers if reviewer.is_pending),
            fork_url=await self._find_fork_url(merge_request),
        )

    async def _find_fork_url(self, merge_request: MergeRequestDetail) -> str | None:
        """Return the clone URL of a fork that allows collaboration, relative to that of the project."""
        fork_id = merge_request.source_project_id
        if not (fork_id and merge_request.is_from_fork and merge_request.allow_collaboration):
            return None
        reply = await self.send_request("GET", build_path("projects", fork_id), allow=(403, 404))
        if reply.status >= 400:
            return None
        return f"{'../' * len(self.repo_name.split('/'))}{reply.json(Project).path_with_namespace}.git"
