import pytest

from rlmlog.core import events as e
from rlmlog.core.usage import Usage
from rlmlog.projections.fold import BrokenRule
from support.staging import Log


def chain():
    """The root, its child `a` and its grandchild `b` spend 1, 20 and 300, each caused by the message above it."""
    log = Log()
    turns = [log.say(usage=Usage(1))]
    for id, parent, usage in [("a", "root", Usage(20)), ("b", "a", Usage(300))]:
        log.child(id, parent=parent, caused_by=turns[-1])
        turns.append(log.say(id, usage=usage))
        log.add(e.UsageAttributed, parent, child=id, of=turns[-1], origin="spawn_task", target=turns[-2], usage=usage)
    return log, turns


def levels(log):
    root = log.state.tree
    return root, root.children[0], root.children[0].children[0]


def test_totals_and_bills_hold_all_descendants_once_and_contexts_none():
    log, turns = chain()
    log.add(e.CallEnded, purpose="compaction", outcome="failed", usage=Usage(4000))
    log.move("b", "deleted")
    assert [(node.own.input, node.total.input) for node in levels(log)] == [(4001, 4321), (20, 320), (300, 300)]
    bills = [log.state.message(turn) for turn in turns]
    assert [(bill.usage.input, bill.total_tokens) for bill in bills] == [(321, 1), (320, 20), (300, 300)]


@pytest.mark.parametrize("last", [Usage(500), Usage(500, complete=False)])
def test_the_last_correction_replaces_a_calls_usage_everywhere(last):
    log, turns = chain()
    for was, usage in [(Usage(300), Usage(complete=False)), (Usage(complete=False), last)]:
        log.add(e.UsageCorrected, "b", of=turns[2], day="2027-01-31", target=turns[1], was=was, usage=usage)
    expected = [(521, last.complete), (520, last.complete), (500, last.complete)]
    assert [(node.total.input, node.total.complete) for node in levels(log)] == expected
    assert [(bill.usage.input, bill.usage.complete) for bill in map(log.state.message, turns)] == expected
    assert log.state.spent.input == 521


def test_totals_above_a_gap_are_incomplete_until_each_gap_is_closed():
    log, _ = chain()
    for gap in [log.add(e.Gap, "a"), log.add(e.Gap, "a")]:
        found = [(node.own.complete, node.total.complete) for node in levels(log)]
        assert found == [(True, False), (False, False), (True, True)]
        log.add(e.Gap, "a", closes=gap)
    assert log.state.tree.total.complete


def test_spend_is_kept_apart_by_model_day_and_fork():
    log = Log()
    log.say(model="p/a", at="2027-01-01T00", usage=Usage(1))
    log.add(e.Forked, source="original")
    for model, at in [("a", "2027-01-01T00"), ("a", "2027-01-01T23"), ("a", "2027-01-02T00"), ("b", "2027-01-02T00")]:
        log.say(model=f"p/{model}", at=at, usage=Usage(10))
    assert sorted((row.model, row.day, row.inherited, row.input) for row in log.root.spend) == [
        ("p/a", "2027-01-01", False, 20),
        ("p/a", "2027-01-01", True, 1),
        ("p/a", "2027-01-02", False, 10),
        ("p/b", "2027-01-02", False, 10),
    ]


def test_only_an_assistant_message_can_be_billed():
    log, turns = chain()
    asked = log.add(e.Message, role="user")
    with pytest.raises(BrokenRule, match="not an assistant message"):
        log.add(e.UsageAttributed, child="a", of=turns[1], origin="spawn_task", target=asked, usage=Usage(1))
