import pytest

from rlmlog.core import events as e
from rlmlog.core.errors import InvalidInput, NotAllowed
from rlmlog.core.rules.endings import cancel, delete, fail, finish, settle
from support.staging import ENDED, WORKING, Log, told


@pytest.mark.parametrize("status", WORKING)
@pytest.mark.parametrize(
    ("rule", "replied", "end", "notice"),
    [
        (finish, True, "done", "completed"),
        (finish, False, "done", "completed_without_reply"),
        (fail, True, "failed", "failed"),
        (fail, False, "failed", "failed"),
        (cancel, True, "cancelled", "cancelled"),
        (cancel, False, "cancelled", "cancelled"),
    ],
)
def test_a_run_ends_in_one_notice_that_quotes_its_last_words(status, rule, replied, end, notice):
    log = Log()
    child = log.child("a", status)
    if replied:
        log.mail("root", "a", "child")
    ended, mail = events = log.run(rule, child, "last words")
    assert told(events) == [f"a {end}", f"root <{notice}"]
    assert (ended.text, ended.answer) == ("last words", ended.seq)
    assert (mail.text, mail.quotes, mail.sender, mail.relation) == ("", ended.seq, "a", "child")


@pytest.mark.parametrize(("rule", "end"), [(finish, "done"), (fail, "failed")])
@pytest.mark.parametrize("status", [*ENDED, "deleted"])
def test_after_its_end_only_an_agent_that_was_not_stopped_can_end_a_new_run(rule, end, status):
    log = Log()
    child = log.child("a", status)
    log.refuses(InvalidInput, rule, child, b"not text")
    if status in ("done", "unknown"):
        assert told(log.run(rule, child, "again"))[:2] == ["a running", f"a {end}"]
    else:
        log.refuses(NotAllowed, rule, child, "again")


@pytest.mark.parametrize("status", ENDED)
def test_an_ended_agent_is_not_cancelled_again_and_is_deleted_once(status):
    log = Log()
    child = log.child("a", status)
    log.say("a", tool_calls=("c1",))
    log.refuses(InvalidInput, cancel, child, None)
    assert log.run(cancel, child, "why") == []
    assert told(log.run(delete, child)) == ["a tool_result", "a tombstone"]
    assert log.run(delete, child) == []


def test_the_root_ends_with_its_latest_message_tells_no_one_and_cannot_be_deleted():
    log = Log()
    log.refuses(NotAllowed, delete, log.root)
    turn = log.say()
    (ended,) = log.run(finish, log.root, None)
    assert (ended.status, ended.answer, ended.text) == ("done", turn, "")


@pytest.mark.parametrize(
    ("unread", "below", "expected"),
    [
        *[(False, status, ["a done", "root <completed_without_reply"]) for status in ENDED],
        *[(False, status, ["a waiting"]) for status in WORKING],
        (True, "done", []),
        (True, "running", []),
    ],
)
def test_a_run_ends_by_itself_only_with_an_empty_inbox_and_no_child_at_work(unread, below, expected):
    log = Log("run")
    child, _, answer = log.child("a"), log.child("b", below, parent="a"), log.say("a")
    if unread:
        log.mail("a")
    assert told(log.run(settle, child, answer)) == expected
    assert child.answer == (answer if "a done" in expected else None)


@pytest.mark.parametrize(
    ("rule", "arguments", "end"), [(fail, ["x"], "failed"), (cancel, ["x"], "cancelled"), (delete, [], "deleted")]
)
def test_stopping_an_agent_cancels_its_working_descendants_and_restarts_none(rule, arguments, end):
    log = Log()
    top = log.child("a")
    log.child("b", "done", parent="a")
    log.child("c", "queued", parent="b")
    log.child("aunt")
    log.run(rule, top, *arguments)
    assert [agent.status for agent in log.state.agents.values()] == ["running", end, "done", "cancelled", "running"]
    assert [len(agent.inbox) for agent in log.state.agents.values()] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(("status", "rule", "arguments"), [("running", cancel, ["x"]), ("done", delete, [])])
def test_stopping_answers_open_tool_calls_and_tells_the_senders_of_unread_messages(status, rule, arguments):
    log = Log()
    child, sibling, below = log.child("a", status), log.child("b"), log.child("c", "done", parent="a")
    log.say("a", tool_calls=("c1", "c2"))
    log.add(e.CellStarted, "a", tool_call="c1")
    unread = [log.mail("a", "root", "parent", "task"), log.mail("a", "b", "sibling"), log.mail("a")]
    unread.append(log.mail("a", "c", "child"))
    started, unstarted, *rest = log.run(rule, child, *arguments)
    assert (started.outcome, "may have had effects" in started.text) == ("cancelled", True)
    assert (unstarted.outcome, "not run" in unstarted.text) == ("cancelled", True)
    assert [event.sent for event in rest if event.type == "message_undeliverable"] == unread
    assert [line for line in told(rest) if "<undeliverable" in line] == ["b <undeliverable"]
    assert (len(sibling.inbox), below.status) == (1, "done")
