"""What makes a followed store quick changes no answer."""

import asyncio
import json
import random
import re
import sys
from datetime import timedelta
from decimal import Decimal

import pytest

import rlmlog
from rlmlog import Session, ToolCall, Usage
from rlmlog.adapters.operations import search_index, spend
from rlmlog.core.usage import total
from rlmlog.runtime.catalogue import follower
from support import audited

pytestmark = pytest.mark.anyio
PIECES = [*"abAB \"'\\/\n\t_.\0ßẞİıiſΣς", "\r\n", "é", "É", "数据", "😀", "\\u0041", "\\n", "\ud800", "rm -rf"]  # noqa: RUF001


@pytest.fixture(autouse=True)
def every_question_waits_for_a_check(monkeypatch):
    monkeypatch.setattr(follower, "QUICK_SECONDS", 60)


async def indexed(store, followed, unread=0):
    await rlmlog.search(store, "anything")
    async with asyncio.timeout(20):
        while search_index.indexes[followed].unread > unread:
            await asyncio.sleep(0.005)
    return search_index.indexes[followed]


async def test_hits_are_those_of_a_scan_through_appends_erasures_and_removals(store, other):
    dice, texts, with_hits = random.Random(type(store).__name__), [], 0

    async def write(name):
        async with Session.open(other, name, labels={"user": dice.choice("xy")}) as session:
            for _ in range(3):
                texts.extend(some := ["".join(dice.choices(PIECES, k=9)) for _ in range(3)])
                call = ToolCall(f"c{len(texts)}", "bash", json.dumps({"command": dice.choice([some[1], [*some]])}))
                await session.record(
                    "root", "assistant", f"{some[0]} key{len(texts)}", tool_calls=[call], usage=Usage()
                )
                await session.tool_result("root", call.id, dice.choice([some[2], json.dumps([some[2]])]))

    def question():
        one, two = (text[dice.randrange(7) :][: dice.randrange(1, 6)] for text in dice.sample(texts, 2))
        one, options = dice.choice([one, one, one.swapcase(), "[redacted]", "rm -rf", f"KEY{len(texts)}"]), {}
        if dice.random() < 0.4:
            form = dice.choice(["({}|{})+x?", "{}.*{}", "{}$", r"\d\d", "(?s){}.?"])
            one, options = form.format(re.escape(one), re.escape(two)), {"regex": True}
        extras = [("case_sensitive", True), ("within", "commands"), ("tool", "BASH"), ("limit", 3), ("offset", 2)]
        extras += [("labels", {"user": "x"}), ("session", "a")]
        return one, options | dict(dice.sample(extras, dice.randrange(3)))

    async with rlmlog.follow_store(store) as followed:
        for step, name in enumerate("abcabacbca"):
            await write(name)
            if step % 3 == 1:
                await indexed(store, followed)
                await rlmlog.redact(other, name, text=f"key{len(texts)}")
            if step == 6:
                await rlmlog.remove(other, "b")
            for turn in range(16):
                if turn == 3:
                    await indexed(store, followed)
                text, options = question()
                hits = await rlmlog.search(store, text, **options)
                assert hits == await rlmlog.search(other, text, **options), ascii((text, options))
                with_hits += bool(hits)
    assert with_hits > 60


def test_letters_that_a_pattern_takes_for_the_same_fold_to_the_same():
    cased = "".join(char for char in map(chr, range(sys.maxunicode)) if char.lower() != char or char.upper() != char)
    for char in cased:
        assert {*map(search_index.fold, re.findall(re.escape(char), cased, re.I))} == {search_index.fold(char)}


async def test_the_index_spares_reading_drops_what_is_erased_and_keeps_to_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(search_index, "MOST_BYTES", 5000)
    async with rlmlog.open_store(tmp_path) as store:
        for name, text in (("a", "a pin, hunter2"), ("b", "hay"), ("large", f"pin {'hay ' * 2000}")):
            async with Session.open(store, name) as session:
                await session.record("root", "user", text)
        async with rlmlog.follow_store(store) as followed:
            index, scanned, scan = await indexed(store, followed, unread=1), [], store.lines_with
            monkeypatch.setattr(store, "lines_with", lambda some, words: scanned.extend(some) or scan(some, words))
            assert [hit.session for hit in await rlmlog.search(store, "PIN")] == ["large", "a"]
            assert scanned == ["large"] and 0 < index.size <= 5000
            assert "hunter2" in repr(index._entries)
            await rlmlog.redact(store, "a", text="hunter2")
            async with asyncio.timeout(20):
                while "hunter2" in repr(index._entries):
                    await asyncio.sleep(0.01)
            audited.alter(tmp_path / "b/events.jsonl", "hay", "pin")
            hits = await rlmlog.search(store, "pin")
            assert ({hit.session for hit in hits}, [*hits.damaged]) == ({"a", "b", "large"}, ["b"])


async def test_a_log_with_other_line_ends_gives_the_same_hits(tmp_path):
    await audited.review(tmp_path)
    log = tmp_path / "review/events.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n\n"))
    async with rlmlog.open_store(tmp_path) as store:
        hits = await rlmlog.search(store, "to")
        async with rlmlog.follow_store(store) as followed:
            await indexed(store, followed)
            assert await rlmlog.search(store, "to") == hits != []


async def test_spend_is_the_same_as_sessions_come_change_and_go(store, other, location, monkeypatch):
    monkeypatch.setattr(spend, "_SPARE", 1)
    monkeypatch.setattr(follower, "_MOST_RECENT", 4)
    dice, clock = random.Random(type(store).__name__), audited.Clock("2026-05-01T00:00:00")
    costs = [None, 0, 1, 1, 2, 3, 5, Decimal("1e-20"), Decimal(10**11)]
    if not store.in_memory:
        await audited.review(location, crash=True)

    async def write(name):
        clock.moment += timedelta(hours=dice.choice([0, 7]))
        async with Session.open(other, name, clock=clock, labels=dice.choice([None, {"project": "p"}])) as session:
            await session.spend("root", Usage(dice.randrange(1, 9), cost_usd=dice.choice(costs)))

    async with rlmlog.follow_store(store):
        for step in range(18):
            await write(name := f"s{dice.randrange(step // 2 + 1)}")
            if step == 9:
                await rlmlog.copy(other, name, other, name="copy")
            elif step == 14:
                await rlmlog.remove(other, name)
            chosen = dice.choice([{}, {}, {"since": "2026-05-02"}, {"labels": {"project": "p"}}])
            for by in (["day", "project"], dice.choice(["model", "week", "agent"])):
                assert await rlmlog.usage(store, by=by, **chosen) == await rlmlog.usage(other, by=by, **chosen)
            whole = await rlmlog.usage(other, sort=(sort := dice.choice(["cost", "tokens"])), **chosen)
            top = await rlmlog.usage(store, sort=sort, limit=2, **chosen)
            assert (top.rows, top.left_out) == (whole.rows[:2], len(whole.rows[2:]))
            assert top.total == whole.total == total([Usage(cost_usd=Decimal(0)), *(row.usage for row in whole.rows)])


async def test_a_session_that_changes_between_two_statements_counts_once(store, other, monkeypatch):
    async def write():
        async with Session.open(other, "s") as session:
            await session.spend("root", Usage(1, cost_usd=1))

    async def then_write(query, columns):
        monkeypatch.setattr(spend, "_all", first)
        found = await first(query, columns)
        await write()
        await rlmlog.usage(store)
        return found

    await write()
    first = spend._all
    monkeypatch.setattr(spend, "_all", then_write)
    assert (await rlmlog.usage(store, by="model")).total.input == 2
