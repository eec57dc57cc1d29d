from decimal import Decimal

import pytest

from rlmlog.core.settings import Settings, as_data, changed, with_recorded
from rlmlog.errors import BadSettings


@pytest.mark.parametrize(
    ("key", "given", "value"),
    [
        ("max_total_tokens", "1e6", 1_000_000),
        ("max_total_tokens", "2_000", 2000),
        ("max_total_tokens", 2.0, 2),
        ("max_cost_usd", 0.1, Decimal("0.1")),
        ("idle_seconds", "0", 0),
        ("child_capabilities", ["spawn"], ("spawn",)),
        ("append_to_system_prompt", " a\ud800 ", " a\ud800 "),
        ("model", "1_000", "1_000"),
    ],
)
def test_a_value_takes_its_settings_type_and_survives_the_log(key, given, value):
    settings = changed(Settings(), {key: given})
    assert getattr(settings, key) == value
    assert with_recorded(Settings(), as_data(settings)) == settings


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("max_depth", True, "max_depth = True: Input should be a number"),
        ("max_depth", 257, "max_depth = 257: .* less than or equal to 256"),
        ("max_depth", 1.5, "max_depth = 1.5: .* integer"),
        ("max_total_tokens", "1e999999999", "max_total_tokens"),
        ("max_cost_usd", "nan", "max_cost_usd = 'nan': .* finite"),
        ("max_retries", None, "max_retries: .* integer"),
        ("stall_seconds", 0, "greater than 0"),
        ("skills", "one", "skills = 'one': Input should be a list"),
        ("child_capabilities", ["fly"], "child_capabilities.0: .*'spawn'"),
        ("models", {"m": {"price": 1}}, "models.m.price: there is no such key"),
        ("models", {"m": {"input_price": -1}}, "models.m.input_price: .* greater than or equal to 0"),
        ("model", "two\nlines", "printable"),
        ("max_dept", 1, "did you mean max_depth"),
    ],
)
def test_a_bad_value_is_named(key, given, message):
    with pytest.raises(BadSettings, match=message):
        changed(Settings(), {key: given})


def test_a_models_table_is_recorded_with_only_its_given_keys():
    assert as_data(changed(Settings(), {"models": [{"model": "m", "input_price": 0}]}))["models"] == {
        "m": {"input_price": "0"}
    }


def test_what_a_later_release_records_is_passed_over():
    recorded = {"mood": 1, "models": {"m": {"colour": "red", "context_window": 9}}}
    assert with_recorded(Settings(), recorded).models["m"].context_window == 9
