"""The caller's event loop stays free. Slow work is held at a gate that only the loop can open, so nothing is timed."""

import asyncio
import os
import sqlite3
import threading
from functools import partial

import anyio
import pytest

import rlmlog
from rlmlog import Session, open_store
from rlmlog.adapters.frameworks import pool
from rlmlog.adapters.frameworks.data_shapes import FrameworkData
from rlmlog.adapters.frameworks.view import View
from rlmlog.core.events import Body, Message
from rlmlog.runtime.log import snapshots
from rlmlog.stores.disk import Disk
from rlmlog.stores.sqlite import line_ranges
from rlmlog.stores.sqlite.bulk_reads import ReadConnection
from rlmlog.stores.threads import SharedThreads, in_thread

pytestmark = pytest.mark.anyio
file_stores = pytest.mark.parametrize("kind", ["jsonl", "sqlite"])


class Gate:
    """Holds up whichever thread calls it. If that is the loop's, no one can open it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        assert self.opened.wait(10), "the event loop was blocked"

    def before(self, monkeypatch, owner, name, when=lambda *arguments: True):
        real = getattr(owner, name)

        def held(*arguments):
            if when(*arguments):
                self()
            return real(*arguments)

        monkeypatch.setattr(owner, name, held)

    async def wait(self):
        async with asyncio.timeout(20):
            while not self.reached.is_set():
                await asyncio.sleep(0.001)


async def test_a_cancelled_job_is_waited_for_without_holding_the_loop():
    gate = Gate()
    task = asyncio.create_task(in_thread(gate))
    await gate.wait()
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0.01)
    assert not task.done()
    gate.opened.set()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_job_that_is_cancelled_before_it_begins_never_runs():
    ran = []
    with anyio.CancelScope() as scope:
        scope.cancel()
        await in_thread(lambda: ran.append(True))
    await in_thread(list)
    assert ran == []


@pytest.mark.parametrize("cancelled", [0, 1])
@pytest.mark.parametrize("begun", [False, True])
async def test_cancelling_one_job_of_a_shared_thread_costs_the_others_nothing(cancelled, begun):
    gate, threads, ran = Gate(), SharedThreads(), []

    def work(number):
        if number == cancelled:
            gate()
        ran.append(number)
        return 1 / (number - 2)

    tasks = [asyncio.create_task(threads.run(partial(work, number))) for number in range(20)]
    await (gate.wait() if begun else asyncio.sleep(0))
    tasks[cancelled].cancel()
    await asyncio.sleep(0.02)
    assert tasks[cancelled].done() != begun
    gate.opened.set()
    outcomes = [type(outcome) for outcome in await asyncio.gather(*tasks, return_exceptions=True)]
    assert (outcomes.pop(2), outcomes.pop(cancelled), set(outcomes)) == (
        ZeroDivisionError,
        asyncio.CancelledError,
        {float},
    )
    assert sorted(ran) == [number for number in range(20) if begun or number != cancelled]


async def test_commits_need_none_of_the_applications_own_threads():
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    gate = Gate()
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.to_thread.run_sync, gate)
        await gate.wait()
        await in_thread(gate.opened.set)
    anyio.to_thread.current_default_thread_limiter().total_tokens = 40


@file_stores
@pytest.mark.parametrize("how", ["asyncio", "anyio"])
async def test_a_session_cancelled_in_a_slow_write_keeps_its_lock_until_that_ends(kind, how, tmp_path, monkeypatch):
    gate, scope = Gate(), anyio.CancelScope()
    async with open_store(f"{kind}:{tmp_path}/store") as store:

        async def write():
            with scope:
                async with Session.open(store, "s") as session:
                    gate.before(monkeypatch, Disk, "stat", lambda *_: threading.current_thread() is not main)
                    await session.record("root", "user", "x" * 2**20)

        main, task = threading.current_thread(), asyncio.create_task(write())
        await gate.wait()
        for _ in range(3):
            (task if how == "asyncio" else scope).cancel()
            await asyncio.sleep(0.01)
        assert not task.done()
        gate.opened.set()
        await asyncio.wait([task])
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "again")
        await rlmlog.verify(store, "s")


async def test_idle_followers_of_live_logs_sync_each_once(tmp_path, monkeypatch):
    synced = []
    async with open_store(tmp_path) as store, open_store(tmp_path) as reader:
        for name in "ab":
            await Session.open(store, name)
        monkeypatch.setattr(reader.disk, "sync", synced.append)

        async def follow(name):
            return [event async for event in rlmlog.events(reader, name, follow=True)]

        followers = [asyncio.create_task(follow(name)) for name in "ab"]
        await asyncio.sleep(0.5)
        for follower in followers:
            follower.cancel()
        await asyncio.wait(followers)
    assert len(synced) == 2


@file_stores
async def test_a_long_listing_is_read_in_a_thread(kind, tmp_path, monkeypatch):
    async with open_store(f"{kind}:{tmp_path}/store") as store:
        for number in range(300):
            await (await Session.open(store, f"s{number}")).close()
        gate = Gate()
        gate.before(monkeypatch, Disk, "read_file")
        gate.before(monkeypatch, ReadConnection, "execute", lambda _, statement, *rest: "summary" in statement)
        listing = asyncio.create_task(rlmlog.sessions(store))
        await gate.wait()
        gate.opened.set()
        assert len(await listing) == 300


@pytest.fixture
async def long_log(tmp_path):
    """Short lines, and among them some far longer than a batch that is sized by the short ones may be."""
    texts = [f"{number}" if number % 700 > 4 else "é" * 2**20 for number in range(5, 3000)]
    async with open_store(f"sqlite:{tmp_path}/store") as store:
        async with Session.open(store, "s") as session:
            await asyncio.gather(*(session.record("root", "user", text) for text in texts))
        yield store, texts


@pytest.mark.parametrize("slow_seconds", [0, 60])
async def test_sqlite_reads_lines_of_any_mix_of_sizes_in_bounded_batches(long_log, monkeypatch, slow_seconds):
    monkeypatch.setattr(line_ranges, "_SLOW_SECONDS", slow_seconds)
    store, texts = long_log
    assert [event.text async for event in rlmlog.events(store, "s", after=1)] == texts
    assert max([sum(map(len, lines)) async for lines in store.read("s")]) <= 8 * 2**20


async def test_from_a_slow_disk_sqlite_reads_leave_the_loop(tmp_path, monkeypatch):
    gate = Gate()
    monkeypatch.setattr(line_ranges, "_SLOW_SECONDS", 0)
    gate.before(monkeypatch, ReadConnection, "execute", lambda _, statement, *rest: "group_concat" in statement)
    async with open_store(tmp_path / "store.db") as store, Session.open(store, "s") as session:
        await asyncio.gather(*(session.record("root", "user", "Hi") for _ in range(500)))
        verifying = asyncio.create_task(rlmlog.verify(store, "s"))
        await gate.wait()
        gate.opened.set()
        assert (await verifying).state.seq == 501


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_fork_during_a_long_sqlite_read_closes_its_connection_and_the_read_goes_on(long_log, monkeypatch):
    store, texts = long_log
    gate, main, used = Gate(), threading.current_thread(), []
    gate.before(
        monkeypatch,
        ReadConnection,
        "execute",
        lambda it, *_: threading.current_thread() is not main and not used.append(it),
    )
    verifying = asyncio.create_task(rlmlog.verify(store, "s"))
    await gate.wait()
    os.waitpid(os.fork() or os._exit(0), 0)
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        used[0].cursor()
    gate.opened.set()
    assert (await verifying).state.seq == len(texts) + 1


async def test_a_resting_conversation_gets_no_new_snapshot_for_one_more_message(monkeypatch):
    class Notes(View):
        FRAMEWORK = FrameworkData("notes")

    def say(count):
        return lambda view, journal: [Message(agent="root", role="user", body=Body("Hi")) for _ in range(count)]

    monkeypatch.setattr(pool, "REST_SECONDS", 0.01)
    store = open_store("memory:")
    conversations, saved_at = pool.Pool(store, Notes), []
    conversations.use_running_loop()
    for count in (3000, 1, 1, 3000):
        await conversations.write("c", say(count))
        while store.writers:
            await asyncio.sleep(0.01)
        saved_at.append(snapshots.SNAPSHOTS.unpack(store.snapshots["c"]).seq)
    await conversations.close()
    assert saved_at == [3002, 3002, 3002, 6004]


async def test_changing_what_context_returns_changes_nothing_else():
    async with Session.open(open_store("memory:"), "s") as session:
        data = {"tags": ("a",)}
        await session.record("root", "user", "Hi", data=data)
        data["mine"] = True
        (await session.context("root"))[0].data["tags"].append("b")
        assert (await session.context("root"))[0].data == {"tags": ["a"]}
