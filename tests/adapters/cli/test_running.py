"""`run`, `resume` and `demo` as a user meets them."""

import json
import os
import pty
import shlex
import signal
import stat
import subprocess
import time

import psutil
import pytest

from rlmlog.adapters.providers.scripted import Answer
from support.commands import COMMAND, clean_environment, rlmlog, rlmlog_json
from support.plays import MODEL, cell, heard, staged

KEY = "sk-planted-0123456789abcdef"
STUCK = cell(
    "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    "open('busy', 'w'); await asyncio.sleep(600)"
)


def run(stage, *arguments, **options):
    return rlmlog(
        "run", "main", "--session", "s", "--model", MODEL, *stage.flags, *arguments, cwd=stage.directory, **options
    )


def start_stuck(stage):
    command = [*COMMAND, "run", "main", "--session", "s", "--model", MODEL, *stage.flags]
    host = subprocess.Popen(command, cwd=stage.directory, env=clean_environment(), stderr=subprocess.PIPE, text=True)
    while not (stage.directory / "busy").exists():
        assert host.poll() is None
        time.sleep(0.02)
    return host, psutil.Process(host.pid).children(recursive=True)


def assert_all_end(processes):
    assert len(processes) >= 4
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_the_demo_kills_resumes_and_matches_the_bill(tmp_path):
    output = rlmlog("demo", "--store", tmp_path).stdout
    assert "scripted" in output
    assert "outcome unknown" in output
    assert "3245 primes." in output
    tokens = rlmlog_json("tree", "--store", tmp_path)["total"]
    assert f"the model served {tokens['input'] + tokens['output']:,}." in output


def test_the_answer_goes_to_stdout_and_plain_progress_to_stderr(tmp_path):
    with staged({"main": [cell("print('\\x1b]0;title\\x07')"), "forty\ntwo"]}, tmp_path) as stage:
        done = run(stage)
    assert done.stdout == "forty\ntwo\n"
    assert "root: done" in done.stderr
    assert "\x1b" not in done.stderr
    assert rlmlog("resume", "--store", stage.store).stdout == "forty\ntwo\n"
    assert "exists" in run(stage, status=2).stderr


def test_a_terminal_gets_the_live_tree(tmp_path):
    screen, terminal = pty.openpty()
    with staged({"main": [cell("await rlm('job', name='helper')"), "over"]}, tmp_path) as stage:
        command = [*COMMAND, "run", "main", "--model", MODEL, *stage.flags]
        subprocess.run(command, env=clean_environment(TERM="xterm", COLUMNS="100"), stderr=terminal, check=True)
    os.set_blocking(screen, False)
    with open(screen, "rb") as output, open(terminal):
        shown = output.read().decode()
    assert "└─ helper" in shown
    assert "$0.00" in shown


def test_ctrl_c_stops_everything_and_prints_a_command_that_resumes(tmp_path):
    with staged({"main": [STUCK, "over"]}, tmp_path) as stage:
        host, descendants = start_stuck(stage)
        locked = rlmlog("resume", "s", *stage.flags, status=1)
        assert "open in another writer" in locked.stderr
        assert rlmlog_json("tree", "--store", stage.store)["status"] == "running"
        host.send_signal(signal.SIGINT)
        errors = host.communicate()[1]
        assert host.returncode == 130
        assert_all_end(descendants)
        assert rlmlog(*shlex.split(errors.rpartition("Carry on with: rlmlog ")[2])).stdout == "over\n"


def test_no_process_outlives_a_killed_host_and_the_cell_is_not_run_again(tmp_path):
    with staged({"main": [STUCK, "over"]}, tmp_path) as stage:
        host, descendants = start_stuck(stage)
        host.kill()
        host.communicate()
        assert_all_end(descendants)
        (tmp_path / "busy").unlink()
        assert rlmlog("resume", "s", *stage.flags).stdout == "over\n"
    assert "outcome unknown" in heard(stage.model.requests[-1])
    assert not (tmp_path / "busy").exists()


def test_a_budget_pauses_with_status_3_and_a_failure_is_status_1(tmp_path):
    with staged({"main": [cell("1"), Answer(status=400, error="bad")]}, tmp_path) as stage:
        assert "--max-total-tokens" in run(stage, "--max-total-tokens", 10, status=3).stderr
        assert rlmlog_json("ls", "--store", stage.store)[0]["status"] == "paused"
        rlmlog("resume", "s", *stage.flags, status=3)
        assert "HTTP 400" in rlmlog("resume", "s", "--max-total-tokens", "100_000", *stage.flags, status=1).stderr


@pytest.mark.parametrize("kind", ["jsonl", "sqlite"])
def test_keys_reach_neither_kernels_nor_any_file_and_all_files_are_private(tmp_path, kind):
    (tmp_path / "keys").write_text(KEY)
    look = cell("import os; print(dict(os.environ)); print('file', open('keys').read()); await rlm('job')")
    with staged({"main": [look, f"it is {KEY}"], "job": [cell("x = 1"), "fine"]}, tmp_path, kind) as stage:
        env = {"RLMLOG_API_KEY": KEY, "OPENAI_API_KEY": "sk-other-0123456789", "DISGUISED": f"Bearer {KEY}"}
        done = run(stage, env=env, umask=0o022)
    assert {seen.headers["authorization"] for seen in stage.model.requests} == {f"Bearer {KEY}"}
    shown = heard(stage.requests("main")[1])
    assert "file [masked]" in shown
    assert not any(name in shown for name in env)
    assert KEY not in done.stdout + done.stderr
    for path in (*tmp_path.glob("store*"), *tmp_path.glob("store*/**/*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        assert path.is_dir() or b"0123456789" not in path.read_bytes(), path


def test_resume_never_takes_an_address_from_the_log_nor_changes_it_unasked(tmp_path):
    with staged({}, tmp_path) as stage, staged({}, tmp_path) as other:
        run(stage)
        env = {"OPENAI_BASE_URL": other.model.base_url}
        assert "--base-url" in rlmlog("resume", "s", "more", "--store", stage.store, env=env, status=2).stderr
        assert (len(stage.model.requests), other.model.requests) == (1, [])
        rlmlog("resume", "s", "more", *other.flags)
        assert len(other.model.requests) == 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "--model"),
        (["--model", MODEL], "OPENAI_API_KEY"),
        (["--model", "gpt-5"], "openai/ID"),
        (["--model", MODEL, "--max-depth", "deep"], "max_depth"),
        (["--model", MODEL, "--skills", "nowhere"], "SKILL.md"),
        (["--model", MODEL, "--config", "nowhere.toml"], "nowhere.toml"),
        (["--model", MODEL, "--context", "absent.txt"], "context file"),
    ],
)
def test_a_bad_start_is_one_line_and_writes_nothing(tmp_path, arguments, named):
    errors = rlmlog("run", "task", "--store", tmp_path / "store", *arguments, status=2).stderr
    assert named in errors
    assert len(errors.splitlines()) == 1
    assert list(tmp_path.iterdir()) == []


def test_import_and_help_load_no_heavy_code():
    probe = "import sys, json, rlmlog; rlmlog.Session, rlmlog.open_store; print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(subprocess.check_output([COMMAND[0], "-c", probe])))
    assert not loaded & {"click", "aiohttp", "jupyter_client", "ipykernel", "rich", "genai_prices", "pydantic"}
    for line in rlmlog("--help").stdout.partition("Commands:\n")[2].splitlines():
        assert "--store" in rlmlog(line.split()[0], "--help").stdout


def test_the_printed_resume_command_keeps_the_flags_that_beat_the_file(tmp_path):
    (tmp_path / "settings.toml").write_text('model = "openai/other"')
    with staged({"main": [cell("1"), "over"]}, tmp_path) as stage:
        errors = run(stage, "--config", "settings.toml", "--max-total-tokens", 10, status=3).stderr
        rlmlog(*shlex.split(errors.rpartition("with: rlmlog ")[2].replace("HIGHER", "100000")), cwd=tmp_path)
    assert [seen.model for seen in stage.model.requests] == ["gpt-5", "gpt-5"]


@pytest.mark.parametrize("redirection", ["", "2>&-"])
def test_the_answer_is_printed_although_nobody_reads_the_progress(tmp_path, redirection):
    reader, writer = os.pipe()
    os.close(reader)
    with staged({"main": "over"}, tmp_path) as stage, open(writer) as broken:
        command = f"{shlex.join([*COMMAND, 'run', 'main', '--model', MODEL, *stage.flags])} {redirection}"
        assert subprocess.check_output(command, shell=True, stderr=broken, env=clean_environment()) == b"over\n"


def test_a_password_that_is_part_of_the_working_directory_does_not_move_the_cells(tmp_path):
    (project := tmp_path / "postgres-tools").mkdir()
    with staged({"main": [cell("open('made', 'w')"), "over"]}, project) as stage:
        run(stage, env={"DB_PASSWORD": "postgres"})
    assert (project / "made").exists()
    assert f"{project}/store/s" in stage.model.requests[0].system
