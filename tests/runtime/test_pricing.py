import decimal
import random
from datetime import datetime
from decimal import Decimal

import genai_prices
import pytest

from rlmlog.core.settings import ModelSpec, Settings
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage, total
from rlmlog.runtime.pricing.costs import price
from rlmlog.runtime.pricing.costs import unpriced as without_price
from rlmlog.runtime.pricing.table import context_window, staleness

AT = "2026-06-01T12:00:00.000000Z"


@pytest.mark.parametrize("model", ["openai/gpt-5", "openai/gpt-5.4", "anthropic/claude-sonnet-4-5", "openai/o3"])
@pytest.mark.parametrize("at", [AT, "2025-05-01T00:00:00.000000Z"])
def test_costs_equal_the_tables_own_calculation_across_tiers_and_dates(model, at):
    dice = random.Random(1)
    provider, name = model.split("/")
    for _ in range(50):
        usage = Usage(*(dice.randrange(150_000) for _ in range(4)))
        counted = genai_prices.Usage(
            input_tokens=usage.total_tokens - usage.output,
            output_tokens=usage.output,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write,
        )
        expected = genai_prices.calc_price(
            counted, name, provider_id=provider, genai_request_timestamp=datetime.fromisoformat(at)
        )
        assert price(usage, model, at, Settings())[0].cost_usd == expected.total_price


def test_the_users_price_wins_and_the_rates_are_noted():
    priced, rates = price(
        Usage(10**6, 10**6), "openai/gpt-5", AT, Settings(models={"openai/gpt-5": ModelSpec(output_price=Decimal(1))})
    )
    assert (priced.cost_usd, rates) == (Decimal("2.25"), "1.25/1/0.125/1.25/1.25")


def test_an_hour_of_caching_costs_more():
    assert price(
        Usage(cache_write=100_000), "anthropic/claude-sonnet-4-5", AT, Settings(), {"cache_write_1h_tokens": 40_000}
    )[0].cost_usd == Decimal("0.465")


def test_an_unknown_price_stays_unknown_and_is_never_zero():
    unpriced, _ = price(Usage(5, 5), "openai/unlisted", AT, Settings())
    assert total([NOTHING, unpriced]) == Usage(5, 5, cost_usd=None, complete=False)
    assert total([Usage(1, cost_usd=Decimal(2)), UNKNOWN]) == Usage(1, cost_usd=Decimal(2), complete=False)


def test_the_applications_decimal_precision_cannot_round_the_bill():
    with decimal.localcontext(prec=2):
        bill = total([price(Usage(123_457, 1), "openai/gpt-5", AT, Settings())[0]] * 3).as_json()
    assert bill["cost_usd"] == "0.46299375"


@pytest.mark.parametrize(
    ("model", "terms", "cost", "missing"),
    [
        ("openai/gpt-5", {"service_tier": "flex"}, "0.01125", None),
        ("openai/gpt-5", {"service_tier": "priority"}, "0.045", None),
        ("openai/gpt-5", {"service_tier": "spot"}, None, "unpriced_term:service_tier=spot"),
        ("claude-opus-4-6", {"speed": "fast"}, "0.075", "unpriced_term:speed=fast"),
        ("claude-opus-4-8", {"speed": "fast"}, "0.15", None),
        ("claude-opus-4-6", {"inference_geo": "us"}, "0.0825", None),
        ("claude-opus-4-6", {"inference_geo": "moon"}, "0.075", "unpriced_term:inference_geo=moon"),
        ("claude-sonnet-4-6", {"web_searches": 3}, "0.075", None),
        ("claude-sonnet-4-6[1m]", None, "0.045", None),
        ("global.anthropic.claude-sonnet-4-5-20250929-v1:0", None, "0.045", None),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", None, "0.0495", None),
        ("claude-sonnet-4-5@20250929", None, "0.045", None),
        ("anthropic:claude-sonnet-4-5", None, "0.045", None),
        ("gpt-oss-120b", {"host": "ollama"}, None, "no_price:gpt-oss-120b"),
    ],
)
def test_tiers_regions_fees_and_spellings(model, terms, cost, missing):
    priced, rates = price(Usage(10_000, 1000), model, "2026-12-01T12:00:00.000000Z", Settings(), terms)
    assert (priced.cost_usd, [one.reason for one in priced.missing]) == (
        cost and Decimal(cost),
        [missing] * bool(missing),
    )
    assert without_price(priced, rates) == Usage(10_000, 1000)


def test_an_open_model_has_its_hosts_price_and_window_and_none_at_an_unknown_address():
    def at(address, model):
        settings = Settings(addresses={model: address})
        return price(Usage(10**6), model, AT, settings)[0].cost_usd, context_window(model, settings)

    hosts = ("https://api.groq.com/openai/v1", "https://api.cerebras.ai/v1")
    groq, cerebras = at(hosts[0], "openai/openai/gpt-oss-120b")[0], at(hosts[1], "openai/gpt-oss-120b")[0]
    assert 0 < groq < cerebras
    for model in ("openai/gpt-oss-120b", "openai/deepseek-chat", "openai/mistral-small-latest"):
        assert at("http://127.0.0.1:11434/v1", model) == (None, None)
    assert at("http://127.0.0.1:4000/v1", "openai/gpt-5") == (Decimal("1.25"), 400_000)


def test_a_sum_of_calls_is_not_priced_as_one_long_prompt():
    priced, _ = price(Usage(10**6), "claude-sonnet-4-5", AT, Settings(), {"summed": 1})
    assert (priced.cost_usd, priced.complete) == (3, False)
    assert price(Usage(10**5), "claude-sonnet-4-5", AT, Settings(), {"summed": 1})[0].complete


def test_only_calls_from_well_after_the_table_get_a_notice():
    assert staleness("2025-01-01") is None
    assert "older than calls of 2999-01-01" in staleness("2999-01-01")
