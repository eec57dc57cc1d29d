import copy
from decimal import Decimal

import genai_prices
import pytest

from rlmlog.core.metering import disjoint_usage, inclusive_usage
from rlmlog.core.usage import Usage

ANTHROPIC = {
    "input_tokens": 10,
    "output_tokens": 20,
    "cache_read_input_tokens": 300,
    "cache_creation_input_tokens": 40,
    "cache_creation": {"ephemeral_5m_input_tokens": 40, "ephemeral_1h_input_tokens": 0},
    "server_tool_use": {"web_search_requests": 0, "web_fetch_requests": 2},
    "output_tokens_details": {"thinking_tokens": 5},
    "service_tier": "standard",
    "inference_geo": "global",
    "speed": "standard",
}
CHAT = {
    "prompt_tokens": 310,
    "completion_tokens": 20,
    "total_tokens": 330,
    "prompt_tokens_details": {"cached_tokens": 300, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 5, "audio_tokens": 0, "rejected_prediction_tokens": 1},
}
RESPONSES = {
    "input_tokens": 310,
    "output_tokens": 20,
    "total_tokens": 330,
    "input_tokens_details": {"cached_tokens": 300},
    "output_tokens_details": {"reasoning_tokens": 5},
}
PLAIN = {"prompt_tokens": 310, "completion_tokens": 20, "total_tokens": 330}
ORDINARY = {
    ("anthropic", "default"): ANTHROPIC,
    ("openai", "chat"): CHAT,
    ("openai", "responses"): RESPONSES,
    ("deepseek", "chat"): CHAT | {"prompt_cache_hit_tokens": 300, "prompt_cache_miss_tokens": 10},
    ("groq", "default"): PLAIN | {"queue_time": 0.02, "prompt_time": 0.1, "completion_time": 0.1, "total_time": 0.2},
    ("mistral", "default"): PLAIN,
    ("openrouter", "chat"): CHAT | {"is_byok": False, "cost_details": {"upstream_inference_cost": None}},
}


def read(provider, raw):
    return disjoint_usage(raw)[0] if provider == "anthropic" else inclusive_usage(raw)


@pytest.mark.parametrize(("provider", "flavour"), ORDINARY)
def test_an_ordinary_call_is_exact_and_has_the_counts_that_genai_prices_extracts(provider, flavour):
    raw = ORDINARY[provider, flavour]
    usage, terms, *_ = read(provider, raw)
    theirs = genai_prices.extract_usage({"usage": raw}, provider_id=provider, api_flavor=flavour).usage
    assert (usage.complete, terms) == (True, None)
    assert (usage.total_tokens - usage.output, usage.output) == (theirs.input_tokens, theirs.output_tokens)
    assert (usage.cache_read, usage.cache_write) == (theirs.cache_read_tokens or 0, theirs.cache_write_tokens or 0)


@pytest.mark.parametrize(("provider", "flavour"), ORDINARY)
@pytest.mark.parametrize("value", [7, 0.5, "turbo", [1], True])
def test_a_made_up_field_at_any_level_is_named(provider, flavour, value):
    ordinary = ORDINARY[provider, flavour]
    for holder in ("", *(name for name, inner in ordinary.items() if isinstance(inner, dict))):
        raw = copy.deepcopy(ordinary)
        (raw[holder] if holder else raw)["dream_fee"] = value
        usage = read(provider, raw).usage
        assert usage.missing == ((f"unknown_field:{holder}{'.' * bool(holder)}dream_fee", 1),)
        assert (usage.complete, usage.total_tokens) == (False, read(provider, ordinary).usage.total_tokens)


@pytest.mark.parametrize("nothing", [0, None, False, "", [], {}])
def test_a_new_field_that_is_empty_costs_nothing(nothing):
    assert inclusive_usage(CHAT | {"dream_fee": nothing}).usage.complete


@pytest.mark.parametrize("count", [-1, 1.5, "many", [3], 10**30, float("nan")])
def test_what_is_no_count_is_named_and_not_counted(count):
    usage = disjoint_usage(ANTHROPIC | {"output_tokens": count})[0].usage
    assert (usage.output, usage.missing[0].reason) == (0, "unknown_field:output_tokens")


@pytest.mark.parametrize(
    ("stated", "cost"),
    [
        ({"cost": 0.0123}, "0.0123"),
        ({"cost": 0}, "0"),
        ({"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}, "0.021"),
        ({"cost_in_usd_ticks": 25_000_000}, "0.0025"),
    ],
)
def test_a_stated_cost_is_the_bill(stated, cost):
    assert inclusive_usage(PLAIN | stated).usage == Usage(310, 20, cost_usd=Decimal(cost))


def test_other_models_work_comes_on_top_and_a_breakdown_does_not():
    own = {"type": "message", "input_tokens": 10, "output_tokens": 20}
    advice = {"type": "advisor_message", "model": "claude-opus-4-7", "input_tokens": 900, "output_tokens": 9}
    summary = {"type": "compaction", "input_tokens": 500, "output_tokens": 5}
    charges = disjoint_usage(ANTHROPIC | {"iterations": [own, advice, summary]})
    assert [(one.usage, one.model) for one in charges] == [
        (Usage(10, 20, 300, 40), None),
        (Usage(900, 9), "claude-opus-4-7"),
        (Usage(500, 5), None),
    ]
    novel = disjoint_usage(ANTHROPIC | {"iterations": [own | {"type": "dream"}]})[0].usage
    assert novel.missing == (("unknown_field:iterations.dream", 1),)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"cache_creation": {"ephemeral_5m_input_tokens": 15, "ephemeral_1h_input_tokens": 25}},
        {"cache_creation": {"ephemeral_5m_input_tokens": 40, "ephemeral_1h_input_tokens": 0, "ephemeral_1d": 3}},
        {"cache_creation": None},
        {"cache_creation_input_tokens": 0},
        {"output_tokens": True},
        {"input_tokens": -1},
        {"service_tier": "priority"},
        {"speed": ["fast"]},
        {"novel": 1},
    ],
)
def test_the_short_cut_for_plain_usage_gives_what_the_full_reading_does(change):
    raw = {name: value for name, value in ANTHROPIC.items() if name not in ("server_tool_use", "output_tokens_details")}
    (short,), (full,) = disjoint_usage(raw | change), disjoint_usage(raw | change, speed=None)
    assert (short, short.usage.missing) == (full, full.usage.missing)
