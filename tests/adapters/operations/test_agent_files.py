"""Agents' files: their own folder, their move out of 0.1.0's place, and commands that are killed over them."""

import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest

import rlmlog
from rlmlog import Session, open_store
from rlmlog.stores.disk import Disk
from support.plays import cell, staged

pytestmark = pytest.mark.anyio

ODD_NAMES = ["events.jsonl", "summary.cache", "torn-pages", "agent-files", "-", "line\nbreak", os.fsdecode(b"\xff")]


class Killed(BaseException):
    pass


@pytest.fixture(params=["store", "agents.db"])
async def store(request, tmp_path):
    async with open_store(tmp_path / request.param) as store:
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "SECRETWORD")
        yield store


def plant(directory, names=ODD_NAMES):
    for folder in ("empty", "read-only/deep"):
        (directory / folder).mkdir(parents=True)
    for name in (*names, "read-only/deep/file"):
        (directory / name).write_text("SECRETWORD")
    (directory / "to-a-folder").symlink_to("read-only")
    (directory / "outside").symlink_to(directory.parents[2])
    (directory / "dangling").symlink_to("nowhere")
    os.mkfifo(directory / "pipe")
    (directory / "read-only").chmod(0o500)


def listing(directory):
    def describe(path):
        mode = path.lstat().st_mode
        return mode, os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None

    paths = (Path(parent, name) for parent, folders, files in os.walk(directory) for name in folders + files)
    return {path.relative_to(directory): describe(path) for path in paths}


@contextlib.contextmanager
def killed_at(step, monkeypatch):
    """Dies at the nth change to a directory, and gives a list that says whether it did."""
    count, died = itertools.count(), []

    def wrap(real):
        def change(*arguments, **more):
            if next(count) == step:
                died.append(True)
                raise Killed
            return real(*arguments, **more)

        return change

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for name in ("unlink", "rmdir", "replace", "symlink", "mkdir"):
            patch.setattr(os, name, wrap(getattr(os, name)))
        patch.setattr(Disk, "sync", wrap(Disk.sync))
        yield died


async def test_copy_carries_every_kind_of_entry_also_over_an_earlier_copy(store, tmp_path):
    plant(files := store.directory("s"))
    async with open_store(tmp_path / "copy") as target:
        await rlmlog.copy(store, "s", target)
        assert listing(target.directory("s")) == listing(files)
        (files / "outside").unlink()
        (files / "outside").mkdir()
        (files / "outside/file").write_text("must not follow the earlier copy's link")
        await rlmlog.copy(store, "s", target)
        assert listing(target.directory("s")) == listing(files)
        await rlmlog.remove(target, "s")
    assert os.listdir(tmp_path / "copy") == [] and not (tmp_path / "file").exists()


async def test_a_killed_removal_leaves_a_session_until_no_text_is_left(store, tmp_path, monkeypatch):
    for step in itertools.count():
        await rlmlog.copy(store, "s", store, "doomed")
        if not store.directory("doomed").exists():
            plant(store.directory("doomed"), ["one"])
        with killed_at(step, monkeypatch) as died:
            await rlmlog.remove(store, "doomed")
        if "doomed" in [one.session for one in await rlmlog.sessions(store)]:
            await rlmlog.remove(store, "doomed")
        assert listing(store.directory("doomed").parent) == {}
        if not died:
            break
    assert step > 10


def as_in_0_1_0(store):
    old = store.directory("s").parent
    plant(old, [".place", "notes.txt", "agent-files", "torn-pages"])
    return {path: entry for path, entry in listing(old).items() if path.name not in ("events.jsonl", "summary.cache")}


async def test_files_of_0_1_0_are_copied_whole_by_a_reader_and_moved_whole_whenever_a_writer_is_killed(
    store, tmp_path, monkeypatch
):
    for step in itertools.count():
        expected = as_in_0_1_0(store)
        with killed_at(step, monkeypatch) as died:
            await (await store.writer("s")).close()
        before = listing(store.directory("s").parent)
        async with open_store(tmp_path / f"copy-{step}") as target:
            await rlmlog.copy(store, "s", target)
            assert (listing(target.directory("s")), listing(store.directory("s").parent)) == (expected, before)
        await (await store.writer("s")).close()
        assert listing(store.directory("s")) == expected
        assert (store.directory("s").parent / "notes.txt").read_text() == "SECRETWORD"
        if not died:
            break
        Disk().remove_tree(str(store.directory("s")))
        for link in filter(Path.is_symlink, store.directory("s").parent.iterdir()):
            link.unlink()
    await rlmlog.remove(store, "s")
    assert step > 10 and not store.directory("s").parent.exists()


@pytest.mark.parametrize("kind", ["jsonl", "sqlite"])
async def test_a_path_that_a_cell_noted_under_0_1_0_still_leads_to_its_file(tmp_path, kind):
    first = "import os; d = os.environ['RLM_SESSION_DIR']; open(d + '/notes', 'w').write('kept')\n"
    first += "old = os.path.dirname(d) + '/notes'"
    with staged({"main": [cell(first), "done", cell("open(old).read()"), "done"]}, tmp_path, kind) as stage:
        await stage.run()
        files = open_store(stage.store).directory("s")
        for entry in files.iterdir():
            shutil.move(entry, files.parent)
        files.rmdir()
        await stage.resume("again")
        assert (await stage.results())[-1].strip().endswith("'kept'")
