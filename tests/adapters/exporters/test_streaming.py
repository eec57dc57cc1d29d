"""An export is of one moment and its file is whole or absent, whatever happens while it is made."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

import rlmlog
from rlmlog import Session, errors, open_store
from rlmlog.adapters.operations import exporting
from rlmlog.runtime.audit import indexed_log
from support.audited import alter, review
from support.commands import rlmlog as command

pytestmark = pytest.mark.anyio


async def erase(store):
    await rlmlog.redact(store, "review", text="auth")  # It is an agent's name too.


async def append(store):
    async with Session.open(store, "review") as session:
        await session.record("root", "user", "One more thing.")


async def replace(store):
    await rlmlog.remove(store, "review")
    await append(store)


@pytest.mark.parametrize("kind", ["sessions", "sessions.db"])
@pytest.mark.parametrize("change", [erase, append, replace])
async def test_a_change_between_verifying_and_reading_gives_no_mixture(tmp_path, monkeypatch, kind, change):
    async def verify_then_change(store, session):
        monkeypatch.undo()
        verified = await rlmlog.verify(store, session)
        await change(store)
        return verified

    await review(tmp_path / kind)
    async with open_store(tmp_path / kind) as store:
        before = (await rlmlog.export(store, "review", "csv")).content
        monkeypatch.setattr(indexed_log, "verify", verify_then_change)
        during = (await rlmlog.export(store, "review", "csv")).content
        after = (await rlmlog.export(store, "review", "csv")).content
    assert before != after
    assert during == (before if change is append else after)


async def test_a_change_while_it_is_written_does_not_reach_it(tmp_path):
    await review(tmp_path)
    async with open_store(tmp_path) as store:
        before = await rlmlog.export(store, "review", "atif")
        rendering = await exporting.render(store, "review", "atif")
        await erase(store)
    assert b"".join(rendering.pieces) == before.content


async def test_damage_near_the_end_is_refused_before_anything_is_printed(tmp_path):
    await review(tmp_path)
    alter(tmp_path / "review/events.jsonl", "All done.", "All gone.")
    assert command("export", "--format", "csv", "--store", tmp_path, status=1).stdout == ""


@pytest.mark.parametrize("nameless", [True, False])
async def test_a_cancelled_export_stops_and_leaves_the_old_file(tmp_path, monkeypatch, nameless):
    def without_end():
        while True:
            begun.set()
            yield b""

    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    begun, out = threading.Event(), tmp_path / "out"
    await exporting.save([b"old"], out)
    saving = asyncio.create_task(exporting.save(without_end(), out))
    await asyncio.to_thread(begun.wait)
    saving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert (os.listdir(tmp_path), out.read_bytes(), out.stat().st_mode & 0o777) == (["out"], b"old", 0o600)
    with pytest.raises(errors.RlmlogError, match="cannot write"):
        await exporting.save([b"new"], tmp_path / "missing/out")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files that get their name later")
def test_a_killed_export_leaves_no_draft(tmp_path):
    program = """if True:
        import os, pathlib
        from rlmlog.adapters.exporters.output_file import write_whole
        write_whole(pathlib.Path("out"), (bytes(2**16) if first else os._exit(9) for first in (True, False)))"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    assert os.listdir(tmp_path) == []
