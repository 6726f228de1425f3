"""The start-up check: the address, the credential and its scopes, the team, and the trusted accounts."""

from uuid import uuid4

from adapters.trackers.linear.credentials import is_pasted_token
from adapters.trackers.linear.payloads import Page, Payload, User
from adapters.trackers.linear.scope import ENDPOINT, ScopedApi
from runtime.api import NotFound, Rejected, Unauthorized, Unavailable, UnexpectedReply, normalize_name

_PROBE_WRITE_ACCESS = "mutation Probe($id: String!) { found: commentDelete(id: $id) { success } }"
_ACCOUNT = """query Account($name: String!) {
  found: users(first: 10, includeDisabled: true, filter: {or: [
    {displayName: {eqIgnoreCase: $name}}, {email: {eqIgnoreCase: $name}}, {name: {eqIgnoreCase: $name}}
  ]}) { nodes { displayName } }
}"""


class StartupCheck(ScopedApi):
    async def check(self) -> None:
        try:
            await self._check_scope()
            for name in self.connection.trusted:
                await self._check_username(name.strip())
            if not self.connection.read_only:
                await self._check_write_access()
        except Unauthorized as error:
            expected = "the app's client secret" if self.app_tokens else "a valid key that can read and write"
            raise self.make_settings_error("api_key", f"must be {expected}. {error}") from None
        if self.app_tokens:
            await self._check_app()
        if self.connection.is_polled:
            await self._report_limitations()

    async def _check_write_access(self) -> None:
        """No comment has the id, and Linear checks the credential's scopes first."""
        try:
            await self.request_one(_PROBE_WRITE_ACCESS, {"id": str(uuid4())}, Payload, write=True)
        except NotFound:
            pass
        except Rejected as error:
            if "scope" in str(error).lower():
                raise Unauthorized(f"It lacks the scope `write`. {error}") from None

    async def _check_app(self) -> None:
        viewer = (await self.get_scope()).viewer
        for scope, is_granted in (("app:assignable", viewer.is_assignable), ("app:mentionable", viewer.is_mentionable)):
            if not is_granted:
                message = f"names the app {viewer.display_name}, which lacks the scope `{scope}`"
                raise self.make_settings_error("client_id", f"{message}: check its installation in Linear's settings.")
        if not self.connection.trusted:
            raise self.make_settings_error("reviewer", "is missing, and an app takes no delegated issue without it.")

    async def _report_limitations(self) -> None:
        connection, viewer = self.connection, (await self.get_scope()).viewer
        key, message = f"trackers.{connection.name}.api_key", None
        if is_pasted_token(connection):
            message = (
                f"{key} is an OAuth access token, which expires, usually after 24 hours, and cannot be renewed. "
                "Set client_id, with the app's client secret as api_key, or use a personal API key."
            )
        elif connection.options.client_id and not self.app_tokens:
            message = (
                f"{key} is a personal API key, so client_id has no effect. Set api_key to the app's client secret."
            )
        connection.observer.problem("credential", message)
        message = (
            f"The app {viewer.display_name} has no agent sessions. In its settings in Linear, enable webhooks with "
            '"Agent session events", and restart. Or set activities = "off".'
        )
        is_missing = viewer.app and not viewer.supports_agent_sessions and connection.options.activities != "off"
        connection.observer.problem("agent session settings", message if is_missing else None)

    async def _check_scope(self) -> None:
        try:
            await self.get_scope()
        except (UnexpectedReply, Rejected) as error:
            if self.connection.endpoint != ENDPOINT:
                raise self.make_settings_error("endpoint", f"does not answer as Linear's API does. {error}") from None
            if isinstance(error, Rejected):
                raise
            raise Unavailable(str(error)) from None  # the default endpoint is correct, so this is an outage

    async def _check_username(self, name: str) -> None:
        """Reject a trusted `name` that no account has: anyone could register it and would then be trusted."""
        if not name or name.startswith("integration:"):
            return
        users = (await self.request_one(_ACCOUNT, {"name": name.removeprefix("@")}, Page[User])).nodes
        if normalize_name(name) not in [normalize_name(user.display_name) for user in users]:
            hint = f"write {users[0].display_name!r}" if users else "use the one in that person's profile"
            raise self.make_settings_error("reviewer", f"or trusted names {name!r}, which is not a username: {hint}.")
