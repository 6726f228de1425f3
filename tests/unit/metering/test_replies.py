import json
import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.domain.model.records import Spend
from runtime.execution.gateway.metering import framing, open_meter
from tests.unit.metering.calls import (
    CHAT,
    GEMINI,
    MESSAGES,
    RESPONSES,
    STREAM_TOKENS,
    STREAM_USD,
    STREAMS,
    build_message,
    build_streams,
    create_meter,
    encode_events,
    run_call,
)


def assert_exact_charge(call):
    assert (call.outcome, call.is_estimate, call.spend.tokens) == ("ok", False, STREAM_TOKENS)
    assert call.spend.usd == pytest.approx(STREAM_USD)


@pytest.mark.parametrize("target", STREAMS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_stream_is_read_at_any_chunk_boundary(target, newline):
    reply = b"\xef\xbb\xbf: comment\n\n" + encode_events(STREAMS[target], newline) + b"data: [DONE]\n\n"
    for chunk_size in (*range(1, 12), len(reply)):
        assert_exact_charge(run_call(target, reply, chunk_size=chunk_size))


def test_an_event_may_span_lines_and_lack_its_terminator():
    lines = json.dumps(STREAMS[CHAT][-1], indent=1).splitlines()
    assert_exact_charge(run_call(CHAT, "\r\n".join(f"data:{line}" for line in lines).encode(), chunk_size=1))


def test_a_json_array_is_read_at_any_chunk_boundary():
    reply = json.dumps(STREAMS[GEMINI], indent=2).encode()
    for chunk_size in (*range(1, 12), len(reply)):
        assert_exact_charge(run_call(GEMINI, reply, chunk_size=chunk_size))


@pytest.mark.parametrize(
    ("target", "reply"),
    [
        (MESSAGES, build_message(input_tokens=1000, cache_read_input_tokens=4000, output_tokens=300)),
        (CHAT, STREAMS[CHAT][-1] | {"choices": [{"message": {"content": "\ud83d"}, "logprobs": -math.inf}]}),
        (RESPONSES, STREAMS[RESPONSES][-1]["response"]),
        (GEMINI, STREAMS[GEMINI][-1]),
    ],
)
def test_a_plain_reply_is_read(target, reply):
    assert_exact_charge(run_call(target, reply, chunk_size=7))


@pytest.mark.parametrize("target", STREAMS)
@pytest.mark.parametrize("termination", ["aborted", "broken"])
def test_a_connection_that_ends_after_the_usage_is_a_success(target, termination):
    assert_exact_charge(run_call(target, STREAMS[target], termination=termination))


@pytest.mark.parametrize("target", STREAMS)
def test_usage_in_generated_text_is_ignored(target):
    text = encode_events(STREAMS[target]).decode().replace("4000", "4999")
    assert_exact_charge(run_call(target, build_streams(text)[target]))


@pytest.mark.parametrize(
    "usage",
    [{"input_tokens": 0, "output_tokens": 300}, {"input_tokens": 1000, "output_tokens": 300}, {"output_tokens": 0}],
)
def test_a_later_delta_neither_adds_to_nor_erases_the_totals(usage):
    assert_exact_charge(run_call(MESSAGES, [*STREAMS[MESSAGES], {"type": "message_delta", "usage": usage}]))


def test_reasoning_that_only_the_total_includes_is_charged():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    assert run_call(CHAT, {"usage": usage}).spend.tokens == 115


@pytest.mark.parametrize(
    ("target", "expected_input_tokens"), [(MESSAGES, 1000), (CHAT, 10_000), (RESPONSES, 10_000), (GEMINI, 5100)]
)
@pytest.mark.parametrize(("termination", "outcome"), [("aborted", "aborted"), ("broken", "outage"), ("complete", "ok")])
def test_a_stream_without_its_usage_is_estimated(target, expected_input_tokens, termination, outcome):
    call = run_call(target, build_streams("a" * 9000)[target][:-1], termination=termination, text="word " * 8000)
    assert (call.outcome, call.is_estimate) == (outcome, True)
    assert call.spend.tokens == pytest.approx(expected_input_tokens + 3000 + 2000, abs=20)


def test_running_totals_do_not_end_a_chat_stream():
    event = {"choices": [{"delta": {"content": "a"}}], "usage": {"prompt_tokens": 10, "completion_tokens": 1}}
    call = run_call(CHAT, [event], termination="aborted", max_tokens=50)
    assert (call.outcome, call.is_estimate, call.spend.tokens) == ("aborted", True, 60)


def test_a_call_without_a_reply_is_free_only_if_it_was_not_sent():
    unreachable = create_meter(MESSAGES).finish("unreachable", "connection refused")
    assert (unreachable.outcome, unreachable.message, unreachable.spend) == ("outage", "connection refused", Spend())
    broken = create_meter(MESSAGES).finish("broken", "timeout")
    assert (broken.outcome, broken.message, broken.is_estimate) == ("outage", "timeout", True)
    assert broken.spend.usd == pytest.approx(0.02, abs=0.001)


def test_an_attachment_is_not_estimated_as_text():
    meter = create_meter(RESPONSES, max_output_tokens=1, image_url="data:image/png;base64," + "A" * 400_000)
    assert meter.finish("aborted").spend.tokens == pytest.approx(4000, abs=50)


def test_a_background_response_is_charged_its_output_limit():
    call = run_call(RESPONSES, {"status": "queued", "usage": None}, background=True, max_output_tokens=50_000)
    assert (call.outcome, call.is_estimate) == ("ok", True)
    assert call.spend.usd == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize("count", [-5000, "5000", True, [], {}, math.nan, None, 0])
@pytest.mark.parametrize("name", ["prompt_tokens", "completion_tokens"])
def test_an_invalid_count_is_estimated(name, count):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | {name: count}
    call = run_call(CHAT, {"choices": [{"message": {"content": "text"}}], "usage": usage}, text="word " * 800)
    assert call.is_estimate
    assert call.spend.tokens >= 1100


@pytest.mark.parametrize("count", [10**400, 1e300, math.inf], ids=["integer", "float", "infinity"])
def test_a_huge_count_is_capped(count):
    call = run_call(MESSAGES, build_message(input_tokens=1, output_tokens=count))
    assert call.spend.tokens == 10**9 + 1
    assert call.spend.usd == pytest.approx(10_000)


def test_more_cached_tokens_than_input_give_no_discount():
    usage = {"prompt_tokens": 1000, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": 9000}}
    assert run_call(CHAT, {"usage": usage}).spend == Spend(usd=0.002, tokens=1000)


@pytest.mark.parametrize(("start", "filler"), [(b"data: ", b"a "), (b"", b"data: a\n"), (b'[{"a": "', b"a ")])
def test_an_endless_document_uses_bounded_memory(monkeypatch, start, filler):
    monkeypatch.setattr(framing, "MAX_DOCUMENT_SIZE", 50_000)
    meter = create_meter(GEMINI)
    meter.feed(start)
    tracemalloc.start()
    try:
        for _ in range(300):
            meter.feed(filler * (10_000 // len(filler)))
        _, peak_size = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_size < 500_000
    assert meter.finish("aborted").spend.tokens > 128_000


def test_usage_is_read_after_an_oversized_event(monkeypatch):
    monkeypatch.setattr(framing, "MAX_DOCUMENT_SIZE", 50_000)
    assert_exact_charge(run_call(CHAT, build_streams("a " * 50_000)[CHAT], chunk_size=1000))


def test_usage_is_read_beside_an_oversized_image():
    response = STREAMS[RESPONSES][-1]["response"] | {"output": [{"result": "iVBO+/9x" * 1_200_000}]}
    assert_exact_charge(run_call(RESPONSES, response))


def list_paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from list_paths(child, (*path, key))


@pytest.mark.parametrize("target", STREAMS)
def test_no_value_of_the_wrong_type_breaks_the_meter(target):
    for event_index, *keys in (path for path in list_paths(STREAMS[target]) if len(path) > 1):
        for value in (None, -1, 1e308, "text", [[]], [{"a": 1}], {"a": []}):
            events = build_streams()[target]
            parent = events[event_index]
            for key in keys[:-1]:
                parent = parent[key]
            parent[keys[-1]] = value
            assert 0 <= run_call(target, events).spend.usd < math.inf


FRAGMENTS = [b"data:", b"\n", b"\r", b"{", b"}", b"[", b'"', b"\\", b"\xff", b'"error":', b'"usage":', b"{}", b"1"]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(STREAMS)), st.lists(st.sampled_from(FRAGMENTS), max_size=30), st.sampled_from([200, 500]))
def test_chunk_boundaries_never_change_the_result_of_malformed_replies(target, fragments, status):
    reply = b"".join(fragments)
    assert run_call(target, reply, status=status, chunk_size=1) == run_call(target, reply, status=status)


@pytest.mark.parametrize(("termination", "expected_tokens"), [("aborted", 6000), ("broken", 0)])
def test_hidden_reasoning_is_estimated_from_its_duration(termination, expected_tokens):
    calls = [
        open_meter("openai", "POST", "/responses", b'{"model": "gpt-5"}', {}).finish(termination, "", s)
        for s in (0, 60)
    ]
    assert calls[1].spend.tokens - calls[0].spend.tokens == expected_tokens
