"""What people and tools do to a store's files: delete, replace, stash and clean them, or share their folder."""

import os
import shutil
import subprocess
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
    await interfered(path, stash_and_pop, "was replaced")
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
