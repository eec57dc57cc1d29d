import pytest

from rlmlog.core import events as e
from rlmlog.projections.fold import BrokenRule
from support.staging import Log


@pytest.mark.parametrize("second", [e.MessageDelivered, e.MessageUndeliverable])
@pytest.mark.parametrize("first", [e.MessageDelivered, e.MessageUndeliverable])
def test_a_message_leaves_the_inbox_once(first, second):
    log = Log()
    older, newer = log.mail("root"), log.mail("root")
    log.add(first, sent=older)
    assert (list(log.root.inbox), log.root.context) == ([newer], [older] if first is e.MessageDelivered else [])
    with pytest.raises(BrokenRule):
        log.add(second, sent=older)


@pytest.mark.parametrize(
    ("receiver", "relation", "kind", "replied"),
    [("root", "child", "message", True), ("root", "child", "undeliverable", False), ("b", "sibling", "message", False)],
)
def test_only_a_message_to_the_parent_is_a_reply(receiver, relation, kind, replied):
    log = Log()
    child, _ = log.child("a"), log.child("b")
    log.mail(receiver, "a", relation, kind)
    assert child.replied is replied


def test_the_first_prompt_is_the_operators_first_message():
    log = Log()
    log.child("a")
    _, first, _ = log.mail("a", "root", "parent"), log.mail("root"), log.mail("root")
    assert log.state.first_prompt == first
