"""What people and tools do to a store's files: delete, replace, stash and clean them, or share their folder."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import rlmlog
from rlmlog import Session, errors, open_store

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["agents [1].db", "my store"])
def path(request, tmp_path):
    return tmp_path / request.param


def log_of(path):
    return path if path.suffix == ".db" else path / "s/events.jsonl"


def git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True).stdout


async def texts(path):
    async with open_store(path) as store:
        await rlmlog.verify(store, "s")
        return [event.text async for event in rlmlog.events(store, "s", after=1)]


async def write(path, text):
    async with open_store(path) as store, Session.open(store, "s") as session:
        await session.record("root", "user", text)


async def interfered(path, interfere, saying):
    async with open_store(path) as store, Session.open(store, "s") as session:
        await session.record("root", "user", "acknowledged")
        interfere()
        with pytest.raises(errors.Displaced, match=saying):
            await session.record("root", "user", "refused")
        with pytest.raises(errors.SessionClosed):
            await session.record("root", "user", "refused")


async def test_a_deleted_store_stops_acknowledging_and_is_not_made_again(path):
    await interfered(path, lambda: subprocess.run(["rm", "-rf", *path.parent.iterdir()]), "was deleted")
    assert list(path.parent.iterdir()) == []


async def test_a_log_that_is_moved_away_has_all_that_was_acknowledged(path):
    moved = path.with_name("moved")
    await interfered(path, lambda: log_of(path).rename(moved), "was deleted or moved")
    moved.rename(log_of(path))
    assert await texts(path) == ["acknowledged"]


@pytest.mark.parametrize("how", ["mv", "cp"])
async def test_a_backup_that_is_put_in_its_place_is_left_as_it_is(path, how):
    await write(path, "in the backup")
    backup = Path(shutil.copy(log_of(path), path.with_name("backup")))
    content = backup.read_bytes()
    await interfered(path, lambda: subprocess.run([how, backup, log_of(path)]), "replaced|overwritten|changed")
    assert log_of(path).read_bytes() == content
    assert await texts(path) == ["in the backup"]


async def test_a_store_that_is_stashed_and_put_back_loses_nothing(path):
    def stash_and_pop():
        git(path.parent, "stash", "--all")
        git(path.parent, "stash", "pop")

    git(path.parent, "init")
    git(path.parent, "commit", "--allow-empty", "-m", "first")
    # Which change is seen first depends on the inodes that git's copies get.
    await interfered(path, stash_and_pop, "was replaced|was deleted or moved")
    await write(path, "later")
    assert await texts(path) == ["acknowledged", "later"]


async def test_a_deleted_wal_stops_the_writer_and_its_commits_reach_the_file(tmp_path):
    await interfered(path := tmp_path / "agents.db", lambda: os.remove(f"{path}-wal"), "-wal was deleted")
    assert await texts(path) == ["acknowledged"]


async def test_the_same_store_object_goes_on_with_what_was_put_back(path):
    await write(path, "in the backup")
    backup = shutil.copy(log_of(path), path.with_name("backup"))
    async with open_store(path) as store:
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "not in the backup")
            os.replace(backup, log_of(path))
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "later")
    assert await texts(path) == ["in the backup", "later"]


async def test_git_neither_adds_nor_cleans_a_store(path):
    git(path.parent, "init")
    (path.parent / "mine").write_text("x")
    async with open_store(path) as store, Session.open(store, "s") as session:
        git(path.parent, "add", "-A")
        git(path.parent, "clean", "-fd")
        await session.record("root", "user", "kept")
    await write(path, "again")
    assert git(path.parent, "status", "--porcelain") == b"A  mine\n"
    assert (path.parent / ".git/info/exclude").read_text().count("rlmlog") == 1


async def test_in_a_folder_of_the_users_only_the_sessions_are_rlmlogs(tmp_path):
    git(tmp_path, "init")
    for folder, name in (("src", "main.py"), ("other-tool", "events.jsonl")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text('{"type": "session.start"}\n')
    await write(tmp_path, "hello")
    (tmp_path / "s/my notes").write_text("x")
    assert git(tmp_path, "status", "--porcelain") == b"?? other-tool/\n?? src/\n"
    async with open_store(tmp_path) as store:
        for attempt in (Session.open(store, "src"), rlmlog.fork(store, "s", "src"), rlmlog.remove(store, "other-tool")):
            with pytest.raises(errors.InvalidInput, match="rlmlog did not make"):
                await attempt
        await rlmlog.remove(store, "s")
    left = sorted(str(file.relative_to(tmp_path)) for file in tmp_path.glob("[!.]*/*"))
    assert left == ["other-tool/events.jsonl", "s/my notes", "src/main.py"]


async def test_a_second_process_does_not_apply_the_first_ones_wal_to_a_file_that_was_put_back(tmp_path):
    await write(backup := tmp_path / "backup.db", "in the backup")
    async with open_store(path := tmp_path / "agents.db") as store, Session.open(store, "s") as session:
        await session.record("root", "user", "in the WAL")
        backup.replace(path)
        with pytest.raises(errors.StoreError, match="was replaced while another process"):
            await write(path, "refused")
    await write(path, "later")
    assert await texts(path) == ["in the backup", "later"]


async def test_a_restore_through_sqlite_stops_the_writer(tmp_path):
    await write(path := tmp_path / "agents.db", "in the backup")
    backup = shutil.copy(path, tmp_path / "backup.db")
    restore = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"
    await interfered(path, lambda: subprocess.run([sys.executable, "-c", restore, backup, path]), "changed|overwritten")
    assert await texts(path) == ["in the backup"]


@pytest.mark.parametrize("harm", ["no first line", "no log", "a folder of the user's"])
async def test_a_fork_takes_no_id_under_which_anything_is_kept(path, harm):
    await write(path, "precious")
    async with open_store(path) as store:
        await rlmlog.copy(store, "s", store, "source")
        if harm == "a folder of the user's":
            await rlmlog.remove(store, "s")
            (store.directory("s").parent / "docs").mkdir(parents=True)
        elif path.suffix == ".db":
            with contextlib.closing(sqlite3.connect(path)) as connection, connection:
                connection.execute("DELETE FROM rlmlog_lines WHERE position <= (1 << 32) + ?", [1 + (harm == "no log")])
        else:
            log_of(path).write_bytes(b"" if harm == "no log" else log_of(path).read_bytes().partition(b"\n")[2])
        before = [lines async for lines in store.read("s")]
        with pytest.raises(errors.InvalidInput, match=r"exists|did not make"):
            await rlmlog.fork(store, "source", "s")
        assert [lines async for lines in store.read("s")] == before


async def test_a_log_that_is_a_link_is_not_called_erased_and_a_folder_that_is_one_is_removed(tmp_path):
    await write(path := tmp_path / "store", "SECRETWORD")
    (path / "s").rename(tmp_path / "elsewhere")
    (path / "s").symlink_to(tmp_path / "elsewhere")
    log_of(path).rename(tmp_path / "log")
    log_of(path).symlink_to(tmp_path / "log")
    async with open_store(path) as store:
        for attempt in (rlmlog.redact(store, "s", text="SECRETWORD"), rlmlog.remove(store, "s")):
            with pytest.raises(errors.InvalidInput, match="is a link"):
                await attempt
        (tmp_path / "log").replace(log_of(path))
        await rlmlog.remove(store, "s")
    assert (os.listdir(path), os.listdir(tmp_path / "elsewhere")) == ([], [])
