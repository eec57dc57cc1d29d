import asyncio
import errno
import json
import os
import shutil

import pytest

from rlmlog import Session, Usage, errors, events, replay, sessions, verify_all
from rlmlog.core.format import lines
from rlmlog.runtime.audit.verification import verify
from rlmlog.stores.disk import Disk
from rlmlog.stores.jsonl.store import JsonlStore

pytestmark = pytest.mark.anyio


class Unsynced(Disk):
    """For tests that reopen thousands of times, and cut the file themselves."""

    def sync(self, fd):
        pass

    def sync_directory(self, path):
        pass


@pytest.fixture
async def store(tmp_path):
    async with JsonlStore(tmp_path / "sessions", Unsynced()) as store:
        yield store


@pytest.fixture
async def log(store):
    """Seven events: a start, a message, a spawn of four, and a message."""
    async with Session.open(store, "s") as session:
        await session.record("root", "user", "naïve 😀")
        await session.spawn("root", "日本語")
        await session.record("root", "user", "last")
    return store.directory("s").parent / "events.jsonl"


def as_after_a_crash(log, content):
    """A writer drops the summary before it appends, so none outlasts a crash."""
    log.write_bytes(content)
    log.with_name("summary.cache").unlink(missing_ok=True)


async def carry_on(store):
    """Recovers the session, and gives the events that this added."""
    before = (await replay(store, "s")).seq
    async with Session.open(store, "s") as session:
        last = await session.record("root", "user", "later")
    state = (await verify(store, "s")).state
    assert (state.seq, state.tail) == (last, None)
    return [event async for event in events(store, "s", after=before)][:-1]


async def test_a_log_cut_at_any_byte_keeps_its_whole_commits_and_takes_more(store, log, no_live_writer):
    whole = log.read_bytes()
    ends = {whole.index(line) + len(line): json.loads(line) for line in whole.splitlines()}
    commits = {end: event["seq"] for end, event in ends.items() if not event.get("more")}
    for size in range(min(commits), len(whole) + 1):
        as_after_a_crash(log, whole[:size])
        end = max(end for end in commits if end <= size)
        torn = whole[end + 1 : size]
        state = await replay(store, "s")
        assert (state.seq, state.tail is not None) == (commits[end], bool(torn))
        assert log.read_bytes() == whole[:size]
        added = await carry_on(store)
        assert [(log.parent / event.moved_to).read_bytes() for event in added] == ([torn] if torn else [])


async def test_a_log_cut_inside_its_first_event_starts_again(store, log):
    whole = log.read_bytes()
    for size in range(0, whole.index(b"\n"), 7):
        as_after_a_crash(log, whole[:size])
        async with Session.open(store, "s"):
            pass
        assert [event.type async for event in events(store, "s")] == ["session_started", "recovered"][: 1 + bool(size)]


@pytest.mark.parametrize("newline", [b"\n", b""], ids=["after the newline", "over the newline"])
@pytest.mark.parametrize("zeros", [1, 4096, 100_000])
async def test_a_zeroed_tail_is_set_aside_and_the_session_stays_listed(store, log, newline, zeros):
    log.write_bytes(log.read_bytes()[:-1] + newline + bytes(zeros))
    assert [(summary.status, summary.events) for summary in await sessions(store)] == [("running", 7)]
    assert [event.torn_bytes for event in await carry_on(store)] == [zeros]
    assert b"\0" not in log.read_bytes()


async def write_group_with_a_hole(store, log, later):
    size = log.stat().st_size
    async with Session.open(store, "s") as session:
        await asyncio.gather(*(session.record("root", "user", "x" * 500) for _ in range(8)))
        for _ in range(later):
            await session.record("root", "user", "later")
    with log.open("r+b") as file:
        file.seek(size + 100)
        file.write(bytes(1024))
    return size


async def test_a_hole_in_the_last_group_is_an_unfinished_tail(store, log):
    size = await write_group_with_a_hole(store, log, later=0)
    as_after_a_crash(log, log.read_bytes())
    torn = log.read_bytes()[size:]
    assert [(event.seq, (log.parent / event.moved_to).read_bytes()) for event in await carry_on(store)] == [(8, torn)]


async def test_a_hole_below_the_durable_mark_is_an_error_that_names_the_byte(store, log):
    size = await write_group_with_a_hole(store, log, later=1)
    damaged = log.read_bytes()
    for read in (replay(store, "s"), verify(store, "s"), Session.open(store, "s")):
        with pytest.raises(errors.DamagedLog, match=rf"(?s)event 8 .*byte {size}\).*--salvage"):
            await read
    assert log.read_bytes() == damaged
    assert [summary.status for summary in await sessions(store)] == ["damaged"]


async def test_a_lost_newline_below_the_durable_mark_is_an_error(store, log):
    before, _, last = log.read_bytes()[:-1].rpartition(b"\n")
    log.write_bytes(before + b"x" + last + b"\n")
    with pytest.raises(errors.DamagedLog, match="event 6"):
        await replay(store, "s")


async def test_data_that_looks_like_an_event_does_not_turn_a_torn_tail_into_damage(store, log):
    quoted = json.loads(log.read_bytes().splitlines()[-1]) | {"synced": 999}
    async with Session.open(store, "s") as session:
        await session.emit("root", "quote", {"one": quoted, "many": [quoted, quoted]})
    as_after_a_crash(log, log.read_bytes()[:-5])
    assert [(event.seq, event.type) for event in await carry_on(store)] == [(8, "recovered")]


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data + b"\n",
        lambda data: data[:-1],
        lambda data: b"\xef\xbb\xbf" + (data + b"\n").replace(b"\n", b"\r\n"),
    ],
    ids=["crlf", "bom", "blank line", "no last newline", "all of windows"],
)
async def test_a_log_that_an_editor_saved_reads_verifies_and_takes_more(store, log, resave):
    state = await replay(store, "s")
    log.write_bytes(resave(log.read_bytes()))
    assert (await verify(store, "s")).state == state
    assert await carry_on(store) == []


async def test_a_log_saved_as_utf16_is_refused_with_the_cause(store, log):
    log.write_bytes(log.read_text("utf-8").encode("utf-16"))
    with pytest.raises(errors.DamagedLog, match="UTF-16"):
        await Session.open(store, "s")


def append_line(log, head):
    previous = lines.split(log.read_bytes().splitlines()[-1])[1]
    line, _ = lines.seal(previous, json.dumps(head, separators=(",", ":")).encode()[:-1], b'"}', more=False, synced=7)
    log.write_bytes(log.read_bytes() + line + b"\n")


async def test_an_event_of_an_unknown_type_is_kept_and_reported(store, log):
    append_line(log, {"type": "from_the_future", "seq": 8, "at": "2030-01-01T00:00:00.000000Z", "agent": "root"})
    assert await carry_on(store) == []
    state = await replay(store, "s")
    assert (state.unknown_types, state.root.context) == ({"from_the_future": 1}, [2, 7, 9])
    assert [event.type async for event in events(store, "s", after=7)] == ["from_the_future", "message"]


async def test_a_newer_format_is_refused_and_left_alone(store, log):
    log.write_bytes(newer := log.read_bytes().replace(b'"format":1', b'"format":2'))
    with pytest.raises(errors.NewerFormat, match="upgrade"):
        await Session.open(store, "s")
    assert log.read_bytes() == newer


@pytest.mark.parametrize("change", ["replaced", "extended", "shortened"])
async def test_a_writer_whose_log_changed_under_it_cannot_append(store, log, change):
    async with Session.open(store, "s") as session:
        if change == "replaced":
            os.replace(shutil.copy(log, log.with_name("copy")), log)
        else:
            os.truncate(log, log.stat().st_size + (1 if change == "extended" else -1))
        changed = log.read_bytes()
        with pytest.raises(errors.Displaced):
            await session.record("root", "user", "lost")
    assert log.read_bytes() == changed


async def test_a_failed_fsync_fails_every_waiter_and_closes_the_session(store, log, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "Input/output error")

    async with Session.open(store, "s") as session:
        with monkeypatch.context() as patch:
            patch.setattr(store.disk, "sync", fail)
            calls = [session.record("root", "assistant", "lost", usage=Usage(input=1)), session.spawn("root", "lost")]
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [errors.StoreError] * 2
        with pytest.raises(errors.SessionClosed):
            await session.record("root", "user", "refused")
    assert (await replay(store, "s")).seq == 7
    assert await carry_on(store) == []


async def test_an_edit_below_the_snapshot_of_a_closed_log_is_found_without_verify(tmp_path):
    async with JsonlStore(tmp_path) as store:
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "early")
            await asyncio.gather(*(session.record("root", "user", "later") for _ in range(2500)))
        assert await store.snapshot("s")
        log = tmp_path / "s/events.jsonl"
        log.write_bytes(log.read_bytes().replace(b"early", b"earlier"))
        with pytest.raises(errors.DamagedLog, match="event 2"):
            await replay(store, "s")


async def test_a_named_pipe_in_place_of_a_log_is_not_waited_for(store, tmp_path):
    (tmp_path / "sessions/s").mkdir(parents=True)
    os.mkfifo(tmp_path / "sessions/s/events.jsonl")
    with pytest.raises(errors.StoreError, match="cannot read"):
        await replay(store, "s")


async def test_a_log_that_cannot_be_read_does_not_end_the_check_of_the_others(store, tmp_path):
    (tmp_path / "sessions/a/events.jsonl/inside").mkdir(parents=True)
    async with Session.open(store, "b"):
        pass
    assert [(one.session, one.problem) async for one in verify_all(store)] == [("a", "damaged"), ("b", None)]
