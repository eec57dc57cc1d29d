import pytest

from rlmlog.core import events as e
from rlmlog.projections.links import Links


def linked(*events):
    links = Links()
    for seq, event in enumerate(events, 1):
        event.seq = seq
        links.take(event)
    return links


def calls(*ids):
    return e.Message(agent="root", role="assistant", tool_calls=ids)


def result(id, kind=e.ToolResult, outcome="ok"):
    return kind(agent="root", tool_call=id, outcome=outcome)


@pytest.mark.parametrize(
    ("caused_by", "tool_call", "expected"),
    [(1, "a", (1, "a")), (1, None, (1, "a")), (None, "a", (3, "a")), (1, "b", (3, "b")), (3, None, None)],
)
def test_a_spawn_belongs_to_a_call_of_its_cause_or_else_the_latest_with_its_id(caused_by, tool_call, expected):
    spawn = e.Spawned(agent="child", parent="root", caused_by=caused_by, tool_call=tool_call)
    tool = linked(calls("a"), result("a"), calls("a", "b"), spawn).tool_of(4)
    assert (tool and (tool.turn, tool.id)) == expected


def test_a_late_result_replaces_that_of_the_latest_call_with_its_id():
    unknown, late = result("a", outcome="unknown"), result("a", e.LateToolResult)
    links = linked(calls("a"), result("a"), calls("a"), unknown, late, calls("a"))
    results = [(tool.result, tool.outcome) for turn in (1, 3, 6) for tool in links.tools_of(turn)]
    assert results == [(2, "ok"), (5, "ok"), (0, None)]
