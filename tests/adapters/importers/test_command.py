import signal
import subprocess
import time

import pytest

from support.commands import COMMAND, clean_environment, rlmlog, rlmlog_json
from support.transcripts import Claude, write

main = Claude()


def test_one_bad_file_fails_the_command_but_not_the_others(tmp_path):
    write(tmp_path / "logs/good.jsonl", main.reply(1), "\x1b[31m")
    (tmp_path / "logs/bad.jsonl").write_text('{"parentUuid":null}', encoding="utf-16")
    done = rlmlog("import", tmp_path / "logs", "--store", tmp_path / "store", status=1)
    assert "1 session (1 new): 110 tokens, ≥$" in done.stdout and "good.jsonl:2: " in done.stdout
    assert "bad.jsonl cannot be read: it is saved as UTF-16" in done.stderr


@pytest.mark.parametrize(("path", "message"), [(".", "found no transcript"), ("nowhere", "does not exist")])
def test_nothing_to_import_is_an_error(tmp_path, path, message):
    assert message in rlmlog("import", tmp_path / path, "--store", "memory:", status=2).stderr


def test_redacted_text_does_not_come_back(tmp_path):
    store, lines = ("--store", tmp_path / "store"), (main.user(1, "the word is swordfish"), main.reply(2))
    rlmlog("import", write(tmp_path / "s.jsonl", *lines), *store)
    rlmlog("redact", "s1", "--text", "swordfish", *store)
    (session,) = rlmlog_json("import", write(tmp_path / "s.jsonl", *lines, main.reply(3)), *store)["sessions"]
    assert (session["result"], session["total"]["input"], session["gaps"]) == ("updated", 200, [])
    assert not [path for path in (tmp_path / "store/s1").iterdir() if b"swordfish" in path.read_bytes()]


@pytest.mark.parametrize("store", ["store", "store.db"])
def test_a_killed_import_in_several_processes_is_finished_by_the_next(tmp_path, store):
    for session in range(12):
        lines = (Claude(f"s{session}").reply(n, "x" * 30_000, id=f"m{session}-{n}") for n in range(100))
        write(tmp_path / f"logs/s{session}.jsonl", *lines)
    arguments = ["import", str(tmp_path / "logs"), "--store", str(tmp_path / "out" / store)]
    with subprocess.Popen([*COMMAND, *arguments], env=clean_environment(), stdout=subprocess.PIPE) as process:
        while process.poll() is None and sum(path.stat().st_size for path in tmp_path.glob("out/**/*.jsonl")) < 10**6:
            if any(path.stat().st_size > 10**6 for path in tmp_path.glob("out/*-wal")):
                break
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
        process.stdout.read()  # The pipe ends when the last worker has.
    report = rlmlog_json(*arguments)
    assert (len(report["sessions"]), report["total"]["input"], report["total"]["complete"]) == (12, 120_000, True)


def test_replay_dates_each_day(tmp_path):
    lines = main.user(1, "today"), main.reply(2, "tomorrow", timestamp="2026-05-02T00:00:00Z")
    rlmlog("import", write(tmp_path / "s.jsonl", *lines), "--store", tmp_path / "store")
    shown = rlmlog("replay", "--type", "message", "--store", tmp_path / "store").stdout.splitlines()
    assert [line.strip(" │") for line in shown if "root" not in line] == [
        "2026-05-01 UTC",
        "today",
        "2026-05-02 UTC",
        "tomorrow",
    ]


def test_a_large_import_prints_a_summary_that_still_names_an_edit(tmp_path):
    def logs(*more):
        for n in range(20):
            write(tmp_path / f"logs/s{n}.jsonl", Claude(f"s{n}").reply(1, id=f"m{n}"), "torn", *more)
        return "import", tmp_path / "logs", "--store", tmp_path / "store"

    shown = rlmlog(*logs(), "--label", "team=a").stdout
    assert "20 sessions (20 new)" in shown and len(shown.splitlines()) < 8
    logs(main.user(2, "more", sessionId=None))
    (path := tmp_path / "logs/s7.jsonl").write_text(path.read_text().replace('"ok"', '"no"'))
    shown = rlmlog("import", tmp_path / "logs", "--store", tmp_path / "store").stdout
    assert f"s7: {path} was edited" in shown and "ls --label source_changed=true" in shown
    assert rlmlog(*logs(), "--verbose").stdout.count("cannot be read") == 20
