import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import rlmlog, rlmlog_json

EXAMPLES = Path(__file__).parents[2] / "examples"
USERS_MODULE = '''
from rlmlog.stores.jsonl.store import JsonlStore

def childless(history):
    assert len(history.state.agents) == 1, "it has a child"

class WriteBehind(JsonlStore):
    """Acknowledges each append, and writes it only with the next."""

    async def writer(self, session):
        writer, held = await super().writer(session), []
        append, close = writer.append, writer.close

        async def flush():
            if held:
                await append(*held.pop())

        async def hold(first, lines):
            await flush()
            held.append((first, lines))

        async def flush_and_close():
            await flush()
            await close()

        writer.append, writer.close = hold, flush_and_close
        return writer
'''


@pytest.fixture
def project(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_MODULE)
    return tmp_path


def test_the_counts_follow_from_the_seed_on_any_number_of_cores_and_no_store_is_touched(tmp_path):
    environment = {"RLMLOG_STORE": f"jsonl:{tmp_path}/own", "XDG_DATA_HOME": str(tmp_path)}
    counts = rlmlog_json("fuzz", "--seed", 7, "--runs", 10, env=environment)
    assert (list(counts), counts["runs"], counts["violations"]) == (["runs", "crashes", "violations"], 10, 0)
    shown = rlmlog("fuzz", "--seed", 7, "--runs", 10, "--jobs", 2, env=environment).stdout
    assert shown == f"runs 10, crashes {counts['crashes']}, violations 0\n"
    assert list(tmp_path.iterdir()) == []


def test_a_violation_comes_with_commands_that_reproduce_it(project):
    done = rlmlog("fuzz", "--seed", 0, "--runs", 2, "--invariant", "mine:childless", "--json", status=1, cwd=project)
    assert json.loads(done.stdout)["violations"] >= 1
    for label in ("reproduce", "shrunk"):
        command = shlex.split(re.search(f"{label}: +rlmlog (.*)", done.stderr)[1])
        assert "childless: AssertionError: it has a child" in rlmlog(*command, status=1, cwd=project).stderr


def test_a_seed_gives_the_same_log_in_another_interpreter_without_pytest_or_hypothesis():
    source = """
import sys
sys.modules.update(pytest=None, hypothesis=None)
import rlmlog.adapters.cli.fuzzing
from rlmlog.testkit.plans import plan_for
from rlmlog.testkit.simulator import simulate
print([simulate(plan_for(seed)).history.state.head for seed in range(15)])
"""
    heads = {subprocess.check_output([sys.executable, "-c", source], env={"PYTHONHASHSEED": salt}) for salt in "12"}
    assert len(heads) == 1


@pytest.mark.parametrize("location", ["jsonl:{}/sessions", "sqlite:{}/sessions.db"])
def test_killed_writers_lose_nothing_and_leave_no_session(location, tmp_path):
    store = location.format(tmp_path)
    counts = rlmlog_json("fuzz", "--store", store, "--seed", 0, "--runs", 3)
    assert (counts["crashes"] >= 3, counts["violations"]) == (True, 0)
    assert rlmlog_json("ls", "--store", store) == []


def test_a_users_backend_is_killed_too(tmp_path):
    options = ("--factory", "custom_store:SegmentStore", "--store", tmp_path, "--seed", 0, "--runs", 2, "--jobs", 2)
    assert rlmlog_json("fuzz", *options, cwd=EXAMPLES, env={"PYTHONDONTWRITEBYTECODE": "1"})["violations"] == 0
    assert list(tmp_path.iterdir()) == []


def test_a_backend_that_acknowledges_early_is_caught_and_its_session_kept(project):
    options = ("--factory", "mine:WriteBehind", "--store", "sessions", "--seed", 0, "--runs", 2)
    errors = rlmlog("fuzz", *options, status=1, cwd=project).stderr
    kept = re.search(r"nothing acknowledged is lost: .*kept as session ([\w-]+)", errors)[1]
    assert (project / "sessions" / kept).is_dir()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--store", "memory:"], "dies with its process"),
        (["--plan", "{"], "not a plan"),
        (["--plan", '{"seed":1}', "--seed", 2], "leave out --seed"),
        (["--invariant", "nowhere:check"], "cannot load nowhere:check"),
        (["--factory", "builtins:dict"], "must return an rlmlog.Store"),
        (["--factory", "rlmlog.stores.jsonl.store:JsonlStore"], "missing 1 required"),
    ],
)
def test_wrong_options_are_refused_with_the_cause(options, cause):
    assert cause in rlmlog("fuzz", *options, status=2).stderr
