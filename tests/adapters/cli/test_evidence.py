"""What an outsider can check: noted heads, seals, the end of a log, and what erasure leaves."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest

from rlmlog import Usage, blocking
from rlmlog.runtime.audit import copying
from support import postgres
from support.commands import COMMAND, clean_environment, rlmlog, rlmlog_json
from support.machines import require

server, url = postgres.server, postgres.url
NAMES = ["erased-before", "erased-since", "grown", "removed", "rewritten", "shortened"]


def write(location, name, *texts):
    with blocking.open_store(location) as store, blocking.Session.open(store, name, model="openai/gpt-5") as session:
        for text in texts:
            session.record("root", "assistant", text, usage=Usage(input=1000))


@pytest.fixture
def keys(tmp_path):
    require(shutil.which("ssh-keygen"), "ssh-keygen")
    for name in ("key", "other"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    return tmp_path


@pytest.mark.parametrize("kind", ["store", "agents.db", "postgres"])
def test_a_seal_passes_on_growth_and_exposes_every_other_change(keys, kind, request):
    location = request.getfixturevalue("url") if kind == "postgres" else str(keys / kind)
    flags, seal = ("--store", location), keys / "seal.json"
    check = ("verify", "--all", "--seal", seal, "--signer", keys / "key.pub", *flags)
    for name in NAMES:
        write(location, name, "first words")
    with blocking.open_store(location) as store, blocking.open_store(keys / "backup") as backup:
        blocking.copy(store, "shortened", backup)
        write(location, "shortened", "second words")
        blocking.redact(store, "erased-before", text="first")
        rlmlog("seal", "--key", keys / "key", "-o", seal, *flags)
        write(location, "grown", "more")
        write(location, "new", "words")
        assert [row["ok"] for row in rlmlog_json(*check)] == [True] * 7
        blocking.redact(store, "erased-since", text="first")
        for name in ("removed", "rewritten", "shortened"):
            blocking.remove(store, name)
        write(location, "rewritten", "other words")
        blocking.copy(backup, "shortened", store)
    rows = {row["session"]: row for row in rlmlog_json(*check, status=1)}
    problems = {name: row["problem"] for name, row in rows.items() if not row["ok"]}
    assert problems == {"erased-since": "erased", **{name: name for name in ("removed", "rewritten", "shortened")}}
    assert rows["erased-since"]["erased_since"] == rows["erased-before"]["not_covered"] == [2]
    assert list(json.loads(seal.read_text())["sessions"]["erased-before"]["erased"]) == ["2"]
    assert "removed: removed" in rlmlog(*check, status=1).stdout
    rlmlog("verify", "--all", *flags)


def test_a_seal_counts_only_as_its_signer_signed_it_and_the_page_shows_how_to_check_it_without_rlmlog(keys):
    write(keys / "store", "review-17", "words")
    flags = ("--store", keys / "store")
    rlmlog("seal", "--key", keys / "key", "-o", keys / "seal.json", *flags)
    page = (Path(__file__).parents[3] / "docs/auditing.md").read_text()
    commands = page.partition("### Without rlmlog")[2].split("```")[1].removeprefix("sh")
    assert (
        "Good" in subprocess.run(["sh", "-ec", commands], cwd=keys, check=True, capture_output=True, text=True).stdout
    )

    def check(signer, status):
        return rlmlog(
            "verify", "--all", "--seal", "seal.json", "--signer", signer, *flags, cwd=keys, status=status
        ).stderr

    assert "not signed by" in check("other.pub", 1) and "public SSH key" in check("key", 2)
    assert "give both" in rlmlog("verify", "--all", "--seal", keys / "seal.json", *flags, status=2).stderr
    assert "is the key" in rlmlog("seal", "--key", keys / "key", "-o", keys / "key", *flags, status=2).stderr
    assert "cannot sign" in rlmlog("seal", "--key", keys / "seal.json", "-o", keys / "x", *flags, status=2).stderr
    (keys / "seal.json").write_text((keys / "seal.json").read_text().replace("review-17", "review-18"))
    assert "has changed" in check("key.pub", 1)
    assert subprocess.run(["sh", "-ec", commands], cwd=keys, capture_output=True).returncode


def test_partly_erased_text_is_marked_wherever_it_is_shown(tmp_path):
    with blocking.open_store(tmp_path) as store:
        with blocking.Session.open(store, "s") as session:
            child = session.spawn("root", "look")
            session.record(child.id, "assistant", "the code is 4711", usage=Usage(input=1))
            session.finish(child.id)
        blocking.redact(store, "s", text="4711")
    for command, mark, count in (
        (("verify",), "not covered by the original hash", 1),
        (("replay",), "not covered by the original hash", 2),  # The reply, and the notice that quotes it.
        (("export", "--format", "csv"), "not covered by the original hash", 2),
        (("export", "--format", "html"), "not covered by the original hash", 2),
        (("export", "--format", "atif"), '"covered_by_hash"', 2),
        (("export", "--format", "otlp"), "rlmlog.covered_by_hash", 1),
    ):
        assert rlmlog(*command, "--store", tmp_path).stdout.count(mark) == count, command


@pytest.mark.parametrize("harm", ["cut", "cut, with no cache", "edited", "last line gone", "last row gone", "emptied"])
def test_a_lost_end_fails_verify_and_marks_every_total_also_once_the_session_goes_on(tmp_path, harm):
    location = tmp_path / ("agents.db" if harm == "last row gone" else "store")
    flags, log = ("--store", location), location / "s/events.jsonl"
    write(location, "s", "one", "two")
    if harm == "last row gone":
        with contextlib.closing(sqlite3.connect(location)) as connection, connection:
            connection.execute("DELETE FROM rlmlog_lines WHERE line LIKE '%\"two\"%'")
    else:
        whole = log.read_bytes()
        shorter = {"last line gone": whole[: whole.rindex(b"\n", 0, -1) + 1], "emptied": b""}
        log.write_bytes(whole.replace(b'"two"', b'"twx"') if harm == "edited" else shorter.get(harm, whole[:-9]))
    if harm == "cut, with no cache":
        log.with_name("summary.cache").unlink()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    assert rlmlog_json("verify", "s", *flags, status=1)["damaged_at"] == (1 if harm == "emptied" else 3)
    totals = [rlmlog_json("usage", *flags)["total"], rlmlog_json("ls", *flags)[0]["total"]]
    if harm != "emptied":
        totals.append(rlmlog_json("tree", *flags)["total"])
        assert "left out" in (notes := rlmlog("replay", *flags).stderr) or "caches show" in notes
        assert "--salvage" in rlmlog("copy", "s", "--to", tmp_path / "other", *flags, status=1).stderr
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before
    if harm != "emptied":
        rlmlog("fork", "s", "--as", "branch", *flags)
        totals.append(rlmlog_json("tree", "branch", *flags)["total"])
        rlmlog("rm", "--yes", "branch", *flags)
    write(location, "s", "three", "four")
    assert [total["complete"] for total in totals] == [False] * len(totals)
    # With no cache to say otherwise, a crash explains the cut, and that commit was never acknowledged.
    is_crash = harm == "cut, with no cache"
    assert rlmlog_json("usage", *flags)["total"]["complete"] is is_crash
    assert len(rlmlog_json("verify", "s", *flags)["gaps"]) == (not is_crash)


def test_what_a_killed_fork_leaves_is_listed_named_by_redact_and_removed(tmp_path):
    write(tmp_path, "s", "SECRETWORD")
    (tmp_path / "f").mkdir()
    (tmp_path / "f/events.jsonl").touch()
    shutil.copy(tmp_path / "s/events.jsonl", tmp_path / "f/events.rewrite")
    assert {row["session"]: row["status"] for row in rlmlog_json("ls", "--store", tmp_path)}["f"] == "damaged"
    assert "its history: f" in rlmlog("redact", "s", "--text", "SECRETWORD", "--store", tmp_path).stderr
    rlmlog("rm", "--yes", "f", "--store", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("verify s --json >&-", 0),
        ("export s --format csv >&-", 0),
        ("redact s --text - <&-", 2),
        ("fork s >&- 2>&-", 0),
    ],
)
def test_a_closed_stream_is_like_an_empty_one(tmp_path, command, status):
    write(tmp_path, "s", "words")
    environment = clean_environment(RLMLOG_STORE=str(tmp_path))
    done = subprocess.run(["sh", "-c", f'"$@" {command}', "sh", *COMMAND], env=environment, capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (status, False)
    rlmlog("verify", "--all", "--store", tmp_path)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("agents.db", "UPDATE rlmlog_lines SET line = replace(line, 'two', 'twx') WHERE line LIKE '%two%'"),
        ("postgres", "UPDATE {}.rlmlog_lines SET line = overlay(line PLACING '3' FROM 35) WHERE seq = 3"),
        ("postgres", "DELETE FROM {}.rlmlog_lines WHERE seq = 3"),
    ],
)
def test_a_listing_does_not_vouch_for_a_last_row_that_was_changed(tmp_path, request, kind, change):
    location = request.getfixturevalue("url") if kind == "postgres" else tmp_path / kind
    write(location, "s", "one", "two")
    if kind == "postgres":
        request.getfixturevalue("server").sql(change.format(location.partition("schema=")[2]))
    else:
        with contextlib.closing(sqlite3.connect(location)) as connection, connection:
            connection.execute(change)
    rlmlog("verify", "s", "--store", location, status=1)
    assert rlmlog_json("usage", "--store", location)["total"]["complete"] is False


def test_erased_text_that_is_put_back_fails_verify(tmp_path):
    write(tmp_path, "s", "p\u00e4ssword", repr("p\u00e4ssword".encode()))
    before = (log := tmp_path / "s/events.jsonl").read_bytes()
    assert rlmlog_json("redact", "s", "--text", "p\u00e4ssword", "--store", tmp_path)["events"] == [2, 3]
    log.write_bytes(before + log.read_bytes().splitlines(keepends=True)[-1])
    assert "has been put back" in rlmlog("verify", "--store", tmp_path, status=1).stderr


@pytest.mark.parametrize("kind", ["store", "agents.db"])
def test_a_copy_that_is_stopped_half_way_does_not_look_whole(tmp_path, kind, monkeypatch):
    async def first_batch_only(*arguments):
        async with contextlib.aclosing(real(*arguments)) as batches:
            for _ in range(3):
                yield await anext(batches)
        raise OSError("killed")

    real = copying._batches_up_to
    write(tmp_path / "source", "s", *["x" * 100_000] * 12)
    with blocking.open_store(tmp_path / "source") as source, blocking.open_store(tmp_path / kind) as target:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
            patch.setattr(copying, "_APPEND_BYTES", 1)
            patch.setattr(copying, "_batches_up_to", first_batch_only)
            blocking.copy(source, "s", target)
        [half] = blocking.sessions(target)
        assert 1 < half.events < 13 and not half.total.complete
        assert blocking.copy(source, "s", target).head == blocking.verify(source, "s").state.head
        assert blocking.usage(target).total == blocking.usage(source).total
