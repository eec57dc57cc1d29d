"""Each agent's context, as the seqs of its entries, and the turn that each entry reads as."""

from rlmlog.core.events import (
    CellStarted,
    Compacted,
    Event,
    LateToolResult,
    Message,
    MessageDelivered,
    MessageSent,
    PromptSet,
    Spawned,
    ToolCall,
    ToolResult,
)
from rlmlog.core.ports.provider import Turn
from rlmlog.core.state import OpenTool
from rlmlog.projections.state import State

REDACTED = "[redacted]"
_LONG_MAIL, _BEGINNING = 10_000, 4000
_WHOLE_ANSWER = "`await rlm.results()` has all of it, and so has the row of `await history()` with seq {seq}"
_WHOLE_TEXT = {
    "task": "Your variable `context` has all of it, and there may be instructions at its end",
    "message": "The row of `await history()` with seq {seq} has all of it",
}


def message(state: State, event: Message) -> None:
    agent, seq = state.agents[event.agent], event.seq
    agent.context.append(seq)
    if event.role == "assistant":
        agent.last_turn = seq
        if agent.unknown_results:
            agent.unknown_results = {}
        for tool_call in event.tool_calls:
            agent.open_tools[tool_call] = OpenTool(seq)
        if tokens := event.context_tokens if event.usage is None else event.usage.total_tokens:
            agent.context_tokens, agent.measured = tokens, seq
    elif state.first_prompt is None and event.role == "user":
        state.first_prompt = seq


def delivered(state: State, event: MessageDelivered) -> None:
    state.agents[event.agent].context.append(event.sent)


def cell_started(state: State, event: CellStarted) -> None:
    tool = state.agents[event.agent].open_tools[event.tool_call]
    if tool.started:
        raise ValueError("a cell is started twice")
    tool.started = True


def spawned(state: State, event: Spawned) -> None:
    if tool := state.agents[event.parent].open_tools.get(event.tool_call or ""):
        tool.spawned.append(event.agent)


def sent(state: State, event: MessageSent) -> None:
    if event.kind == "message" and event.sender is not None:
        for tool in state.agents[event.sender].open_tools.values():
            if tool.started:
                tool.messaged.append(event.agent)


def tool_result(state: State, event: ToolResult) -> None:
    agent = state.agents[event.agent]
    del agent.open_tools[event.tool_call]
    agent.context.append(event.seq)
    if event.outcome == "unknown":
        agent.unknown_results[event.tool_call] = event.seq


def late_tool_result(state: State, event: LateToolResult) -> None:
    if state.mode == "imported" and event.tool_call not in state.agents[event.agent].unknown_results:
        return
    agent = state.agents[event.agent]
    agent.context.remove(agent.unknown_results.pop(event.tool_call))
    agent.context.append(event.seq)


def compacted(state: State, event: Compacted) -> None:
    agent = state.agents[event.agent]
    if not 0 <= event.replaces <= len(agent.context):
        raise ValueError("it replaces more than the context holds")
    agent.context[: event.replaces], agent.unknown_results = [event.seq], {}
    agent.context_tokens, agent.measured = event.context_tokens, agent.context[-1]


def prompt_set(state: State, event: PromptSet) -> None:
    state.agents[event.agent].prompt = event.seq


FOLDS = {
    Message: message,
    MessageDelivered: delivered,
    CellStarted: cell_started,
    Spawned: spawned,
    MessageSent: sent,
    ToolResult: tool_result,
    LateToolResult: late_tool_result,
    Compacted: compacted,
    PromptSet: prompt_set,
}


def text_of(event: Event) -> str:
    return event.text or (REDACTED if event.erased else "")


def as_turn(event: Event, quoted: Event | None = None, *, whole: bool = False) -> Turn:
    """The wording here is part of the format: recorded requests are rebuilt with it. `whole` never shortens mail."""
    text = text_of(quoted or event)
    if isinstance(event, Message):
        calls = event.body.tool_calls or tuple(ToolCall(id, "redacted") for id in event.tool_calls)
        if event.erased:
            # A provider refuses signed blocks that were changed, and an erased call must keep its result's id.
            calls = tuple(
                ToolCall(id, call.name, call.arguments) for id, call in zip(event.tool_calls, calls, strict=False)
            )
        data = None if event.erased else event.body.data
        return Turn(event.role, text, calls, data=data, model=event.model, seq=event.seq)
    if isinstance(event, ToolResult):
        return Turn("tool", text, (), event.tool_call, event.outcome != "ok", event.body.data, seq=event.seq)
    if isinstance(event, MessageSent):
        if event.brief and not whole and len(text) > _LONG_MAIL:
            rest = _WHOLE_TEXT.get(event.kind, _WHOLE_ANSWER).format(seq=event.seq)
            text = f"{text[:_BEGINNING]}\n[These are the first {_BEGINNING:,} of {len(text):,} characters. {rest}.]"
        return Turn("user", _heading(event) + text, seq=event.seq)
    children = f"\n\n{event.body.data}" if event.body.data else ""
    return Turn("user", f"[summary of the conversation so far]\n\n{text}{children}", seq=event.seq)


def _heading(mail: MessageSent) -> str:
    if mail.kind == "task":
        return "[task from parent]\n\n"
    if mail.sender is None:
        return ""
    sender = f"{mail.relation} {mail.body.name or mail.sender} ({mail.sender})"
    # An answer is a reply, as far as the parent is concerned.
    kind = "completed" if mail.brief and mail.kind == "completed_without_reply" else mail.kind
    return f"[message from {sender}]\n\n" if kind == "message" else f"[notice: {kind}, {sender}]\n\n"
