import subprocess
import sys

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data import providers

from runtime.domain.model.settings import ModelPrice
from runtime.execution.gateway.metering import load_prices
from tests.unit.metering.calls import CHAT, GEMINI, MESSAGES, RESPONSES, build_message, run_call

SONNET = "claude-sonnet-4-5"


def get_listed_price(provider, model, context=None, **counts):
    usage = Usage(**{"input_tokens": 1000, "output_tokens": 100} | counts)
    return pytest.approx(float(calc_price(usage, model, provider_id=provider, price_context=context).total_price))


def build_response(model, **fields):
    return {"model": model, "usage": {"input_tokens": 1000, "output_tokens": 100}} | fields


def build_gemini_reply(model, candidate=None, **usage):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | usage
    return {"modelVersion": model, "candidates": [{"finishReason": "STOP"} | (candidate or {})], "usageMetadata": usage}


@pytest.mark.parametrize(
    ("usage", "expected_usd", "expected_tokens"),
    [
        ({"input_tokens": 100_000}, 0.3, 100_000),
        ({"cache_read_input_tokens": 100_000}, 0.03, 0),
        ({"cache_creation_input_tokens": 100_000}, 0.375, 100_000),
        ({"cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": 100_000}}, 0.6, 1e5),
        ({"input_tokens": 100_000, "cache_read_input_tokens": 200_000}, 0.6 + 0.12, 100_000),
        ({"input_tokens": 100_000, "server_tool_use": {"web_search_requests": 3}}, 0.33, 100_000),
    ],
)
def test_anthropic_rates(usage, expected_usd, expected_tokens):
    events = [
        {"type": "message_start", "message": build_message(SONNET, **usage)},
        {"type": "message_delta", "usage": {"output_tokens": 0}},
    ]
    call = run_call(MESSAGES, events, model=SONNET)
    assert (call.spend.usd, call.spend.tokens) == (pytest.approx(expected_usd), expected_tokens)


def test_compactions_and_advisors_are_charged_beside_the_totals():
    iterations = [
        {"type": "compaction", "input_tokens": 100_000, "output_tokens": 0},
        {"type": "advisor_message", "model": "claude-opus-4-1", "input_tokens": 0, "output_tokens": 1000},
        {"type": "message", "input_tokens": 200, "output_tokens": 100},
    ]
    events = [
        {"type": "message_start", "message": build_message(SONNET, input_tokens=100_000, output_tokens=1)},
        {"type": "message_delta", "usage": {"input_tokens": 200, "output_tokens": 100, "iterations": iterations}},
    ]
    call = run_call(MESSAGES, events, model=SONNET)
    assert (call.spend.tokens, call.is_estimate) == (101_300, False)
    assert call.spend.usd == pytest.approx(0.3 + 0.075 + 0.0021)


def test_fast_mode_is_charged():
    model = "claude-opus-5"
    reply = build_message(model, input_tokens=1000, output_tokens=100, speed="fast")
    usd = run_call(MESSAGES, reply, model=model).spend.usd
    assert usd == get_listed_price("anthropic", model, {"speed": "fast"})
    assert usd != get_listed_price("anthropic", model)


@pytest.mark.parametrize(
    ("requested", "reported", "expected"),
    [
        ("priority", "default", "default"),
        ("auto", "priority", "priority"),
        ("flex", "flex", "flex"),
        ("priority", None, "priority"),
        ("flex", None, "default"),
    ],
)
def test_only_a_reported_service_tier_lowers_the_price(requested, reported, expected):
    call = run_call(RESPONSES, build_response("gpt-5", service_tier=reported), model="gpt-5", service_tier=requested)
    assert call.spend.usd == get_listed_price("openai", "gpt-5", {"service_tier": expected})


def test_openai_server_tools_are_charged():
    output = [{"type": "web_search_call", "action": {"type": action}} for action in ("search", "open_page", "search")]
    reply = build_response("gpt-5", output=[*output, {"type": "file_search_call"}])
    expected = get_listed_price("openai", "gpt-5", web_searches=2, storage_searches=1)
    assert run_call(RESPONSES, reply, model="gpt-5").spend.usd == expected


def test_an_image_tool_is_charged_at_its_own_model():
    images = {"input_tokens": 0, "output_tokens": 1000, "output_tokens_details": {"image_tokens": 1000}}
    tools = [{"type": "image_generation", "model": "gpt-image-2"}]
    reply = build_response(
        "test-model", tools=tools, tool_usage={"image_gen": images, "web_search": {"num_requests": 2}}
    )
    assert run_call(RESPONSES, reply).spend.usd == pytest.approx(0.003 + 0.03 + 0.02)


def test_the_search_endpoint_is_charged_for_each_query():
    commands = {"search_query": [{"q": "a"}, {"q": "b"}]}
    call = run_call("/alpha/search", {"output": "text"}, provider="openai", model="unlisted", commands=commands)
    assert (call.outcome, call.spend.usd, call.spend.tokens) == ("ok", pytest.approx(0.02), 0)


@pytest.mark.parametrize(
    ("model", "candidate", "usage", "expected_counts"),
    [
        ("gemini-2.5-flash", {"groundingMetadata": {"webSearchQueries": ["a", "b"]}}, {}, {"web_searches": 1}),
        ("gemini-3.5-flash", {"groundingMetadata": {"webSearchQueries": ["a", "b"]}}, {}, {"web_searches": 2}),
        ("gemini-3.5-flash", None, {"toolUsePromptTokenCount": 500}, {"input_tokens": 1500}),
        ("gemini-4-argon", None, {"serviceTier": "priority"}, {"context": {"service_tier": "priority"}}),
        (
            "gemini-2.0-flash",
            None,
            {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 900}]},
            {"input_audio_tokens": 900},
        ),
        (
            "gemini-3-pro-image-preview",
            None,
            {"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 90}]},
            {"output_image_tokens": 90},
        ),
    ],
)
def test_gemini_rates(model, candidate, usage, expected_counts):
    usd = run_call(GEMINI, build_gemini_reply(model, candidate, **usage), prices={}).spend.usd
    assert usd == get_listed_price("google", model, **expected_counts)
    assert usd != get_listed_price("google", model)


@pytest.mark.parametrize(
    ("provider", "requested", "reported", "expected"),
    [
        ("openai", "gpt-5-nano", "gpt-5", ("openai", "gpt-5")),
        ("openai", "gpt-5", "unlisted", ("openai", "gpt-5")),
        ("openai", "unlisted", "unlisted", ("openai", "o1-pro")),
        ("anthropic", "unlisted", "unlisted", ("anthropic", "claude-opus-4-1")),
        ("custom", "alias", f"anthropic/{SONNET}", ("anthropic", SONNET)),
        ("custom", "unlisted", "unlisted", ("openai", "o1-pro")),
    ],
)
def test_the_price_follows_the_reported_model_then_the_requested_then_the_highest(
    provider, requested, reported, expected
):
    call = run_call(RESPONSES, build_response(reported), provider=provider, model=requested)
    assert (call.provider, call.model, call.spend.usd) == (provider, reported, get_listed_price(*expected))


@pytest.mark.parametrize("name", ["alias", SONNET])
def test_an_override_applies_by_either_name_and_prices_the_cache_as_input(name):
    reply = build_message(SONNET, cache_read_input_tokens=500, cache_creation_input_tokens=500, output_tokens=100)
    call = run_call(MESSAGES, reply, model="alias", prices={name: ModelPrice(input=1, output=20)})
    assert call.spend.usd == pytest.approx(0.003)


def test_an_override_may_be_free():
    prices = {"test-model": ModelPrice(input=0, output=0)}
    call = run_call(RESPONSES, build_response("test-model"), prices=prices)
    assert (call.spend.usd, call.spend.tokens) == (0, 1100)


@pytest.mark.parametrize(
    ("model", "stated", "expected_usd"),
    [
        ("openai/gpt-5", {"cost": 0.25, "is_byok": False}, 0.25),
        ("openai/gpt-5", {"cost": 0.25}, 0.25),
        ("openai/gpt-5", {"cost": 0.0001, "is_byok": True}, 0.00225),
        ("openai/gpt-5", {"cost": -1.0, "is_byok": False}, 0.00225),
        ("test-model", {"cost": 0.25, "is_byok": False}, 0.003),
    ],
)
def test_the_cost_that_openrouter_states_is_charged(model, stated, expected_usd):
    reply = {"usage": {"prompt_tokens": 1000, "completion_tokens": 100} | stated}
    assert run_call(CHAT, reply, provider="openrouter", model=model).spend.usd == pytest.approx(expected_usd)


def test_every_kind_of_count_can_be_priced_for_every_listed_model():
    load_prices()
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    usage["prompt_tokens_details"] = {"cached_tokens": 500, "cache_write_tokens": 200, "audio_tokens": 900}
    usage["completion_tokens_details"] = {"audio_tokens": 70, "image_tokens": 70}
    for provider in providers:
        assert run_call(CHAT, {"usage": usage}, provider=provider.id, model="unlisted-model").spend.usd > 0
        for model in provider.models:
            assert run_call(CHAT, {"usage": usage}, provider=provider.id, model=model.id).spend.tokens == 600


def test_the_price_data_is_imported_only_by_load_prices():
    program = """
import sys
from runtime.execution.gateway.metering import load_prices
print("genai_prices" in sys.modules)
load_prices()
print("genai_prices.data" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]
