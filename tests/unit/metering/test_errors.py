import json

import pytest

from runtime.domain.model.records import Spend
from runtime.execution.gateway.metering import encode_error_body
from tests.unit.metering.calls import CHAT, GEMINI, MESSAGES, RESPONSES, STREAMS, encode_events, run_call

DATE = {"date": "Thu, 31 Dec 2026 23:00:00 GMT"}
GEMINI_LIMIT = "You exceeded your current quota, please check your plan and billing details."
USAGE_LIMIT = "You have reached your specified API usage limits. You will regain access on 2027-01-01 at 00:00 UTC."


def build_anthropic_error(error_type, message="text"):
    return {"type": "error", "error": {"type": error_type, "message": message}}


def build_openai_error(code, message="text"):
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def build_google_error(status, message="text", **detail):
    return {"error": {"code": status, "message": message, "details": [detail]}}


@pytest.mark.parametrize(
    ("status", "reply", "expected"),
    [
        (529, build_anthropic_error("overloaded_error"), "outage"),
        (429, build_anthropic_error("rate_limit_error", "Reduce the prompt length or try again later."), "rate-limit"),
        (402, build_anthropic_error("billing_error"), "quota"),
        (400, build_anthropic_error("invalid_request_error", "Your credit balance is too low to access"), "quota"),
        (400, build_anthropic_error("invalid_request_error", USAGE_LIMIT), "quota"),
        (400, build_anthropic_error("invalid_request_error", "prompt is too long: 200251 tokens > 200000"), "overflow"),
        (413, build_anthropic_error("request_too_large"), "overflow"),
        (401, build_anthropic_error("authentication_error"), "unauthorized"),
        (404, build_anthropic_error("not_found_error", "model: Your credit balance is too low"), "rejected"),
        (429, build_openai_error("insufficient_quota"), "quota"),
        (429, build_openai_error("rate_limit_exceeded"), "rate-limit"),
        (429, build_openai_error("rate_limit_exceeded", "Request too large for gpt-5 on tokens per min"), "overflow"),
        (400, build_openai_error("context_length_exceeded"), "overflow"),
        (403, build_openai_error("model_not_found"), "rejected"),
        (400, {"object": "error", "message": "This model's maximum context length is 8192 tokens."}, "overflow"),
        (429, build_google_error(429, GEMINI_LIMIT, violations=[{"quotaId": "RequestsPerMinute"}]), "rate-limit"),
        (429, build_google_error(429, GEMINI_LIMIT, violations=[{"quotaId": "RequestsPerDayPerModel"}]), "quota"),
        (429, build_google_error(429, "Quota exceeded for metric: requests, limit: 0, model: a"), "quota"),
        (429, build_google_error(429, "Quota exceeded for metric: requests, limit: 0.5"), "rate-limit"),
        (429, build_google_error(429, "Your project has exceeded its monthly spending cap."), "quota"),
        (400, build_google_error(400, reason="API_KEY_INVALID"), "unauthorized"),
        (400, build_google_error(400, "The input token count (1200000) exceeds the maximum number"), "overflow"),
        (400, json.dumps([build_google_error(400, reason="API_KEY_INVALID")]).encode(), "unauthorized"),
        (502, b"<html>Bad Gateway</html>", "outage"),
        (408, b"", "outage"),
        (307, b"", "rejected"),
    ],
)
def test_an_error_reply_is_classified_and_free(status, reply, expected):
    call = run_call(MESSAGES, reply, status=status, chunk_size=5)
    assert (call.outcome, call.spend, call.is_estimate) == (expected, Spend(), False)
    assert call.message.startswith(f"HTTP {status}")


def build_failed_response(code, **fields):
    return {"type": "response.failed", "response": {"error": {"code": code, "message": "text"}} | fields}


@pytest.mark.parametrize(
    ("target", "event", "expected"),
    [
        (MESSAGES, build_anthropic_error("overloaded_error"), "outage"),
        (CHAT, build_openai_error(502), "outage"),
        (CHAT, {"error": "text"}, "outage"),
        (RESPONSES, build_failed_response("insufficient_quota"), "quota"),
        (RESPONSES, build_failed_response("context_length_exceeded"), "overflow"),
        (RESPONSES, build_failed_response("invalid_prompt"), "rejected"),
        (RESPONSES, {"type": "error", "code": "rate_limit_exceeded", "message": "text"}, "rate-limit"),
        (GEMINI, build_google_error(503), "outage"),
    ],
)
def test_an_error_in_a_stream_is_charged_only_after_output(target, event, expected):
    before_output = run_call(target, [event], termination="aborted")
    assert (before_output.outcome, before_output.spend) == (expected, Spend())
    assert before_output.message.endswith(": text")
    after_output = run_call(target, [*STREAMS[target][:-1], event])
    assert (after_output.outcome, after_output.is_estimate) == (expected, True)
    assert after_output.spend.usd > 0


def test_a_failed_response_is_charged_its_usage():
    event = build_failed_response("server_error", usage={"input_tokens": 1000, "output_tokens": 100})
    call = run_call(RESPONSES, [event])
    assert (call.outcome, call.spend, call.is_estimate) == ("outage", Spend(usd=0.003, tokens=1100), False)


def test_gemini_may_end_an_event_stream_with_bare_json():
    reply = encode_events(STREAMS[GEMINI][:1]) + json.dumps(build_google_error(429), indent=2).encode()
    assert run_call(GEMINI, reply).outcome == "rate-limit"


@pytest.mark.parametrize(
    ("headers", "reply", "expected"),
    [
        ({"retry-after": "34"}, b"", 34),
        ({"retry-after": "2", "retry-after-ms": "1500"}, b"", 1.5),
        ({"retry-after": "Thu, 31 Dec 2026 23:02:00 GMT"}, b"", 120),
        ({"retry-after": "Thu, 31 Dec 2026 22:00:00 GMT"}, b"", 0),
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6m0.5s"}, b"", 360.5),
        ({"x-ratelimit-remaining-requests": "9", "x-ratelimit-reset-requests": "23h"}, b"", None),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1798761600000"}, b"", 3600),
        (
            {"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": "2026-12-31T23:00:45Z"},
            b"",
            45,
        ),
        ({}, build_google_error(429, retryDelay="37.5s"), 37.5),
        ({}, build_openai_error("rate_limit_exceeded", "Please try again in 120ms. Visit"), 0.12),
        ({}, build_anthropic_error("invalid_request_error", USAGE_LIMIT), 3600),
        *(({"retry-after": value}, b"", None) for value in ("-5", "nan", "inf", "soon", "999999999", "9" * 400)),
    ],
)
def test_the_reset_time_is_read(headers, reply, expected):
    assert run_call(CHAT, reply, status=429, headers=DATE | headers).retry_after == expected


def test_a_daily_quota_ignores_the_retry_delay_of_seconds_that_google_sends_with_it():
    reply = build_google_error(429, GEMINI_LIMIT + " Please retry in 20s.", violations=[{"quotaId": "RequestsPerDay"}])
    reply["error"]["details"].append({"retryDelay": "20s"})
    assert run_call(GEMINI, reply, status=429).retry_after is None
    reply["error"]["details"][-1] = {"retryDelay": "7200s"}
    assert run_call(GEMINI, reply, status=429).retry_after == 7200


@pytest.mark.parametrize("key", ["sk-proj-****abcd", "AIza" + "dummy" * 7, "0123456789abcdef" * 2])
def test_the_message_is_one_short_line_without_the_key(key):
    reply = build_openai_error("invalid_api_key", f"Incorrect\n\x1bkey 'api_key:{key}'. " + "word " * 1000)
    message = run_call(CHAT, reply, status=401).message
    assert message.startswith("HTTP 401: Incorrect key 'api_key:[redacted]'. word")
    assert len(message) < 520


def test_the_gateway_formats_errors_as_each_vendor_does():
    google_error = {"code": 403, "message": "Over budget.", "status": "PERMISSION_DENIED"}
    for target in (GEMINI, "/models/a:generateContent", "/v1beta/files"):
        assert json.loads(encode_error_body(target, 403, "Over budget.")) == {"error": google_error}
    error = {"type": "permission_error", "message": "Over budget.", "param": None, "code": None}
    for target in (MESSAGES, CHAT, RESPONSES, "/v1beta/openai/chat/completions", ""):
        assert json.loads(encode_error_body(target, 403, "Over budget.")) == {"type": "error", "error": error}
    assert json.loads(encode_error_body(MESSAGES, 502, "\udcff"))["error"]["type"] == "api_error"
