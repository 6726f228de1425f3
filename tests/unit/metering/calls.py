"""Builds replies in each API's shape and passes them through a meter."""

import json

from runtime.domain.model.settings import ModelPrice
from runtime.execution.gateway.metering import open_meter

MESSAGES = "/v1/messages?beta=true"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
GEMINI = "/v1beta/models/test-model:streamGenerateContent?alt=sse"
PROVIDERS = {MESSAGES: "anthropic", CHAT: "openai", RESPONSES: "openai"}

PRICES = {"test-model": ModelPrice(input=2, output=10, cache_read=0.5, cache_write=3)}


def create_meter(target, provider=None, prices=PRICES, **fields):
    body = json.dumps({"model": "test-model"} | fields).encode()
    return open_meter(provider or PROVIDERS.get(target, "google"), "POST", target, body, prices)


def run_call(target, reply, *, termination="complete", status=200, headers=None, chunk_size=65536, **request):
    """Return the finished call for `reply`: bytes, one JSON object, or a list of server-sent events."""
    if not isinstance(reply, bytes):
        reply = encode_events(reply) if isinstance(reply, list) else json.dumps(reply).encode()
    meter = create_meter(target, **request)
    meter.start_reply(status, headers or {})
    for index in range(0, len(reply), chunk_size):
        meter.feed(reply[index : index + chunk_size])
    return meter.finish(termination, "connection reset")


def encode_events(events, newline="\n"):
    text = "".join(f"event: {event.get('type')}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    return text.replace("\n", newline).encode()


def build_message(model="test-model", **usage):
    return {"type": "message", "model": model, "content": [], "usage": usage}


def build_streams(text='café "}{" \\'):
    """Return a stream for each API: 1,000 fresh and 4,000 cached input tokens, and 300 output tokens."""
    chat_usage = {"prompt_tokens": 5000, "completion_tokens": 300, "total_tokens": 5300}
    chat_usage |= {"prompt_tokens_details": {"cached_tokens": 4000}}
    chat_usage |= {"completion_tokens_details": {"reasoning_tokens": 100}}
    responses_usage = {"input_tokens": 5000, "output_tokens": 300, "input_tokens_details": {"cached_tokens": 4000}}
    gemini_usage = {"promptTokenCount": 5000, "cachedContentTokenCount": 4000}
    gemini_usage |= {"candidatesTokenCount": 200, "thoughtsTokenCount": 100}
    message = build_message(input_tokens=1000, cache_read_input_tokens=4000, output_tokens=1)
    return {
        MESSAGES: [
            {"type": "message_start", "message": message},
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}},
            {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 300}},
        ],
        CHAT: [
            {"choices": [{"delta": {"role": "assistant", "content": text}}], "usage": None},
            {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": None},
            {"choices": [], "usage": chat_usage},
        ],
        RESPONSES: [
            {"type": "response.created", "response": {"status": "in_progress", "error": None, "usage": None}},
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.completed", "response": {"status": "completed", "usage": responses_usage}},
        ],
        GEMINI: [
            {"candidates": [{"content": {"parts": [{"text": text}]}}], "usageMetadata": {"promptTokenCount": 5100}},
            {"candidates": [{"finishReason": "STOP"}], "usageMetadata": gemini_usage},
        ],
    }


STREAMS = build_streams()
STREAM_USD = (1000 * 2 + 4000 * 0.5 + 300 * 10) / 1e6
STREAM_TOKENS = 1300
