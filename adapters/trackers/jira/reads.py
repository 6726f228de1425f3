"""Reading issues, and checking at start-up that they can be read."""

import re
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import Any

from msgspec.structs import replace

from adapters.trackers.jira.options import Options, parse_site_url, quote_values
from adapters.trackers.jira.payloads import (
    FIELDS,
    History,
    Issue,
    RawComment,
    is_marked_deleted,
    list_events,
    to_comment,
    to_item,
)
from adapters.trackers.jira.restrictions import WITHHELD_TEXT, is_withheld
from adapters.trackers.jira.site import Site
from runtime.api import (
    Comment,
    Connection,
    Item,
    NotFound,
    Rejected,
    SettingsError,
    Thread,
    Unauthorized,
    normalize_name,
)

_ID_OR_KEY = re.compile(r"(?:[A-Za-z]\w+-)?\d{1,18}", re.A)


class JiraReader:
    def __init__(self, connection: Connection[Any], site: Site) -> None:
        self.connection, self.site = connection, site
        self.options: Options = connection.options
        self.scope = self.options.build_scope(connection.labels.tracking)
        self.site_url = parse_site_url(self.options.site or connection.endpoint)
        self._project_keys = frozenset(self.options.keys)
        self._account: str | None = None

    def convert_issue(self, issue: Issue) -> Item:
        return to_item(issue, self.site_url, self.options.blocks_link)

    def convert_comments(self, comments: Iterable[RawComment], item: Item) -> list[Comment]:
        converted = []
        for raw_comment in filterfalse(is_marked_deleted, comments):
            comment = to_comment(raw_comment, item.id, item.url)
            is_readable = not is_withheld(raw_comment, self.options.comment_visibility)
            converted.append(comment if is_readable else replace(comment, body=WITHHELD_TEXT))
        return sorted(converted, key=lambda comment: (comment.position, comment.id))

    def is_in_scope(self, issue: Issue) -> bool:
        """Return True if `issue` is in a configured project. An issue keeps its id when it moves to another one."""
        return not self._project_keys or issue.key.rpartition("-")[0] in self._project_keys

    async def fetch_issue(self, item_id: str, expand: str | None = None) -> Issue:
        if not self.is_in_scope(issue := await self.site.fetch_issue(item_id, expand)):
            raise NotFound(f"{issue.key} is not in a project of the tracker {self.connection.name}.")
        return issue

    async def whoami(self) -> str:
        self._account = self._account or await self.site.fetch_account_id()
        return self._account

    async def candidates(self) -> Sequence[Item]:
        return await self._search_items("statusCategory != Done")

    async def in_states(self, states: Sequence[str]) -> Sequence[Item]:
        try:
            return await self._search_items(f"status in ({quote_values(states)})") if states else []
        except Rejected:  # one unknown status name fails the whole query
            names = set(map(normalize_name, states))
            return [item for item in await self.candidates() if normalize_name(item.state) in names]

    async def list_closed_items(self, since: float) -> Sequence[Item]:
        minutes = max(int(self.site.now() - since), 0) // 60 + 2  # a date would be read in the account's time zone
        return await self._search_items(f'statusCategory = Done AND updated >= "-{minutes}m"')

    async def _search_items(self, clause: str) -> list[Item]:
        items: dict[str, Item] = {}
        token = None
        while True:
            page = await self.site.search_issues(f"{self.scope} AND {clause} ORDER BY key", FIELDS, token)
            items |= {issue.id: self.convert_issue(issue) for issue in page.issues}
            if not (token := page.next_page_token):
                return list(items.values())

    async def fetch(self, ids: Sequence[str]) -> Sequence[Item]:
        issues = await self.site.fetch_issues(list(filter(_ID_OR_KEY.fullmatch, ids)))
        by_reference = {name: issue for issue in filter(self.is_in_scope, issues) for name in (issue.id, issue.key)}
        return [self.convert_issue(by_reference[name.upper()]) for name in ids if name.upper() in by_reference]

    async def read(self, item: Item) -> Thread:
        issue = await self.site.add_links(await self.fetch_issue(item.id, "changelog"))
        item = self.convert_issue(issue)
        comments = self.convert_comments(await self.fetch_all_comments(issue), item)
        events = sorted(list_events(await self._fetch_history(issue, item)), key=lambda event: event.position)
        return Thread(replace(item, comment_count=len(comments)), tuple(comments), tuple(events))

    async def fetch_all_comments(self, issue: Issue) -> list[RawComment]:
        embedded = issue.fields.comment
        return embedded.comments if embedded and embedded.is_complete else await self.site.fetch_comments(issue)

    async def _fetch_history(self, issue: Issue, item: Item) -> list[History]:
        embedded = issue.changelog.histories if issue.changelog else []
        is_complete = issue.changelog is not None and len(embedded) >= issue.changelog.total
        # A status issue's changelog holds every version of its description, and decides nothing.
        if is_complete or item.has(self.connection.labels.tracking):
            return embedded
        return await self.site.fetch_history(issue.id)

    async def prepare_labels(self, extra: Sequence[str], create: bool) -> Sequence[str]:
        """Check only the spelling of the labels: Jira creates a label on first use."""
        prefix = f"trackers.{self.connection.name}"
        entries = [(f"{prefix}.labels.{key}", label) for key, label in self.connection.labels.by_key().items()]
        for key, label in [*entries, *((f"hands_to, for an agent on {prefix},", label) for label in extra)]:
            if len(words := label.split()) > 1:
                raise SettingsError(f'{key} has a space, which no Jira label can hold; write "{"-".join(words)}".')
        return ()

    async def check(self) -> None:
        try:
            message = self._find_local_error() or await self._find_site_error()
        except Unauthorized as error:
            message = f"api_key, with email, is not accepted: {error}"
        if message:
            raise SettingsError(f"trackers.{self.connection.name}.{message.rstrip('.')}.")

    def _find_local_error(self) -> str | None:
        labels, words = self.connection.labels, set(re.split(r"""[\s"'(),=]+""", normalize_name(self.options.filter)))
        for label in (labels.ready, labels.hold, *labels.owned):
            if normalize_name(label) in words:
                return f"jql must not test the label {label}, or an issue would leave the results during its run"
        return None

    async def _find_site_error(self) -> str | None:
        try:
            if message := await self.site.find_account_error(self.connection.trusted):
                return message
            await self.whoami()
        except Rejected as error:
            return f"endpoint does not answer as Jira does: {error}"
        if message := await self.site.find_settings_error():
            return message
        try:
            page = await self.site.search_issues(f"{self.scope} ORDER BY key", ("updated", "project"), None)
        except Rejected as error:
            return f"{'jql' if self.options.filter else 'projects'} cannot be searched: {error}"
        renamed = [issue.fields.project.key for issue in page.issues if not self.is_in_scope(issue)]
        return f"projects must name the project by its present key, {renamed[0]}" if renamed else None
