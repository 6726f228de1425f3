"""The token's account, and the start-up check."""

from datetime import datetime

from adapters.trackers.forgejo.account import Account
from adapters.trackers.forgejo.labels import LabelCatalog
from runtime.api import Rejected, Unavailable, UnexpectedReply


class Startup(LabelCatalog):
    async def get_board_uid(self) -> str:
        repository = await self.get_repository()
        created_at = datetime.fromisoformat(repository.created_at).timestamp() if repository.created_at else 0
        return f"{repository.id}@{created_at:.0f}"

    async def check_settings(self) -> None:
        login = (await self.identify_token(self._check_account)).account.login
        repository = self.check_repository(await self.send_request("GET", self.repo_path, allow=(403, 404)))
        if not self.connection.read_only:
            self.check_write_access(repository, login, repository.can_push)
        await self.request_repo("GET", "labels", params={"page": 1, "limit": 1})
        await self.list_organisation_labels()
        await self.get_page_size()
        if not self.connection.read_only:
            # This tests the token's scope, which the server checks first. No comment has the id 0.
            await self.request_repo("DELETE", "issues/comments/0", allow=(404,))

    async def check_pull_permission(self) -> None:
        await self.probe_pull_creation()  # HTTP 403 without the scope `write:repository`
        reply = await self.request_repo("GET", "pulls", params={"page": 1, "limit": 1}, allow=(403, 404))
        repository = await self.get_repository() if reply.status >= 400 else None
        if repository and repository.has_pull_requests and not repository.empty:
            raise Rejected(f"{await self.whoami()} has no access to the pull requests of {self.repo_name}; grant it.")

    async def _check_account(self) -> Account:
        """Return the token's account, or raise `SettingsError` for a wrong endpoint or a disabled account."""
        try:
            reply = await self.http.request("GET", "user", allow={*range(300, 600)} - {401, 429})
        except UnexpectedReply as error:
            raise self.build_settings_error("endpoint", f"cannot be used: {error}") from None
        if reply.status >= 500:
            raise Unavailable(f"{reply.subject} with {reply.status}.")
        if reply.status == 403:
            problem = "belongs to an account that may not sign in, or must change its password"
            raise self.build_settings_error("api_key", problem)
        try:
            return reply.json(Account)
        except Unavailable:
            raise self.build_settings_error("endpoint", "is not the address of a Forgejo or Gitea server") from None
