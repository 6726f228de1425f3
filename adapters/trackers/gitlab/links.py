"""Links between issues."""

from collections.abc import Container, Sequence

from msgspec import Struct

from adapters.forge.payloads import decode_rows
from adapters.forge.repository import parse_number
from adapters.trackers.gitlab.api import GitLabApi
from adapters.trackers.gitlab.errors import Forbidden
from adapters.trackers.gitlab.ids import is_pull_id
from runtime.api import Blocker, Rejected, Relation


class _References(Struct):
    full: str


class _LinkedIssue(Struct):
    iid: int
    state: str
    project_id: int | None = None
    link_type: str | None = None
    references: _References | None = None


class IssueLinks(GitLabApi):
    async def blockers(self, item_id: str) -> Sequence[Blocker]:
        if is_pull_id(item_id):
            return ()
        reply = await self.request_repo("GET", f"issues/{parse_number(item_id)}/links")
        project_id = (await self.get_project()).id
        return [
            Blocker(
                row.references.full if row.references and row.project_id != project_id else str(row.iid),
                done=row.state == "closed",
            )
            for row in decode_rows(reply, _LinkedIssue)
            if row.link_type == "is_blocked_by"
        ]

    async def link(self, item_id: str, relation: Relation, other_id: str) -> None:
        if relation == "relates-to":
            await self.relate_issues(item_id, str(parse_number(other_id)))
        else:
            await super().link(item_id, relation, other_id)

    async def relate_issues(self, item_id: str, reference: str) -> None:
        """Two issues have at most one link, and any link relates them. See `split_reference` for `reference`."""
        await self._create_link(item_id, reference, "relates_to", allow=(409,))

    async def add_blocker(self, blocked_id: str, blocker_id: str) -> None:
        try:
            await self._create_link(blocked_id, blocker_id, "is_blocked_by")
        except Rejected as error:
            if isinstance(error, Forbidden) or "link_type" in str(error):  # the Community Edition lacks the value
                raise Rejected(f"Blocking links need GitLab Premium or Ultimate. {error}") from None
            raise

    async def _create_link(self, item_id: str, reference: str, link_type: str, allow: Container[int] = ()) -> None:
        full_name, iid = self.split_reference(reference)
        project = (await self.get_project()).id if self.is_own_repo(full_name) else full_name
        fields = {"target_project_id": project, "target_issue_iid": iid, "link_type": link_type}
        await self.request_repo("POST", f"issues/{parse_number(item_id)}/links", fields, allow=allow)
