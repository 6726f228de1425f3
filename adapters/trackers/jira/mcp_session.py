"""A connection to an MCP server, which opens on first use and reopens after a failure."""

import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
import httpx
import httpx2
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp_types import INVALID_PARAMS, TextContent

from adapters.trackers.jira.options import McpOptions, build_authorization
from runtime.api import (
    Connection,
    NotFound,
    RateLimited,
    Rejected,
    Reply,
    SettingsError,
    TrackerError,
    Unauthorized,
    Unavailable,
    add_trust_advice,
    get_tls_context,
    mask_secrets,
    truncate_to_line,
)
from runtime.domain.errors import get_innermost_error
from runtime.tracker.http.limits import RateLimiter
from runtime.tracker.http.reply import DEFAULT_RETRY_AFTER, parse_http_date

TIMEOUT = 60
MAX_CONCURRENT_CALLS = 8

_STATUS = re.compile(r"(?:^|\b(?:status|(?:status)?code|http|error)\W{1,4})([45]\d\d)(?![\w-])", re.I)
_STATUS_PATTERNS = {
    401: re.compile(r"unauthori[sz]ed|authentication failed", re.I),
    429: re.compile(r"rate limit|too many requests", re.I),
    404: re.compile(r"issue does not exist|issue \S+ not found|can ?not find a comment", re.I),
    400: re.compile(r"bad request|forbidden|jql|cannot be set|not valid|invalid|is required|permission|scope", re.I),
}


def classify_tool_error(message: str, detail: str) -> TrackerError:
    """Classify a tool error by its text, `detail`. Unrecognized errors are transient, so that no write is abandoned."""
    inferred_statuses = (status for status, pattern in _STATUS_PATTERNS.items() if pattern.search(detail))
    status = int(match[1]) if (match := _STATUS.search(detail)) else next(inferred_statuses, 500)
    if "app is not installed" in detail:  # a 403 for every call, until the account signs in again
        return Unauthorized(message)
    if status == 429:
        return RateLimited(message, DEFAULT_RETRY_AFTER)
    if status in (408, 409) or status >= 500:
        return Unavailable(message)
    return {401: Unauthorized, 404: NotFound}.get(status, Rejected)(message)


class Session:
    def __init__(self, connection: Connection[McpOptions], tasks: TaskGroup) -> None:
        self._connection, self._tasks = connection, tasks
        self._settings_path = f"trackers.{connection.name}"
        self._authorization = connection.api_key and build_authorization(connection.api_key, connection.options.email)
        self._rate_limiter = RateLimiter(connection.name, ())
        self._semaphore, self._connect_lock = anyio.Semaphore(MAX_CONCURRENT_CALLS), anyio.Lock()
        self._client: Client | None = None
        self._closed = anyio.Event()
        self._clock_skew = 0.0
        self._http_error: TrackerError | None = None
        """The latest 401 or 429. The SDK's errors do not carry the status."""

    def now(self) -> float:
        return self._connection.now() + self._clock_skew

    def close(self) -> None:
        self._client = None
        self._closed.set()

    async def list_tools(self) -> dict[str, set[str]]:
        """Return the names of each tool's arguments, by the tool's name."""
        async with self._use_client("tools/list") as client:
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
        return {tool.name: set(tool.input_schema.get("properties") or ()) for tool in tools}

    async def call_tool(self, tool: str, arguments: Mapping[str, Any]) -> list[str]:
        """Call `tool` once, without retries, and return the text parts of its result."""
        async with self._use_client(tool) as client:
            result = await client.call_tool(tool, dict(arguments))
        texts = [part.text for part in result.content if isinstance(part, TextContent)]
        if result.is_error:
            raise self.build_tool_error(tool, " ".join(texts))
        return texts

    def build_tool_error(self, tool: str, detail: str) -> TrackerError:
        error = classify_tool_error(self._format_error(f"answered {tool} with", detail), detail[:2000])
        if isinstance(error, RateLimited):
            self._rate_limiter.pause(error.retry_after)
        return error

    def _format_error(self, action: str, detail: str) -> str:
        secrets = [self._connection.api_key.strip().rpartition(":")[2], self._authorization.partition(" ")[2]]
        detail = truncate_to_line(mask_secrets(detail, [secret for secret in secrets if len(secret) >= 8]), 300)
        return f"Tracker {self._connection.name} {action}: {detail.rstrip('.')}."

    @asynccontextmanager
    async def _use_client(self, subject: str) -> AsyncIterator[Client]:
        async with self._semaphore:
            await self._rate_limiter.acquire(is_write=False)
            client, previous_http_error, status = None, self._http_error, None
            try:
                with anyio.fail_after(TIMEOUT):
                    async with self._connect_lock:
                        client = self._client or await self._tasks.start(self._run_client)
                    yield client
                status = 200
            except Exception as error:  # the SDK passes on whatever its transports raise
                cause = get_innermost_error(error)
                if isinstance(cause, SettingsError):
                    raise cause from None
                if self._http_error and self._http_error is not previous_http_error:
                    raise self._http_error from None
                if isinstance(cause, MCPError) and cause.code == INVALID_PARAMS and client:
                    raise Rejected(self._format_error(f"refused {subject}", str(cause))) from None
                if client and client is self._client:
                    self.close()
                detail = add_trust_advice(str(cause)) or type(cause).__name__
                raise Unavailable(self._format_error(f"gave no answer to {subject}", detail)) from None
            finally:
                self._connection.observer.request("MCP", status)

    async def _run_client(self, task_status: TaskStatus[Client]) -> None:
        """Own the SDK's client, which must open and close in one task, and cancels it when the transport fails."""
        client, closed = None, anyio.Event()
        try:
            async with AsyncExitStack() as stack:
                is_stdio = bool(self._connection.options.command)
                server = self._build_stdio_parameters() if is_stdio else await self._create_http_transport(stack)
                client = await stack.enter_async_context(Client(server, validate_tool_results=False))
                self._client, self._closed = client, closed
                task_status.started(client)
                await closed.wait()
        except Exception:
            if client is None:  # later errors are raised by the calls that they interrupt
                raise
        finally:
            if self._client is client:
                self._client = None

    def _build_stdio_parameters(self) -> StdioServerParameters:
        options, token = self._connection.options, self._connection.api_key
        if unset := [name for name in options.env if name not in os.environ]:
            raise SettingsError(f"{self._settings_path}.env names {unset[0]}, which is not set.")
        env = {name: os.environ[name] for name in options.env} | ({"JIRA_API_TOKEN": token} if token else {})
        program, *arguments = options.command
        return StdioServerParameters(command=program, args=arguments, env=env, cwd=self._connection.folder)

    async def _create_http_transport(self, stack: AsyncExitStack) -> Any:
        if not (self._authorization.isascii() and self._authorization.isprintable()):
            raise SettingsError(f"{self._settings_path}.api_key contains a character that is not printable ASCII.")
        headers = {"authorization": self._authorization} if self._authorization else {}
        http = httpx2.AsyncClient(
            headers=headers,
            verify=get_tls_context(),
            timeout=TIMEOUT,
            event_hooks={"response": [self._inspect_response]},
        )
        url = self._connection.endpoint.strip()
        return streamable_http_client(url, http_client=await stack.enter_async_context(http))

    async def _inspect_response(self, response: httpx2.Response) -> None:
        if (date := parse_http_date(response.headers.get("date", ""))) is not None:
            self._clock_skew = date - self._connection.now()
        if response.status_code in (401, 429):
            subject, headers = f"Tracker {self._connection.name} answered", httpx.Headers(response.headers.raw)
            reply = Reply(subject=subject, status=response.status_code, headers=headers, body=b"", date=self.now())
            self._http_error = reply.error()
            if isinstance(self._http_error, RateLimited):
                self._rate_limiter.pause(self._http_error.retry_after)


@asynccontextmanager
async def open_session(connection: Connection[McpOptions]) -> AsyncIterator[Session]:
    caller_error = None
    async with anyio.create_task_group() as tasks:
        session = Session(connection, tasks)
        try:
            yield session
        except Exception as error:  # the task group would wrap the caller's error in a group
            caller_error = error
        finally:
            session.close()
    if caller_error:
        raise caller_error
