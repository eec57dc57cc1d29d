"""How a run ends. Each ends in exactly one notice to the parent, in the same commit."""

from rlmlog.core.errors import FailureCause, NotAllowed
from rlmlog.core.events import (
    Body,
    MailKind,
    MessageUndeliverable,
    Rule,
    Status,
    StatusChanged,
    Tombstone,
    ToolResult,
)
from rlmlog.core.rules import approvals, lifecycle, messaging
from rlmlog.core.state import Agent, Mail, RuleState
from rlmlog.core.text import check_text


def settle(state: RuleState, agent: Agent, answer: int) -> Rule:
    """The agent has stopped calling tools, in message `answer`."""
    if agent.inbox:
        return
    if agent.children_at_work:
        yield StatusChanged(agent=agent.id, status="waiting")
    else:
        yield from _end(state, agent, "done", answer=answer)


def answer_from_code(state: RuleState, agent: Agent, text: str, is_json: bool) -> Rule:
    """A cell has given the answer. The notices that came meanwhile are of results that it could fetch itself."""
    yield from messaging.deliver(state, agent)
    yield from _end(state, agent, "done", text=text, data="json" if is_json else None)


def finish(state: RuleState, agent: Agent, text: str | None) -> Rule:
    """The caller's own agent is done. Without `text`, its latest assistant message is the answer."""
    if text is not None:
        check_text(text, "the answer")
    _require_not_stopped(agent)
    if not agent.working:
        yield from lifecycle.take_turn(state, agent)
    yield from _end(state, agent, "done", text=text or "", answer=agent.last_turn if text is None else None)


def fail(state: RuleState, agent: Agent, error: str, cause: FailureCause | None = None) -> Rule:
    check_text(error, "the error")
    _require_not_stopped(agent)
    if not agent.working:
        yield from lifecycle.take_turn(state, agent)
    yield from _stop(state, agent, "failed", error, cause=cause)


def cancel(state: RuleState, agent: Agent, reason: str) -> Rule:
    """Stop whatever is at work in the agent's subtree."""
    check_text(reason, "the reason")
    yield from _stop(state, agent, "cancelled", reason)


def delete(state: RuleState, agent: Agent) -> Rule:
    if agent.parent is None:
        raise NotAllowed("the root cannot be deleted: remove the session instead")
    if agent.status != "deleted":
        yield from _stop(state, agent, "cancelled", "deleted", for_good=True)
        yield Tombstone(agent=agent.id)


def _require_not_stopped(agent: Agent) -> None:
    if agent.gone or agent.status in ("failed", "cancelled"):
        raise NotAllowed(f"the run of {agent.name} has already ended ({agent.status}): send it a message to restart it")


def _end(
    state: RuleState,
    agent: Agent,
    status: Status,
    *,
    text: str = "",
    answer: int | None = None,
    cause: FailureCause | None = None,
    stopping: bool = False,
    data: str | None = None,
) -> Rule:
    completed: MailKind = "completed" if agent.replied else "completed_without_reply"
    kind: MailKind = "failed" if status == "failed" else "cancelled" if status == "cancelled" else completed
    if state.approvals:
        yield from approvals.withdraw(state, (seq for seq, one in state.approvals.items() if one.agent == agent.id))
    yield StatusChanged(
        agent=agent.id, status=status, answer=answer or state.seq + 1, cause=cause, body=Body(text, data=data)
    )
    if agent.parent is not None:
        yield from messaging.notify(
            state, kind, agent, state.agents[agent.parent], quotes=agent.answer, stopping=stopping
        )


def _stop(
    state: RuleState,
    top: Agent,
    status: Status,
    reason: str,
    *,
    cause: FailureCause | None = None,
    for_good: bool = False,
) -> Rule:
    subtree = list(state.subtree(top))
    unread: list[tuple[Agent, int, Mail]] = []
    for agent in subtree:
        if not (agent.working or for_good):
            continue
        for tool_call, tool in list(agent.open_tools.items()):
            effects = "It may have had effects." if tool.started else "It was not run."
            text = f"Stopped before this call gave a result. {effects}"
            yield ToolResult(agent=agent.id, tool_call=tool_call, outcome="cancelled", body=Body(text))
        for sent, mail in list(agent.inbox.items()):
            yield MessageUndeliverable(agent=agent.id, sent=sent)
            unread.append((agent, sent, mail))
        if agent is top and agent.working:
            yield from _end(state, agent, status, text=reason, cause=cause)
        elif agent.working:
            yield from _end(state, agent, "cancelled", text=f"its ancestor {top.id} was stopped", stopping=True)
    stopped = {agent.id for agent in subtree}
    for receiver, sent, mail in unread:
        if mail.kind == "message" and mail.sender is not None and mail.sender not in stopped:
            text = f"It was stopped before it read your message mail:{sent}."
            yield from messaging.notify(state, "undeliverable", receiver, state.agents[mail.sender], text=text)
