"""Mail between parents, children and siblings. Each message is delivered once or recorded as undeliverable."""

from rlmlog.core.errors import LimitReached, Undeliverable
from rlmlog.core.events import (
    Body,
    MailKind,
    MessageDelivered,
    MessageSent,
    MessageUndeliverable,
    Origin,
    Relation,
    Rule,
)
from rlmlog.core.rules import budgets, capabilities, lifecycle
from rlmlog.core.state import Agent, RuleState
from rlmlog.core.text import check_text

MAX_UNREAD = 10_000
ORIGINS: dict[Relation, Origin] = {
    "parent": "agent_message",
    "sibling": "sibling",
    "child": "child",
    "operator": "operator",
}


def relation(sender: Agent | None, receiver: Agent) -> Relation | None:
    """What the sender is to the receiver; None if it is out of reach."""
    if sender is None:
        return "operator"
    if sender.id == receiver.parent:
        return "parent"
    if sender.parent == receiver.id:
        return "child"
    return "sibling" if sender.parent == receiver.parent and sender is not receiver else None


def send(state: RuleState, sender: Agent | None, receiver: Agent, text: str, caused_by: int | None = None) -> Rule:
    """A message from an agent, or from the operator if `sender` is None."""
    check_text(text, "the message")
    related = relation(sender, receiver)
    if related is None:
        raise Undeliverable(f"{receiver.name} is out of reach: messages go to a parent, a child or a sibling")
    if not lifecycle.accepts_mail(receiver, related):
        status = "deleted" if receiver.gone else receiver.status
        raise Undeliverable(f"{receiver.name} will not read this: its status is {status}")
    if sender is not None:
        capabilities.require(state, sender, "message")
        if not receiver.working:
            budgets.require_free_place(state)
        if state.mode == "run" and len(receiver.inbox) >= MAX_UNREAD:
            raise LimitReached(f"{receiver.name} has {MAX_UNREAD:,} unread messages: wait until it has read them")
    yield mail(state, "message", sender, receiver, text=text)
    cause = (caused_by or sender.last_turn) if sender and related == "parent" else None
    yield from _wake(state, receiver, ORIGINS[related], cause)


def notify(
    state: RuleState,
    kind: MailKind,
    about: Agent,
    receiver: Agent,
    *,
    quotes: int | None = None,
    text: str = "",
    stopping: bool = False,
) -> Rule:
    """A notice from the host. It never restarts an agent that failed, was cancelled, or is `stopping`."""
    yield (notice := mail(state, kind, about, receiver, text=text, quotes=quotes))
    if stopping or not lifecycle.accepts_mail(receiver, "child"):
        yield MessageUndeliverable(agent=receiver.id, sent=notice.seq)
    else:
        yield from _wake(state, receiver, "notice", None)


def deliver(state: RuleState, agent: Agent) -> Rule:
    """Move the inbox into the context."""
    if agent.inbox:
        yield from lifecycle.take_turn(state, agent)
    for sent in list(agent.inbox):
        yield MessageDelivered(agent=agent.id, sent=sent)


def mail(
    state: RuleState, kind: MailKind, sender: Agent | None, receiver: Agent, *, text: str, quotes: int | None = None
) -> MessageSent:
    """Only the event, with no check. Other programs let any two agents talk: strangers are recorded as siblings."""
    return MessageSent(
        agent=receiver.id,
        id=f"mail:{state.seq + 1}",
        kind=kind,
        relation=relation(sender, receiver) or "sibling",
        sender=sender.id if sender else None,
        quotes=quotes,
        brief=state.mode == "run" and sender is not None,
        body=Body(text, sender.name if sender else ""),
    )


def _wake(state: RuleState, receiver: Agent, origin: Origin, caused_by: int | None) -> Rule:
    if receiver.passivated:
        yield from lifecycle.hydrate(state, receiver)
    if not receiver.working:
        yield lifecycle.start_run(receiver, "queued", origin, caused_by)
