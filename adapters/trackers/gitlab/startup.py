"""The start-up check, the token's scopes and expiry, and the board's identity."""

from datetime import UTC, date, datetime, time

from msgspec import Struct

from adapters.trackers.gitlab.accounts import Accounts
from adapters.trackers.gitlab.payloads import DEVELOPER, Project
from adapters.trackers.gitlab.probe import Probe, Scope
from runtime.api import Rejected, UnexpectedReply

EXPIRY_WARNING_SECONDS = 7 * 86400
_GRAPHQL_PROBLEM = "cannot read the project through GraphQL, which needs the scope api and GitLab 17.4 or later"


class _Token(Struct):
    scopes: list[str] | None = None
    expires_at: str | None = None


class Startup(Accounts):
    _token_expiry_date: date | None = None

    async def get_board_uid(self) -> str:
        project = await self.get_repository()
        return f"{project.id}@{project.created_at}"

    async def check_settings(self) -> None:
        try:
            username = await self.whoami()
        except (UnexpectedReply, Rejected) as error:
            raise self.build_settings_error("endpoint", f"does not answer as GitLab does: {error}") from None
        project = await self._check_project()
        await self._check_token()
        await self._check_feed(project)
        if not self.connection.read_only:
            can_write = project.access_level >= DEVELOPER or await self.can_write(username)
            if not (can_write or project.archived):
                problem = f"belongs to {username}, who needs the Developer role or a higher one in {self.repo_name}"
                raise self.build_settings_error("api_key", problem)
            self.check_write_access(await self.get_project(), username, can_write)

    async def _check_project(self) -> Project:
        reply = await self.send_request("GET", self.repo_path, allow=(404,))
        if reply.status == 404:
            problem = f"names {self.repo_name}, which does not exist or is hidden from the credential"
            raise self.build_settings_error("repo", problem)
        project = reply.json(Project)
        repository = self.record_repository(project.to_repository(project.access_level >= DEVELOPER))
        self.has_issues = repository.has_issues
        if self.connection.needs_issues and not self.has_issues:
            raise self.build_settings_error("repo", f"names {self.repo_name}, whose issues are disabled")
        return project

    async def _check_feed(self, project: Project) -> None:
        """A fine-grained token may work with REST and not with GraphQL."""
        if not self.connection.is_polled:
            return
        probe = Probe(self, self.http.now())
        try:
            await probe.read_scope(Scope(project_ids=[project.id]))
        except Rejected as error:
            raise self.build_settings_error("api_key", f"{_GRAPHQL_PROBLEM}: {error}") from None
        if not probe.read_project_ids:
            raise self.build_settings_error("api_key", _GRAPHQL_PROBLEM)

    async def _check_token(self) -> None:
        """An OAuth token cannot read its own details, and a fine-grained token has permissions instead of scopes."""
        reply = await self.send_request("GET", "personal_access_tokens/self", allow=(400, 401, 403, 404))
        if reply.status >= 400:
            return
        token = reply.json(_Token)
        if not (self.connection.read_only or {"api", "granular"} & set(token.scopes or ["api"])):
            raise self.build_settings_error("api_key", "lacks the scope api")
        self._token_expiry_date = date.fromisoformat(token.expires_at[:10]) if token.expires_at else None
        self.report_token_expiry()

    def report_token_expiry(self) -> None:
        """Tell the operator if the token expires within a week. It sends no request."""
        if (expiry_date := self._token_expiry_date) is None:
            return
        if datetime.combine(expiry_date, time(), UTC).timestamp() - self.http.now() < EXPIRY_WARNING_SECONDS:
            key = f"trackers.{self.connection.name}.api_key"
            message = f"The token in {key} expires on {expiry_date} at 00:00 UTC. Replace it and restart the fleet."
            self.connection.observer.problem("token", message)
