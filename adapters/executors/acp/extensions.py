"""What agents use and the SDK's schema lacks: `usage` on a prompt's result, `models`, and `session/set_model`."""

from collections.abc import Callable
from typing import Any

from acp import AGENT_METHODS, WIRE_VALIDATION_CONTEXT
from acp.schema import Usage
from pydantic import ValidationError

from adapters.executors.acp.transport import Message, ProcessTransport

SET_MODEL = "session/set_model"
"""Selects the model of an agent that has no `model` config option, such as Gemini CLI."""


class UsageTransport:
    """An SDK transport that passes the usage of each prompt to `on_prompt_response`.

    It does so also when the request was cancelled and the SDK discards the response.
    """

    def __init__(self, transport: ProcessTransport, on_prompt_response: Callable[[Usage | None], None]) -> None:
        self._transport, self._on_prompt_response = transport, on_prompt_response
        self._prompt_id: int | None = None
        """The id of the prompt that has no response yet."""

    async def send(self, message: Message) -> None:
        if message.get("method") == AGENT_METHODS["session_prompt"]:
            self._prompt_id = message["id"]
        await self._transport.send(message)

    async def receive(self) -> Message | None:
        message = await self._transport.receive()
        if (
            message
            and message.get("method") is None
            and type(request_id := message.get("id")) is int
            and request_id == self._prompt_id
        ):
            self._prompt_id = None
            try:
                self._on_prompt_response(_parse_usage(message.get("result")))
            except Exception as error:  # The SDK would only log it.
                self._transport.fail(error)
                return None
        return message

    async def close(self) -> None:
        await self._transport.close()


def list_model_ids(result: dict[str, Any]) -> list[str]:
    """Return the ids that `SET_MODEL` accepts, given the `result` of the request that opened the session."""
    match result:
        case {"models": {"availableModels": list(models)}}:
            return [str(model["modelId"]) for model in models if isinstance(model, dict) and "modelId" in model]
    return []


def _parse_usage(result: object) -> Usage | None:
    if not isinstance(result, dict) or not isinstance(fields := result.get("usage"), dict):
        return None
    try:
        if fields.get("totalTokens") is not None:
            return Usage.model_validate(fields, context=WIRE_VALIDATION_CONTEXT)
        usage = Usage.model_validate(fields | {"totalTokens": 0}, context=WIRE_VALIDATION_CONTEXT)
    except ValidationError:
        return None
    counts = (usage.input_tokens, usage.output_tokens, usage.cached_read_tokens, usage.cached_write_tokens)
    return usage.model_copy(update={"total_tokens": sum(count or 0 for count in counts)})
