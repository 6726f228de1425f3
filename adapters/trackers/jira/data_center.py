"""The operations in which Jira Data Center, with version 2 of the REST API, differs from Cloud.

Its payloads are translated to Cloud's form: wiki markup to a document, and a user name to an account id.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from adapters.trackers.jira.from_wiki import parse_wiki
from adapters.trackers.jira.offset_paging import OffsetPage, fetch_offset_page
from adapters.trackers.jira.options import Options
from adapters.trackers.jira.payloads import FIELDS, History, Issue, Named, Page, Payload, RawComment, User
from adapters.trackers.jira.rest import RestSite
from adapters.trackers.jira.site import PAGE_SIZE
from adapters.trackers.jira.to_adf import Node
from adapters.trackers.jira.to_wiki import to_wiki
from runtime.api import Connection, Http, NotFound, Rejected, build_path, normalize_name

MAX_RESULTS = 1000
"""The largest page, by Jira's default setting."""
MAX_SEPARATE_READS = 5
"""More issues than this are read by a search, which may lag."""
EPIC_LINK_TYPE = "com.pyxis.greenhopper.jira:gh-epic-link"


class _NamedUser(Payload, frozen=True):
    name: str


class _FieldSchema(Payload, frozen=True):
    custom: str = ""


class _Field(Payload, frozen=True):
    id: str
    schema: _FieldSchema = _FieldSchema()


class _FieldValues(Payload, frozen=True):
    fields: dict[str, Any] = msgspec.field(default_factory=dict)


@lru_cache(maxsize=256)  # every comment is returned again whenever its issue changes
def _parse_text(payload: bytes) -> Raw:
    """Return the document for `payload`, which is the JSON of a string with markup, or of null."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return Raw(msgspec.json.encode(parse_wiki(msgspec.json.decode(payload, type=str))))
    return Raw(b"null")


class DataCenterSite(RestSite):
    api_path = "rest/api/2"
    user_property = "name"

    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self._user_names = set(map(normalize_name, connection.trusted))
        """The users that `@name` mentions. Any other such word, as `@Override`, stays text."""
        self._names_by_key: dict[str, str] = {}
        self._epic_link_field: str | None = None

    def _encode_text(self, document: Node) -> str:
        return to_wiki(document, self._user_names)

    def _translate_user(self, user: User | None) -> User | None:
        if user is None or not user.name:
            return user
        self._user_names.add(normalize_name(user.name))
        self._names_by_key[user.key or user.name] = user.name
        return replace(user, account_id=user.name)

    def _translate_comment(self, comment: RawComment) -> RawComment:
        return replace(comment, author=self._translate_user(comment.author), body=_parse_text(bytes(comment.body)))

    def _translate_history(self, history: History) -> History:
        """The changelog names an assignee by key. The current one's is known from the issue's fields."""
        author = self._translate_user(history.author)
        items = [
            replace(edit, to=self._names_by_key.get(edit.to, edit.to)) if edit.field == "assignee" and edit.to else edit
            for edit in history.items
        ]
        return replace(history, author=author, items=items)

    def translate_issue(self, issue: Issue) -> Issue:
        fields, page, changelog = issue.fields, issue.fields.comment, issue.changelog
        fields = replace(
            fields,
            description=_parse_text(bytes(fields.description)),
            assignee=self._translate_user(fields.assignee),
            creator=self._translate_user(fields.creator),
            comment=page and replace(page, comments=list(map(self._translate_comment, page.comments))),
            attachment=fields.attachment
            and [replace(file, author=self._translate_user(file.author)) for file in fields.attachment],
        )
        changelog = changelog and replace(changelog, histories=list(map(self._translate_history, changelog.histories)))
        return replace(issue, fields=fields, changelog=changelog)

    async def fetch_account_id(self) -> str:
        return (await self._http.get(self._build_path("myself"), _NamedUser)).name

    async def find_account_error(self, names: Sequence[str]) -> str | None:
        """Report an unknown name as a problem, so that deleting a former teammate does not stop the fleet."""
        unknown_names = []
        for name in names:
            try:
                await self._http.request("GET", self._build_path("user"), params={"username": name})
            except NotFound:
                unknown_names.append(name)
            except Rejected:  # the account may not browse users
                break
        keys = f"trackers.{self._connection.name}.reviewer and trusted"
        message = f"{keys} take user names, and Jira has no user {', '.join(unknown_names)}."
        self._connection.observer.problem("user names", message if unknown_names else None)
        return None

    async def _search_editors(self, project_key: str, account_id: str) -> list[User]:
        async def search_users(permission: str) -> list[User]:
            # `username` also matches the start of other names, display names and email addresses.
            query = {"permissions": permission, "projectKey": project_key, "username": account_id}
            target = self._build_path("user", "permission", "search")
            users = await self._http.get(target, list[User], query | {"maxResults": str(MAX_RESULTS)})
            return [replace(user, account_id=user.name or "") for user in users]

        with suppress(Rejected):  # this route takes the permission's former key, and its schema lists no keys
            return await search_users("EDIT_ISSUE")
        return await search_users("EDIT_ISSUES")

    async def _search(self, jql: str, fields: Sequence[str], start: int, **options: object) -> OffsetPage:
        query = {"jql": jql, "fields": fields, "startAt": start, **options}
        query["maxResults"] = PAGE_SIZE if len(fields) > 1 else MAX_RESULTS
        page = await self._http.send("POST", self._build_path("search"), OffsetPage, query, "read")
        return replace(page, issues=list(map(self.translate_issue, page.issues)))

    async def search_issues(self, jql: str, fields: Sequence[str], token: str | None) -> Page:
        page = await fetch_offset_page(token, lambda start: self._search(jql, fields, start))
        return replace(page, precision=1)  # the index, and some databases, store whole seconds

    async def fetch_issue(self, issue_id: str, expand: str | None = None) -> Issue:
        return self.translate_issue(await super().fetch_issue(issue_id, expand))

    async def fetch_issues(self, ids: Sequence[str]) -> list[Issue]:
        found: dict[str, Issue] = {}
        numeric_ids = list(filter(str.isdecimal, ids))
        for batch in batched(numeric_ids if len(numeric_ids) > MAX_SEPARATE_READS else (), PAGE_SIZE, strict=False):
            # With validation, one deleted issue would fail the search.
            page = await self._search(f"id in ({', '.join(batch)})", FIELDS, 0, validateQuery=False)
            found |= {issue.id: issue for issue in page.issues}
        # An issue that the index lacks may exist nevertheless.
        return [*found.values(), *await super().fetch_issues([each for each in ids if each not in found])]

    async def fetch_history(self, issue_id: str) -> list[History]:
        """Data Center embeds the whole changelog, and has no route for its pages."""
        changelog = (await self.fetch_issue(issue_id, "changelog")).changelog
        return changelog.histories if changelog else []

    def _build_attachment_path(self, attachment_id: str, name: str) -> str:
        # The id selects the file. Tomcat refuses a path with an encoded slash, backslash or percent sign.
        return build_path("secure", "attachment", attachment_id, "".join(filter(str.isalnum, name)) or "file")

    async def fetch_parent(self, issue: Issue) -> Named | None:
        """Only a sub-task has a `parent`. An epic's key is in a custom field."""
        if issue.fields.parent:
            return issue.fields.parent
        if self._epic_link_field is None:
            fields = await self._http.get(self._build_path("field"), list[_Field])
            self._epic_link_field = next((field.id for field in fields if field.schema.custom == EPIC_LINK_TYPE), "")
        if not self._epic_link_field:
            raise Rejected("This Jira has no Epic Link field, so an issue cannot get a parent.")
        values = await self._http.get(
            self._build_path("issue", issue.id), _FieldValues, {"fields": self._epic_link_field}
        )
        return Named(key=str(key)) if (key := values.fields.get(self._epic_link_field)) else None

    async def set_parent(self, child: Issue, parent: Issue) -> None:
        """Unlike an edit of the Epic Link field, this route works if the field is on no screen."""
        target = f"rest/agile/1.0/{build_path('epic', parent.key, 'issue')}"
        try:
            await self._http.request("POST", target, json={"issues": [child.key]}, kind="idempotent")
        except Rejected as error:  # a 404 does not mean that either issue is deleted
            raise Rejected(
                f"Jira does not allow {child.key} below {parent.key}, which must be an epic. {error}"
            ) from None
