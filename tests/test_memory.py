"""Commands on a whole session hold only a small part of its text at a time."""

import asyncio
import contextlib
import fcntl
import os
import tracemalloc

import pytest

import rlmlog
from rlmlog import Session, Usage, open_store
from rlmlog.adapters.importers import spooled_text, updating
from rlmlog.runtime.audit import copying
from rlmlog.stores import spool
from support import postgres
from support.audited import cell
from support.transcripts import Claude, write

server, url = postgres.server, postgres.url
pytestmark = pytest.mark.anyio
TEXT, TURNS = "Preface. " + "some words " * 1400, 600
SIZE = 2 * TURNS * len(TEXT)


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    for module, name in (
        (spool, "IN_MEMORY_BYTES"),
        (spool, "_PART_BYTES"),
        (copying, "_APPEND_BYTES"),
        (spooled_text, "LARGE_BYTES"),
        (updating, "_BYTES_A_SYNC"),
    ):
        monkeypatch.setattr(module, name, 2**17)


@pytest.fixture(params=["sessions", "sessions.db", "postgres"])
def location(request, tmp_path):
    return request.getfixturevalue("url") if request.param == "postgres" else tmp_path / request.param


@contextlib.contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < SIZE / 2
    finally:
        tracemalloc.stop()


async def fill(store):
    async def turn(id):
        await session.record("root", "assistant", TEXT, usage=Usage(1), tool_calls=[cell(id, "go()")])
        await session.tool_result("root", id, TEXT)

    async with Session.open(store, "s", model="openai/gpt-5") as session:
        await asyncio.gather(*(turn(f"c{number}") for number in range(TURNS)))


async def test_a_fork(location):
    async with open_store(location) as store:
        await fill(store)
        with in_little_memory():
            await rlmlog.fork(store, "s", "branch")
        assert (await rlmlog.verify(store, "branch")).state.total.input == TURNS
        assert (await rlmlog.usage(store)).total.input == TURNS


async def test_a_fork_while_another_process_keeps_sqlite_locked(tmp_path):
    async with open_store(tmp_path / "s.db") as store:
        await fill(store)
        fcntl.flock(lock := os.open(tmp_path / "s.db.files", os.O_RDONLY), fcntl.LOCK_EX)
        with in_little_memory():
            head = (await rlmlog.fork(store, "s", "branch")).head
        assert os.listdir(tmp_path / "s.db.files/.backlog/branch") == ["1"]
        assert [event.seq async for event in rlmlog.events(store, "branch", after=900, limit=2)] == [901, 902]
        os.close(lock)
    async with open_store(tmp_path / "s.db") as store:
        assert (await rlmlog.verify(store, "branch")).state.head == head


@pytest.mark.parametrize("form", ["csv", "atif", "otlp"])
async def test_an_export_to_a_file_whose_content_outlasts_it(tmp_path, form):
    async with open_store(tmp_path / "sessions") as store:
        await fill(store)
        with in_little_memory():
            exported = await rlmlog.export(store, "s", form, output=tmp_path / "out", with_text=form == "otlp")
    written = (tmp_path / "out").read_bytes()
    (tmp_path / "out").unlink()
    assert exported.content == written
    assert written.count(TEXT.encode()) == 2 * TURNS


async def test_an_erasure_from_every_event(tmp_path):
    async with open_store(tmp_path / "sessions") as store:
        await fill(store)
        await rlmlog.redact(store, "s", text="nowhere", dry_run=True)  # It loads modules.
        with in_little_memory():
            assert len((await rlmlog.redact(store, "s", text="Preface.")).events) == 2 * TURNS
        assert (await rlmlog.verify(store, "s")).erased == 2 * TURNS


async def test_repricing_every_call(tmp_path):
    async with open_store(tmp_path / "sessions") as store:
        await fill(store)
        for price in (2, 3):
            with in_little_memory():
                report = await rlmlog.reprice(store, {"openai/gpt-5": {"input_price": price, "output_price": 0}})
            total = (await rlmlog.verify(store, "s")).state.total
            assert (report.sessions[0].now, total.cost_usd * 10**6) == (total, price * TURNS)


def long_transcript(turns):
    main, child = Claude(), Claude(isSidechain=True, agentId="a1")
    for n in range(0, 5 * turns, 5):
        yield main.user(n, f"{n} {TEXT}")
        yield main.reply(n + 1, {"type": "tool_use", "id": f"t{n}", "name": "Bash", "input": {"x": TEXT}}, stop=None)
        yield main.line(n + 2, "progress", data={"type": "agent_progress", "message": child.reply(n + 2, TEXT)})
        yield main.user(n + 3, [{"type": "tool_result", "tool_use_id": f"t{n}", "content": TEXT}])
        yield main.line(n + 4, "attachment", attachment={"content": TEXT})


async def test_an_import_and_the_next_give_what_they_do_in_memory(tmp_path, monkeypatch):
    async def import_twice(location, watch):
        async with open_store(location) as store:
            for turns in (2 * TURNS // 5, 2 * TURNS // 5 + 1):
                lines = [*long_transcript(turns)]
                lines[0]["message"]["content"] = f"edited {turns}"
                path = write(tmp_path / "s1.jsonl", *lines)
                with watch():
                    [outcome] = (await rlmlog.import_transcripts(store, path)).sessions
            events = [(one.type, one.body) async for one in rlmlog.events(store, "s1") if one.type != "imported"]
        return outcome.total, outcome.changes, events

    with monkeypatch.context() as patched:
        patched.setattr(spooled_text, "LARGE_BYTES", 2**40)
        expected = await import_twice("memory:", contextlib.nullcontext)
    assert "differs from event 2" in expected[1][-1]
    assert await import_twice(tmp_path / "sessions", in_little_memory) == expected
