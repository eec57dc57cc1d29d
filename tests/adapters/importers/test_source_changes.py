import gzip
import json
import os
from hashlib import sha256

import pytest

import rlmlog
from support.transcripts import Claude, Prime, at, paid, trajectory, write

pytestmark = pytest.mark.anyio
main, child = Claude(), Claude(isSidechain=True, agentId="a1")
LINES = main.user(1, "Hello."), main.spawn(2, "t1", "look"), main.result(4, "t1", agentId="a1"), main.reply(5)
PI = Prime.header(0, "p"), Prime.user(1, "Hello."), Prime.reply(2, 10), Prime.user(3, "More."), Prime.reply(4, 20)


async def changes(auditor, path):
    await auditor.load(path)
    return " ".join(auditor.report.sessions[0].changes)


def edit(path, old, new):
    status = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return path


async def test_each_file_is_on_record(auditor, tmp_path):
    paths = write(tmp_path / "s1.jsonl", *LINES), write(tmp_path / "s1/subagents/agent-a1.jsonl", child.reply(3))
    await auditor.load(tmp_path)
    assert (await auditor.events("imported"))[0].body.data["files"] == [
        {"path": str(path), "size": path.stat().st_size, "sha256": sha256(path.read_bytes()).hexdigest()}
        for path in paths
    ]


@pytest.mark.parametrize("lines", [LINES, PI])
async def test_an_edit_that_keeps_size_and_time_is_reported_once_and_stays_findable(auditor, tmp_path, lines):
    await auditor.load(path := write(tmp_path / "s.jsonl", *lines))
    found = await changes(auditor, edit(path, "Hello.", "Howdy."))
    (hello,) = (event for event in await auditor.events() if event.text == "Hello.")
    assert f"{path} was edited: it now differs from event {hello.seq}." in found
    assert "was edited" in (await auditor.events("imported"))[-1].text
    assert not await changes(auditor, edit(path, "\n", " \n") if lines is PI else path)
    listed = await rlmlog.sessions(auditor.store, labels={"source_changed": "true"})
    assert [one.session for one in listed] == auditor.report.changed != []


@pytest.mark.parametrize("lines", [LINES, PI])
@pytest.mark.parametrize("folder", ["a", "b"])
async def test_a_shortened_source_is_reported_wherever_it_lies(auditor, tmp_path, lines, folder):
    whole = await auditor.load(write(tmp_path / "a/s.jsonl", *lines))
    assert "was shortened" in await changes(auditor, write(tmp_path / folder / "s.jsonl", *lines[:-1]))
    assert auditor.report.total == whole.total


async def test_lowered_counts_and_bytes_that_are_not_imported_are_edits_too(auditor, tmp_path):
    await auditor.load(claude := write(tmp_path / "s.jsonl", *LINES), pi := write(tmp_path / "p.jsonl", *PI))
    assert "no longer begins with" in await changes(auditor, edit(claude, '"u0"', '"u9"'))
    assert "differs from event" in await changes(auditor, edit(pi, ": 20,", ": 11,"))


async def test_a_vanished_file_is_reported_once(auditor, tmp_path):
    path, gone = write(tmp_path / "s1.jsonl", *LINES), write(tmp_path / "s1/subagents/agent-a1.jsonl", child.reply(3))
    await auditor.load(tmp_path)
    gone.unlink()
    assert await changes(auditor, tmp_path) == f"{gone} has vanished since it was imported."
    assert not await changes(auditor, write(path, *LINES, main.reply(6)))


async def test_growth_compression_and_a_move_are_no_edits(auditor, tmp_path):
    await auditor.load(path := write(tmp_path / "s.jsonl", *LINES[:2]))
    (packed := tmp_path / "other.jsonl.gz").write_bytes(gzip.compress(write(path, *LINES).read_bytes()))
    path.unlink()
    assert not await changes(auditor, packed)
    assert (await auditor.events("imported"))[-1].body.data["files"][0]["path"] == str(packed)


async def test_a_document_that_is_rewritten_as_it_grows_is_compared_by_its_steps(auditor, tmp_path):
    def run(*messages):
        steps = ({**paid(5), "timestamp": at(n), "message": text} for n, text in enumerate(messages))
        (path := tmp_path / "run.json").write_text(json.dumps(trajectory(*steps), indent=len(messages)))
        return path

    await auditor.load(run("one", "tw"))
    assert not await changes(auditor, run("one", "two", "three"))
    await auditor.load(run("one", "two", "three", "four"))
    assert auditor.report.changed == []
    assert "differs from event 2" in await changes(auditor, run("uno", "two", "three", "four"))


async def test_an_erasure_leaves_no_digest_of_the_source_and_edits_are_still_found(auditor, tmp_path):
    lines = main.user(1, "pin 1234, please"), main.reply(2, "noted"), main.reply(3)
    await auditor.load(path := write(tmp_path / "s.jsonl", *lines[:2]))
    await rlmlog.redact(auditor.store, "s1", text="1234")
    assert not await changes(auditor, write(path, *lines))
    assert [event.body.data["files"][0]["sha256"] for event in await auditor.events("imported")] == ["", ""]
    assert "differs from event 2." in await changes(auditor, edit(path, "please", "thanks"))
