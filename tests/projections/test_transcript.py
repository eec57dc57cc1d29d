import pytest

from rlmlog.core import events as e
from rlmlog.core.usage import Usage
from rlmlog.projections.fold import BrokenRule
from rlmlog.projections.transcript import as_turn
from support.staging import Log


def conversation():
    """Its context is [3, 5, 2]: a reply, a tool's result, and mail that was sent before both. `c2` is running."""
    log = Log()
    log.mail("root")
    log.say(tool_calls=("c1", "c2"), usage=Usage(1, 20, 300, 4000))
    log.add(e.CellStarted, tool_call="c2")
    log.add(e.ToolResult, tool_call="c1", outcome="ok")
    log.add(e.MessageDelivered, sent=2)
    log.add(e.CallEnded, purpose="llm_query", outcome="ok", usage=Usage(9))
    return log


@pytest.mark.parametrize(("replaces", "context"), [(0, [8, 3, 5, 2]), (2, [8, 2]), (3, [8])])
def test_a_summary_stands_in_place_of_the_first_entries(replaces, context):
    log = conversation()
    log.add(e.Compacted, replaces=replaces, context_tokens=50)
    assert (log.root.context, log.root.context_tokens) == (context, 50)


@pytest.mark.parametrize(("usage", "size"), [(Usage(5, 1), 6), (Usage(complete=False), 4321), (None, 4321)])
def test_the_size_of_a_context_is_that_of_the_last_reply_with_counts(usage, size):
    log = conversation()
    log.say(usage=usage)
    assert log.root.context_tokens == size


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (e.Compacted, {"replaces": 4}),
        (e.Compacted, {"replaces": -1}),
        (e.CellStarted, {"tool_call": "c1"}),
        (e.CellStarted, {"tool_call": "c2"}),
        (e.ToolResult, {"tool_call": "c1", "outcome": "ok"}),
    ],
)
def test_what_cannot_follow(kind, fields):
    log = conversation()
    with pytest.raises(BrokenRule):
        log.add(kind, **fields)


def test_the_latest_system_prompt_holds_and_is_no_entry_of_the_context():
    log = Log()
    _, latest = log.add(e.PromptSet), log.add(e.PromptSet)
    assert (log.root.prompt, log.root.context) == (latest, [])


def test_the_first_prompt_is_the_first_user_message():
    log = Log()
    seqs = [log.add(e.Message, role=role) for role in ("system", "user", "user")]
    assert log.state.first_prompt == seqs[1]


def mail(kind, relation, sender, name="auth"):
    return e.MessageSent(agent="b", id="m", kind=kind, relation=relation, sender=sender, body=e.Body("Hi", name))


@pytest.mark.parametrize(
    ("event", "quoted", "text"),
    [
        (mail("task", "parent", "a"), None, "[task from parent]\n\nHi"),
        (mail("message", "operator", None), None, "Hi"),
        (mail("message", "sibling", "a"), None, "[message from sibling auth (a)]\n\nHi"),
        (mail("message", "parent", "a", name=""), None, "[message from parent a (a)]\n\nHi"),
        (mail("failed", "child", "a"), e.Event(agent="a", body=e.Body("No")), "[notice: failed, child auth (a)]\n\nNo"),
        (
            e.Compacted(agent="a", replaces=1, body=e.Body("Hi", data="children")),
            None,
            "[summary of the conversation so far]\n\nHi\n\nchildren",
        ),
    ],
)
def test_the_wording_that_recorded_requests_are_rebuilt_with_never_changes(event, quoted, text):
    turn = as_turn(event, quoted)
    assert (turn.role, turn.text) == ("user", text)


@pytest.mark.parametrize("outcome", ["ok", "error", "timeout", "unknown", "cancelled"])
def test_any_outcome_but_ok_reads_as_an_error(outcome):
    turn = as_turn(e.ToolResult(agent="a", tool_call="c1", outcome=outcome))
    assert (turn.role, turn.tool_call, turn.is_error) == ("tool", "c1", outcome != "ok")


def test_a_reply_reads_as_it_was_recorded():
    body = e.Body("Hi", tool_calls=(e.ToolCall("c1", "track", '{"order": 7}'),), data={"signature": "s"})
    turn = as_turn(e.Message(agent="a", role="assistant", tool_calls=("c1",), body=body))
    assert (turn.role, turn.text, turn.tool_calls, turn.data) == ("assistant", "Hi", body.tool_calls, body.data)


@pytest.mark.parametrize("calls", [(), (e.ToolCall("[redacted]", "t"),)])
def test_an_erased_reply_keeps_the_ids_of_its_calls_and_loses_its_signed_data(calls):
    body = e.Body(tool_calls=calls, data={"signature": "s"})
    turn = as_turn(e.Message(agent="a", role="assistant", tool_calls=("c1",), erased=True, body=body))
    assert (turn.text, [call.id for call in turn.tool_calls], turn.data) == ("[redacted]", ["c1"], None)
