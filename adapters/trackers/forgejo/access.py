"""Who can write to the repository, as far as a token that is no administrator's can find out.

Only an administrator may read another account's permission, and that omits what a team grants for single units. Every
token can list the assignees: the accounts that can write, and also the members of teams that only read pull requests.
"""

from msgspec import Struct

from adapters.forge.payloads import User, decode_rows
from adapters.trackers.forgejo.api import ForgejoApi
from runtime.api import Rejected, Unauthorized, build_path, normalize_name

_WRITE_LEVELS = ("write", "admin", "owner")


class _Team(Struct):
    id: int
    permission: str = "none"
    units_map: dict[str, str] | None = None

    @property
    def can_write(self) -> bool:
        if self.permission in ("admin", "owner") or not self.units_map:
            return self.permission in _WRITE_LEVELS
        return any(self.units_map.get(unit) in _WRITE_LEVELS for unit in ("repo.code", "repo.issues", "repo.pulls"))

    @property
    def is_assignable(self) -> bool:
        units = self.units_map or {"repo.pulls": self.permission}
        is_reader = "read" in (units.get("repo.pulls"), units.get("repo.issues"))  # Gitea 1.27 counts issues too
        return is_reader or any(level in _WRITE_LEVELS for level in units.values())


class _OrganisationRole(Struct):
    is_owner: bool = False


class Access(ForgejoApi):
    async def can_write(self, account: str) -> bool:
        if normalize_name(account) == normalize_name(await self.whoami()):
            return (await self.get_repository()).can_push
        if await super().can_write(account):
            return True
        try:
            if not await self._is_listed("assignees", account):
                return False
            reply = await self.request_repo("GET", "teams", allow=(405,))  # HTTP 405 if a user owns the repository
        except Rejected as error:
            self.report_access_error(error)
            return False
        self.report_access_error(None)
        teams = [] if reply.status == 405 else decode_rows(reply, _Team)
        has_readers = any(team.is_assignable and not team.can_write for team in teams)
        return not has_readers or await self._is_confirmed_writer(account, teams)

    async def is_member(self, account: str) -> bool:
        return await super().is_member(account) or await self._is_listed("assignees", account)

    def handle_permission_refusal(self, error: Rejected) -> None:
        """Ignore `error`: it is the usual response to a token that is no administrator's."""

    async def _is_listed(self, target: str, account: str) -> bool:
        users = decode_rows(await self.request_repo("GET", target), User)  # the server does not paginate it
        return normalize_name(account) in (normalize_name(user.login) for user in users)

    async def _is_confirmed_writer(self, account: str, teams: list[_Team]) -> bool:
        """Return True if the assignee `account` is provably in a team that writes, or in none that only reads."""
        owner = self.repo_name.partition("/")[0]
        try:
            role = await self.http.get(build_path("users", account, "orgs", owner, "permissions"), _OrganisationRole)
            if role.is_owner:
                return True
            # The server shows the members of an organisation or a team only to its own members.
            own_account, organisation = await self.whoami(), ("orgs", owner)
            if not await self._has_member(organisation, own_account):
                return False
            if not await self._has_member(organisation, account):
                return True
            could_be_reader = False
            for team in (team for team in teams if team.can_write or team.is_assignable):
                is_in_team = await self._has_member(("teams", str(team.id)), account)
                if is_in_team and team.can_write:
                    return True
                could_be_reader |= is_in_team is not False and not team.can_write
        except Rejected, Unauthorized:  # a hidden organisation, or a token without the scope `read:organization`
            return False
        return not could_be_reader

    async def _has_member(self, group: tuple[str, str], account: str) -> bool | None:
        """Return None if the token may not see the members of `group`."""
        reply = await self.send_request("GET", build_path(*group, "members", account), allow=(303, 403, 404))
        return None if reply.status in (303, 403) else reply.status < 300
