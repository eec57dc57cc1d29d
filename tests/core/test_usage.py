from decimal import Decimal, localcontext

import pytest

from rlmlog.core.errors import InvalidInput
from rlmlog.core.usage import Tally, Usage, checked, total

PRICED, UNKNOWN = Usage(1, 20, 300, 4000, Decimal("0.1")), Usage(complete=False)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([], Usage(cost_usd=Decimal(0))),
        ([PRICED] * 3, Usage(3, 60, 900, 12000, Decimal("0.3"))),
        ([Usage(cache_read=1), Usage(cache_write=2)], Usage(0, 0, 1, 2, Decimal(0))),
        ([UNKNOWN, PRICED], Usage(1, 20, 300, 4000, Decimal("0.1"), False)),
        ([UNKNOWN, Usage(5)], Usage(5, cost_usd=None, complete=False)),
    ],
)
def test_buckets_add_up_and_an_unknown_stays_unknown(parts, expected):
    assert total(parts) == expected


def test_an_applications_decimal_precision_does_not_round_the_bill():
    with localcontext(prec=3):
        assert (PRICED + Usage(cost_usd=Decimal("1e-40"))).as_json()["cost_usd"] == "0.1" + "0" * 38 + "1"


@pytest.mark.parametrize(
    ("was", "now"), [(UNKNOWN, PRICED), (PRICED, UNKNOWN), (PRICED, Usage(7, cost_usd=Decimal(2)))]
)
def test_a_correction_leaves_no_trace_of_what_it_replaces(was, now):
    tally = Tally()
    tally.add(was)
    tally.swap(was, now)
    assert tally.usage() == now


@pytest.mark.parametrize(("cost", "shown"), [(None, None), (0.1, "0.1"), ("1e-7", "0.0000001"), (100, "100"), (0, "0")])
def test_a_cost_becomes_a_plain_decimal_string(cost, shown):
    expected = {"input": 1, "output": 2, "cache_read": 3, "cache_write": 4, "cost_usd": shown, "complete": False}
    assert checked(Usage(1, 2, 3, 4, cost, False)).as_json() == expected | {
        "missing": ["what the log marks as missing in 1 place"]
    }


@pytest.mark.parametrize(
    "usage",
    [
        {"input": 1},
        Usage(complete=1),
        *[Usage(cache_write=count) for count in (-1, 1.0, True, "1", None, 10**16)],
        *[Usage(cost_usd=cost) for cost in (-0.01, "NaN", "Infinity", "free", 10**13, "1e-41")],
    ],
)
def test_what_is_no_usage_is_refused(usage):
    with pytest.raises(InvalidInput):
        checked(usage)


def test_total_tokens_is_the_sum_of_the_four_buckets():
    assert PRICED.total_tokens == 4321
