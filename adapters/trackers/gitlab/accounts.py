"""Accounts: their ids, their roles, and whether they are bots."""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

from msgspec import Struct

from adapters.trackers.gitlab.api import PAGE_SIZE, GitLabApi
from adapters.trackers.gitlab.graphql import Nodes, build_global_id, parse_global_id
from adapters.trackers.gitlab.payloads import DEVELOPER, Member, Note, User
from runtime.api import Comment, Connection, Http, NotFound, Rejected, normalize_name

GUEST = 10
USER_LIFETIME = 3600
"""The seconds for which a username's id is cached. A name that is given up can be taken by another account."""
MAX_CACHED_USERS = 10_000
_BOTS_QUERY = "query Bots($ids: [ID!]) { users(ids: $ids, first: 100) { nodes { id bot } } }"


class CurrentUser(User, frozen=True):
    name: str | None = None
    commit_email: str | None = None


class _UserNode(Struct):
    id: str
    bot: bool


class _Bots(Struct):
    users: Nodes[_UserNode] | None = None


class AccountCache:
    """What one credential has read about accounts. The projects of an organisation share it."""

    def __init__(self) -> None:
        self.current_user: CurrentUser | None = None
        self.ids: dict[str, tuple[int, float]] = {}
        """By normalized username, the id and the time at which it was read."""
        self.is_bot: dict[int, bool] = {}


class Accounts(GitLabApi):
    def __init__(self, connection: Connection[Any], http: Http) -> None:
        super().__init__(connection, http)
        self.accounts = AccountCache()

    async def get_current_user(self) -> CurrentUser:
        if self.accounts.current_user is None:
            self.accounts.current_user = (await self.send_request("GET", "user")).json(CurrentUser)
        return self.accounts.current_user

    async def whoami(self) -> str:
        return (await self.get_current_user()).username

    async def find_user_id(self, username: str) -> int | None:
        name, now, own = normalize_name(username), self.connection.now(), self.accounts.current_user
        if own and normalize_name(own.username) == name:
            return own.id
        if (cached := self.accounts.ids.get(name)) and now - cached[1] < USER_LIFETIME:
            return cached[0]
        if not name:  # an empty filter would list every account
            return None
        users = (await self.send_request("GET", "users", params={"username": name})).json(list[User])
        if (user := next((user for user in users if normalize_name(user.username) == name), None)) is None:
            return None
        if len(self.accounts.ids) >= MAX_CACHED_USERS:
            self.accounts.ids.clear()
        self.accounts.ids[name] = user.id, now
        return user.id

    async def get_access_level(self, account: str) -> int:
        """Return the highest access level of `account`, also through groups, or 0 if it has none or is blocked."""
        if (user_id := await self.find_user_id(account)) is None:
            return 0
        try:
            return (await self.request_repo("GET", f"members/all/{user_id}")).json(Member).active_access_level
        except NotFound:
            return 0

    async def can_write(self, account: str) -> bool:
        try:
            access_level = await self.get_access_level(account)
        except Rejected as error:
            self.report_access_error(error)
            return False
        self.report_access_error(None)
        return access_level >= DEVELOPER

    async def is_member(self, account: str) -> bool:
        return await self.get_access_level(account) >= GUEST

    async def find_bot_ids(self, users: Iterable[User | None]) -> set[int]:
        """Return the ids of the bots among `users`. REST does not mark them, so each new account is looked up once."""
        by_id, own = {user.id: user for user in users if user}, self.accounts.current_user
        known = {user.id: True for user in by_id.values() if user.is_token_account}
        known |= {key: self.accounts.is_bot[key] for key in by_id.keys() & self.accounts.is_bot.keys()}
        if own:  # in shared mode it is also the person's account
            known.setdefault(own.id, False)
        for ids in batched(sorted(by_id.keys() - known.keys()), PAGE_SIZE, strict=False):
            data, _ = await self.send_graphql(
                _BOTS_QUERY, {"ids": [build_global_id("User", key) for key in ids]}, _Bots
            )
            found = {parse_global_id(node.id): node.bot for node in data.users.rows} if data.users else {}
            known |= {key: found.get(key, False) for key in ids}
        if len(self.accounts.is_bot) >= MAX_CACHED_USERS:
            self.accounts.is_bot.clear()
        self.accounts.is_bot |= known
        return {key for key in by_id if known[key]}

    async def convert_notes(self, item_id: str, notes: Sequence[Note]) -> list[Comment]:
        """Return one comment for each of `notes`, which belong to `item_id`."""
        bot_ids, url = await self.find_bot_ids(note.author for note in notes), self.build_item_url(item_id)
        return [note.to_comment(item_id, url, bool(note.author and note.author.id in bot_ids)) for note in notes]
