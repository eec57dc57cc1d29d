import pytest

from rlmlog.core import events as e
from rlmlog.core.errors import InvalidInput, LimitReached, NotAllowed, Undeliverable
from rlmlog.core.rules.messaging import deliver, notify, send
from support.staging import STATUSES, WORKING, Log, told

ORIGINS = {"operator": "operator", "parent": "agent_message", "sibling": "sibling", "child": "child"}
HEARS = {
    **dict.fromkeys(["queued", "running", "waiting", "done", "unknown"], ("operator", "parent", "sibling", "child")),
    "failed": ("operator", "parent"),
    "cancelled": ("operator",),
    "deleted": (),
}


def family(status="running", mode="embedded", **settings):
    """Each agent's id says what it is to `me`."""
    log = Log(mode, **settings)
    log.child("parent")
    log.child("me", status, parent="parent", caused_by=log.say("parent"))
    for id, parent in [("sibling", "parent"), ("child", "me"), ("grandchild", "child"), ("aunt", "root")]:
        log.child(id, parent=parent)
    log.child("cousin", parent="aunt")
    log.child("nephew", parent="sibling")
    return log, log.state.agents


@pytest.mark.parametrize("status", STATUSES)
@pytest.mark.parametrize("sender", [*ORIGINS, "root", "grandchild", "aunt", "cousin", "nephew", "me"])
def test_who_reaches_an_agent_in_each_status(status, sender):
    log, agents = family(status)
    if sender not in HEARS[status]:
        log.refuses(Undeliverable, send, agents.get(sender), agents["me"], "Hi")
        return
    mail, *rest = log.run(send, agents.get(sender), agents["me"], "Hi")
    assert (mail.agent, mail.kind, mail.relation, mail.text) == ("me", "message", sender, "Hi")
    assert mail.id == f"mail:{mail.seq}"
    assert (mail.sender, mail.body.name) == ((None, "") if sender == "operator" else (sender, sender.upper()))
    assert [(run.status, run.origin) for run in rest] == ([] if status in WORKING else [("queued", ORIGINS[sender])])


@pytest.mark.parametrize(
    ("sender", "given", "billed"),
    [("parent", None, "latest"), ("parent", "older", "older"), ("sibling", None, "spawn"), ("operator", None, "spawn")],
)
def test_a_new_run_is_billed_to_a_message_of_the_parent(sender, given, billed):
    log, agents = family("done")
    turns = {"spawn": agents["parent"].context[0], "older": log.say("parent"), "latest": log.say("parent")}
    log.say("sibling")
    assert log.run(send, agents.get(sender), agents["me"], "Hi", turns.get(given))[1].target == turns[billed]


@pytest.mark.parametrize(
    ("settings", "text", "error"),
    [
        ({}, b"Hi", InvalidInput),
        ({"child_capabilities": []}, "Hi", NotAllowed),
        ({"max_agents": 8}, "Hi", LimitReached),
    ],
)
def test_a_refused_message_leaves_nothing(settings, text, error):
    log, agents = family("done", **settings)
    log.refuses(error, send, agents["parent"], agents["me"], text)


def test_an_inbox_holds_ten_thousand_and_a_working_receiver_needs_no_room_under_max_agents():
    log, agents = family(mode="run", max_agents=9)
    for _ in range(9_999):
        log.mail("me")
    assert told(log.run(send, agents["parent"], agents["me"], "Hi")) == ["me <message"]
    log.refuses(LimitReached, send, agents["parent"], agents["me"], "Hi", match="10,000")


def test_mail_hydrates_its_receiver_before_the_run_starts():
    log, agents = family("done")
    log.add(e.Passivated, "me", reason="idle")
    assert told(log.run(send, None, agents["me"], "Hi")) == ["me <message", "me hydrated", "me queued"]


@pytest.mark.parametrize("status", STATUSES)
def test_a_notice_restarts_no_agent_that_was_stopped(status):
    log, agents = family(status)
    then = [] if status in WORKING else ["me queued" if status in ("done", "unknown") else "me message_undeliverable"]
    assert told(log.run(notify, "failed", agents["child"], agents["me"])) == ["me <failed", *then]
    assert agents["me"].origin == ("notice" if then == ["me queued"] else "spawn_task")


def test_mail_is_delivered_once_and_in_order():
    log, agents = family("queued")
    assert log.run(deliver, agents["me"]) == []
    sent = [log.mail("me"), log.mail("me", "child", "child")]
    assert told(log.run(deliver, agents["me"])) == ["me running", "me message_delivered", "me message_delivered"]
    assert (agents["me"].context, log.run(deliver, agents["me"])) == (sent, [])
