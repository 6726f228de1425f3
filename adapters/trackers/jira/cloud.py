"""The operations in which Jira Cloud, with version 3 of the REST API, differs from Data Center."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

from adapters.trackers.jira.payloads import (
    FIELDS,
    CurrentUser,
    History,
    HistoryPage,
    Issue,
    IssueReference,
    Page,
    Payload,
    User,
)
from adapters.trackers.jira.rest import RestSite
from adapters.trackers.jira.site import PAGE_SIZE, collect_history
from runtime.api import Rejected, Unauthorized


class _Batch(Payload, frozen=True):
    issues: list[Issue]
    issue_errors: tuple[IssueReference, ...] = ()


class CloudSite(RestSite):
    api_path = "rest/api/3"
    user_property = "accountId"
    # A lease renewal is an edit, and must not send email to watchers.
    comment_edit_query = (("notifyUsers", "false"),)

    async def fetch_account_id(self) -> str:
        return (await self._http.get(self._build_path("myself"), CurrentUser)).account_id

    async def find_settings_error(self) -> str | None:
        if message := await super().find_settings_error():
            return message
        # Only a token with scopes uses this gateway, and Jira does not report its scopes.
        if "/ex/jira/" in self._connection.endpoint and not self._connection.read_only:
            try:
                with suppress(Rejected):  # Jira itself refuses an issue without fields
                    await self._http.request("POST", self._build_path("issue"), json={"fields": {}})
            except Unauthorized:
                return "api_key lacks the scope write:jira-work"
        return None

    def _build_permission_query(self, names: Sequence[str]) -> dict[str, Any]:
        return {"permissions": ",".join(names)}

    async def _search_editors(self, project_key: str, account_id: str) -> list[User]:
        query = {"permissions": "EDIT_ISSUES", "projectKey": project_key, "accountId": account_id}
        return await self._http.get(self._build_path("user", "permission", "search"), list[User], query)

    async def search_issues(self, jql: str, fields: Sequence[str], token: str | None) -> Page:
        size = PAGE_SIZE if len(fields) > 1 else 5000
        query = {"jql": jql, "fields": fields, "maxResults": size} | ({"nextPageToken": token} if token else {})
        return await self._http.send("POST", self._build_path("search", "jql"), Page, query, "read")

    async def fetch_issues(self, ids: Sequence[str]) -> list[Issue]:
        issues = []
        for batch_ids in batched(ids, PAGE_SIZE, strict=False):
            query = {"issueIdsOrKeys": batch_ids, "fields": FIELDS}
            batch = await self._http.send("POST", self._build_path("issue", "bulkfetch"), _Batch, query, "read")
            # `issue_errors` had a transient failure or made the reply too large. Deleted issues are only omitted.
            issues += batch.issues + await super().fetch_issues([failed.id for failed in batch.issue_errors])
        return issues

    async def fetch_history(self, issue_id: str) -> list[History]:
        async def fetch_page(start: int) -> HistoryPage:
            query = {"startAt": start, "maxResults": PAGE_SIZE}
            return await self._http.get(self._build_path("issue", issue_id, "changelog"), HistoryPage, query)

        return await collect_history(fetch_page)

    def _build_attachment_path(self, attachment_id: str, name: str) -> str:
        """It redirects to a signed URL on Atlassian's media host."""
        return self._build_path("attachment", "content", attachment_id)
