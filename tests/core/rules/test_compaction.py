import pytest

from rlmlog.core import events as e
from rlmlog.core.ports.provider import Turn
from rlmlog.core.rules.compaction import compact, cut_keeping, estimate_tokens, roster, safe_cut
from support.staging import Log

TEXT = "x" * 4000  # About 1,000 tokens.
TURNS = [
    Turn("user", TEXT),
    Turn("assistant", TEXT, (e.ToolCall("c1", "t"), e.ToolCall("c2", "t"))),
    Turn("tool", TEXT, tool_call="c1"),
    Turn("tool", TEXT, tool_call="c2"),
    Turn("assistant", TEXT),
]


@pytest.mark.parametrize(("wanted", "cut"), [(-1, 0), (0, 0), (1, 1), (2, 1), (3, 1), (4, 4), (5, 5), (6, 5)])
def test_a_cut_moves_back_rather_than_part_a_call_from_its_result(wanted, cut):
    assert safe_cut(TURNS, wanted) == cut


@pytest.mark.parametrize(("tokens", "cut"), [(0, 5), (900, 5), (1100, 4), (2100, 4), (3100, 4), (4100, 1), (5100, 0)])
def test_what_is_kept_fits_the_allowance_and_never_starts_with_a_result(tokens, cut):
    assert cut_keeping(TURNS, tokens) == cut


@pytest.mark.parametrize("turn", [Turn("user", "語" * 1333), Turn("assistant", "", (e.ToolCall("c", "t", TEXT),))])
def test_the_estimate_counts_bytes_and_tool_arguments(turn):
    assert 1000 <= estimate_tokens([turn]) <= 1010


@pytest.mark.parametrize(("replaces", "first", "last"), [(0, None, None), (1, 2, 2), (2, 2, 3), (3, 2, 4)])
def test_the_event_says_what_it_replaces_and_how_large_the_context_now_is(replaces, first, last):
    log = Log()
    assert [log.say() for _ in range(3)] == [2, 3, 4]
    log.child("a")
    (event,) = log.run(compact, log.root, TEXT, replaces, [Turn("user", TEXT)], overhead=500)
    assert (event.replaces, event.first, event.last, event.text) == (replaces, first, last, TEXT)
    assert event.context_tokens == pytest.approx(2500, abs=30)
    assert "A (a): running" in event.body.data


@pytest.mark.parametrize(("others", "first_listed"), [(99, 0), (100, 0), (101, 1)])
def test_the_roster_has_all_who_work_or_are_unread_and_the_last_hundred_others(others, first_listed):
    log = Log()
    log.child("working")
    log.mail("root", log.child("unread", "done").id, "child", "completed")
    ids = [log.child(f"n{n}", "done").id for n in range(others)]
    log.child("deleted", "deleted")
    text = roster(log.state, log.root)
    assert [id for id in log.state.agents if f"({id})" in text] == ["working", "unread", *ids[first_listed:]]
    assert ("and 1 earlier" in text) == (others > 100)


@pytest.mark.parametrize("mode", ["run", "embedded"])
def test_a_result_is_unread_until_a_request_has_held_it(mode):
    log = Log(mode)
    log.child("a")
    log.add(e.StatusChanged, "a", status="done", answer=log.say("a"))
    notice = log.mail("root", "a", "child", "completed")
    log.say()  # The reply to a request that was sent before the notice came.
    log.add(e.MessageDelivered, sent=notice)
    text = roster(log.state, log.root)
    assert ("unread" in text, "history()" in text) == (True, mode == "run")
    log.say()
    assert "unread" not in roster(log.state, log.root)
    log.add(e.Compacted, replaces=3)
    assert "unread" not in roster(log.state, log.root)
