"""Rules for recording what a framework has already done. They refuse nothing, since it cannot be undone."""

from collections.abc import Generator, Sequence

from rlmlog.core.events import (
    ROOT,
    Body,
    CallEnded,
    Event,
    Message,
    Role,
    Rule,
    StatusChanged,
    ToolCall,
    ToolResult,
)
from rlmlog.core.rules import accounting, endings, lifecycle, messaging, recording
from rlmlog.core.state import Agent
from rlmlog.core.text import MAX_LABEL
from rlmlog.core.usage import Charge
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import meter
from rlmlog.runtime.session.arguments import exact


def as_label(value: object, limit: int = MAX_LABEL) -> str:
    text = str(exact(value))[:limit].strip()
    return (text if text.isprintable() else ascii(text)[1:-1][:limit]) or "unnamed"


def work(journal: Journal, agent: Agent) -> Rule:
    """The agent is at work, even if it had been stopped: a framework may retry what failed."""
    if not agent.gone:
        yield from lifecycle.put_to_work(journal.state, agent)


def say(
    journal: Journal,
    agent: Agent,
    role: Role,
    text: str,
    calls: Sequence[ToolCall] = (),
    charge: Charge | None = None,
    model: str | None = None,
    name: str = "",
    call: int | None = None,
    context_tokens: int = 0,
) -> Generator[Event, None, int]:
    """Returns the message's seq."""
    yield from work(journal, agent)
    unique = {call.id: call for call in calls}
    for reused in unique.keys() & agent.open_tools.keys():
        yield ToolResult(agent=agent.id, tool_call=reused, outcome="unknown")
    body = Body(text, name, tuple(unique.values()))
    message = Message(agent=agent.id, role=role, call=call, model=model, tool_calls=tuple(unique), body=body)
    message.context_tokens = context_tokens
    if charge is not None:
        meter(message, charge, journal.now, journal.state.settings)
        if model is not None and agent.id == ROOT and agent.model is None:
            yield from journal.begin("embedded", {"model": model})
    yield from accounting.charge(agent, message)
    return message.seq


def bill(journal: Journal, agent: Agent, charge: Charge, model: str | None) -> Rule:
    """A call that has no message."""
    ended = CallEnded(agent=agent.id, model=model, purpose=charge.purpose or "turn", outcome="ok")
    meter(ended, charge, journal.now, journal.state.settings)
    yield from accounting.charge(agent, ended)


def answer(agent: Agent, call: str, text: str, *, error: bool = False) -> ToolResult:
    return ToolResult(agent=agent.id, tool_call=call, outcome="error" if error else "ok", body=Body(text))


def spawn(
    journal: Journal,
    parent: Agent,
    name: str,
    *,
    task: str = "",
    quotes: int | None = None,
    model: str | None = None,
    tool_call: str | None = None,
) -> Generator[Event, None, Agent]:
    """Returns the child. Its task is `task`, or else the text of event `quotes`."""
    state = journal.state
    id = recording.new_id(state, parent, journal.clock.random_hex)
    cause = parent.open_tools[tool_call].turn if tool_call else None
    yield from work(journal, parent)
    yield recording.spawn(parent, id, recording.free_name(parent, as_label(name)), model, cause, tool_call)
    yield recording.task(parent, id, task, quotes)
    yield from messaging.deliver(state, state.agents[id])
    return state.agents[id]


def finish(journal: Journal, top: Agent) -> Rule:
    """End the run with its latest message as the answer, and those of the descendants that it leaves behind."""
    state = journal.state
    for agent in reversed(list(state.subtree(top))) if top.children_at_work else [top]:
        if agent.working and agent.parent is None:
            yield StatusChanged(agent=agent.id, status="done", answer=agent.last_turn)
        elif agent.working and agent.parent is not None:
            yield from endings.finish(state, agent, None)
            yield from messaging.deliver(state, state.agents[agent.parent])
