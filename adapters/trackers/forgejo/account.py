"""Finds the token's account. A Forgejo token for specific repositories cannot have the scope that `/user` needs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec import Struct

from adapters.forge.payloads import Label, decode_rows
from adapters.trackers.forgejo.api import ForgejoApi, MissingScope, Options
from runtime.api import Connection, Http, Reply, Unauthorized, build_path


class Account(Struct, frozen=True):
    login: str
    full_name: str = ""
    email: str = ""
    active: bool = False
    is_admin: bool = False
    """The server sets these two only for the token's own account, or for every account if that is an administrator."""


class TokenOwner(Struct, frozen=True):
    account: Account
    has_user_scope: bool


@dataclass
class SharedCache:
    """What is the same for many repositories, and is therefore not read for each."""

    token_owner: TokenOwner | None = None
    page_size: int | None = None
    labels_by_owner: dict[str, list[Label]] = field(default_factory=dict)


class Accounts(ForgejoApi):
    def __init__(self, connection: Connection[Options], http: Http) -> None:
        super().__init__(connection, http)
        self.cache = SharedCache()

    async def whoami(self) -> str:
        return (await self.get_token_owner()).account.login

    async def get_token_owner(self) -> TokenOwner:
        return self.cache.token_owner or await self.identify_token(lambda: self.http.get("user", Account))

    async def identify_token(self, read_account: Callable[[], Awaitable[Account]]) -> TokenOwner:
        """`read_account` requests `/user`."""
        try:
            owner = TokenOwner(await read_account(), has_user_scope=True)
        except MissingScope as error:
            owner = TokenOwner(await self._find_among_assignees(error), has_user_scope=False)
        self.cache.token_owner = owner
        return owner

    async def _find_among_assignees(self, error: MissingScope) -> Account:
        """A token that cannot administer the repository may read the permission of its own account, and no other.

        A token for specific repositories never can administer one, even if its account is an administrator.
        """
        if (await self._request_if_permitted("branch_protections")).status != 403:
            raise error
        reply = await self._request_if_permitted("assignees")
        accounts = decode_rows(reply, Account) if reply.status == 200 else []
        administrators = [account for account in accounts if account.is_admin]
        for account in administrators or (account for account in accounts if account.active):
            target = build_path("collaborators", account.login, "permission")
            if (await self._request_if_permitted(target)).status == 200:
                return account
        raise Unauthorized(
            f"{error} Without that scope, its account must be a collaborator or team member who can write to "
            f"{self.repo_name}."
        )

    async def _request_if_permitted(self, target: str) -> Reply:
        return await self.send_request("GET", f"{self.repo_path}/{target}", allow=(403, 404))
