import asyncio
import csv
import io

import pytest

from rlmlog import Usage, open_store
from support.audited import BILL, Clock, alter, hostile, opened, review, spent
from support.commands import rlmlog, rlmlog_json


async def overnight(location):
    async with open_store(location) as store, opened(store, "night", Clock("2027-03-02T23:59:57")) as session:
        await session.record("root", "assistant", "Before midnight.", usage=spent(10, 1, "0.1"))
        await session.record("root", "assistant", "After midnight.", usage=spent(20, 2, "0.2"))
        await session.spend("root", Usage(input=7), model="local/unpriced")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    location = tmp_path_factory.mktemp("usage")
    asyncio.run(review(location))
    asyncio.run(overnight(location))
    return location


@pytest.mark.parametrize(
    ("by", "key", "inputs"),
    [
        ("session", "session", [("night", 37), ("review", 7360)]),
        ("agent", "name", [("root", 37), ("root", 2000), ("auth", 5060), ("tokens", 300)]),
        ("model", "model", [("anthropic/claude-haiku-4-5", 300), ("local/unpriced", 7), ("openai/gpt-5", 7090)]),
        ("day", "day", [("2027-03-01", 7360), ("2027-03-02", 10), ("2027-03-03", 27)]),
    ],
)
def test_every_grouping_has_the_same_exact_total(store, by, key, inputs):
    report = rlmlog_json("usage", "--store", store, "--by", by)
    assert [(row[key], row["input"]) for row in report["rows"]] == inputs
    assert report["total"] == Usage(7397, 908, 3000, 400, complete=False).as_json() | {
        "cost_usd": "0.9100000000000000000001",
        "missing": ["the price of local/unpriced for 1 call"],
    }


def test_a_range_holds_whole_days_of_the_zone_that_is_asked_for(store):
    days = ("--since", "2027-03-02", "--until", "2027-03-02")
    report = rlmlog_json("usage", "--store", store, *days, "--tz", "UTC", env={"TZ": "XXX-13"})
    assert report["rows"] == [{"session": "night", **spent(10, 1, "0.1").as_json()}]


def test_an_unknown_price_is_never_shown_as_zero(store):
    lines = rlmlog("usage", "--store", store, "--by", "model").stdout.splitlines()
    assert lines[2].split() == ["local/unpriced", "7", "0", "0", "0", "7", "unknown", "prices", "(1)"]
    assert lines[4].endswith("≥$0.9100")
    assert lines[6] == "The cost is a lower bound. Missing: the price of local/unpriced for 1 call."
    rows = list(csv.DictReader(io.StringIO(rlmlog("usage", "--store", store, "--by", "model", "--csv").stdout)))
    assert (rows[1]["cost_usd"], rows[1]["complete"]) == ("", "false")


def test_a_damaged_session_is_named_and_makes_the_total_incomplete(tmp_path):
    asyncio.run(review(tmp_path))
    asyncio.run(review(tmp_path, "broken"))
    alter(tmp_path / "broken/events.jsonl", "Looking.", "Looking at nothing.")
    report = rlmlog_json("usage", "--store", tmp_path, "--by", "day")
    marks = {"complete": False, "missing": ["1 session that cannot be read"]}
    assert (report["damaged"], report["total"]) == (["broken"], BILL.as_json() | marks)
    table = rlmlog("usage", "--store", tmp_path)
    assert "broken cannot be read" in table.stderr
    assert table.stdout.splitlines()[2].split() == ["broken", *"?????", "unknown", "damaged", "(1)"]


def test_a_fork_adds_no_spend(tmp_path):
    asyncio.run(review(tmp_path))
    rlmlog("fork", "review", "--store", tmp_path)
    assert rlmlog_json("usage", "--store", tmp_path)["total"] == BILL.as_json()


def test_a_name_is_no_formula_in_csv(tmp_path):
    asyncio.run(hostile(tmp_path))
    assert rlmlog("usage", "--store", tmp_path, "--by", "model", "--csv").stdout.splitlines()[1].startswith("'@<i>,")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--since", "yesterday"), "--since"),
        (("--since", "2027-03-02", "--until", "2027-03-01"), "is after until"),
        (("--json", "--csv"), "give one"),
    ],
)
def test_wrong_options_are_refused(store, arguments, cause):
    assert cause in rlmlog("usage", "--store", store, *arguments, status=2).stderr
