"""Reads the few fields of a request that decide its cost, without decoding the prompt."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from runtime.execution.gateway.errors import GatewayError
from runtime.execution.gateway.metering.api_paths import ApiShape

MAX_MODEL_LENGTH = 256
MAX_FIELD_COUNT = 1000
DEFAULT_OUTPUT_LIMIT = 128_000
MAX_OUTPUT_LIMIT = 1_000_000
MAX_CHOICE_COUNT = 128

_NULL = Raw(b"null")
_STORED_INPUT_FIELDS = ("previous_response_id", "conversation", "prompt", "thread", "cached_content")
_UNPAIRED_SURROGATE = re.compile(
    rb"\\u(?:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})", re.IGNORECASE
)


class ModelRequest(Struct, frozen=True, kw_only=True):
    shape: ApiShape
    model: str
    body: bytes
    """The body to forward."""
    output_limit: int
    """The most tokens of one choice."""
    choice_count: int
    search_count: int
    """The queries of a `search` request."""
    price_context: dict[str, str]
    """The requested service tier and speed, as genai-prices names them."""
    has_stored_input: bool
    """The prompt includes content that the provider stores, so the size of `body` does not bound it."""
    is_background: bool
    """The provider goes on generating after the connection closes."""


class _Key:
    """An object key that is compared by identity, so that decoding keeps duplicates."""

    def __init__(self, name: str) -> None:
        self.name = name


class _JsonObject:
    """A JSON object whose values are decoded on demand.

    Names are compared without case and underscores: Google accepts snake_case and camelCase, and servers written
    in Go ignore case. A duplicate is refused, since the provider might use the other value.
    """

    def __init__(self, source: bytes | Raw, description: str) -> None:
        self._fields: dict[str, tuple[str, Raw]] = {}
        self._key_count = 0
        try:
            fields = msgspec.json.decode(source, type=dict[_Key, Raw], dec_hook=self._create_key)
        except (ValueError, RecursionError) as error:
            raise GatewayError(400, f"{description} must be an uncompressed JSON object: {error}.") from None
        for key, value in fields.items():
            name = _normalize_name(key.name)
            if name in self._fields:
                raise GatewayError(400, f"{description} has the field {key.name[:50]!r} twice. Send it once.")
            self._fields[name] = key.name, value

    def _create_key(self, _type: type, name: str) -> _Key:
        self._key_count += 1
        if self._key_count > MAX_FIELD_COUNT:
            raise ValueError(f"found more than {MAX_FIELD_COUNT} fields")
        return _Key(name)

    def get_raw(self, name: str) -> Raw | None:
        """Return the undecoded value of `name`, or None if it is absent or null."""
        _, value = self._fields.get(_normalize_name(name), (name, _NULL))
        return None if value == _NULL else value

    def get_value[T](self, name: str, value_type: type[T]) -> T | None:
        if (value := self.get_raw(name)) is None:
            return None
        try:
            # A Gemini integer may be written as a string, and any integer as 1.0.
            return msgspec.json.decode(value, type=value_type, strict=value_type is not int)
        except (ValueError, RecursionError) as error:
            raise GatewayError(400, f"The request's field {name!r} is invalid: {error}.") from None

    def get_object(self, name: str) -> _JsonObject:
        return _JsonObject(self.get_raw(name) or b"{}", f"The request's field {name!r}")

    def encode_with(self, name: str, value: Any) -> bytes:
        """Return this object as JSON, with the field `name` set to `value`."""
        fields = self._fields | {_normalize_name(name): (name, value)}
        return msgspec.json.encode(dict(fields.values()))


def parse_request(shape: ApiShape, path_model: str | None, body: bytes) -> ModelRequest:
    """Parse `body`. Raise `GatewayError` if it is malformed or ambiguous. `path_model` overrides its `model`."""
    try:
        fields = _JsonObject(body, "The request body")
    except GatewayError:
        fields = _JsonObject(_replace_unpaired_surrogates(body), "The request body")
    options = fields.get_object("generationConfig") if shape == "gemini" else fields
    model = path_model or fields.get_value("model", str)
    if not model or len(model) > MAX_MODEL_LENGTH or not model.isprintable():
        raise GatewayError(400, f"The request's field 'model' must be a name of 1 to {MAX_MODEL_LENGTH} characters.")
    if shape == "chat" and fields.get_value("stream", bool):
        stream_options = fields.get_object("stream_options").encode_with("include_usage", True)
        body = fields.encode_with("stream_options", Raw(stream_options))
    output_limit = _get_largest(options, "max_tokens", "max_completion_tokens", "max_output_tokens")
    return ModelRequest(
        shape=shape,
        model=model,
        body=body,
        output_limit=min(output_limit or DEFAULT_OUTPUT_LIMIT, MAX_OUTPUT_LIMIT),
        choice_count=min(_get_largest(options, "n", "candidate_count") or 1, MAX_CHOICE_COUNT),
        price_context={name: value for name in ("service_tier", "speed") if (value := fields.get_value(name, str))},
        search_count=_count_searches(fields) if shape == "search" else 0,
        has_stored_input=any(fields.get_raw(name) for name in _STORED_INPUT_FIELDS),
        is_background=fields.get_value("background", bool) or False,
    )


def _replace_unpaired_surrogates(body: bytes) -> bytes:
    """JavaScript writes an unpaired surrogate when it truncates an emoji. It is valid JSON that msgspec rejects."""
    # Once escaped backslashes are rewritten, every remaining backslash starts an escape.
    return _UNPAIRED_SURROGATE.sub(rb"\\ufffd", body.replace(rb"\\", rb"\u005c"))


def _count_searches(fields: _JsonObject) -> int:
    commands = fields.get_object("commands")
    return max(1, sum(len(commands.get_value(name, list[Raw]) or ()) for name in ("search_query", "image_query")))


def _get_largest(fields: _JsonObject, *names: str) -> int | None:
    """Return the largest positive integer among the fields `names`."""
    return max((value for name in names if (value := fields.get_value(name, int)) and value > 0), default=None)


def _normalize_name(name: str) -> str:
    return name.replace("_", "").casefold()
