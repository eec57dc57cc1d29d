import pytest

from rlmlog.core import events as e
from rlmlog.core.errors import NotAllowed
from rlmlog.core.rules.lifecycle import hydrate, needs_turn, passivate, take_turn
from support.staging import STATUSES, Log, told


@pytest.mark.parametrize("status", STATUSES)
def test_a_turn_makes_an_agent_run_unless_it_was_stopped(status):
    log = Log()
    turn = log.say()
    events = log.run(take_turn, log.child("a", status, caused_by=turn))
    goes_on, new_run = [("running", None, None)], [("running", "operator", turn)]
    expected = {"queued": goes_on, "waiting": goes_on, "done": new_run, "unknown": new_run}.get(status, [])
    assert [(event.status, event.origin, event.target) for event in events] == expected


@pytest.mark.parametrize(
    ("status", "unread", "mid_turn"),
    [("queued", 0, True), ("running", 0, True), ("waiting", 1, True), ("waiting", 0, False), ("done", 1, False)],
)
def test_in_a_run_an_agent_is_passivated_only_between_turns(status, unread, mid_turn):
    log = Log("run")
    child = log.child("a", status)
    if unread:
        log.mail("a")
    assert needs_turn(child) is mid_turn
    if mid_turn:
        log.refuses(NotAllowed, passivate, child, "idle")
    else:
        assert [(event.type, event.reason) for event in log.run(passivate, child, "idle")] == [("passivated", "idle")]
        assert log.run(passivate, child, "idle") == []


def test_an_embedded_agent_is_idle_unless_it_has_an_open_tool_call():
    log = Log()
    assert told(log.run(passivate, log.child("a"), "idle")) == ["a passivated"]
    log.say(tool_calls=("c1",))
    log.refuses(NotAllowed, passivate, log.root, "idle")


@pytest.mark.parametrize("rule", [hydrate, take_turn])
def test_hydration_goes_top_down_through_the_passivated_ancestors(rule):
    log = Log()
    for id, parent in [("a", "root"), ("b", "a"), ("c", "b"), ("d", "c")]:
        log.child(id, parent=parent)
    for id in "dca":
        log.add(e.Passivated, id, reason="idle")
    assert told(log.run(rule, log.state.agents["c"])) == ["a hydrated", "c hydrated"]


@pytest.mark.parametrize(("rule", "arguments"), [(hydrate, []), (take_turn, []), (passivate, ["idle"])])
def test_nothing_happens_below_a_deleted_agent(rule, arguments):
    log = Log()
    log.child("a")
    below = log.child("b", "done", parent="a")
    log.add(e.Passivated, "a", reason="idle")
    log.move("a", "deleted")
    assert log.run(rule, below, *arguments) == []
