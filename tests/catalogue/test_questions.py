"""Listing, spend and search give the same answers on every store."""

import json
import random
import re
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

import rlmlog
from rlmlog import Session, ToolCall, Usage, errors
from rlmlog.core.events import Body, Configured, Message
from rlmlog.core.spellings import unescapings
from support import audited
from support.commands import rlmlog as command
from support.commands import rlmlog_json

pytestmark = pytest.mark.anyio


async def spend(store, name, at, cost, **labels):
    async with Session.open(store, name, clock=audited.Clock(at), labels=labels) as session:
        return await session.spend("root", Usage(cost * 10, cost_usd=cost))


async def costs(store, **options):
    return [(*row.group.values(), row.usage.cost_usd) for row in (await rlmlog.usage(store, **options)).rows]


async def test_a_call_has_the_labels_of_its_time_and_a_session_its_latest(store):
    await spend(store, "a", "2026-05-01T10:00:00", 1)
    await spend(store, "a", "2026-05-01T10:01:00", 2, project="shop", branch="main")
    late = await spend(store, "a", "2026-05-01T10:02:00", 4, branch="fix's $1 @.")
    await spend(store, "b", "2026-06-01T10:00:00", 8)
    assert await costs(store, by="branch") == [("fix's $1 @.", 4), ("main", 3), (None, 8)]
    assert await costs(store, by=["month", "project"]) == [("2026-05", "shop", 7), ("2026-06", None, 8)]
    assert await costs(store, labels={"branch": "main", "project": "shop"}) == [("a", 3)]
    assert await rlmlog.sessions(store, labels={"branch": "main"}) == []
    async with Session.open(store, "a") as session:
        relabelled = Body(data={"labels": {"project": "shop", "branch": "old"}})
        await session.journal.commit([Configured(agent="root", since=late - 2, body=relabelled)])
    assert await costs(store, by="branch", sort="cost", limit=2) == [(None, 8), ("old", 6)]
    report = await rlmlog.usage(store, by="branch", limit=1)
    assert (report.total.cost_usd, report.left_out) == (15, 2)


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Australia/Lord_Howe", "America/Havana", "UTC"])
async def test_days_weeks_and_months_are_those_of_the_zone_also_where_its_clocks_change(zone):
    store, dice, times = rlmlog.open_store("memory:"), random.Random(zone), []
    for day in ("2026-03-08", "2026-03-09", "2026-04-04", "2026-10-03", "2026-11-01", "2026-11-02", "2025-12-31"):
        times += [f"{day}T{hour:02}:{dice.randrange(59):02}:00" for hour in range(24)]
    for number, at in enumerate(times):
        await spend(store, f"s{number % 3}", at, 1)
    local = [datetime.fromisoformat(f"{at}Z").astimezone(ZoneInfo(zone)).date() for at in times]
    mondays = [day.fromisocalendar(*day.isocalendar()[:2], 1) for day in local]
    for by, keys in (
        ("day", map(str, local)),
        ("week", map(str, mondays)),
        ("month", (f"{day:%Y-%m}" for day in local)),
    ):
        keys = [*keys]
        assert await costs(store, by=by, tz=zone) == [(key, keys.count(key)) for key in sorted({*keys})]
    for day in {*local}:
        assert (await rlmlog.usage(store, since=day, until=day, tz=zone)).total.cost_usd == local.count(day)


async def test_sessions_are_filtered_sorted_and_paged(store):
    for name, day, cost in (("a", 1, 5), ("B", 2, 1), ("c", 3, 9), ("a", 4, 1)):
        await spend(store, name, f"2026-05-0{day}T23:30:00", cost, user=name.lower())
    await rlmlog.redact(store, "B", seq=2)

    async def listed(**options):
        return "".join(one.session for one in await rlmlog.sessions(store, **options))

    assert [await listed(sort=sort) for sort in ("cost", "started", "events")] == ["caB", "cBa", "acB"]
    assert await listed(sort="cost", reverse=True, offset=1, limit=1) == "a"
    assert await listed(until="2026-05-02", tz="UTC", sort="cost") == "aB"
    assert await listed(until="2026-05-02", tz="Europe/Paris") == "a"
    assert await listed(since="2026-05-04", tz="UTC") == "a"
    assert (await listed(labels={"user": "b"}), await listed(status="done")) == ("B", "")
    for wrong in ({"tz": "Mars/Olympus"}, {"tz": "../x"}, {"sort": "id; --"}, {"offset": -1}, {"status": "odd"}):
        with pytest.raises(errors.InvalidInput):
            await listed(**wrong)


async def test_search_tells_commands_from_mentions_and_names_the_tool_of_a_result(store):
    calls = [
        ToolCall("1", "Bash", '{"command": "cd x\\nRM -rf \\/tmp\\/a"}'),
        ToolCall("2", "shell", '{"command": ["rm", "-rf", "b"]}'),
        ToolCall("3", "Write", '{"file_path": "app/.env", "content": "never rm -rf"}'),
        ToolCall("4", "Bash", '{"command": "\\u0072m \\u002drf c"}'),
    ]
    async with Session.open(store, "s", labels={"branch": "one"}) as session:
        await session.record("root", "user", "Do not rm -rf anything")
        await session.record("root", "assistant", "", tool_calls=calls, usage=Usage())
    async with Session.open(store, "s", labels={"branch": "two"}) as session:
        result = await session.tool_result("root", "3", "wrote: never rm -rf")

    async def found(text="rm -rf", **options):
        return [(hit.kind, hit.tool, hit.snippet) for hit in await rlmlog.search(store, text, **options)]

    commands = [("command", "Bash", "RM -rf /tmp/a"), ("command", "shell", "rm -rf b"), ("command", "Bash", "rm -rf c")]
    assert await found(within="commands") == commands
    assert await found(within="commands", case_sensitive=True, limit=1) == commands[1:2]
    assert await found(within="messages") == [("message", None, "Do not rm -rf anything")]
    assert await found(tool="write") == [("call", "Write", "never rm -rf"), ("result", "Write", "wrote: never rm -rf")]
    assert await found(r"\.env$", regex=True, within="files") == [("file", "Write", "app/.env")]
    assert await found("/tmp/a") == commands[:1]
    [hit] = await rlmlog.search(store, "rm -rf", labels={"branch": "two"})
    assert (hit.seq, hit.snippet[hit.start : hit.end]) == (result, "rm -rf")
    assert await found(until="2020-01-01") == []


async def test_a_match_does_not_depend_on_how_the_text_is_stored(store):
    dice = random.Random(7)
    pieces = [*"abAB \"'\\/\n\t%_$&<.\0", "é", "É", "Привет", "пРИВЕТ", "数据", "😀", "\\u0041", "\ud800", "\u2028"]
    texts = ["".join(dice.choices(pieces, k=12)) for _ in range(40)]
    async with Session.open(store, "s") as session:
        for number, text in enumerate(texts):
            arguments = json.dumps({"command": text}, ensure_ascii=number % 2 == 0 or "\ud800" in text)
            await session.record("root", "assistant", text, tool_calls=[ToolCall(f"c{number}", "bash", arguments)])
            await session.tool_result("root", f"c{number}", "")
    for _ in range(60):
        one, other = (
            text[(start := dice.randrange(8)) : start + dice.randrange(1, 6)] for text in dice.sample(texts, 2)
        )
        regex = dice.random() < 0.5
        query = f"({re.escape(one.swapcase())}|{re.escape(other)})+x?" if regex else one.swapcase()
        pattern = re.compile(query if regex else re.escape(query), re.I)
        holding = sum(any(map(pattern.search, unescapings(text))) for text in texts)
        for scope in ("messages", "commands"):
            assert len(await rlmlog.search(store, query, regex=regex, within=scope)) == holding, ascii(query)


async def test_many_hits_and_long_lines_all_come_in_order(store):
    for name in ("a", "b"):
        async with Session.open(store, name) as session:
            await session.journal.commit(
                Message(agent="root", role="user", body=Body(f"{'x' * 1_500_000 * (n % 300 == 7)} pin {n}"))
                for n in range(610)
            )
    hits = await rlmlog.search(store, "PIN")
    assert [(hit.session, hit.seq) for hit in hits] == [(name, seq) for name in "ba" for seq in range(2, 612)]


async def test_the_commands_show_text_as_text_and_say_what_cannot_be_read(tmp_path):
    await audited.hostile(tmp_path)
    await audited.review(tmp_path)
    shown = command("search", "img src", "--store", tmp_path)
    assert "\\x1b[2J" in shown.stdout and "\x1b" not in shown.stdout and "replay hostile --around 2" in shown.stderr
    audited.alter(tmp_path / "review/events.jsonl", "Looking", "Cooking")
    [hit] = rlmlog_json("search", "never expire", "--in", "messages,results", "--store", tmp_path, status=1)
    assert (hit["session"], hit["snippet"]) == ("review", "Tokens never expire.")
    assert "no regular expression" in command("search", "-e", "(", "--store", tmp_path, status=2).stderr
    local = {"TZ": "Pacific/Kiritimati"}
    assert "2027-03-02 00:00" in command("ls", "--since", "2027-03-02", "--store", tmp_path, env=local).stdout
    rows = rlmlog_json("usage", "--by", "day", "--store", tmp_path, env=local)["rows"]
    assert [(row["day"], row["cost_usd"] and Decimal(row["cost_usd"])) for row in rows] == [
        ("2027-03-02", 1),
        (None, None),
    ]


async def test_text_is_found_in_quoted_json_in_keys_in_bytes_and_in_any_case(store):
    odd_call = ToolCall("c", "Bash", '{"timeout": 1e999, "command": "make clean"}')
    async with Session.open(store, "s") as session:
        await session.record("root", "assistant", "οδός 5 µs STRAẞE\r\nend", tool_calls=[odd_call])
        await session.tool_result("root", "c", json.dumps({"who": "Zoë Müller", "home": "C:\\Users\\zoe"}))
        await session.emit("root", "note", {"bob@example.com": b"plain bytes", "message": 1})
    for text in ("ΟΔΌΣ", "5 \u03bcs", "straße", "zoë müller", "C:\\Users\\zoe", "bob@example", "plain bytes"):
        assert len(await rlmlog.search(store, text)) == 1, text
    assert await rlmlog.search(store, "make", within="commands") and await rlmlog.search(store, "ẞE$", regex=True)
    assert await rlmlog.search(store, "message") == []
