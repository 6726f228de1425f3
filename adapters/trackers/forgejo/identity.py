"""The name and email address that the server maps to the token's account."""

from urllib.parse import urlsplit

from msgspec import Struct

from adapters.forge.payloads import decode_rows
from adapters.trackers.forgejo.account import Account, Accounts
from adapters.trackers.forgejo.api import get_site_url
from runtime.api import CommitIdentity, build_path


class _Settings(Struct):
    hide_email: bool = True


class _Comment(Struct):
    user: Account | None = None


class Identity(Accounts):
    async def get_commit_identity(self) -> CommitIdentity:
        owner = await self.get_token_owner()
        account, is_private = owner.account, True
        if owner.has_user_scope:
            account = await self.http.get("user", Account)
            is_private = (await self.http.get("user/settings", _Settings)).hide_email or not account.email
        email = await self._get_noreply_address(account.login) if is_private else account.email
        return CommitIdentity(account.full_name.strip() or account.login, email)

    async def _get_noreply_address(self, login: str) -> str:
        """The server shows this address only to anonymous readers, and for the author of a comment."""
        target = build_path("users", login)
        reply = await self.http.request("GET", target, headers={"authorization": ""}, allow=(401, 403, 404))
        if reply.status == 200 and (email := reply.json(Account).email):
            return email
        reply = await self.request_repo("GET", "issues/comments", params={"page": 1, "limit": 10})
        domains = (comment.user.email.partition("@")[2] for comment in decode_rows(reply, _Comment) if comment.user)
        default_domain = f"noreply.{urlsplit(get_site_url(self.connection)).hostname}"
        return f"{login.lower()}@{next(filter(None, domains), default_domain)}"
