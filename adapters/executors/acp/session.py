"""One ACP session with one agent process."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import anyio
from acp import AGENT_METHODS, PROTOCOL_VERSION, WIRE_VALIDATION_CONTEXT, RequestError
from acp.core import Connection
from acp.schema import (
    AgentCapabilities,
    InitializeResponse,
    LoadSessionResponse,
    NewSessionResponse,
    PromptResponse,
    SessionConfigOptionSelect,
    SessionConfigSelectOption,
    Usage,
)
from anyio.abc import Process, TaskGroup
from pydantic import BaseModel, ValidationError

from adapters.executors.acp.client import AcpClient
from adapters.executors.acp.extensions import SET_MODEL, UsageTransport, list_model_ids
from adapters.executors.acp.failures import translate_error
from adapters.executors.acp.normalization import normalize_prompt_result, normalize_session_result
from adapters.executors.acp.transport import Message, ProcessTransport
from adapters.executors.acp.updates import UpdateHandler
from runtime.api import (
    OUTPUT_DRAIN_TIMEOUT,
    STREAM_ERRORS,
    AgentError,
    AgentRateLimited,
    HttpMcpEndpoint,
    Image,
    InterruptIgnored,
    Listener,
    OutputReader,
    ProviderOutage,
    RunSpec,
    SavedSession,
    SessionOverflow,
    SessionUnusable,
    TurnEnd,
    build_exit_error,
)
from runtime.domain.model.settings import FLEET_MCP_SERVER

OPEN_TIMEOUT = 180.0
"""Seconds to open a session."""
INTERRUPT_TIMEOUT = 10.0
"""Seconds to end a turn after an interrupt."""
USAGE_TIMEOUT = 1.0
"""Seconds to report the usage of an abandoned turn."""
EXIT_TIMEOUT = 3.0
"""Seconds to save the session and exit. Codex takes two."""


class AcpSession:
    def __init__(self, process: Process, listener: Listener) -> None:
        self.remembers = self.accepts_images = False
        self._process, self._listener = process, listener
        self._saved = SavedSession("")
        self._turn_scope: anyio.CancelScope | None = None
        self._prompt_answered = anyio.Event()
        self._prompt_answered.set()
        self._interrupted = self._is_restoring = False
        log_text = partial(listener.said, "stderr")
        self._stderr = OutputReader(process.stderr, log_text)
        self._transport = ProcessTransport(process, log_text)
        self._client = AcpClient(self._transport.fail)
        # `connect_to_agent` would build a router and its validators for each connection.
        self._connection = Connection(self._client.handle_message, UsageTransport(self._transport, self._end_turn))

    def start_tasks(self, tasks: TaskGroup) -> None:
        tasks.start_soon(self._stderr.drain)
        tasks.start_soon(self._disconnect_after_exit)

    async def open(self, run: RunSpec, mode: str, config: Mapping[str, str]) -> None:
        """Resume `run.resume` or create a session, then set `mode`, `run.model` and the options in `config`."""
        with anyio.move_on_after(OPEN_TIMEOUT):
            result = await self._open_session(run, await self._initialize())
            self._listener.remember(self._saved)
            # Not every agent keeps these across a restart.
            if mode:
                await self._set_mode(result, mode)
            if run.model:
                await self._set_model(result, run.model)
            for option_id, value in config.items():
                await self._set_option(option_id, value)
            return
        error_class = SessionUnusable if self._is_restoring else AgentError
        raise error_class(f"The agent opened no ACP session within {OPEN_TIMEOUT:g} s. {self._stderr.tail}".strip())

    async def prompt(self, text: str) -> TurnEnd:
        return await self.prompt_with_images(text, ())

    async def prompt_with_images(self, text: str, images: Sequence[Image]) -> TurnEnd:
        if not self._prompt_answered.is_set():
            raise InterruptIgnored("The agent is still busy with an earlier turn")
        handler = self._client.update_handler or UpdateHandler(self._listener, self._saved)
        handler.begin_turn()
        self._client.update_handler, self._client.grants_permissions = handler, True
        self._interrupted, self._prompt_answered = False, anyio.Event()
        try:
            with anyio.CancelScope() as self._turn_scope:
                await self._run_turn(text, images, handler)
                self.remembers = True
                return TurnEnd("interrupted" if self._interrupted else "ended", handler.text)
        finally:
            self._turn_scope, self._client.grants_permissions = None, False
        raise InterruptIgnored(f"The agent did not stop within {INTERRUPT_TIMEOUT:g} s of being interrupted")

    async def interrupt(self) -> None:
        if self._turn_scope and not self._interrupted:
            self._interrupted, self._client.grants_permissions = True, False
            self._turn_scope.deadline = anyio.current_time() + INTERRUPT_TIMEOUT
            with anyio.move_on_after(INTERRUPT_TIMEOUT):
                await self._cancel_turn()

    async def close(self) -> None:
        """Let the agent exit by itself, even if the caller is cancelled. The launcher kills what remains."""
        with anyio.CancelScope(shield=True):
            if not self._prompt_answered.is_set() and self._process.returncode is None:
                with anyio.move_on_after(USAGE_TIMEOUT):
                    await self._cancel_turn()
                    await self._prompt_answered.wait()
            with anyio.move_on_after(EXIT_TIMEOUT), suppress(*STREAM_ERRORS):
                assert self._process.stdin is not None
                await self._process.stdin.aclose()
                await self._process.wait()
                await self._transport.wait_until_drained()
            await self._connection.close()

    async def _initialize(self) -> AgentCapabilities:
        method, client_info = AGENT_METHODS["initialize"], {"name": "boardmate", "version": "1"}
        params = {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": {}, "clientInfo": client_info}
        response = _validate_result(method, await self._send_request(method, params), InitializeResponse)
        if (version := response.protocol_version) != PROTOCOL_VERSION:
            raise AgentError(f"The agent speaks ACP version {version}, and Boardmate needs version {PROTOCOL_VERSION}")
        capabilities = response.agent_capabilities
        if not (capabilities and capabilities.mcp_capabilities and capabilities.mcp_capabilities.http):
            raise AgentError('The agent cannot use MCP over HTTP, so it would have no tools; try `kind = "command"`')
        self.accepts_images = bool(capabilities.prompt_capabilities and capabilities.prompt_capabilities.image)
        return capabilities

    async def _open_session(self, run: RunSpec, capabilities: AgentCapabilities) -> Message:
        """Return the result of the request. Its modes and options are validated only if one is to be set."""
        params = {"cwd": str(run.place.workspace), "mcpServers": _list_mcp_servers(run)}
        can_resume = capabilities.session_capabilities and capabilities.session_capabilities.resume
        for method, is_supported in (
            (AGENT_METHODS["session_resume"], can_resume),
            (AGENT_METHODS["session_load"], capabilities.load_session),
        ):
            if run.resume and is_supported:
                self._is_restoring = True
                restored = await self._restore_session(method, params | {"sessionId": run.resume.id})
                self._is_restoring = False
                if restored is not None:
                    self._saved, self.remembers = run.resume, True
                    return restored
        method = AGENT_METHODS["session_new"]
        result = await self._send_request(method, params)
        identity = {key: value for key, value in result.items() if key == "sessionId"}
        if not (session_id := _validate_result(method, identity, NewSessionResponse).session_id):
            raise AgentError("The agent opened a session without an id")
        self._saved = SavedSession(session_id)
        return result

    async def _restore_session(self, method: str, params: Message) -> Message | None:
        """Return None if the agent refuses `method`. Raise `SessionUnusable` if it exits or breaks the protocol."""
        try:
            return await self._send_request(method, params)
        except AgentRateLimited, ProviderOutage:
            raise
        except AgentError as error:
            if not isinstance(error.__cause__, RequestError):
                raise SessionUnusable(f"The session could not be restored with {method}. {error}") from error
            self._listener.said("stderr", f"{error}\n")
            return None

    async def _set_mode(self, result: Message, mode: str) -> None:
        choices = _parse_choices(result)
        if option := _find_option(choices, "mode"):
            _require_choice("mode", mode, _list_values(option))
            await self._set_option(option.id, mode)
        else:
            _require_choice("mode", mode, [m.id for m in choices.modes.available_modes] if choices.modes else [])
            await self._send_request(AGENT_METHODS["session_set_mode"], {"sessionId": self._saved.id, "modeId": mode})

    async def _set_model(self, result: Message, model: str) -> None:
        if option := _find_option(_parse_choices(result), "model"):
            _require_choice("model", model, _list_values(option))
            await self._set_option(option.id, model)
        else:
            _require_choice("model", model, list_model_ids(result))
            await self._send_request(SET_MODEL, {"sessionId": self._saved.id, "modelId": model})

    async def _set_option(self, option_id: str, value: str) -> None:
        params = {"sessionId": self._saved.id, "configId": option_id, "value": value}
        await self._send_request(AGENT_METHODS["session_set_config_option"], params)

    async def _run_turn(self, text: str, images: Sequence[Image], handler: UpdateHandler) -> None:
        method, blocks = AGENT_METHODS["session_prompt"], [{"type": "text", "text": text}]
        blocks += [
            {"type": "image", "data": b64encode(each.content).decode(), "mimeType": each.media_type} for each in images
        ]
        try:
            result = await self._send_request(method, {"sessionId": self._saved.id, "prompt": blocks})
        except AgentError as error:
            if self._interrupted and isinstance(error.__cause__, RequestError):
                return  # Some agents report the aborted model call as an error.
            raise
        response = _validate_result(method, normalize_prompt_result(result), PromptResponse)
        if handler.has_failed and not self._interrupted:
            raise translate_error(method, RequestError(0, handler.text))
        if response.stop_reason == "refusal":
            raise AgentError("The agent's model refused the prompt")
        if response.stop_reason == "max_tokens":
            raise SessionOverflow("The agent's turn ended at its model's token limit (stop reason `max_tokens`)")

    async def _cancel_turn(self) -> None:
        with suppress(ConnectionError):
            await self._connection.send_notification(AGENT_METHODS["session_cancel"], {"sessionId": self._saved.id})

    async def _send_request(self, method: str, params: Message) -> Message:
        """Return the result of the request, or raise an `AgentError` that names `method` or the process's exit."""
        try:
            result = await self._connection.send_request(method, params) or {}
        except RequestError as error:
            handler = self._client.update_handler
            await self._transport.wait_until_drained()
            raise translate_error(method, error, handler.text if handler else "") from error
        except ConnectionError:
            if self._transport.failure:
                raise self._transport.failure from None
            with anyio.move_on_after(2 * OUTPUT_DRAIN_TIMEOUT):
                await self._process.wait()
                await self._stderr.wait_closed()
            raise build_exit_error(self._process.returncode, self._stderr.tail) from None
        # Updates that arrived together with the response belong to this request, not to the next prompt.
        await self._transport.wait_until_drained()
        if self._transport.failure:
            raise self._transport.failure
        if not isinstance(result, dict):
            raise AgentError(f"The agent's answer to {method} is not valid ACP: result: Input should be an object")
        return result

    def _end_turn(self, usage: Usage | None) -> None:
        self._prompt_answered.set()
        if self._client.update_handler:
            self._client.update_handler.end_turn(usage)

    async def _disconnect_after_exit(self) -> None:
        """Fail pending requests if a child of the exited agent keeps stdout open."""
        await self._process.wait()
        await anyio.sleep(OUTPUT_DRAIN_TIMEOUT)
        await self._transport.wait_until_drained()
        await self._connection.close()


def _validate_result[Model: BaseModel](method: str, result: Message, model: type[Model]) -> Model:
    try:
        return model.model_validate(result, context=WIRE_VALIDATION_CONTEXT)
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "result"
        raise AgentError(f"The agent's answer to {method} is not valid ACP: {location}: {detail['msg']}") from None


def _list_mcp_servers(run: RunSpec) -> list[Message]:
    """Return the fleet's own server, and then the team's."""
    headers = [{"name": "Authorization", "value": f"Bearer {run.token}"}]
    servers: list[Message] = [{"type": "http", "name": FLEET_MCP_SERVER, "url": run.tools_url, "headers": headers}]
    for each in run.mcp_servers:
        if isinstance(each, HttpMcpEndpoint):
            servers.append({"type": "http", "name": each.name, "url": each.url, "headers": []})
        else:
            env = [{"name": name, "value": value} for name, value in each.variables.items()]
            servers.append({"name": each.name, "command": each.program, "args": list(each.arguments), "env": env})
    return servers


def _parse_choices(result: Message) -> LoadSessionResponse:
    """Return the modes and options of a session, which each method that opens one reports in the same form."""
    return _validate_result("the request for a session", normalize_session_result(result), LoadSessionResponse)


def _find_option(choices: LoadSessionResponse, name: str) -> SessionConfigOptionSelect | None:
    """Return the option whose id is `name`, else the first whose category is `name`."""
    options = [option for option in choices.config_options or () if isinstance(option, SessionConfigOptionSelect)]
    matches = [option for option in options if name in (option.id, option.category)]
    return min(matches, key=lambda option: option.id != name, default=None)


def _list_values(option: SessionConfigOptionSelect) -> list[str]:
    """Return the values of `option`, whose groups `normalize_session_result` has flattened."""
    return [choice.value for choice in option.options if isinstance(choice, SessionConfigSelectOption)]


def _require_choice(setting: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise AgentError(f"The agent has no {setting} {value!r}; it offers {', '.join(choices) or 'no choice'}")
