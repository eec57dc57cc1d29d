"""Each event in words."""

import json
from collections.abc import Iterator
from typing import Any

from rlmlog.adapters.presentation.amounts import counted, dollars, tokens
from rlmlog.core import events as kinds
from rlmlog.core.events import Event, Metered, ToolCall
from rlmlog.core.format.lines import NOT_COVERED
from rlmlog.core.state import RuleState
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.usage import Usage
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.agents.slices import Slice, restored


def name_of(agent: str | None, state: RuleState) -> str:
    return "operator" if agent is None else state.agents[agent].name if agent in state.agents else agent


def source_of(call: ToolCall) -> str:
    """A cell's code, or else the arguments as they were written."""
    arguments = parse_arguments(call.arguments) or {}
    return code if len(arguments) == 1 and isinstance(code := arguments.get("code"), str) else call.arguments


def thinking_of(event: Event) -> str:
    """The readable reasoning that an importer or a provider kept with a message."""

    def texts(data: Any, readable: bool) -> Iterator[str]:
        if isinstance(data, str) and readable:
            yield data
        elif isinstance(data, list):
            for item in data:
                yield from texts(item, False)
        elif isinstance(data, dict):
            detail = (
                ("text", "summary")
                if str(data.get("type")).startswith(("reasoning.", "reasoning_", "summary_"))
                else ()
            )
            for key, value in data.items():
                yield from texts(value, key in ("thinking", "reasoning", "reasoning_content", *detail))

    return "\n".join(texts(event.body.data, False)) if isinstance(event, kinds.Message) else ""


def content(event: Event) -> str:
    """The event's own text, with its tool calls, or its data where that is all that it has."""
    own = event.text if isinstance(event, kinds.ModelCalled) else text_of(event)
    parts = [own, *(f"{call.name}> {source_of(call)}" for call in event.body.tool_calls)]
    if event.traits.data_is_content:
        parts.append("" if event.body.data is None else json.dumps(event.body.data, ensure_ascii=False, default=repr))
    elif isinstance(event, kinds.ModelCalled) and isinstance(event.body.data, dict):
        slices = [Slice(*one) for one in event.body.data.get("slices", ())]
        for turn, (_, text) in enumerate(event.body.data.get("turns", ())):
            parts.append(
                restored(
                    str(text), turn, slices, lambda one: f"[characters {one.start}:{one.end} of event {one.source}]"
                )
            )
    return "\n".join(filter(None, parts))


def describe(event: Event, state: RuleState) -> str:
    """One line without the event's text. `state` names the agents, so it is folded at least up to the event."""
    spend = f" [{tokens(event.usage)}]" if isinstance(event, Metered) and event.usage else ""
    return happening(event, state) + spend + erasure_mark(event)


def describe_with_cost(event: Event, state: RuleState, corrected: Usage | None) -> str:
    """As `describe`, with what a call cost. `corrected` is the usage that has since replaced the call's own."""
    if isinstance(event, kinds.UsageCorrected):
        return f"{describe(event, state)} {dollars(event.usage)}, from {dollars(event.was)}"
    if not isinstance(event, Metered) or (usage := corrected or event.usage) is None:
        return describe(event, state)
    spend = f" [{tokens(usage)}] {'cost unknown' if usage.cost_usd is None else dollars(usage)}"
    return happening(event, state) + spend + " (corrected)" * (corrected is not None) + erasure_mark(event)


def erasure_mark(event: Event) -> str:
    """Whoever can erase text can also replace it, so what is left is never shown as if the chain vouched for it."""
    if not event.erased:
        return ""
    return " (redacted)" if event.body == kinds.NO_BODY else f" (redacted: {NOT_COVERED})"


def happening(event: Event, state: RuleState) -> str:
    match event:
        case kinds.SessionStarted():
            return f"session started ({event.mode}, format {event.format})"
        case kinds.MaxDepthSet():
            return f"max depth set to {event.max_depth}"
        case kinds.Spawned():
            return f"spawned by {name_of(event.parent, state)}" + (f" on {event.model}" if event.model else "")
        case kinds.StatusChanged():
            return event.status
        case kinds.MessageSent():
            what = event.kind if event.kind in ("task", "message") else f"notice {event.kind}"
            return f"{what} from {name_of(event.sender, state)}"
        case kinds.MessageDelivered():
            return f"read message {event.sent}"
        case kinds.MessageUndeliverable():
            return f"will never read message {event.sent}"
        case kinds.ModelCalled():
            return f"calls {event.model} ({event.purpose})"
        case kinds.Message():
            return event.role
        case kinds.CallEnded():
            return f"{event.purpose} call {event.outcome}"
        case kinds.ReplyReused():
            return f"reuses the reply of event {event.of}, at no cost"
        case kinds.LateToolResult():
            return f"late result {event.outcome}, in place of the unknown one"
        case kinds.ToolResult():
            return f"result {event.outcome}" + (f", stopped by the sandbox ({event.denied})" if event.denied else "")
        case kinds.CellStarted() if event.sandbox:
            return f"cell started (sandbox: {event.sandbox})"
        case kinds.StepStarted():
            return f"step {event.step} started"
        case kinds.StepEnded():
            return f"step {event.step} {event.outcome}"
        case kinds.HttpRequested():
            return f"HTTP request to {event.body.name}"
        case kinds.HttpReplied():
            return f"HTTP {event.status} in reply to event {event.request}"
        case kinds.McpCalled():
            return f"calls {'MCP tool' if '.' in event.body.name else 'tool'} {event.body.name}"
        case kinds.McpReturned():
            return f"tool result {event.outcome}"
        case kinds.ApprovalRequested():
            return "waits for approval to " + ("run a cell" if event.tool_call else f"call {event.body.name}")
        case kinds.ApprovalDecided():
            return f"request {event.request} {event.outcome}" + (f" by {event.body.name}" if event.body.name else "")
        case kinds.UsageAttributed():
            target = f" on message {event.target}" if event.target else ""
            return f"billed for {name_of(event.child, state)}{target} ({event.origin}) [{tokens(event.usage)}]"
        case kinds.UsageCorrected():
            return f"usage of event {event.of} corrected to [{tokens(event.usage)}]"
        case kinds.Compacted():
            return f"compacted {event.replaces:,} context entries"
        case kinds.Passivated():
            return f"passivated ({event.reason})"
        case kinds.Tombstone():
            return "deleted"
        case kinds.Paused():
            return f"session paused ({event.cause})"
        case kinds.Recovered():
            return "recovered" + (
                f": {event.torn_bytes:,} torn bytes moved to {event.moved_to}" if event.moved_to else ""
            )
        case kinds.Redacted():
            return f"text erased in {counted(len(event.remains), 'event')}"
        case kinds.Forked():
            return f"forked from {event.source}"
        case kinds.Imported():
            return f"imported from {event.source_format}"
        case kinds.Titled() if event.quotes:
            return f"titled by event {event.quotes}"
        case kinds.Gap():
            kind = f" ({event.reason})" if event.reason else ""
            return f"gap in the record{kind}" if event.closes is None else f"gap {event.closes} filled"
        case kinds.Custom():
            return f"custom {event.kind}"
        case kinds.Unknown():
            return f"{event.type} (unknown type)"
    return event.type.replace("_", " ")
