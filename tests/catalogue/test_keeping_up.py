"""The catalogue is a cache: whatever happens to it or to the logs, the answers are those of the logs."""

import asyncio
import random
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import rlmlog
from rlmlog import Session, ToolCall, Usage
from rlmlog.core.usage import total
from rlmlog.runtime.catalogue import refreshing, rows
from rlmlog.stores.catalogue import sqlite
from support import audited, postgres
from support.commands import rlmlog_json

pytestmark = pytest.mark.anyio
ZONE = "Asia/Kathmandu"
in_files = pytest.mark.parametrize("location", ["jsonl", "sqlite"], indirect=True)


async def counted_by_hand(store):
    """Spend by session, local day and label, from the events alone."""
    found = defaultdict(list)
    for session in await store.sessions():
        calls, user = {}, None
        async for event in rlmlog.events(store, session):
            if event.type in ("session_started", "configured"):
                user = event.body.data.get("labels", {}).get("user", user)
                calls = {seq: [at, earlier or user, usage] for seq, (at, earlier, usage) in calls.items()}
            elif event.type == "forked":
                calls = {}
            elif event.type == "usage_corrected" and event.of in calls:
                calls[event.of][2] = event.usage
            elif event.type in ("message", "call_ended") and event.usage:
                calls[event.seq] = [event.at, user, event.usage]
        for at, user, usage in calls.values():
            found[session, f"{datetime.fromisoformat(at).astimezone(ZoneInfo(ZONE)):%F}", user].append(usage)
    return {key: total(usages) for key, usages in found.items()}


async def answers(store):
    report = await rlmlog.usage(store, by=["session", "day", "label:user"], tz=ZONE)
    query = "SELECT * FROM @.tool_calls ORDER BY session, seq, position"
    tools = await refreshing.ask_afresh(store, lambda catalogue: catalogue.query(query), calls=True)
    return {(*row.group.values(),): row.usage for row in report.rows}, await rlmlog.sessions(store), tools


async def test_whatever_is_done_between_two_questions_the_answers_are_those_of_the_logs(store):
    dice, clock, names = random.Random(type(store).__name__), audited.Clock(), ["a"]
    paid, waiting = defaultdict(list), defaultdict(list)

    def some_usage():
        cost = dice.choice([None, Decimal("0.25"), Decimal("1e-20"), Decimal(10**11)])
        return Usage(dice.randrange(1, 99), 3, cost_usd=cost)

    for step in range(70):
        name, what = dice.choice(names), dice.randrange(10) if step else 0
        clock.moment += timedelta(minutes=dice.choice([1, 20, 700]))
        labels = {"user": dice.choice("xyz")} if dice.random() < 0.2 else None
        async with Session.open(store, name, clock=clock, labels=labels) as session:
            if what < 3:
                paid[name].append(await session.spend("root", some_usage()))
            elif what == 3 and paid[name]:
                await session.correct(dice.choice(paid[name]), some_usage())
            elif waiting[name]:
                await session.tool_result("root", waiting[name].pop(), "out", error=dice.random() < 0.5)
            else:
                calls = [ToolCall(f"c{step}-{n}", f"tool{n}") for n in range(2)]
                await session.record("root", "assistant", "a word", usage=some_usage(), tool_calls=calls)
                waiting[name] += [call.id for call in calls]
        if what == 7 and not waiting[name]:
            await rlmlog.fork(store, name, f"f{step}")
            names.append(f"f{step}")
        elif what == 8:
            await rlmlog.redact(store, name, text=dice.choice(["a word", "tool1"]))
        elif what == 9 and dice.random() < 0.4:
            await rlmlog.remove(store, name)
            paid[name], waiting[name] = [], []
        if dice.random() < 0.3:
            await rlmlog.sessions(store)
        if dice.random() < 0.5:
            assert (await answers(store))[0] == await counted_by_hand(store)
    kept_up = await answers(store)
    await refreshing.forget_all(store.catalogue() or refreshing._in_memory[store])
    assert kept_up == await answers(store)
    assert len(kept_up[0]) > 2 and kept_up[2]


async def test_a_session_that_grows_is_not_read_again_from_its_start(store, monkeypatch):
    read, take = [], rows.Indexer.take
    monkeypatch.setattr(
        rows.Indexer, "take", lambda self, events, lines: (read.extend(events), take(self, events, lines))
    )
    async with Session.open(store, "s") as session:
        for count in range(1, 4):
            await session.spend("root", Usage(1, cost_usd=1))
            assert (await rlmlog.usage(store)).total.input == count
    assert [event.seq for event in read] == [1, 2, 3, 4]


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
async def test_an_sqlite_file_that_has_not_changed_is_not_looked_into(location, monkeypatch):
    for count in (1, 2):
        async with rlmlog.open_store(location) as store, Session.open(store, "s") as session:
            await session.spend("root", Usage(1, cost_usd=1))
            assert (await rlmlog.usage(store)).total.input == count
        await asyncio.sleep(0.03)
        async with rlmlog.open_store(location) as store:
            await rlmlog.sessions(store)
            monkeypatch.setattr(store, "stamps", None)
            assert (await rlmlog.usage(store)).total.input == count


async def test_readers_that_race_each_other_and_a_writer_all_see_what_was_written_before_they_asked(location):
    async with rlmlog.open_store(location) as store, rlmlog.open_store(location) as other:
        other = store if store.in_memory else other

        async def write_and_ask(name, through):
            for count in range(1, 6):
                async with Session.open(store, name) as session:
                    await session.spend("root", Usage(1, cost_usd=1))
                report = await rlmlog.usage(through)
                assert [row.usage.input for row in report.rows if row.group["session"] == name] == [count]

        await asyncio.gather(*(write_and_ask(f"s{n}", (store, other)[n % 2]) for n in range(6)))


@pytest.mark.parametrize("location", ["jsonl", "sqlite", "postgres"], indirect=True)
async def test_text_that_a_reader_saw_before_an_erasure_is_not_written_after_it(store, monkeypatch):
    async with Session.open(store, "s") as session:
        await session.record("root", "user", "my hunter2 title")
    catalogue = store.catalogue()
    write, written = catalogue.write, []

    async def erase_and_then_write(generation, entries):
        monkeypatch.setattr(catalogue, "write", write)
        await rlmlog.redact(store, "s", text="hunter2")
        written.append(await write(generation, entries))
        written.append(await catalogue.query("SELECT title FROM @.sessions"))
        return written[0]

    monkeypatch.setattr(catalogue, "write", erase_and_then_write)
    assert [one.title for one in await rlmlog.sessions(store)] == ["my [redacted] title"]
    assert written == [["s"], []]


@in_files
async def test_a_deleted_damaged_locked_or_foreign_catalogue_changes_no_answer(location, monkeypatch):
    await audited.review(location, crash=True)
    await audited.hostile(location)
    monkeypatch.setattr(sqlite, "_WAIT_SECONDS", 0.01)

    async def asked():
        async with rlmlog.open_store(location) as store:
            return await answers(store)

    def run(statement):
        with closing(sqlite3.connect(file, isolation_level=None)) as connection:
            connection.execute(statement)

    right = await asked()
    async with rlmlog.open_store(location) as store:
        file = Path(await rlmlog.build_catalogue(store))
    for spoil in (
        file.unlink,
        lambda: file.write_bytes(b""),
        lambda: file.write_bytes(b"not a database" * 999),
        lambda: file.write_bytes(file.read_bytes()[:9000]),
        lambda: run("DROP TABLE spend"),
        lambda: run("PRAGMA user_version = 99"),
        lambda: run("UPDATE sessions SET summary = x'00'"),
    ):
        spoil()
        assert await asked() == right == await asked()
        assert file.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(file, isolation_level=None)) as stopped:
        stopped.execute("BEGIN EXCLUSIVE")
        assert await asked() == right
        async with rlmlog.open_store(location) as store:
            await rlmlog.redact(store, "review", text="Review the service")
        assert not file.exists()


@in_files
async def test_a_copy_of_the_folder_keeps_its_rows_and_another_store_in_its_place_does_not(
    location, tmp_path, monkeypatch
):
    await audited.review(location)
    async with rlmlog.open_store(location) as store:
        right = await answers(store)
    shutil.copytree(tmp_path / "store", tmp_path / "copy", copy_function=shutil.copy)
    with monkeypatch.context() as patched:
        patched.delattr(rows.Indexer, "take")
        async with rlmlog.open_store(location.replace("/store", "/copy")) as store:
            assert await answers(store) == right
        patched.delattr(refreshing, "replay")  # The copy's new times cost one reading, and no more.
        async with rlmlog.open_store(location.replace("/store", "/copy")) as store:
            assert await answers(store) == right
    elsewhere = location.replace("/store", "/other")
    await audited.review(elsewhere)
    shutil.copytree(tmp_path / "other", tmp_path / "store", dirs_exist_ok=True)
    async with rlmlog.open_store(location) as store:
        [now] = await rlmlog.sessions(store)
        assert right[1][0].head != now.head == (await rlmlog.verify(store, "review")).state.head


async def test_a_log_that_is_damaged_after_it_was_listed_marks_the_total_until_it_is_restored(tmp_path):
    await audited.review(tmp_path)
    assert rlmlog_json("catalogue", "--store", tmp_path) == {"location": f"{tmp_path}/.catalogue.db"}
    log = tmp_path / "review/events.jsonl"
    good = log.read_bytes()
    async with rlmlog.open_store(tmp_path) as store:
        for content, is_complete in ((good.replace(b"Looking", b"Cooking"), False), (good[:-9], False), (good, True)):
            log.write_bytes(content)
            assert (await rlmlog.usage(store)).total.complete == is_complete
        assert (await rlmlog.usage(store)).total == audited.BILL


async def test_reading_a_small_store_leaves_no_file_behind(tmp_path):
    await audited.review(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    async with rlmlog.open_store(tmp_path) as store:
        await answers(store)
        assert await rlmlog.search(store, "tokens")
    assert sorted(tmp_path.rglob("*")) == before


async def test_postgres_keeps_the_tables_itself_and_a_role_that_only_reads_gets_the_same_answers():
    server, schema = postgres.shared_server(), postgres.new_schema()
    await audited.review(server.url(schema), crash=True)
    await audited.hostile(server.url(schema))
    server.sql(f"CREATE ROLE {schema} LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA {schema} TO {schema}")
    server.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {schema}")
    async with rlmlog.open_store(server.url(schema, schema, "pw")) as store:
        right = await answers(store)
    async with rlmlog.open_store(server.url(schema)) as store:
        assert await answers(store) == right
        server.sql(f"DROP TABLE {schema}.rlmlog_catalogue_calls")
        assert await answers(store) == right
    spent = server.sql(f"SELECT sum(cost_usd::numeric) FROM {schema}.rlmlog_catalogue_calls WHERE session = 'review'")
    assert spent == [(audited.BILL.cost_usd,)]
