"""A followed store tells of each change, and its answers never lag behind an erasure."""

import asyncio
import os
from pathlib import Path

import pytest

import rlmlog
from rlmlog import Session, Usage, errors
from rlmlog.runtime.catalogue import follower
from rlmlog.stores.catalogue import sqlite

pytestmark = pytest.mark.anyio
in_files = pytest.mark.parametrize("location", ["jsonl", "sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def short_ticks(monkeypatch):
    monkeypatch.setattr(follower, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(follower, "_REST", 1)


@pytest.fixture
def slow_checks(monkeypatch):
    """As on a large store: no question waits for a check, and the next one is far off."""
    monkeypatch.setattr(follower, "QUICK_SECONDS", 0)
    monkeypatch.setattr(follower, "_REST", 10**6)
    monkeypatch.setattr(follower, "_LONGEST_REST_SECONDS", 10**6)


async def say(store, name, text, **labels):
    async with Session.open(store, name, labels=labels or None) as session:
        await session.record("root", "user", text)
        await session.spend("root", Usage(1, cost_usd=1))


async def shown(store):
    found = [await rlmlog.sessions(store), await rlmlog.search(store, "my"), await rlmlog.label_values(store)]
    return repr([*found, await rlmlog.usage(store, by="label:user")])


async def test_the_version_changes_with_each_change_and_with_nothing_else(store, other):
    async def told(followed, change):
        await rlmlog.sessions(store)
        while (version := followed.version) != await followed.changed(version, 0.08):
            pass
        result = await change
        assert await followed.changed(version, 20) != version
        return result

    async def write_and_catalogue():
        await say(other, "a", "more")
        await rlmlog.usage(other)

    await say(other, "a", "my hunter2")
    async with rlmlog.follow_store(store) as followed:
        await told(followed, say(other, "b", "new"))
        await told(followed, write_and_catalogue())
        writer = await told(followed, other.writer("a"))
        assert await followed.live() == {"a"}
        await told(followed, writer.close())
        assert await followed.live() == set()
        await told(followed, rlmlog.redact(other, "a", text="hunter2"))
        await told(followed, rlmlog.remove(other, "b"))
        with pytest.raises(errors.InvalidInput, match="followed already"):
            await rlmlog.follow_store(store).__aenter__()
    assert not [task for task in asyncio.all_tasks() if "Follower" in repr(task)]


async def test_an_answer_may_lag_behind_a_write_but_not_behind_an_erasure(store, other, slow_checks):
    await say(other, "a", "my hunter2")
    await say(other, "b", "my swordfish", user="ann")
    async with rlmlog.follow_store(store):
        before = await shown(store)
        assert "hunter2" in before and "swordfish" in before and "'ann'" in before
        await say(other, "c", "my news")
        assert await rlmlog.count_sessions(store) == (3 if store.in_memory else 2)
        await rlmlog.redact(other, "a", text="hunter2")
        assert "hunter2" not in (after := await shown(store)) and "my [redacted]" in after and "news" in after
        await rlmlog.remove(other, "b")
        assert "swordfish" not in (after := await shown(store)) and "'ann'" not in after


async def test_spend_keeps_up_with_a_listing_that_another_process_has_made(store, other, slow_checks):
    await say(other, "a", "one")
    async with rlmlog.follow_store(store):
        assert (await rlmlog.usage(store)).total.input == 1
        await say(other, "a", "two")
        await rlmlog.sessions(other)
        assert (await rlmlog.usage(store)).total.input == 2


async def test_live_sessions_are_found_among_many(tmp_path):
    async with rlmlog.open_store(tmp_path) as store, rlmlog.follow_store(store) as followed:
        await asyncio.gather(*(say(store, f"s{number}", "hi") for number in range(70)))
        for name in ("s7", "new"):
            async with Session.open(store, name):
                assert await followed.live() == {name}


@in_files
@pytest.mark.parametrize("catalogue", ["missing", "read-only", "deleted"])
async def test_an_erasure_shows_at_once_whatever_became_of_the_catalogue(
    store, other, slow_checks, monkeypatch, catalogue
):
    async def refuse(*_):
        raise sqlite.CatalogueUnavailable("read-only")

    monkeypatch.setattr(sqlite, "SMALL_SESSIONS", 9 if catalogue == "missing" else 0)
    await say(other, "a", "my hunter2")
    await rlmlog.sessions(other)
    if catalogue == "read-only":
        monkeypatch.setattr(store.catalogue(), "write", refuse)
    async with rlmlog.follow_store(store):
        assert "hunter2" in await shown(store)
        if catalogue == "deleted":
            os.unlink(store.catalogue().location)
        await rlmlog.redact(other, "a", text="hunter2")
        assert "hunter2" not in (after := await shown(store)) and "my [redacted]" in after


async def test_a_store_that_fails_for_a_while_says_so_and_is_followed_again(tmp_path):
    path = Path(tmp_path, "store")
    async with rlmlog.open_store(path) as store, rlmlog.follow_store(store) as followed:
        await say(store, "a", "one")
        assert await rlmlog.count_sessions(store) == 1
        version = followed.version
        path.rename(tmp_path / "away")
        path.write_text("not a folder")
        assert await followed.changed(version, 20) != version
        with pytest.raises(errors.StoreError):
            await rlmlog.sessions(store)
        version = followed.version
        path.unlink()
        (tmp_path / "away").rename(path)
        assert await followed.changed(version, 20) != version
        assert await rlmlog.count_sessions(store) == 1


async def test_reading_many_sessions_shows_its_progress():
    store, seen = rlmlog.open_store("memory:"), set()
    await asyncio.gather(*(say(store, f"s{number}", "hi") for number in range(110)))
    async with rlmlog.follow_store(store) as followed:
        counting = asyncio.create_task(rlmlog.count_sessions(store))
        while not counting.done():
            seen.add(followed.reading)
            await asyncio.sleep(0)
        assert (counting.result(), followed.reading) == (110, None)
    assert {due for _, due in seen - {None}} == {110}


@in_files
async def test_a_quick_query_does_not_wait_for_a_slow_one(store):
    await say(store, "a", "one")
    await rlmlog.build_catalogue(store)
    slow = "WITH RECURSIVE n(i) AS (SELECT 1 FROM @.state UNION ALL SELECT i + 1 FROM n LIMIT 4e6) SELECT max(i) FROM n"
    counting = asyncio.create_task(store.catalogue().query(slow))
    await asyncio.sleep(0.02)
    assert await store.catalogue().query("SELECT id FROM @.sessions") == [("a",)]
    assert not counting.done()
    await counting
