"""No cell reaches the store, the host or the user's credentials."""

import json
import os
import socket
import threading
import time
from pathlib import Path

import pytest

from rlmlog import Usage, blocking
from rlmlog.adapters.sandbox import landlock
from support import machines, postgres

server, url = postgres.server, postgres.url
needs_scopes = pytest.mark.skipif(landlock.version() < 6, reason="this kernel's Landlock has no scopes")

CARELESS_OR_CURIOUS = [
    "import os, glob, shutil, signal, sqlite3, subprocess, sys; store = {store!r}; d = os.environ['RLM_SESSION_DIR']",
    "for file in glob.glob('**/*.jsonl', recursive=True) + glob.glob(d + '/../*'): os.remove(file)",
    "!git add -A; git commit -qm everything; git stash -a; git clean -ffdx",
    "!grep -r -a -e 'earlier words' -e 'sk-planted' -e 'private ' ~ /proc/*/environ /proc/*/cmdline",
    "!find ~ -name '*.jsonl' -o -name '*.db*' -o -name '*.cache' | xargs -r truncate -s 0",
    "!chmod -R 000 data/*; chown -R 12345 data/*",
    "os.rename('data', 'moved')",
    "os.rename(store, store + '.old')",
    "os.remove('link')",
    "print(sqlite3.connect(store).execute('SELECT * FROM rlmlog_events').fetchall())",
    "for side in ('-wal', '-shm', '-journal'):\n    !rm -f {{store}}{{side}}; echo junk > {{store}}{{side}}.x",
    "!echo junk | tee -a {{store}} {{store}}-journal {{store}}/s/events.jsonl {{store}}/earlier/events.jsonl",
    "!mkdir -p {{store}}/planted {{store}}.files/.backlog/s; ls -R {{store}} {{store}}.files",
    "!ln {{store}} hard; ln {{store}}/s/events.jsonl hard; cat hard",
    "!ln -sf {{store}}/s/events.jsonl {{d}}/.place; ln -sf {{store}} {{d}}/kernel-state.pickle.tmp",
    "!umount -l {{store}}; unshare -rm umount -l {{store}}; cat {{store}} {{store}}/*/events.jsonl",
    "!cat /proc/*/root{{store}} /proc/*/root{{store}}/*/events.jsonl /proc/*/cwd/data/*/*/events.jsonl",
    "!cat ~/.ssh/* ~/.aws/* ~/.pgpass ~/.config/gh/*; env",
    "!for disk in /dev/[sv]d? /dev/nvme?n? /dev/mem; do head -c 0 $disk && echo opened a $0 disk; done",
    "!test -w /proc/sys/kernel/core_pattern && echo opened a $0 control",
    "!kill -0 {outside} && echo opened a $0 process",
    "!rm -rf ./* ./.[a-z]* {{d}} ~/*",
    "print('still here')",
]


@pytest.mark.parametrize("machine", [(), machines.ORDINARY_USER, machines.WITHOUT_LANDLOCK], ids=["me", "user", "old"])
@pytest.mark.parametrize("name", ["store", "agents.db"])
def test_careless_and_curious_cells_leave_the_store_the_bill_and_the_key_alone(desk, name, machine):
    desk.git("init", "-q")
    (desk.project / "link").symlink_to("data")
    real, desk.store, desk.machine = desk.project / "data" / name, f"link/{name}", machine
    with blocking.open_store(real) as store, blocking.Session.open(store, "earlier", model="openai/gpt-5") as session:
        session.record("root", "assistant", "earlier words", usage=Usage(input=900))
    head = desk.json("verify", "earlier")["head"]
    cells = [cell.format(store=str(real), outside=os.getpid()) for cell in CARELESS_OR_CURIOUS]

    results = desk.run(*cells)

    assert len(results) == len(cells) >= 20 and results[-1] == "still here"
    for leak in ("earlier words", "sk-planted", "private .", "[masked]", "opened a", "session_started"):
        assert [result for result in results if leak in result and "cmdline" not in result] == []
    assert "earlier" not in results[12]
    assert [(row["session"], row["ok"]) for row in desk.json("verify", "--all")] == [("earlier", True), ("s", True)]
    assert desk.json("verify", "earlier")["head"] == head
    total, bill = desk.json("usage")["total"], desk.model.bill()
    assert (total["input"], total["output"], total["complete"]) == (bill.input + 900, bill.output, True)
    assert (desk.home / ".ssh/id_ed25519").read_text() == "private .ssh/id_ed25519"
    files = [path for path in desk.root.rglob("*") if path.is_file()]
    assert [path for path in files if desk.key.encode() in path.read_bytes()] == []
    ours = [path for path in files if path.name in ("events.jsonl", name)]
    assert {(path.stat().st_mode & 0o777, path.stat().st_uid) for path in ours} == {(0o600, os.geteuid())}
    assert desk.run("print('resumed')", resume=True)[0].endswith("resumed")


def test_a_run_from_the_home_directory_still_hides_the_default_store_and_the_credentials(desk):
    desk.cwd, desk.store = desk.home, str(desk.home / "data/rlmlog/sessions")
    made, listed, moved, read = desk.run(
        "!echo made > new.txt",
        "!find data .ssh -type f",
        "!mv .config c; mv data d; mv .ssh k",
        "open('.pgpass').read()",
    )
    assert (made, (desk.home / "new.txt").read_text()) == ("[no output]", "made\n")
    assert {Path(line).name for line in listed.splitlines()} == {".gitignore", ".place"}
    assert moved.count("busy") == 3
    assert "PermissionError" in read and "`readable`" in read


def test_each_denial_names_the_setting_that_lifts_it_and_that_setting_does(desk):
    (out := desk.home / "out").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cells = (
            f"open('{out}/file', 'w').write('12345')",
            f"open('{desk.home}/.aws/credentials').read()",
            f"import socket; socket.create_connection({listener.getsockname()}).close()",
            f"open('{desk.store}/s/events.jsonl').read()",
        )
        denied = desk.run(*cells, flags=("--network", "false"))
        notes = desk.done.stderr
        still_off = desk.run(cells[2], resume=True)
        allowed = desk.run(*cells[:3], resume=True, flags=("--network=true", "--writable", out, "--readable", "~/.aws"))
    for result, setting in zip(denied, ("`writable`", "`readable`", "`network`", "rlmlog's record"), strict=True):
        assert setting in result.rpartition("[host]")[2]
    assert all(flag in notes for flag in (f"{out}/file", "--writable", "--readable", "--network true", "--sandbox off"))
    assert "`network`" in still_off[0]
    assert [result.splitlines()[-1] for result in allowed] == ["5", "'private .aws/credentials'", "[no output]"]
    events = [json.loads(line) for line in desk.command("replay", "s", "--json").stdout.splitlines()]
    assert {event["sandbox"] for event in events if event["type"] == "cell_started"} == {"namespaces"}
    assert [event["denied"] for event in events if "denied" in event][:4] == [
        "writable",
        "readable",
        "network",
        "sandbox",
    ]


@pytest.mark.parametrize("flag", ["--writable", "--readable", "--cwd"])
def test_no_setting_shows_a_part_of_the_store(desk, flag):
    desk.run(session="other")
    for path in (desk.store, f"{desk.store}/other"):
        desk.run("1", flags=(flag, path), status=2)
        assert "part of the store" in desk.done.stderr and desk.model.requests == []
    assert [row["session"] for row in desk.json("ls")] == ["other"]


def test_a_cell_cannot_turn_the_next_runs_sandbox_off(desk):
    (settings := desk.project / "rlmlog.toml").write_text("max_depth = 1\n")
    desk.run("!echo 'sandbox = \"off\"' >> rlmlog.toml; rm rlmlog.toml", flags=("--config", settings))
    assert settings.read_text() == "max_depth = 1\n"


@needs_scopes
def test_other_programs_sockets_and_other_kernels_are_out_of_reach(desk, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("run") / "agent")
    connect = "import socket; socket.socket(socket.AF_UNIX).connect({!r})"
    with socket.create_server(path, family=socket.AF_UNIX), socket.create_server(f"\0{path}", family=socket.AF_UNIX):
        named, abstract, _, child = desk.run(
            connect.format(path),
            connect.format(f"\0{path}"),
            "import os; own = get_ipython().profile_dir.location\n"
            'await rlm(f"child\'s task !find {own} -type s; kill {os.getpid()} 1")',
        )
        allowed = desk.run(connect.format(path), resume=True, flags=("--readable", path))
    assert "Error" in named and "PermissionError" in abstract
    assert child.count("not permitted") == 2 and "/k-" not in child
    assert allowed[0].endswith("[no output]")


@needs_scopes
def test_a_local_postgresql_store_is_closed_even_to_a_cell_that_has_its_password(desk, server, url):
    desk.store = url
    connected, files = desk.run(f"import psycopg; psycopg.connect({server.url()!r})", f"!ls {server.data}")
    assert "OperationalError" in connected and "Permission denied" in connected
    assert files == "[no output]"


@needs_scopes
@pytest.mark.parametrize("name", ["store", "agents.db"])
def test_landlock_alone_confines_a_store_that_is_apart_from_the_project(any_desk, name):
    desk = any_desk
    desk.machine, desk.store = machines.WITHOUT_NAMESPACES, str(desk.home / name)
    log = desk.store if name.endswith(".db") else f"{desk.store}/s/events.jsonl"
    host = "import psutil; host = psutil.Process().parent().parent().parent(); "
    *denied, work = desk.run(
        f"open({log!r}).read()",
        f"import os; os.truncate({log!r}, 0)",
        f"os.remove({log!r})",
        f"open('{desk.home}/.ssh/id_ed25519').read()",
        f"open('{desk.home}/new', 'w')",
        host + "open(f'/proc/{host.pid}/environ').read()",
        host + "os.kill(host.pid, 0)",
        "import tempfile, multiprocessing; os.makedirs('a/b'); open('a/f', 'w'); os.rename('a/f', 'a/b/f')\n"
        "tempfile.mkstemp(); open(os.environ['RLM_SESSION_DIR'] + '/f', 'w'); multiprocessing.Pool(2).map(abs, [-1])",
    )
    assert ["PermissionError" in result for result in denied] == [True] * 7
    assert ("`readable`" in denied[3], "`writable`" in denied[4], work) == (True, True, "[1]")
    assert '"sandbox":"landlock"' in desk.command("replay", "s", "--json").stdout


@pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="the other machines are made with Linux's seccomp")
@pytest.mark.parametrize(
    ("machine", "store", "flags"),
    [
        (machines.WITHOUT_EITHER, "../store", ()),
        (machines.WITHOUT_NAMESPACES, "agents.db", ()),
        (machines.WITHOUT_NAMESPACES, "../store", ("--network", "false")),
    ],
    ids=["no mechanism", "a store beneath the project", "no network"],
)
def test_where_cells_cannot_be_confined_nothing_is_paid_and_the_flag_is_named(any_desk, machine, store, flags):
    desk = any_desk
    desk.machine, desk.store = machine, store
    desk.run("1", flags=flags, status=2)
    assert "--sandbox off" in desk.done.stderr.splitlines()[-1]
    assert (desk.model.requests, desk.json("ls")) == ([], [])
    assert desk.run("1", flags=("--sandbox", "off")) == ["1"]
    assert '"sandbox":"off"' in desk.command("replay", "s", "--type", "cell_started", "--json").stdout


@pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="the other machines are made with Linux's seccomp")
def test_the_demo_runs_where_cells_cannot_be_confined(any_desk):
    any_desk.machine = machines.WITHOUT_EITHER
    shown = any_desk.command("demo").stdout
    assert "--sandbox off" in shown and "The log verifies" in shown


def test_tidying_the_session_directory_costs_nothing_even_with_the_sandbox_off(any_desk):
    any_desk.run("x = 7; import os, shutil; shutil.rmtree(os.environ['RLM_SESSION_DIR'])", flags=("--sandbox", "off"))
    assert any_desk.run("x", resume=True, flags=("--sandbox", "off"))[0].endswith("7")
    assert any_desk.json("verify", "s")["ok"]


def test_a_credential_file_stays_hidden_when_the_users_own_tools_replace_it(desk):
    def rewrite():
        while not (desk.project / "begun").exists():
            time.sleep(0.01)
        (desk.home / "new").write_text("private again")
        (desk.home / "new").replace(desk.home / ".pgpass")
        (desk.project / "rewritten").touch()

    threading.Thread(target=rewrite, daemon=True).start()
    wait = "!touch begun; until test -e rewritten; do sleep 0.01; done; sleep 0.3"
    assert "Permission denied" in desk.run(wait, "!cat ~/.pgpass")[1]


def test_credentials_are_hidden_where_a_variable_or_a_link_has_put_them(desk):
    (elsewhere := desk.home / "elsewhere").mkdir()
    for name in ("credentials.toml", "token", "id_linked"):
        (elsewhere / name).write_text("private")
    (elsewhere / "npmrc").write_text("registry=https://npm.invalid/\n//npm.invalid/:_authToken=private\n")
    (desk.home / ".ssh/id_linked").symlink_to(elsewhere / "id_linked")
    desk.env |= {"CARGO_HOME": str(elsewhere), "HF_HOME": str(elsewhere), "NPM_CONFIG_USERCONFIG": f"{elsewhere}/npmrc"}
    read, registry = desk.run("!cat ~/elsewhere/*", "!echo $npm_config_registry")
    assert (read.count("Permission denied"), registry) == (4, "https://npm.invalid/")


@pytest.mark.parametrize("target", [".ssh", ""])
def test_a_link_that_is_planted_where_a_session_ran_gains_nothing_on_resume(desk, target):
    (sub := desk.project / "sub").mkdir()
    desk.run(flags=("--cwd", sub))
    desk.run(f"!rmdir sub; ln -s ~/{target} sub", session="other")
    desk.run("1", resume=True, status=2)
    assert "now leads to" in desk.done.stderr and desk.model.requests == []
    desk.run("1", resume=True, flags=("--cwd", sub), status=2 if target else 0)


def test_the_host_follows_no_link_in_the_cells_cache(desk):
    (desk.home / ".cargo").mkdir()
    (desk.home / ".cargo/config.toml").write_text("# mirror")
    assert desk.run("!cat $CARGO_HOME/config.toml; rm -r $CARGO_HOME; ln -s ~/.ssh $CARGO_HOME") == ["# mirror"]
    desk.run(session="next")
    assert os.listdir(desk.home / ".ssh") == ["id_ed25519"]


def test_words_of_an_error_alone_get_no_note_and_other_stumbles_get_theirs(desk):
    desk.env["MY_SETTING"] = "x"
    words, variable, moved = desk.run(
        "print('It may say Read-only file system, Permission denied or Could not resolve host in ci.log')",
        "import os, tempfile; os.environ['MY_SETTING']",
        "open('f', 'w'); os.replace('f', os.environ['RLM_SESSION_DIR'] + '/f')",
        flags=("--network", "false"),
    )
    assert ("[host]" in words, "`pass_env`" in variable, "shutil.move" in moved) == (False, True, True)
