"""A session's view a piece at a time, against what the whole log says."""

import asyncio
import random
from datetime import date
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest

from rlmlog import open_store, replay
from rlmlog.adapters.operations import viewing
from rlmlog.adapters.operations.overview import spend_over_time
from rlmlog.adapters.operations.viewing import SessionView
from rlmlog.core.events import Body, Gap, ToolCall
from rlmlog.core.format import lines
from rlmlog.core.usage import total
from support.audited import Clock, opened, review, spent

pytestmark = pytest.mark.anyio
FROZEN = Path(__file__).parents[2] / "format/frozen"
LOGS = sorted(FROZEN.rglob("events.jsonl"))


async def read(store, session):
    await (view := SessionView(store, session)).advance()
    return view


def plain(answer):
    return msgspec.json.decode(msgspec.json.encode(answer))


async def every_entry(view):
    return {
        (agent, entry.seq): entry
        for agent in view.state.agents
        for entry in (await view.entries(agent, 1, 0, 10**6, minor=True, whole=True))["entries"]
    }


@pytest.mark.parametrize("log", LOGS, ids=lambda log: str(log.parent.relative_to(FROZEN)))
async def test_every_frozen_log_has_an_entry_for_each_event_its_own_tree_and_every_match(log):
    store, session, dice = open_store(log.parents[1]), log.parent.name, random.Random(1)
    view = await read(store, session)
    entries = await every_entry(view)
    assert (view.damage, {seq for _, seq in entries}) == (None, {*range(1, view.state.seq + 1)})
    for seq in range(1, view.state.seq):
        state = await replay(store, session, at=seq)
        rows = [(*row[1:8], Decimal(row[8]), row[9]) for row in plain(await view.tree(seq))["rows"]]
        own = [(agent, state.own_usage(agent)) for agent in state.agents.values()]
        assert rows == [
            (agent.status, agent.residency, agent.context_tokens, *msgspec.structs.astuple(usage)[:4])  # noqa: RUF005
            + (usage.cost_usd or 0, usage.complete)
            for agent, usage in own
        ]
    texts = [text for entry in entries.values() for text in entry.searched() if text]
    for text in dice.sample(texts, min(len(texts), 10)):
        query, found, answer = text[(start := dice.randrange(len(text))) : start + 9].upper(), set(), {"after": 0}
        while not answer.get("done"):
            answer = await view.matches(query, answer["after"])
            found |= {(agent, entry.seq) for agent, entry in answer["found"]}
        assert found == {key for key, one in entries.items() if any(query in text.upper() for text in one.searched())}


async def test_before_the_pass_gets_there_a_long_session_shows_the_same_tree_and_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(viewing, "_NEARBY_EVENTS", 100)
    async with open_store(tmp_path) as store:
        async with opened(store, "s") as session:

            async def work(agent):
                for step in range(100):
                    calls = [ToolCall("a", "Read"), ToolCall("b", "Bash")]
                    await session.record(agent, "assistant", f"{step}", usage=spent(1, 1, "1"), tool_calls=calls)
                    await asyncio.gather(*(session.tool_result(agent, id, id) for id in "ba"))

            await asyncio.gather(*[work((await session.spawn("root", "Work.")).id) for _ in range(6)])
            await session.journal.commit([Gap(agent="root")])
        whole, early = await read(store, "s"), SessionView(store, "s")
        await early.look_ahead()
        last = whole.state.seq
        assert (early.outline.last, early.state.seq) == (0, last)
        ends = [[row[1:] for row in plain(await view.tree(last))["rows"]] for view in (whole, early)]
        assert ends[0] == ends[1]
        for seq in (1500, last - 1):
            assert await early.entries(None, seq, 3, 3, minor=False) == await whole.entries(
                None, seq, 3, 3, minor=False
            )

        agent = whole.state.root.children[0]
        thinned, full = whole.lanes([agent, "root"], (1450, 1550, False)), whole.lanes([agent, "root"])
        near = [mark for mark in full["lanes"][agent]["cell"] if 1450 <= mark[0] <= 1550]
        assert near == thinned["lanes"][agent]["cell"][1:-1] != []
        for by_clock, span in ((False, (1, last)), (True, (whole.outline.times[0], whole.outline.times[-1]))):
            thinned = whole.lanes(["root"], (*span, by_clock))
            assert (thinned["lanes"]["root"]["gap"], len(thinned["times"]) < 1100) == ([(last, None)], True)


async def test_text_that_was_replaced_off_the_record_ends_the_view_before_it(tmp_path):
    await review(tmp_path)
    stored = (log := tmp_path / "review/events.jsonl").read_bytes().splitlines()
    stored[10] = lines.erase(stored[10], Body("Forged."), lambda: "0" * 32)
    log.write_bytes(b"\n".join([*stored, b""]))
    view = await read(open_store(tmp_path), "review")
    assert (view.damage.seq, view.state.seq, [*view.state.agents][2:]) == (11, 10, [])
    assert max(seq for _, seq in await every_entry(view)) == 10


@pytest.mark.parametrize(("step", "unit"), [(1, "day"), (5, "week"), (30, "month")])
async def test_the_bars_cover_each_day_once_and_add_up_to_the_bill(step, unit):
    async with open_store("memory:") as store:
        for number, day in enumerate([-9000, *range(0, 40 * step, step)]):
            clock = Clock(date.fromordinal(date(2027, 1, 1).toordinal() + day).isoformat())
            async with opened(store, f"s{number}", clock) as session:
                await session.spend("root", spent(1, 1, number), model=f"m{number % 10}")
        found = await spend_over_time(store, "model", tz="UTC")
    assert (found.unit, found.bars[1].is_break, found.groups[0][0]) == (unit, True, "m0")
    assert all((later.since - bar.until).days == 1 for bar, later in zip(found.bars, found.bars[1:], strict=False))
    assert total(part for bar in found.bars for part in bar.parts.values()) == found.total == spent(41, 41, 820)
