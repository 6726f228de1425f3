"""Estimates usage: before a call, to reserve it, and after one whose reply did not report it."""

import re

from msgspec import structs

from runtime.execution.gateway.metering.request import ModelRequest
from runtime.execution.gateway.metering.usage import Usage

MAX_PROMPT_TOKENS = 1_100_000
"""About the largest context window. It bounds the estimate for a request with large attachments."""
STORED_INPUT_TOKENS = 100_000
ADDED_INPUT_TOKENS = 2_000
"""The provider's own instructions for tools."""
UNSEEN_OUTPUT_TOKENS = 2_000
"""For each choice: hidden reasoning, and what the provider generates before it notices a closed connection."""
TOKENS_PER_SECOND = 100
"""Hidden reasoning shows only in the time that it takes."""

# An attachment in base64 has far fewer tokens than text of its size: an image of any size has a few thousand.
_ATTACHMENT = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/=]{4000,}+"')
_ATTACHMENT_BYTES_PER_TOKEN = 100


def estimate_upper_bound(request: ModelRequest) -> Usage:
    """Return usage that `request` is unlikely to exceed. It assumes 2 bytes a token, where text has about 4."""
    if request.search_count:
        return Usage(web_searches=request.search_count)
    return Usage(
        input_tokens=_add_stored_input(request, len(request.body) // 2 + ADDED_INPUT_TOKENS),
        output_tokens=request.output_limit * request.choice_count,
    )


def estimate_missing_usage(
    request: ModelRequest, reported: Usage, output_length: int, seconds: float, has_failed: bool
) -> Usage:
    """Complete the `reported` usage of a reply that held `output_length` generated characters after `seconds`.

    `has_failed` means that the provider itself ended the reply with an error, and so generated nothing more.
    """
    if request.search_count:
        return Usage(web_searches=request.search_count)
    output_limit = request.output_limit * request.choice_count
    unseen_tokens = 0 if has_failed else UNSEEN_OUTPUT_TOKENS * request.choice_count
    generated_tokens = max(output_length // 3, int(seconds * TOKENS_PER_SECOND) * request.choice_count)
    output_tokens = output_limit if request.is_background else min(generated_tokens + unseen_tokens, output_limit)
    return structs.replace(
        reported,
        input_tokens=reported.input_tokens or estimate_input_tokens(request),
        output_tokens=max(reported.output_tokens, output_tokens),
    )


def estimate_input_tokens(request: ModelRequest) -> int:
    attachment_size = sum(match.end() - match.start() for match in _ATTACHMENT.finditer(request.body))
    text_size = len(request.body) - attachment_size
    return _add_stored_input(request, text_size // 4 + attachment_size // _ATTACHMENT_BYTES_PER_TOKEN)


def _add_stored_input(request: ModelRequest, body_tokens: int) -> int:
    return min(body_tokens + (STORED_INPUT_TOKENS if request.has_stored_input else 0), MAX_PROMPT_TOKENS)
