"""One SQLite file under other processes that stop, erase, or fill the disk."""

import asyncio
import contextlib
import fcntl
import os
import random
import signal
import sqlite3
import subprocess
import sys

import pytest

import rlmlog
from rlmlog import Session, open_store
from rlmlog.stores.sqlite.raw_file import RawFile
from support import machines
from support.commands import COMMAND, clean_environment

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agents.db"


async def texts(store, session="s"):
    return [event.text async for event in rlmlog.events(store, session, after=1)]


def rows(path, session="s"):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*) FROM rlmlog_events WHERE session = ?", (session,)).fetchone()[0]


def holders(path, text):
    return [file.name for file in path.parent.rglob("*") if file.is_file() and holds(file, text)]


def holds(file, text):
    """In another process, as closing the file here would drop SQLite's locks on it."""
    return subprocess.run(["grep", "-qaF", text, file]).returncode == 0


@pytest.fixture
def stopped(path, script):
    """A writer that was stopped in the middle of a commit. It finishes when it is continued."""
    body = """
        import signal
        from rlmlog.stores.sqlite.writer import SqliteWriter
        async with store, Session.open(store, "other") as session:
            insert = SqliteWriter.insert
            SqliteWriter.insert = lambda *args, **more: (insert(*args, **more), os.kill(os.getpid(), signal.SIGSTOP))
            await asyncio.gather(*(session.record("root", "user", "half-way") for _ in range(2)))
    """
    process = script(str(path), body)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    return process


async def test_sessions_start_go_on_and_end_while_another_process_is_stopped_in_a_commit(path, stopped):
    for text in ("one", "two"):
        async with open_store(path) as store, Session.open(store, "s") as session:
            await asyncio.gather(*(session.record("root", "user", text) for _ in range(2)))
            await session.record("root", "user", text)
    expected = ["one"] * 3 + ["two"] * 3
    async with open_store(path) as store:
        assert await texts(store) == expected and rows(path) == 0
        assert [event.seq async for event in rlmlog.events(store, "s", after=2, limit=2)] == [3, 4]
        assert {one.session: one.events for one in await rlmlog.sessions(store)} == {"s": 7, "other": 1}
    stopped.send_signal(signal.SIGCONT)
    assert stopped.wait() == 0
    assert (rows(path), os.listdir(f"{path}.files/.backlog")) == (7, [])
    async with open_store(path) as store:
        assert (await texts(store), await texts(store, "other")) == (expected, ["half-way"] * 2)


async def test_a_follower_gets_each_event_once_as_the_backlog_moves_in(path, stopped):
    async with open_store(path) as store, open_store(path) as reader, Session.open(store, "s") as session:

        async def follow():
            return [event.seq async for event in rlmlog.events(reader, "s", follow=True, limit=41)]

        follower = asyncio.create_task(follow())
        for count in range(40):
            if count == 20:
                stopped.kill()
            await session.record("root", "user", "x")
            await asyncio.sleep(0.004)
        assert await follower == list(range(1, 42))
    assert rows(path) == 41


@pytest.mark.parametrize("command", [("redact", "s", "--text", "SECRETWORD"), ("rm", "--yes", "s")])
async def test_erased_text_is_in_no_file_though_others_have_it_open_queued_or_in_the_backlog(path, command):
    async with open_store(path) as app, Session.open(app, "live") as live:
        async with Session.open(app, "s") as session:
            await session.record("root", "user", "my card is SECRETWORD")
            fcntl.flock(lock := os.open(f"{path}.files", os.O_RDONLY), fcntl.LOCK_EX)
            await session.record("root", "user", "SECRETWORD again")
        os.close(lock)
        assert {"agents.db-wal", "3"} <= {*holders(path, "SECRETWORD")}
        async with Session.open(app, "t") as session:  # Its summary waits for the next commit.
            await session.record("root", "user", "SECRETWORD too")
        for arguments in (command, [word.replace("s", "t") if word == "s" else word for word in command]):
            subprocess.run([*COMMAND, *arguments, "--store", path], env=clean_environment(), check=True)
        assert holders(path, "SECRETWORD") == []
        await live.record("root", "user", "after")
    assert holders(path, "SECRETWORD") == []


async def churn(path):
    """Sessions that grow in turns, so that SQLite keeps moving rows between pages. Gives the texts that stay."""
    dice, names = random.Random(3), [f"s{number}" for number in range(60)]
    async with open_store(path) as store:
        async with contextlib.AsyncExitStack() as stack:
            sessions = [await stack.enter_async_context(Session.open(store, name)) for name in names]
            for _ in range(30):
                lengths = {session: dice.choice((20, 500)) for session in dice.sample(sessions, 30)}
                await asyncio.gather(*(one.record("root", "user", f"<{one.id}>" * n) for one, n in lengths.items()))
        left = []
        for count, name in enumerate(names[::2]):
            await (rlmlog.remove(store, name) if count % 2 else rlmlog.redact(store, name, text=f"<{name}>"))
            left += holders(path, f"<{name}>")
        assert [verdict.problem async for verdict in rlmlog.verify_all(store)] == [None] * 45
    with contextlib.closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return left


async def test_no_stale_copy_of_a_row_outlasts_its_erasure(tmp_path, monkeypatch):
    for name in ("wiped", "not"):
        (tmp_path / name).mkdir()
    assert await churn(tmp_path / "wiped/agents.db") == []
    monkeypatch.setattr(RawFile, "zero_unused_space", lambda *_: None)
    if not await churn(tmp_path / "not/agents.db"):
        pytest.skip("this SQLite leaves no stale copies here, so the first half showed nothing")


async def test_an_erasure_leaves_the_locks_of_the_programs_own_connection(path):
    async with open_store(path) as store:
        await (await Session.open(store, "s")).close()
        own = sqlite3.connect(path)
        own.execute("SELECT * FROM rlmlog_events").fetchall()
        await rlmlog.remove(store, "s")
    other = f"import sqlite3; print(*sqlite3.connect({str(path)!r}, timeout=0).execute('PRAGMA journal_mode = DELETE'))"
    assert "locked" in subprocess.run([sys.executable, "-c", other], capture_output=True, text=True).stderr
    own.close()


async def test_a_fork_of_the_host_keeps_the_side_files_that_a_sandbox_covers(path):
    async with open_store(path) as store, Session.open(store, "s") as session:
        before = [os.stat(f"{path}-{side}").st_ino for side in ("wal", "shm")]
        held = [open(f"{path}-wal")]  # noqa: SIM115  So that its number cannot be used again.
        os.waitpid(os.fork() or os._exit(0), 0)
        subprocess.run([*COMMAND, "fork", "s", "--store", path], env=clean_environment(), check=True)
        await session.record("root", "user", "after")
        assert [os.stat(f"{path}-{side}").st_ino for side in ("wal", "shm")] == before
        held.pop().close()
    assert sorted(os.listdir(path.parent)) == ["agents.db", "agents.db.files"]


@pytest.mark.parametrize("kind", ["agents.db", "store"])
def test_a_full_disk_still_reads_and_a_write_says_why_it_failed(tmp_path, kind):
    machines.require(machines.best_sandbox() == "namespaces", "namespaces, which a small disk is made in")
    write = (
        "import sys\nfrom rlmlog import blocking as b\nwith b.open_store(sys.argv[1]) as s, b.Session.open(s, 's'): 0"
    )
    steps = """mount -t tmpfs -o size=2m none "$1"; export RLMLOG_STORE="$1/$2"
        "$3" -c "$4" "$RLMLOG_STORE"; cat /dev/zero > "$1/fill"; rlmlog="$3 -m rlmlog.adapters.cli"
        $rlmlog fork s --as f; $rlmlog verify s; rm "$1/fill"; $rlmlog fork s --as f"""
    command = ["unshare", "-rm", "sh", "-c", steps, "sh", tmp_path, kind, sys.executable, write]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert "free some space" in done.stderr
    assert done.stdout.startswith("s: ok") and done.stdout.endswith("\nf\n"), done.stderr


async def test_a_database_in_utf_16_is_refused_and_left_as_it_is(path):
    with contextlib.closing(sqlite3.connect(path)) as theirs:
        theirs.executescript("PRAGMA encoding = 'UTF-16'; CREATE TABLE orders (id)")
    before = path.read_bytes()
    async with open_store(path) as store:
        with pytest.raises(rlmlog.errors.StoreError, match="UTF-16"):
            await Session.open(store, "s")
    assert path.read_bytes() == before


@pytest.mark.parametrize("mode", ["wal", "delete"])
async def test_another_programs_database_keeps_its_journal_mode(path, mode):
    with contextlib.closing(sqlite3.connect(path)) as theirs:
        theirs.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE orders (id)")
    for text in "ab":
        async with open_store(path) as store, Session.open(store, "s") as session:
            await session.record("root", "user", text)
    async with open_store(path) as store:
        assert await texts(store) == ["a", "b"]
    with contextlib.closing(sqlite3.connect(path)) as theirs:
        assert theirs.execute("PRAGMA journal_mode").fetchall() == [(mode,)]
