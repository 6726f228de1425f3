"""Attributes an issue's text to its editors. Planners, Reporters and assignees can edit any author's issue.

System notes name the editors. They are in English in every locale, and nobody can edit or delete them.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple

import anyio
from msgspec import Struct
from msgspec.structs import replace

from adapters.trackers.gitlab.accounts import Accounts
from adapters.trackers.gitlab.graphql import Nodes, ProjectNodes, build_global_id, compute_digest, format_time
from adapters.trackers.gitlab.payloads import Issue, Note, User, get_username
from runtime.api import Connection, Http, Unavailable

BATCH_SIZE = 50
NOTE_DELAY = 5
"""The seconds for which an edit may be visible without its system note, which GitLab saves in a later transaction."""
MAX_CACHED_ISSUES = 50_000
_TITLE_NOTE = re.compile(r"(?:<p>)?changed title")
_DESCRIPTION_NOTE = re.compile(r"changed the description")
_CHECKLIST_NOTE = re.compile(r"marked the (?:checklist item|task) ")
"""It replaces the note "changed the description", even if the edit also changed other text."""
_ISSUE_FIELDS = (
    "nodes { iid projectId title description updatedAt updatedBy { username } notes(filter: ONLY_ACTIVITY, last: 50) "
    "{ nodes { body author { username } } pageInfo { hasPreviousPage } } }"
)
_PROJECT_QUERY = f"""query Editors($ids: [ID!], $iids: [String!]) {{
  projects(ids: $ids, first: 1) {{ nodes {{ issues(iids: $iids, first: 100) {{ {_ISSUE_FIELDS} }} }} }}
}}"""
_GROUP_QUERY = f"""query GroupEditors($path: ID!, $iids: [String!], $after: Time, $before: Time) {{
  group(fullPath: $path) {{
    issues(includeSubgroups: true, iids: $iids, createdAfter: $after, createdBefore: $before, first: 100) {{
      {_ISSUE_FIELDS}
    }}
  }}
}}"""


class Activity(NamedTuple):
    """A system note."""

    username: str
    body: str


class _Account(Struct, frozen=True):
    username: str


class _NoteNode(Struct, frozen=True):
    body: str
    author: _Account | None = None


class IssueNode(Struct, frozen=True, rename="camel"):
    iid: str
    title: str
    updated_at: datetime
    notes: Nodes[_NoteNode]
    project_id: int | None = None
    description: str | None = None
    updated_by: _Account | None = None

    def list_activities(self) -> list[Activity]:
        return [Activity(each.author.username if each.author else "", each.body) for each in self.notes.rows]


class _Container(Struct, frozen=True):
    issues: Nodes[IssueNode] | None = None


class _GroupData(Struct, frozen=True):
    group: _Container | None = None


class _Attribution(NamedTuple):
    title_digest: str
    description_digest: str
    title_editor: str | None = None
    usernames: tuple[str, ...] = ()
    """The accounts that the text counts as written by, if that is not its author alone."""


def find_title_editor(activities: Sequence[Activity]) -> str | None:
    return next((each.username for each in reversed(activities) if _TITLE_NOTE.match(each.body)), None)


def list_description_editors(activities: Sequence[Activity], ignored_username: str | None) -> tuple[set[str], bool]:
    """Return who last saved the description and who checked a box since, and whether `activities` has that save.

    A save replaces the earlier editors, unless it is by `ignored_username`.
    """
    editors = set[str]()
    for username, body in reversed(activities):
        if _CHECKLIST_NOTE.match(body):
            editors.add(username)
        elif _DESCRIPTION_NOTE.match(body) and username != ignored_username:
            return editors | {username}, True
    return editors, False


def _compute_digests(issue: Issue | IssueNode) -> tuple[str, str]:
    return compute_digest(issue.title), compute_digest(issue.description or "")


def _list_nodes(containers: Iterable[_Container | None]) -> list[IssueNode]:
    return [node for each in containers if each and each.issues for node in each.issues.rows]


class Editors(Accounts):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self._attributions: dict[int, _Attribution] = {}
        """By the id of the issue."""

    def needs_editors(self, issue: Issue) -> bool:
        """Return False if `issue` was never updated, is untrusted in any case, or has the text that was last read."""
        cached = self._attributions.get(issue.id)
        if cached and cached[:2] == _compute_digests(issue):
            return False
        return issue.updated_at != issue.created_at and issue.author_can_write is None

    async def fetch_issue_nodes(self, issues: Sequence[Issue], group: str = "") -> dict[tuple[int, int], IssueNode]:
        """Return nodes by project id and iid. `issues` are of this project, or consecutive rows of `group`."""
        nodes = []
        for batch in batched(issues, BATCH_SIZE, strict=False):
            variables: dict[str, object] = {"iids": sorted({str(issue.iid) for issue in batch})}
            if group:
                times = [issue.created_at.timestamp() for issue in batch]
                variables |= {"path": group, "after": format_time(min(times)), "before": format_time(max(times) + 1)}
                nodes += _list_nodes([(await self.send_graphql(_GROUP_QUERY, variables, _GroupData))[0].group])
            else:
                variables["ids"] = [build_global_id("Project", (await self.get_project()).id)]
                data, _ = await self.send_graphql(_PROJECT_QUERY, variables, ProjectNodes[_Container])
                nodes += _list_nodes(data.rows)
        return {(node.project_id or 0, int(node.iid)): node for node in nodes}

    def record_own_issue(self, issue: Issue) -> None:
        """`issue` is the reply to its creation, so it has no editor."""
        self._store_attribution(issue, _Attribution(*_compute_digests(issue)))

    def record_own_description(self, issue: Issue, description: object) -> None:
        """`issue` is the reply to an update that sent `description`. It saves a query for each heartbeat."""
        cached, digests = self._attributions.get(issue.id), _compute_digests(issue)
        is_own_text = isinstance(description, str) and description.strip() == (issue.description or "").strip()
        if is_own_text and cached and not cached.usernames and cached.title_digest == digests[0]:
            self._store_attribution(issue, _Attribution(*digests, cached.title_editor))

    async def attribute_issue(self, issue: Issue, node: IssueNode | None = None) -> Issue:
        """Return `issue` with the author that its text counts as. `node` is from `fetch_issue_nodes`.

        An editor without write access replaces an author who has it, so the core decides whether to trust that editor.
        Several accounts without it are joined into a name that matches no account.
        """
        if self.needs_editors(issue):
            node = await self._read_settled_node(issue, node)
            issue = replace(issue, title=node.title, description=node.description)  # the text that its notes cover
            self._store_attribution(issue, await self._build_attribution(issue, node))
        elif issue.id not in self._attributions:
            self._store_attribution(issue, _Attribution(*_compute_digests(issue)))
        usernames = self._attributions[issue.id].usernames
        return replace(issue, author=User(0, " and ".join(usernames))) if usernames else issue

    def _store_attribution(self, issue: Issue, attribution: _Attribution) -> None:
        if len(self._attributions) >= MAX_CACHED_ISSUES:
            self._attributions.clear()
        self._attributions[issue.id] = attribution

    async def _read_settled_node(self, issue: Issue, node: IssueNode | None) -> IssueNode:
        """Return a node that has the system note of every edit by an account without write access."""
        node = node or await self._fetch_issue_node(issue)
        if await self._may_lack_note(issue, node):
            await anyio.sleep(NOTE_DELAY)
            earlier_digests, node = _compute_digests(node), await self._fetch_issue_node(issue)
            if _compute_digests(node) != earlier_digests and await self._may_lack_note(issue, node):
                raise Unavailable(f"#{issue.iid} was edited again while its editors were read.")
        is_older = node.updated_at.timestamp() < int(issue.updated_at.timestamp())
        if is_older and _compute_digests(node) != _compute_digests(issue):
            raise Unavailable(f"GraphQL does not show the latest edit of #{issue.iid} yet.")
        return node

    async def _fetch_issue_node(self, issue: Issue) -> IssueNode:
        if not (nodes := await self.fetch_issue_nodes([issue])):
            raise Unavailable(f"GraphQL does not show #{issue.iid} of {self.repo_name}, so its editors are unknown.")
        return next(iter(nodes.values()))

    async def _may_lack_note(self, issue: Issue, node: IssueNode) -> bool:
        if node.updated_by is None or self.http.now() - node.updated_at.timestamp() > NOTE_DELAY:
            return False
        username = node.updated_by.username
        return username != issue.author_name and not await self._has_write_access(username)

    async def _has_write_access(self, username: str) -> bool:
        return username == await self.whoami() or await self.can_write(username)

    async def _build_attribution(self, issue: Issue, node: IssueNode) -> _Attribution:
        author, digests, cached = issue.author_name, _compute_digests(issue), self._attributions.get(issue.id)
        own_username = await self.whoami()
        ignored_username = None if own_username == author else own_username  # an agent's edit approves no text
        activities = node.list_activities()
        editors, has_save = list_description_editors(activities, ignored_username)
        title_editor = find_title_editor(activities)
        if node.notes.page_info.has_previous_page:
            if title_editor is None and has_save and cached and cached.title_digest == digests[0]:
                title_editor = cached.title_editor
            elif title_editor is None or not has_save:
                notes = await self.list_rows(f"issues/{issue.iid}/notes", Note, {"sort": "asc"})
                activities = [Activity(get_username(note.author), note.body or "") for note in notes if note.system]
                editors, _ = list_description_editors(activities, ignored_username)
                title_editor = find_title_editor(activities)
        names = {name or get_username(None) for name in (*editors, title_editor) if name is not None} - {author}
        usernames = [name for name in sorted(names) if not await self._has_write_access(name)]
        if usernames and not await self._has_write_access(author):
            usernames.insert(0, author)
        return _Attribution(*digests, title_editor, tuple(usernames))
