import json

import pytest

from runtime.execution.gateway.errors import GatewayError
from runtime.execution.gateway.metering import open_meter
from tests.unit.metering.calls import CHAT, GEMINI, MESSAGES, PRICES, RESPONSES, create_meter

BODY = b'{ "model": "test-model", "stream": false }'


@pytest.mark.parametrize(
    "target",
    [
        "/v1/messages?beta=true",
        "/messages",
        "/chat/completions?api-version=2025-04-01-preview",
        "/v1beta/openai/chat/completions",
        "/responses",
        "/v1/responses/compact",
        "/v1/alpha/search",
        "/models/gemini-2.5-pro:generateContent",
        "/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse",
        "/v1beta1/publishers/google/models/gemini-2.5-pro:generateContent",
    ],
)
def test_inference_is_metered_and_forwarded_unchanged(target):
    meter = open_meter("custom", "POST", target, BODY, {})
    assert meter.body == BODY
    assert meter.estimate.usd > 0


@pytest.mark.parametrize(
    "request_line",
    [
        "POST /v1/messages/count_tokens?beta=true",
        "POST /v1/responses/input_tokens",
        "POST /v1beta/models/gemini-2.5-pro:countTokens",
        "GET /models?client_version=0.99.0",
        "GET /v1/models/claude-sonnet-4-5",
        "GET /v1beta/models?pageSize=50",
    ],
)
def test_free_requests_have_no_meter(request_line):
    assert open_meter("custom", *request_line.split(), b"", {}) is None


@pytest.mark.parametrize(
    "request_line",
    [
        "POST /v1/files",
        "POST /v1/messages/batches",
        "POST /v1/fine_tuning/jobs",
        "POST /v1/embeddings",
        "GET /v1/organizations/api_keys",
        "POST /v1beta/cachedContents",
        "POST /v1beta/models/gemini-2.5-pro:batchGenerateContent",
        "GET /v1/responses/resp_1",
        "GET /v1/chat/completions",
        "DELETE /v1/models/gpt-5",
        "GET /v1/models/..",
        "GET /v1/models/../files",
        "GET /v1/models/a%2F..%2F..%2Ffiles",
        "GET /v1/models/a\\..\\files",
        "POST /v1/files/../messages",
        "POST //v1/messages",
        "POST /v1/messages/",
        "POST /v1/messages\n",
        "POST /v1/messages;/batches",
        "POST /v1/messages#/count_tokens",
        "POST /v1/files?/v1/messages",
        "POST https://example.com/v1/messages",
        "POST /v1beta/models/a:generateContent:countTokens",
        "POST /v1beta/models/a:generateContent?fields=candidates",
        "POST /v1beta/models/a:generateContent?%24fields=candidates",
        "POST /v1beta/models/a:generateContent?alt=proto",
        "POST /v1beta/models/a:generateContent?beta=true;fields=candidates",
        "GET /v1beta/models?$httpMethod=DELETE",
    ],
)
def test_other_requests_are_refused(request_line):
    with pytest.raises(GatewayError, match="does not forward") as refusal:
        open_meter("custom", *request_line.split(" "), BODY, {})
    assert refusal.value.status == 403


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b"\x28\xb5\x2f\xfd", "uncompressed"),
        (b'{"model": "a"} {"model": "b"}', "JSON object"),
        pytest.param(b'{"model": "a", "x": ' + b"[" * 500_000, "JSON object", id="deep"),
        pytest.param(b'{"model": "a"' + b', "x": 1' * 2000 + b"}", "more than 1000 fields", id="wide"),
        (b"{}", "'model'"),
        (b'{"model": 5}', "'model'"),
        (b'{"model": "\xff"}', "'model'"),
        (b'{"model": "a\\nb"}', "'model'"),
        (b'{"model": "a", "model": "b"}', "'model' twice"),
        (b'{"model": "a", "mod\\u0065l": "b"}', "'model' twice"),
        (b'{"model": "a", "stream": false, "Stream": true}', "'Stream' twice"),
        (b'{"model": "a", "stream": 1}', "'stream'"),
        (b'{"model": "a", "n": "many"}', "'n'"),
        (b'{"model": "a", "stream": true, "stream_options": []}', "'stream_options'"),
        (b'{"model":"a","stream":true,"stream_options":{"include_usage":true,"include_usage":false}}', "twice"),
    ],
)
def test_malformed_and_ambiguous_bodies_are_refused(body, expected):
    with pytest.raises(GatewayError, match=expected) as refusal:
        open_meter("openai", "POST", CHAT, body, {})
    assert refusal.value.status == 400


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False, "include_obfuscation": False}])
def test_a_chat_stream_always_asks_for_usage(options):
    messages = [{"role": "user", "content": 'café "stream_options"'}]
    meter = create_meter(CHAT, stream=True, stream_options=options, messages=messages)
    expected_options = (options or {}) | {"include_usage": True}
    expected = {"model": "test-model", "stream": True, "stream_options": expected_options, "messages": messages}
    assert json.loads(meter.body) == expected


def test_a_truncated_emoji_is_accepted():
    text = "\ud83d, \ude00, \U0001f600 and \\ud83d"
    assert json.loads(create_meter(MESSAGES, system=text).body)["system"] == text
    assert (
        json.loads(create_meter(CHAT, stream=True, user=text).body)["user"] == "\ufffd, \ufffd, \U0001f600 and \\ud83d"
    )


@pytest.mark.parametrize(
    ("target", "fields", "expected_output_tokens"),
    [
        (MESSAGES, {"max_tokens": 5000}, 5000),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 5000, "n": 3}, 15_000),
        (CHAT, {"max_tokens": -1, "n": -5}, 128_000),
        (CHAT, {"max_tokens": 10**15}, 1_000_000),
        (RESPONSES, {"max_output_tokens": None}, 128_000),
        (GEMINI, {"generationConfig": {"maxOutputTokens": 5000, "candidateCount": 2}}, 10_000),
        (GEMINI, {"generation_config": {"max_output_tokens": "5000", "candidate_count": 2.0}}, 10_000),
    ],
)
def test_the_reservation_covers_the_prompt_and_every_choice(target, fields, expected_output_tokens):
    meter = create_meter(target, text="word " * 2000, **fields)
    input_tokens = len(meter.body) // 2 + 2000
    assert meter.estimate.tokens == input_tokens + expected_output_tokens
    assert meter.estimate.usd == pytest.approx((input_tokens * 2 + expected_output_tokens * 10) / 1e6)


def test_the_reservation_covers_input_that_the_provider_stores():
    assert create_meter(RESPONSES, max_output_tokens=1, previous_response_id="resp_1").estimate.tokens > 100_000


def test_the_model_in_a_gemini_path_overrides_the_body():
    meter = open_meter("google", "POST", GEMINI, b'{"model": "gemma-3"}', PRICES)
    assert meter.finish("aborted").model == "test-model"
