import pytest

from rlmlog.core.rules import admission, lifecycle, recording
from rlmlog.errors import LimitReached
from support.staging import Log, told


@pytest.mark.parametrize(
    ("wanted", "name"),
    [("new", "new"), ("A", "A-3"), ("root", "root-3"), (" two\n words\x1b ", "two words"), ("x" * 99, "x" * 56)],
)
def test_another_programs_name_is_made_fit_and_free(wanted, name):
    log = Log()
    log.child("a"), log.child("b")
    assert recording.free_name(log.root, wanted) == name


def test_a_new_id_is_no_agents_id_and_no_siblings_name():
    log = Log()
    log.stage([recording.spawn(log.root, "sub-1", "sub-2", None, None, None)])
    draws = iter("123")
    assert recording.new_id(log.state, log.root, lambda _: next(draws)) == "sub-3"


@pytest.mark.parametrize(
    ("status", "events", "is_new_run"),
    [
        ("queued", ["a running"], False),
        ("waiting", ["a running"], False),
        ("running", [], False),
        ("deleted", [], False),
        *((ended, ["a running"], True) for ended in ("done", "failed", "cancelled", "unknown")),
    ],
)
def test_any_agent_short_of_deleted_can_be_put_to_work(status, events, is_new_run):
    log = Log()
    agent = log.child("a", status)
    run = agent.run
    assert told(log.run(lifecycle.put_to_work, agent)) == events
    assert (agent.run != run) == is_new_run


def test_a_resting_parent_needs_a_place_for_itself_too():
    log = Log(max_agents=2)
    log.refuses(LimitReached, admission.admit, log.child("a", "done"), "task", {}, str)
    log.run(admission.admit, log.root, "task", {}, str)
    assert log.state.agents_at_work == 2
