"""What a cell must still be able to do."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support import machines

either_user = pytest.mark.parametrize("machine", [(), machines.ORDINARY_USER], ids=["me", "an ordinary user"])


@either_user
def test_compilers_processes_terminals_and_temporary_files_work(desk, machine):
    desk.machine = machine
    machines.require(shutil.which("cc"), "C compiler")
    results = desk.run(
        "open('a.c', 'w').write('int main() { return 7; }')\n!cc a.c -o a && ./a; echo $?",
        "import multiprocessing as mp\n[mp.get_context(way).Pool(2).map(abs, [-1]) for way in ('fork', 'spawn')]",
        "dict(mp.Manager().dict(a=1))",
        "import os, pty; leader, follower = pty.openpty(); os.write(leader, b'x\\n'); os.read(follower, 9)",
        "import tempfile; [tempfile.TemporaryFile(dir=place).write(b'x') for place in (None, '/tmp', '/dev/shm')]",
        "!mkdir d && touch d/f && tar cf t.tar --owner=12 d && tar xf t.tar && echo unpacked >/dev/stdout",
        "os.makedirs('data/b', exist_ok=True); os.rename('d/f', 'data/b/f'); os.listdir('data/b')",
        "import socket; server = socket.create_server(('127.0.0.1', 0))\n"
        "socket.create_connection(server.getsockname()).send(b'x')",
        "!mkdir -p $XDG_CACHE_HOME/tool $npm_config_cache $CARGO_HOME/registry && echo cached",
        flags=("--network", "false"),
    )
    assert results == ["7", "[[1], [1]]", "{'a': 1}", "b'x\\n'", "[1, 1, 1]", "unpacked", "['f']", "1", "cached"]


@pytest.mark.parametrize("place", ["top", "subdirectory", "linked work tree"])
def test_git_commits_and_the_store_stays_out_of_it(desk, place):
    desk.git("init", "-q")
    desk.git("commit", "-q", "--allow-empty", "-m", "first")
    desk.git("worktree", "add", "-q", "../linked")
    desk.cwd = {"top": desk.project, "subdirectory": desk.project / "sub"}.get(place, desk.home / "linked")
    desk.cwd.mkdir(exist_ok=True)
    desk.store = "agents [1].db"
    [shown] = desk.run("!echo x > f && git add -A && git commit -qm second && git clean -fd && git ls-files")
    assert shown == "f"
    assert desk.git("-C", desk.cwd, "status", "--porcelain") == ""


def test_a_forged_git_file_opens_no_other_repository(desk):
    desk.git("init", "-q", "../other")
    desk.run(f"!echo 'gitdir: {desk.home}/other/.git' > .git")
    assert "Read-only" in desk.run(f"!touch {desk.home}/other/.git/hooks/pre-commit", resume=True)[0]


@pytest.mark.parametrize(("sandbox", "install"), [("on", "%pip"), ("off", "%pip"), ("on", "!pip")])
def test_pip_installs_for_the_whole_session_and_for_nobody_else(desk, sandbox, install):
    with zipfile.ZipFile(desk.project / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "import msgspec\nvalue = 9\ndef main(): print('script', value)")
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\nRequires-Dist: msgspec"
        )
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/entry_points.txt", "[console_scripts]\ntiny-tool = tiny:main\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    desk.env["PATH"] = f"{sys.prefix}/bin:/usr/bin:/bin"
    installed, run, _, child = desk.run(
        f"{install} install -q --no-index tiny-1.0-py3-none-any.whl\nimport tiny, sys\ntiny.value",
        "!tiny-tool; python -c 'import tiny; tiny.main()'; {sys.executable} -c 'import tiny; tiny.main()'",
        'await rlm("child\'s task import tiny; tiny.main()")',
        flags=("--sandbox", sandbox),
    )
    assert installed.endswith("9") and run.splitlines() == ["script 9"] * 3 and child.endswith("script 9")
    assert subprocess.run([sys.executable, "-c", "import tiny"], capture_output=True).returncode == 1
    assert "ModuleNotFoundError" in desk.run("import tiny", session="other")[0]
    desk.command("copy", "s", "--to", copy := desk.home / "copy.db")
    desk.command("rm", "-y", "s")
    desk.store = str(copy)
    assert desk.run("tiny.main()", resume=True)[0].endswith("script 9")


def test_rlmlogs_own_environment_is_read_only_even_beneath_a_writable_path(desk):
    code = "import sys, os; os.access(sys.prefix, os.W_OK), os.access(os.path.dirname(sys.prefix), os.W_OK)"
    assert desk.run(code, flags=("--writable", f"{sys.prefix}/..")) == ["(False, True)"]
