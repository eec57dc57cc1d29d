from decimal import Decimal

import pytest

from rlmlog.core import events as e
from rlmlog.core.errors import LimitReached
from rlmlog.core.rules.budgets import Overrun, exhausted, must_wait, require_room_to_spawn
from rlmlog.core.usage import Usage
from support.staging import Log


def busy(calls=0, **settings):
    """1,000 tokens that count and $1 are spent. Each call in flight has an input of 100 and may cost $0.25."""
    log = Log(**settings)
    log.child("a")
    log.child("b", "done")
    log.child("c", "deleted")
    log.say("c", usage=Usage(100, 300, 2000, 400, Decimal(1)))
    for _ in range(calls):
        log.add(e.ModelCalled, model="p/m", purpose="turn", estimate=100, estimate_usd=Decimal("0.25"))
    return log


@pytest.mark.parametrize(
    ("setting", "over", "at", "under"),
    [
        ("max_agents", 1, 2, 3),
        ("max_spawns", 0, 3, 4),
        ("max_total_tokens", 999, 1000, 1001),
        ("max_cost_usd", "0.99", "1", "1.01"),
    ],
)
def test_a_spawn_needs_room_under_each_limit(setting, over, at, under):
    require_room_to_spawn(busy(**{setting: under}).state)
    for limit in (at, over):
        with pytest.raises(LimitReached, match=setting):
            require_room_to_spawn(busy(**{setting: limit}).state)


@pytest.mark.parametrize(
    ("calls", "overrun", "setting", "reached", "free"),
    [
        (2, Overrun(), "max_concurrent_calls", 2, 3),
        (1, Overrun(), "max_total_tokens", 5196, 5197),
        (2, Overrun(), "max_total_tokens", 9392, 9393),
        (2, Overrun(tokens=50), "max_total_tokens", 9492, 9493),
        (2, Overrun(), "max_cost_usd", "1.50", "1.51"),
        (2, Overrun(usd=Decimal("0.1")), "max_cost_usd", "1.70", "1.71"),
    ],
)
def test_a_call_waits_unless_spend_and_reserves_are_below_the_limit(calls, overrun, setting, reached, free):
    for limit, waits in ((reached, True), (free, False)):
        state = busy(calls, **{setting: limit}).state
        assert must_wait(state, overrun, state.settings.max_concurrent_calls or 8) is waits


def test_with_no_call_in_flight_a_spent_budget_is_nothing_to_wait_for():
    assert not must_wait(busy(max_total_tokens=1).state, Overrun(), 8)


@pytest.mark.parametrize(
    ("setting", "reached", "free"), [("max_total_tokens", 1100, 1101), ("max_cost_usd", "1.001", "1.25")]
)
def test_a_call_with_unknown_usage_counts_with_its_estimated_input(setting, reached, free):
    for limit, spent in [(reached, True), (free, False)]:
        log = busy(1, **{setting: limit})
        log.add(e.CallEnded, call=log.state.seq, purpose="turn", outcome="failed", usage=Usage(complete=False))
        assert bool(exhausted(log.state)) is spent


@pytest.mark.parametrize(("output", "cost", "expected"), [(0, None, (10, 1)), (4106, 3, (10, 1)), (4107, 4, (11, 2))])
def test_the_overrun_is_the_most_that_a_call_went_beyond_its_reserve(output, cost, expected):
    call = e.ModelCalled(agent="root", model="p/m", purpose="turn", estimate=100, estimate_usd=Decimal(2), reserve=4196)
    assert Overrun(10, Decimal(1)).after(call, Usage(40, output, 999, 60, cost and Decimal(cost))) == expected


def test_a_call_with_no_price_reserves_no_money():
    log = busy(max_cost_usd="1.01")
    (call,) = log.stage([e.ModelCalled(agent="root", model="p/m", purpose="turn")])
    assert not must_wait(log.state, Overrun().after(call, Usage(5)), 8)


@pytest.mark.parametrize(("rates", "counted"), [("4/20/1/5/8", 250), ("3/15/0.3/3.75/6", 100), (None, 100)])
def test_a_cache_read_counts_at_its_share_of_the_price(rates, counted):
    for limit, spent in [(counted, True), (counted + 1, False)]:
        log = Log(max_total_tokens=limit)
        log.add(e.CallEnded, purpose="turn", outcome="ok", usage=Usage(cache_read=1000), rates=rates)
        assert bool(exhausted(log.state)) is spent
