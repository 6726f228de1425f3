"""Calls the operations of Atlassian's Rovo MCP Server, version 2, and decodes their results."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from adapters.trackers.jira.mcp_session import Session
from adapters.trackers.jira.options import McpOptions, parse_site_url
from runtime.api import Connection, Rejected, SettingsError, Unavailable, UnexpectedReply
from runtime.tracker.http.reply import describe_decode_error

_RUNNER_ROLES = dict.fromkeys(("transitions", "comments", "changelog", "download"), "execute_read")
_RUNNER_ROLES["link"] = "execute_write"
"""By default, the server does not list these operations as tools. A generic tool runs them by name."""
_OPTIONAL_ROLES = ("link", "download", "execute_read", "execute_write")
_WRITE_ROLES = ("create_issue", "edit_issue", "transition", "comment", "edit_comment")


class _ErrorResult(Struct, rename="camel"):
    """Some errors arrive as an ordinary result, without the protocol's error flag."""

    error: bool
    message: str = ""
    status_code: int | None = None


class _Envelope(Struct):
    data: Raw


class RovoTools:
    """A role is a key of `ToolNames`."""

    def __init__(self, connection: Connection[McpOptions], session: Session) -> None:
        self._connection, self._session = connection, session
        self._names: dict[str, str] = msgspec.structs.asdict(connection.options.tool_names)
        self._listed_arguments: dict[str, set[str]] = {}

    async def check_tools(self) -> None:
        """List the server's tools. Raise `SettingsError` if one that the fleet needs is missing."""
        key = f"trackers.{self._connection.name}"
        try:
            self._listed_arguments = await self._session.list_tools()
        except Unavailable as error:
            if type(error) is not Unavailable:
                raise
            # An endpoint may be down temporarily, but a command that starts no server is a wrong setting.
            has_command = bool(self._connection.options.command)
            setting, error_type = ("command", UnexpectedReply) if has_command else ("endpoint", Unavailable)
            raise error_type(f"{key}.{setting} leads to no MCP server: {error}") from None
        if "addCommentToJiraIssue" in self._listed_arguments and not self._find_tool("comments"):
            raise SettingsError(
                f"{key} reaches version 1 of Rovo's tools. Use https://mcp.atlassian.com/v2/mcp in endpoint or command."
            )
        optional_roles = _OPTIONAL_ROLES + (_WRITE_ROLES if self._connection.read_only else ())
        for role, name in self._names.items():
            if role not in optional_roles and not self._find_tool(role):
                raise SettingsError(
                    f"{key}.tool_names.{role} is {name}, which the server does not offer to this credential; "
                    f"it has {', '.join(sorted(self._listed_arguments)[:40]) or 'no tools'}."
                )

    def _find_tool(self, role: str) -> str | None:
        names = (self._names[each] for each in (role, _RUNNER_ROLES.get(role, role)))
        return next((name for name in names if name in self._listed_arguments), None)

    async def call(self, role: str, **inputs: Any) -> list[str]:
        """Run the operation for `role` once, and return the text parts of its result."""
        if not self._listed_arguments:
            self._listed_arguments = await self._session.list_tools()
        name = self._names[role]
        if (tool := self._find_tool(role)) is None:
            self._listed_arguments = {}  # an administrator may grant it
            raise Rejected(
                f"The MCP server of tracker {self._connection.name} does not offer {name} to this credential."
            )
        arguments = inputs if tool == name else {"name": name, "inputs": inputs}
        if role != "whoami":
            arguments["cloudId"] = parse_site_url(self._connection.options.site)
        if "view" in self._listed_arguments[tool]:
            arguments.setdefault("view", "full")  # the default view omits properties
        texts = await self._session.call_tool(tool, arguments)
        for text in texts:
            with suppress(msgspec.DecodeError):
                if (result := msgspec.json.decode(text, type=_ErrorResult)).error:
                    status = f"status {result.status_code}: " if result.status_code else ""
                    raise self._session.build_tool_error(name, status + result.message)
        return texts

    async def request[T](self, role: str, shape: type[T], **inputs: Any) -> T:
        return self._decode_result(self._names[role], await self.call(role, **inputs), shape)

    def _decode_result[T](self, name: str, texts: Sequence[str], shape: type[T]) -> T:
        location = ""
        for text in sorted(texts, key=len, reverse=True):  # a server may put a short notice beside the result
            payload: str | Raw = text
            with suppress(msgspec.DecodeError):
                payload = msgspec.json.decode(text, type=_Envelope).data
            try:
                return msgspec.json.decode(payload, type=shape)
            except msgspec.ValidationError as error:
                location = location or f", at {describe_decode_error(error)}"
            except msgspec.DecodeError:
                continue
        subject = f"Tracker {self._connection.name} answered {name}"
        raise Unavailable(f"{subject} with something other than Jira's JSON{location}.")
