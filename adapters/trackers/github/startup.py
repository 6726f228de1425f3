"""The credential's account, permissions, and the start-up check."""

from adapters.trackers.github.api import GitHubApi
from adapters.trackers.github.limits import PermissionDenied, ValidationFailed
from runtime.api import Rejected, UnexpectedReply, normalize_name


class Startup(GitHubApi):
    async def whoami(self) -> str:
        return (await self.app.get_grant()).login if self.app else await super().whoami()

    async def get_board_uid(self) -> str:
        repository = await self.get_repository()
        return f"{repository.id}@{repository.created_at}"

    async def can_write(self, account: str) -> bool:
        if self.app and normalize_name(account) == normalize_name((grant := await self.app.get_grant()).login):
            return grant.permissions.get("issues") == "write"
        return await super().can_write(account)

    async def check_pull_permission(self) -> None:
        """A classic token's scope is checked at start-up. GitHub lists no permissions of a fine-grained token."""
        if self.app:
            if (grant := await self.app.get_grant()).permissions.get("pull_requests") != "write":
                self.app.discard_token(grant.token)  # the next token has a permission that is granted meanwhile
                raise PermissionDenied(f"The app {grant.login} lacks the permission Pull requests: write.")
        elif "x-oauth-scopes" not in (await self.send_request("GET", self.repo_path)).headers:
            try:
                await self.probe_pull_creation()
            except PermissionDenied:
                raise PermissionDenied(
                    f"The token lacks the permission Pull requests: write for {self.repo_name}."
                ) from None
            except ValidationFailed:
                return

    async def check_settings(self) -> None:
        try:
            login = await self.whoami()
        except (UnexpectedReply, Rejected) as error:
            raise self.build_settings_error("endpoint", f"does not answer as GitHub does: {error}") from None
        reply = await self.send_request("GET", self.repo_path, allow=(404,))
        repository = self.check_repository(reply)
        await self.request_repo("GET", "issues", params={"per_page": 1})
        if self.connection.read_only:
            return
        can_write = await self.can_write(login) if self.app else repository.can_push
        self.check_write_access(repository, login, can_write)
        scopes = reply.headers.get("x-oauth-scopes")  # only a classic token has scopes
        if scopes is not None and not {"repo", "public_repo"} & set(scopes.replace(",", " ").split()):
            raise self.build_settings_error("api_key", "lacks the scope repo")
