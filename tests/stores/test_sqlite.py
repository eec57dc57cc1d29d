import asyncio
import contextlib
import fcntl
import os
import shutil
import sqlite3
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from rlmlog import Session, errors, open_store, redact, replay, sessions
from rlmlog.runtime.audit.verification import verify
from rlmlog.stores.sqlite import connections

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.db"


def connect(path):
    return contextlib.closing(sqlite3.connect(path, timeout=0, isolation_level=None))


@pytest.mark.parametrize("bystander", [False, True], ids=["alone", "in a shared transaction"])
async def test_a_statement_that_fails_mid_commit_leaves_no_part_and_no_lock(path, bystander):
    async with open_store(path) as store:
        if bystander:
            await store.writer("other")
        async with Session.open(store, "s") as session:
            with connect(path) as connection:
                connection.execute(
                    "CREATE TRIGGER refuse BEFORE INSERT ON rlmlog_lines WHEN new.line LIKE '%message_sent%' "
                    "BEGIN SELECT raise(FAIL, 'refused'); END"
                )
                with pytest.raises(errors.StoreError, match="refused"):
                    await session.spawn("root", "task")
                connection.execute("DROP TRIGGER refuse")
        async with Session.open(store, "s") as session:
            assert (await session.registry(), await session.record("root", "user", "next")) == ([], 2)


async def test_no_commit_or_checkpoint_overlaps_that_of_another_writer(path):
    async with open_store(path) as store, Session.open(store, "s") as session:
        other_writer = os.open(f"{path}.files", os.O_RDONLY)
        fcntl.flock(other_writer, fcntl.LOCK_EX)
        commit = asyncio.create_task(session.record("root", "user", "waits"))
        await asyncio.sleep(0.1)
        waited = not commit.done()
        os.close(other_writer)
        assert (waited, await commit) == (True, 2)


async def test_a_file_that_another_program_keeps_locked_is_named(path, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.05)
    async with open_store(path) as store, Session.open(store, "s") as session:
        with connect(path) as connection:
            connection.execute("BEGIN IMMEDIATE")
            await session.record("root", "user", "waits in the backlog")
            await session.close()
            with pytest.raises(errors.StoreError, match="stayed locked"):
                await redact(store, "s", text="backlog")


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE rlmlog_lines SET line = replace(line, 'middle', 'edited')",
        "DELETE FROM rlmlog_lines WHERE line LIKE '%middle%'",
    ],
)
async def test_an_edited_row_is_damage(path, edit):
    async with open_store(path) as store:
        async with Session.open(store, "s") as session:
            for text in ("first", "middle", "third"):
                await session.record("root", "user", text)
        with connect(path) as connection:
            connection.execute(edit)
        with pytest.raises(errors.DamagedLog, match="event 3"):
            await verify(store, "s")


async def test_a_file_that_is_not_a_database_is_refused_and_left_alone(path):
    path.write_text(notes := "my notes\n" * 100)
    async with open_store(path) as store:
        for attempt in (replay(store, "s"), Session.open(store, "s")):
            with pytest.raises(errors.StoreError, match="not a database"):
                await attempt
    assert path.read_text() == notes


async def test_a_later_layout_is_refused(path):
    async with open_store(path) as store, Session.open(store, "s"):
        pass
    with connect(path) as connection:
        connection.execute("INSERT INTO rlmlog_layout VALUES (2)")
    async with open_store(path) as store:
        for attempt in (replay(store, "s"), Session.open(store, "s")):
            with pytest.raises(errors.NewerFormat):
                await attempt


async def test_opening_and_closing_use_no_journal_that_a_kill_could_leave_in_the_way_of_readers(path):
    async with open_store(path) as store, Session.open(store, "s"):
        pass
    path.with_name("sessions.db-journal").symlink_to("cannot/be/created")
    async with open_store(path) as store, Session.open(store, "s") as session:
        await session.record("root", "user", "kept")
    assert path.read_bytes()[18:20] == b"\1\1"  # The header's mark of a file that is not in WAL mode.


async def test_a_file_whose_first_writer_was_killed_while_making_it_is_an_empty_store(path):
    with connect(path) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    # A journal's header: no pages saved, a nonce, a file that had no pages, and the sector and page sizes.
    header = bytes.fromhex("d9d505f920a163d7") + struct.pack(">5I", 0, 1, 0, 512, 4096)
    path.with_name("sessions.db-journal").write_bytes(header.ljust(512, b"\0"))
    async with open_store(path) as store:
        assert await store.sessions() == {}
        async with Session.open(store, "s"):
            assert list(await store.sessions()) == ["s"]


async def test_the_file_alone_holds_every_commit_once_its_writer_has_left_a_reader_behind(path):
    async with open_store(path) as reader, open_store(path) as store, Session.open(store, "s") as session:
        await replay(reader, "s")
        await session.record("root", "user", "latest")
    async with open_store(shutil.copy(path, path.with_name("copy.db"))) as copy:
        assert (await replay(copy, "s")).seq == 2


@pytest.mark.parametrize("with_wal", [True, False], ids=["a WAL without its index", "WAL mode without a WAL"])
async def test_read_only_media_can_be_read_whatever_side_files_are_missing(path, script, with_wal):
    with tempfile.TemporaryDirectory() as media:
        async with open_store(path) as store, Session.open(store, "s") as session:
            await session.record("root", "user", "in the WAL")
            subprocess.run(["cp", path, f"{path}-wal", media], check=True)
        copy = f"{media}/{path.name}"
        if not with_wal:
            with connect(copy) as connection:
                connection.execute("SELECT * FROM rlmlog_events").fetchall()
        for name in (media, *Path(media).iterdir()):
            os.chmod(name, 0o555)
        body = """
            if os.getuid() == 0:  # Modes do not bind root.
                os.setuid(65534)
            for _ in range(2):
                print((await replay(store, "s")).seq, flush=True)
                sys.stdin.readline()
        """
        reader = script(copy, body)
        assert reader.stdout.readline() == "2\n"
        for name in (media, *Path(media).iterdir()):
            os.chmod(name, 0o755)
        async with open_store(copy) as store, Session.open(store, "s") as session:
            await session.record("root", "user", "its owner came back")
        assert reader.communicate()[0] == "3\n"


async def test_summaries_that_cannot_be_saved_stop_no_listing_and_no_close(path):
    async with open_store(path) as store:
        await (await Session.open(store, "s")).close()
        with connect(path) as connection:
            refuse = "CREATE TRIGGER refuse BEFORE INSERT ON rlmlog_summaries BEGIN SELECT raise(FAIL, 'full'); END"
            connection.execute(refuse)
        assert [summary.events for summary in await sessions(store)] == [1]
        await (await Session.open(store, "s")).close()
