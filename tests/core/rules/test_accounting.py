import pytest

from rlmlog.core import events as e
from rlmlog.core.rules.accounting import charge
from rlmlog.core.usage import Usage
from support.staging import Log, told


@pytest.mark.parametrize(
    ("agent", "usage", "expected"),
    [
        ("root", Usage(5), ["root message"]),
        ("a", None, ["a message"]),
        ("a", Usage(), ["a message", "root usage_attributed"]),
        ("a", Usage(complete=False), ["a message", "root usage_attributed"]),
        ("b", Usage(5), ["b message", "a usage_attributed"]),
    ],
)
def test_a_childs_call_is_followed_by_one_attribution_to_its_parent(agent, usage, expected):
    log = Log()
    log.child("a")
    log.child("b", parent="a")
    reply = e.Message(agent=agent, role="assistant", usage=usage)
    assert told(log.stage(charge(log.state.agents[agent], reply))) == expected


def test_the_attribution_names_the_message_that_caused_the_current_run():
    log = Log()
    first, second = log.say(), log.say()
    child = log.child("a", caused_by=first)
    for origin, target in [("spawn_task", first), ("agent_message", second)]:
        call, bill = log.stage(charge(child, e.CallEnded(agent="a", purpose="turn", outcome="failed", usage=Usage(7))))
        assert (bill.child, bill.of, bill.usage, bill.origin, bill.target) == ("a", call.seq, Usage(7), origin, target)
        log.move("a", "done")
        log.add(e.StatusChanged, "a", status="running", origin="agent_message", target=second)
