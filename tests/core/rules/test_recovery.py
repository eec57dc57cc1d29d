import pytest

from rlmlog.core import events as e
from rlmlog.core.rules.recovery import recover
from rlmlog.core.usage import Usage
from support.staging import Log, told


@pytest.mark.parametrize(
    ("mode", "started", "closed"),
    [("run", True, True), ("run", False, False), ("embedded", False, True), ("imported", False, False)],
)
def test_a_tool_call_that_may_have_had_effects_gets_an_unknown_outcome(mode, started, closed):
    log = Log(mode)
    log.say(tool_calls=("c1",))
    if started:
        log.add(e.CellStarted, tool_call="c1")
    events = log.run(recover)
    assert told(events) == (["root recovered", "root tool_result"] if closed else [])
    assert [(one.outcome, one.text[:15]) for one in events[1:]] == [("unknown", "outcome unknown")] * closed
    assert log.run(recover) == []


def test_a_cells_result_names_the_children_that_it_admitted_and_whom_it_messaged():
    log = Log("run")
    log.child("earlier")
    log.say(tool_calls=("c1",))
    log.add(e.CellStarted, tool_call="c1")
    log.mail(log.child("new", tool_call="c1").id, "root", "parent", "task")
    log.mail("earlier", "root", "parent")
    *_, kernel, children, messages = log.run(recover)[1].text.splitlines()
    assert "variables may be lost" in kernel
    assert children.endswith(": NEW (new).") and messages.endswith(": EARLIER (earlier).")


def test_a_model_call_is_billed_as_unknown_all_the_way_up():
    log = Log("run")
    call = log.add(e.ModelCalled, log.child("a").id, model="p/m", purpose="compaction")
    _, ended, _ = events = log.run(recover)
    assert told(events) == ["root recovered", "a call_ended", "root usage_attributed"]
    assert (ended.call, ended.model, ended.purpose, ended.outcome) == (call, "p/m", "compaction", "interrupted")
    assert (ended.usage, log.state.tree.total.complete, log.run(recover)) == (Usage(complete=False), False, [])


def test_an_mcp_call_gets_an_unknown_outcome():
    log = Log("run")
    call = log.add(e.McpCalled, log.child("a").id)
    _, returned = log.run(recover)
    assert (returned.agent, returned.call, returned.outcome, log.run(recover)) == ("a", call, "unknown", [])
