"""Replaying, verifying, forking, copying, redacting and removing a real session."""

import hashlib
import json
import pickle
import resource
import shutil
import signal
import subprocess
from types import SimpleNamespace

import anyio
import pytest

from support.commands import COMMAND, clean_environment, rlmlog, rlmlog_json
from support.plays import cell, staged

SECRET = 'pin "4711" caf\u00e9'
PARTS = {
    "main": [
        cell(f"secret = {SECRET!r}\nprint(secret); await rlm('job', name='kid'); await llm_query(secret)"),
        "over",
    ],
    "job": [cell("other = 1; print('\\u202eharmless')"), "the kid's answer"],
}


@pytest.fixture(scope="module", params=["jsonl", "sqlite"])
def recorded(request, tmp_path_factory):
    with staged(PARTS, tmp_path_factory.mktemp("recorded"), request.param) as stage:
        anyio.run(stage.run)
    return stage, request.param


@pytest.fixture
def session(recorded, tmp_path):
    stage, kind = recorded
    shutil.copytree(stage.directory, tmp_path, dirs_exist_ok=True)
    store = f"{kind}:{tmp_path}/store"

    def events(*arguments, name="s"):
        return [
            json.loads(line)
            for line in rlmlog("replay", name, "--store", store, "--json", *arguments).stdout.split("\n")[:-1]
        ]

    return SimpleNamespace(flags=["--store", store], events=events, requests=stage.model.requests, kind=kind)


def test_replay_filters_by_agent_type_text_and_point(session):
    everything = session.events()
    assert [event["seq"] for event in everything] == list(range(1, len(everything) + 1))
    assert session.events("--at", 7) == everything[:7]
    assert session.events("--at", everything[6]["at"])[-1]["at"] == everything[6]["at"]
    assert {event["type"] for event in session.events("--type", "spawned,tool_result")} == {"spawned", "tool_result"}
    answer, notice = session.events("--agent", "kid", "--text", "KID'S")
    assert (answer["body"]["text"], notice["quotes"]) == ("the kid's answer", answer["seq"])
    assert "from kid\n       │ the kid's answer" in rlmlog("replay", "--agent", "root", *session.flags).stdout
    readable = rlmlog("replay", *session.flags).stdout
    assert "kid: spawned by root" in readable
    assert "\u202e" not in readable
    assert rlmlog_json("tree", "--at", 3, *session.flags)["children"] == []
    for wrong in (["--type", "spawn"], ["--agent", "nobody"], ["--at", 10**6], ["--at", "yesterday"]):
        assert rlmlog("replay", *wrong, *session.flags, status=2).stdout == ""


def test_follow_prints_what_is_written_later(session):
    count = len(session.events())
    command = [*COMMAND, "replay", "s", "--follow", "--json", *session.flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as follower:
        for _ in range(count):
            follower.stdout.readline()
        rlmlog("redact", "s", "--text", "the kid's answer", *session.flags)
        assert json.loads(follower.stdout.readline())["type"] == "redacted"
        follower.send_signal(signal.SIGINT)
        assert follower.wait() == 130


def test_redaction_erases_every_copy_while_hashes_and_totals_stand(session, tmp_path):
    before, tree = rlmlog_json("verify", *session.flags), rlmlog_json("tree", *session.flags)
    calls = session.events("--type", "model_called")
    assert rlmlog_json("redact", "s", "--text", SECRET, "--dry-run", *session.flags)["events"]
    assert rlmlog_json("verify", *session.flags) == before
    found = rlmlog_json("redact", "s", "--text", "-", *session.flags, input=SECRET + "\n")
    since = rlmlog_json("verify", "--head", before["head"], *session.flags, status=1)["erased_since"]
    assert since == sorted({*found["events"], *found["requests"]}) and len(found["events"]) >= 3
    assert rlmlog_json("verify", *session.flags)["not_covered"] == since
    assert rlmlog_json("tree", *session.flags) == tree
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b'"4711' not in stored
    assert b"4711\\" not in stored
    assert len(list(tmp_path.rglob("kernel-state.pickle"))) == 1
    sent = {hashlib.sha256(seen.raw).hexdigest(): seen.raw for seen in session.requests}
    for call in calls:
        digest = call["body"]["data"]["sha256"]
        if b"4711" in sent[digest] and b" caf" in sent[digest]:
            assert digest.encode() not in stored
            assert "redacted" in rlmlog("request", "s", call["seq"], *session.flags, status=1).stderr
        else:
            assert rlmlog("request", "s", call["seq"], *session.flags).stdout.encode() == sent[digest]
    rlmlog("redact", "s", "--text", "never there", *session.flags, status=2)


def test_a_session_goes_on_after_whole_events_are_erased_and_a_fork_of_it_verifies(session, tmp_path):
    first, *_ = session.events("--type", "message")
    rlmlog("redact", "s", "--text", SECRET, *session.flags)
    rlmlog("redact", "s", "--seq", first["seq"], "--seq", session.events("--type", "spawned")[0]["seq"], *session.flags)
    assert "body" not in session.events("--type", "message")[0]
    assert "needs that text" in rlmlog("redact", "s", "--text", "parameters", *session.flags, status=2).stderr
    rlmlog("fork", "s", "--at", first["seq"], "--as", "branch", *session.flags)
    assert rlmlog_json("verify", "branch", *session.flags)["erased"] == 1
    with staged({"main": "again"}, tmp_path) as stage:
        assert rlmlog("resume", "s", "more", *session.flags, "--base-url", stage.model.base_url).stdout == "again\n"
    last = session.events("--type", "model_called")[-1]["seq"]
    assert rlmlog("request", "s", last, *session.flags).stdout.encode() == stage.model.requests[0].raw


def test_a_fork_leaves_the_source_alone_and_counts_no_spend_twice(session, tmp_path):
    source, spend = session.events(), rlmlog_json("usage", "--by", "model", *session.flags)
    inside = next(event["seq"] for event in source if event["type"] == "spawned")
    name = rlmlog("fork", "s", "--at", inside, *session.flags).stdout.strip()
    assert session.events(name=name)[: inside + 1] == source[: inside + 1]
    assert rlmlog_json("usage", "--by", "model", *session.flags) == spend
    with staged(PARTS, tmp_path) as stage:
        assert rlmlog("resume", name, *session.flags, "--base-url", stage.model.base_url).stdout == "over\n"
    rlmlog("verify", name, *session.flags)
    assert session.events() == source
    rlmlog("fork", "s", "--as", name, *session.flags, status=2)


def test_a_copy_has_the_same_head_and_files_and_copying_again_adds_nothing(session, tmp_path):
    head = rlmlog_json("verify", *session.flags)["head"]
    for target in ("elsewhere", "elsewhere.db", "elsewhere.db"):
        assert rlmlog_json("copy", "s", "--to", tmp_path / target, *session.flags)["head"] == head
        assert rlmlog_json("verify", "s", "--store", tmp_path / target)["head"] == head
    assert len(list(tmp_path.glob("elsewhere*/s/**/kernel-state.pickle"))) == 4
    rlmlog("redact", "s", "--text", SECRET, *session.flags)
    assert "since erased" in rlmlog("copy", "s", "--to", tmp_path / "elsewhere", *session.flags, status=2).stderr


def test_rm_asks_first(session):
    rlmlog("rm", "s", *session.flags, input="n\n", status=1)
    rlmlog("rm", "s", *session.flags, status=1)
    rlmlog("rm", "", "--yes", *session.flags, status=2)
    assert len(rlmlog_json("ls", *session.flags)) == 1
    rlmlog("rm", "s", *session.flags, input="y\n")
    assert rlmlog_json("ls", *session.flags) == []


@pytest.mark.parametrize("recorded", ["jsonl"], indirect=True)
class TestTampering:
    def test_reading_never_loads_a_kernel_snapshot(self, session, tmp_path):
        class Trap:
            def __reduce__(self):
                return open, (str(tmp_path / "sprung"), "w")

        for name in ("kernel-state.pickle", "snapshot.cache", "summary.cache"):
            (tmp_path / "store/s" / name).write_bytes(pickle.dumps(Trap()))
        watch = "import sys; sys.addaudithook(lambda e, a: e == 'open' and 'kernel-state' in str(a[0]) and os._exit(9))"
        call = str(session.events("--type", "model_called")[0]["seq"])
        commands = [["ls"], ["tree"], ["replay", "--all"], ["verify"], ["usage"], ["request", call]]
        commands += [["export", "--format", form] for form in ("html", "csv", "atif", "otlp")]
        script = f"import os; {watch}\nfrom rlmlog.adapters.cli import rlmlog\n"
        script += f"for command in {commands}: rlmlog(command + {session.flags}, standalone_mode=False)"
        done = subprocess.run([COMMAND[0], "-c", script], capture_output=True, env=clean_environment())
        assert (done.returncode, (tmp_path / "sprung").exists()) == (0, False), done.stderr

    def test_erasing_a_notice_erases_what_it_quotes_and_names_the_forks(self, session):
        rlmlog("fork", "s", "--as", "branch", *session.flags)
        answer, notice = session.events("--text", "kid's answer")
        done = rlmlog("redact", "s", "--seq", notice["seq"], *session.flags)
        assert "share its history: branch" in done.stderr
        assert "body" not in session.events()[answer["seq"] - 1]

    def test_an_export_that_is_cut_short_fails(self, session, tmp_path):
        with (tmp_path / "out.csv").open("w") as output:
            done = subprocess.run(
                [*COMMAND, "export", "--format", "csv", *session.flags],
                stdout=output,
                stderr=subprocess.PIPE,
                env=clean_environment(PYTHONUNBUFFERED="1"),
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
            )
        assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)

    def test_text_that_the_locale_lacks_is_escaped(self, session):
        assert "\\u2514" in rlmlog("tree", *session.flags, env={"PYTHONIOENCODING": "latin-1"}).stdout

    def test_damage_is_named_and_the_prefix_can_be_saved(self, session, tmp_path):
        log = tmp_path / "store/s/events.jsonl"
        seq = session.events("--type", "spawned")[0]["seq"]
        log.write_bytes(damaged := log.read_bytes().replace(b'"text":"job"', b'"text":"jab"'))
        for command in ("verify", "tree", "replay", "resume"):
            errors = rlmlog(command, "s", *session.flags, status=1).stderr
            assert f"damaged at event {seq + 1} ({log}, byte " in errors
        assert rlmlog_json("ls", *session.flags)[0]["status"] == "damaged"
        rlmlog(*errors.rpartition("rlmlog ")[2].split(), *session.flags)
        saved = rlmlog_json("verify", "s-saved", *session.flags)
        assert (saved["events"], saved["gaps"]) == (seq, [seq])
        assert rlmlog_json("tree", "s-saved", *session.flags)["total"]["complete"] is False
        assert log.read_bytes() == damaged
        copied = rlmlog_json("copy", "--all", "--to", tmp_path / "other", *session.flags, status=1)
        assert [one["session"] for one in copied] == ["s-saved"]

    def test_a_noted_head_exposes_a_shortened_log(self, session, tmp_path):
        log, head = tmp_path / "store/s/events.jsonl", rlmlog_json("verify", *session.flags)["head"]
        log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:3]))
        assert "caches show" in rlmlog("verify", *session.flags, status=1).stderr
        log.with_name("summary.cache").unlink()
        rlmlog("verify", *session.flags)
        verdict = rlmlog_json("verify", "--head", head, *session.flags, status=1)
        assert verdict["ok"] is False and "shortened" in verdict["error"]

    def test_an_edit_of_the_very_last_event_fails_verification(self, session, tmp_path):
        log = tmp_path / "store/s/events.jsonl"
        before, _, after = log.read_bytes().rpartition(b'"at":"2')
        log.write_bytes(before + b'"at":"3' + after)
        assert "do not match their hash" in rlmlog("verify", *session.flags, status=1).stderr

    def test_text_that_replaces_an_erased_body_is_damage(self, session, tmp_path):
        log = tmp_path / "store/s/events.jsonl"
        rlmlog("redact", "s", "--text", SECRET, *session.flags)
        log.write_bytes(log.read_bytes().replace(b"[redacted]", b"a lie", 1))
        assert "off the record" in rlmlog("verify", *session.flags, status=1).stderr
