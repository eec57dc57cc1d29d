import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import rlmlog
from rlmlog import Usage, blocking, errors


@pytest.fixture(params=["memory:", "jsonl:{}", "sqlite:{}/agents.db"])
def store(request, tmp_path):
    with blocking.open_store(request.param.format(tmp_path)) as store:
        yield store


def test_every_call_of_a_session_has_a_blocking_twin():
    written_apart = {"open", "close", "step", "call", "http_client", "labels"}
    assert written_apart <= set(dir(blocking.Session))
    for name in set(dir(rlmlog.Session)) - written_apart - {"recording"}:
        if not name.startswith("_"):
            assert inspect.unwrap(getattr(blocking.Session, name)) is getattr(rlmlog.Session, name)


def test_threads_share_a_session(store):
    with blocking.Session.open(store, "s") as session, ThreadPoolExecutor(8) as threads:
        seqs = list(threads.map(lambda n: session.record("root", "assistant", str(n), usage=Usage(input=1)), range(50)))
        assert {event.seq: event.text for event in session.events(after=1)} == {s: str(n) for n, s in enumerate(seqs)}
    assert blocking.replay(store, "s").tree.total.input == 50
    assert [summary.session for summary in blocking.sessions(store)] == [session.id]


def test_errors_keep_their_type(store):
    with blocking.Session.open(store, "s") as session, pytest.raises(errors.UnknownAgent):
        session.record("nobody", "user", "Hi")
    with pytest.raises(errors.SessionNotFound):
        list(blocking.events(store, "missing"))
    with pytest.raises(errors.InvalidInput, match=r"blocking\.open_store"):
        blocking.Session.open(rlmlog.open_store("memory:"), "s")


@pytest.mark.anyio
async def test_it_works_under_a_running_loop_as_in_a_notebook(store):
    with blocking.Session.open(store, "s") as session:
        assert session.record("root", "user", "Hi") == 2


def test_a_forked_process_gets_a_loop_of_its_own():
    script = """
import os, signal
from rlmlog import blocking
blocking.Session.open(blocking.open_store("memory:"), "parent")
if os.fork():
    raise SystemExit(os.wait()[1] and 1)
signal.alarm(10)
print(blocking.Session.open(blocking.open_store("memory:"), "child").id)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "child\n"


def test_every_public_name_exists_and_none_is_loaded_early():
    assert all(getattr(rlmlog, name) for name in rlmlog.__all__)
    script = "import sys, rlmlog; print([name for name in sys.modules if name.startswith('rlmlog.')])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
