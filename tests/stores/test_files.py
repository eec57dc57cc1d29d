"""What holds for both stores that keep files."""

import asyncio
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from rlmlog import Session, Usage, errors, events, open_store, replay, sessions
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log import snapshots
from rlmlog.runtime.log.clock import Clock

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "SNAPSHOT_EVENTS", 4)


async def write(location, count=5, **options):
    async with open_store(location) as store, Session.open(store, "s", **options) as session:
        child = await session.spawn("root", "task")
        for _ in range(count):
            await session.record(child.id, "assistant", "text", usage=Usage(input=3))


async def texts(location, session="s"):
    async with open_store(location) as store:
        await verify(store, session)
        return [event.text async for event in events(store, session) if event.type == "message"]


def contents(directory):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*")}


async def test_reading_a_store_that_is_not_there_creates_nothing(location, tmp_path):
    async with open_store(location) as store:
        assert await sessions(store) == []
        with pytest.raises(errors.SessionNotFound):
            await replay(store, "s")
    assert contents(tmp_path) == {}


async def test_readers_change_no_byte(location, tmp_path):
    await write(location)
    before = contents(tmp_path)
    assert len(await texts(location)) == 5
    async with open_store(location) as store:
        assert (await replay(store, "s")).seq == (await sessions(store))[0].events
    assert contents(tmp_path) == before


async def test_read_only_media_can_be_read_and_refuses_a_writer_clearly(location, tmp_path, script):
    await write(location)
    with tempfile.TemporaryDirectory() as media:
        shutil.copytree(tmp_path, media, dirs_exist_ok=True)
        for path in (Path(media), *Path(media).rglob("*")):
            path.chmod(0o555)
        reader = """
            import concurrent.futures.thread
            if os.getuid() == 0:  # Modes do not bind root.
                os.setuid(65534)
            print((await replay(store, "s")).tree.total.input)
            try:
                await Session.open(store, "s")
            except errors.StoreError as error:
                print(error)
        """
        assert script(location.replace(str(tmp_path), media), reader).communicate()[0].startswith("15\ncannot write")


@pytest.mark.parametrize("location", ["jsonl:{}/sessions"], indirect=True)
async def test_a_folder_that_cannot_be_entered_hides_no_other_session(location, tmp_path, script):
    await write(location)
    with tempfile.TemporaryDirectory() as media:
        shutil.copytree(tmp_path, media, dirs_exist_ok=True)
        for path in (Path(media), *Path(media).rglob("*")):
            path.chmod(0o555)
        (store := Path(media, "sessions")).chmod(0o755)
        (store / "loop").symlink_to("loop")
        for name in ("lost+found", "theirs"):
            (store / name).mkdir(0)
        reader = """
            from rlmlog import sessions
            await sessions(open_store("memory:"))
            import concurrent.futures.thread
            if os.getuid() == 0:
                os.setuid(65534)
            print(sorted((one.session, one.status, one.total.complete) for one in await sessions(store)))
        """
        listed = script(location.replace(str(tmp_path), media), reader).communicate()[0]
    assert listed == "[('s', 'running', False), ('theirs', 'damaged', False)]\n"


async def test_every_file_is_private_under_a_lax_umask(location, tmp_path):
    def modes():
        return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}

    umask = os.umask(0o022)
    try:
        await write(location)
        async with open_store(location) as store, Session.open(store, "s") as session:
            await session.record("root", "user", "side files exist now")
            assert modes() == {(True, 0o700), (False, 0o600)}
    finally:
        os.umask(umask)
    assert modes() == {(True, 0o700), (False, 0o600)}


async def test_the_lock_refuses_another_process_and_dies_with_its_owner(location, script):
    owner = script(
        location,
        """
        session = await Session.open(store, "s")
        print(await session.record("root", "user", "kept"), flush=True)
        input()
        """,
    )
    assert owner.stdout.readline() == "2\n"
    async with open_store(location) as store:
        with pytest.raises(errors.SessionLocked, match="--follow"):
            await Session.open(store, "s")
        assert await texts(location) == ["kept"]
        owner.kill()
        owner.wait()
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "next")
    assert await texts(location) == ["kept", "next"]


async def test_a_writer_whose_lock_was_deleted_cannot_append_beside_the_new_one(location):
    async with open_store(location) as store, open_store(location) as other, Session.open(store, "s") as old:
        shutil.rmtree(store.directory("s").parent)
        async with Session.open(other, "s") as new:
            with pytest.raises(errors.Displaced):
                await old.record("root", "user", "old")
            await new.record("root", "user", "new")
    assert await texts(location) == ["new"]


async def test_processes_write_sessions_of_their_own_to_one_store_at_once(location, script):
    body = """
        print(flush=True)
        input()
        for round in range(10):
            async with open_store(sys.argv[1]) as store, Session.open(store, sys.argv[2]) as session:
                for count in range(10):
                    await session.record("root", "user", f"{round}{count}".ljust(20_000))
    """
    writers = [script(location, body, name) for name in "abcd"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.wait() for writer in writers] == [0] * 4
    for name in "abcd":
        assert list(map(int, await texts(location, name))) == list(range(100))


async def test_a_write_that_fills_the_disk_fails_clearly_and_loses_nothing(location, script):
    body = """
        import resource
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        kept = 0
        try:
            async with Session.open(store, "s") as session:
                while True:
                    await session.record("root", "user", "é" * 10_000)
                    kept += 1
        except errors.StoreError as error:
            print(kept, error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "after")
    """
    kept, error = script(location, body).communicate()[0].split(" ", 1)
    assert int(kept) > 0 and error.startswith("cannot write")
    assert await texts(location) == ["é" * 10_000] * int(kept) + ["after"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("raise SystemExit(7)", 7),
        ("closing = asyncio.ensure_future(store.close()); await asyncio.sleep(0); closing.cancel()", 0),
        ("asyncio.ensure_future(session.emit('root', 'unawaited')); await asyncio.sleep(0)", 0),
    ],
    ids=["forgets", "raises", "cancelled while closing", "mid-commit"],
)
async def test_a_script_that_does_not_close_exits_with_its_events_intact(location, script, ending, status):
    body = f"""
        session, other = await Session.open(store, "s"), await Session.open(store, "other")
        await session.record("root", "user", "kept")
        await other.close()
        {ending}
    """
    assert script(location, body).wait(20) == status
    assert await texts(location) == ["kept"]


async def test_a_log_of_many_batches_reads_whole_and_from_any_point(location, monkeypatch):
    monkeypatch.undo()
    async with open_store(location) as store:
        async with Session.open(store, "s") as session:
            sizes = (700_000 if count % 2500 == 0 else count % 90 for count in range(6000))
            await asyncio.gather(*(session.record("root", "user", "x" * size) for size in sizes))
        assert (await replay(store, "s", cache=False)).root.context == list(range(2, 6002))
        for after in (1, 2, 2500, 2501, 2502, 2503, 5998):
            found = [event.seq async for event in events(store, "s", after=after, limit=3)]
            assert found == [after + 1, after + 2, after + 3]


@pytest.mark.parametrize("harm", ["emptied", "aged", "flipped", "cut", "foreign"])
async def test_no_harm_to_a_cache_changes_a_result(location, tmp_path, harm):
    elsewhere = location.replace(str(tmp_path), f"{tmp_path}/elsewhere")
    await write(elsewhere, 3)
    await write(location)
    async with open_store(location) as store, open_store(elsewhere) as other:
        aged = await store.snapshot("s")
        await write(location)
        state, listed, snapshot = (
            await replay(store, "s", cache=False),
            await sessions(store),
            await store.snapshot("s"),
        )
        assert aged and snapshot != aged
        harmed = {
            "emptied": b"",
            "aged": aged,
            "flipped": snapshot[:-9] + bytes([snapshot[-9] ^ 1]) + snapshot[-8:],
            "cut": snapshot[:100],
            "foreign": await other.snapshot("s"),
        }[harm]
        async with await store.writer("s") as writer:
            await writer.save_snapshot(harmed)
            await writer.save_summary(harmed)
        assert (await replay(store, "s"), await sessions(store)) == (state, listed)
        for cache in tmp_path.rglob("*.cache"):
            cache.unlink()
        assert (await replay(store, "s"), await sessions(store)) == (state, listed)


@pytest.mark.parametrize("step", [0, -1], ids=["frozen", "backward"])
async def test_order_and_conflicts_do_not_depend_on_the_clock(location, step):
    class Stopped(Clock):
        year = 2900

        def now(self):
            self.year += step
            return f"{self.year}-01-01T00:00:00.000000Z"

    clock = Stopped()
    for start in (0, 10):
        async with open_store(location) as store, Session.open(store, "s", clock=clock) as session:
            for count in range(start, start + 10):
                await session.record("root", "user", str(count))
            with pytest.raises(errors.SessionLocked):
                await Session.open(store, "s", clock=clock)
    assert list(map(int, await texts(location))) == list(range(20))


async def test_erased_text_is_in_no_file(location, tmp_path):
    async with open_store(location) as store:
        async with Session.open(store, "s") as session:
            for count in range(30):
                await session.record("root", "user", "hunter2" if count == 7 else "x" * 300)
        stored = [line async for batch in store.read("s") for line in batch]
        async with await store.writer("s") as writer:
            await writer.erase({9: stored[8].replace(b"hunter2", b"")}, 32, stored[-1])
        assert [path for path, (data, _) in contents(tmp_path).items() if data and b"hunter2" in data] == []


async def test_a_file_that_is_only_named_like_a_post_is_neither_taken_nor_erased(location):
    async with open_store(location) as store, Session.open(store, "s"):
        folder, channel = store.directory("s").parent, store.operator_channel
        (folder / "post-mortem.md").write_text("mine")
        (folder / "post-images").mkdir()
        await channel.post("s", "a" * 32, b"ours")
        (folder / f"post-{'b' * 32}.new").write_text("half")
        assert await channel.posts("s") == {"a" * 32: b"ours"}
        await channel.erase("s")
        assert sorted(path.name for path in folder.glob("post-*")) == ["post-images", "post-mortem.md"]
