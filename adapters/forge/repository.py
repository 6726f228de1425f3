"""Requests to one repository."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from adapters.forge.payloads import Repository
from runtime import api
from runtime.api import (
    COORDINATION_ID,
    MAX_PAGES,
    Connection,
    Http,
    NotFound,
    Rejected,
    Reply,
    RequestKind,
    SettingsError,
    UnexpectedReply,
    build_path,
    normalize_name,
)

Query = Mapping[str, str | int]


class RequestOptions(TypedDict, total=False):
    """Keyword arguments that are passed on to `Http.request`."""

    params: Query
    kind: RequestKind
    allow: Container[int]
    download: bool


def parse_number(text: str) -> int:
    """Parse an id for a URL, or raise `NotFound`. A server would read other text as 0, or as another route."""
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise NotFound(f"{text[:40]!r} is not a valid issue, comment or run number.")
    return int(text)


class RepositoryApi(ABC):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        self.connection = connection
        self.http = http
        self.repo_name: str = connection.options.repo
        self._repositories: Sequence[api.Repository] = ()
        self.has_issues = True
        """As the start-up check found it."""

    @property
    @abstractmethod
    def site_url(self) -> str:
        """The address of the server's pages and of git, with no trailing slash."""

    @property
    def repo_path(self) -> str:
        return build_path("repos", *self.repo_name.split("/"))

    async def send_request(
        self, method: str, path: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        return await self.http.request(method, path, json=json, **options)

    async def request_repo(
        self, method: str, target: str, json: object = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        """Send a request to `target`, which is relative to `repo_path` unless it starts with a slash."""
        old_name, is_absolute = self.repo_name, target.startswith("/")
        try:
            path = target if is_absolute else f"{self.repo_path}/{target}"
            return await self.send_request(method, path, json, **options)
        except (Rejected, UnexpectedReply) as error:
            if self.is_repository_error(method, error):
                await self.get_repository()
            if is_absolute or self.repo_name == old_name:
                raise
        return await self.request_repo(method, target, json, **options)  # it was not applied under the old name

    def is_repository_error(self, method: str, error: Rejected | UnexpectedReply) -> bool:
        """Return True if `error` may be due to a rename or to lost access, which must not look like a deleted issue."""
        return isinstance(error, NotFound)

    @abstractmethod
    async def get_repository(self) -> Repository:
        """Fetch the repository, or raise `Unavailable` if the credential cannot use it."""

    @abstractmethod
    async def list_rows[Row](self, target: str, row_type: type[Row]) -> list[Row]:
        """Return the rows of every page of `target`."""

    def get_repositories(self) -> Sequence[api.Repository]:
        return self._repositories

    def record_repository(self, repository: Repository) -> Repository:
        """Store `repository` for `get_repositories`, and return it."""
        if (listed := (repository.to_repository(self.site_url, COORDINATION_ID),)) != self._repositories:
            self._repositories = listed
        return repository

    def split_reference(self, reference: str) -> tuple[str, int]:
        """Return the repository's full name and the number, from `number` or `owner/name#number`."""
        full_name, _, number = reference.rpartition("#")
        return full_name or self.repo_name, parse_number(number)

    def build_issue_target(self, reference: str) -> str:
        """Return the `target` of the issue `reference` for `request_repo`. It may be in another repository."""
        full_name, number = self.split_reference(reference)
        prefix = "" if self.is_own_repo(full_name) else f"/{build_path('repos', *full_name.split('/'))}/"
        return f"{prefix}issues/{number}"

    async def get_token(self) -> str:
        return self.connection.api_key.strip()

    def is_own_repo(self, full_name: str) -> bool:
        return normalize_name(full_name) == normalize_name(self.repo_name)

    def find_repository_problem(self, reply: Reply) -> str | None:
        """Return a clause that says why `reply`, from `repo_path`, is not the configured repository, or None."""
        if reply.status >= 400:
            return "which does not exist or is hidden from the credential"
        full_name = reply.json(Repository).full_name
        if not self.is_own_repo(full_name):
            return f"which has moved to {full_name}; put that in trackers.{self.connection.name}.repo and restart"
        return None

    def build_settings_error(self, key: str, problem: str) -> SettingsError:
        return SettingsError(f"trackers.{self.connection.name}.{key} {problem.rstrip('.')}.")

    def build_page_limit_error(self, target: str) -> Rejected:
        return Rejected(f"Tracker {self.connection.name} lists more than {MAX_PAGES} pages of {target}.")
