"""Events as ACP session updates. A live session and a loaded one are told by the same code, with the same ids."""

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

from acp import schema

from rlmlog.adapters.operations.approving import ApprovalRequest
from rlmlog.adapters.presentation.event_words import describe, erasure_mark, name_of, source_of
from rlmlog.adapters.presentation.plain_text import one_line
from rlmlog.core import events
from rlmlog.core.events import ROOT, Event
from rlmlog.core.state import WORKING, RuleState
from rlmlog.core.text import map_strings, valid_unicode
from rlmlog.projections.transcript import as_turn, text_of
from rlmlog.runtime.pricing.table import context_window

Update: TypeAlias = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.UsageUpdate
)

BROKEN_OFF = "\n\n[This reply broke off and is discarded.]\n\n"
_TITLE_LENGTH = 80
_SHOWN_LENGTH = 20_000


class UpdateStream:
    """The root's text is the agent's message. Its cells and MCP calls, and each run of a child, are tool calls."""

    def __init__(self, state: RuleState) -> None:
        self._state = state
        self._call = 0
        self._streamed = False
        self._cells: dict[str, str] = {}
        self._requests: dict[int, str] = {}
        """The root's cell that each waiting request is about. Any other request is a tool call of its own."""
        self._runs: dict[str, str] = {}
        self._said: dict[str, str] = {}

    def piece(self, text: str) -> Iterator[Update]:
        """Text of the root's call in flight."""
        self._streamed = True
        yield _reply(self._call, text)

    def tell(self, event: Event) -> Iterator[Update]:
        if isinstance(event, events.ApprovalRequested | events.ApprovalDecided):
            return self._of_approval(event)
        return self._of_root(event) if event.agent == ROOT else self._of_child(event)

    def asked_about(self, request: ApprovalRequest) -> schema.ToolCallUpdate:
        """With all of the code or the arguments, as that is what the user allows."""
        if request.code is None:
            given, what = request.arguments, request.tool or ""
            shown = _fenced(json.dumps(given, ensure_ascii=False), "json", whole=True)
        else:
            given, what = {"code": request.code}, one_line(request.code, _TITLE_LENGTH)
            shown = _fenced(request.code, "python", whole=True)
        return schema.ToolCallUpdate(
            tool_call_id=self._requests.get(request.seq, f"approval-{request.seq}"),
            title=valid_unicode(what if request.agent == ROOT else f"{request.agent_name}: {what}"),
            raw_input=map_strings(given, valid_unicode),
            content=[_content(shown)],
        )

    def _of_approval(self, event: events.ApprovalRequested | events.ApprovalDecided) -> Iterator[Update]:
        if isinstance(event, events.ApprovalDecided):
            if self._requests.pop(event.request, None) is None:
                yield _end(f"approval-{event.request}", event.outcome == "allowed", event.outcome)
        elif event.agent == ROOT and event.tool_call:
            self._requests[event.seq] = self._cells[event.tool_call]
        else:
            title = f"{name_of(event.agent, self._state)} {describe(event, self._state)}"
            kind: schema.ToolKind = "execute" if event.tool_call else "other"
            yield _start(f"approval-{event.seq}", title, kind, "pending", event.body.data)

    def _of_root(self, event: Event) -> Iterator[Update]:
        match event:
            case events.MessageSent(relation="operator"):
                yield schema.UserMessageChunk(content=_block(_text(event)), message_id=f"prompt-{event.seq}")
            case events.ModelCalled(purpose="turn"):
                self._call, self._streamed = event.seq, False
            case events.CallEnded(outcome="failed" | "interrupted") if event.call == self._call and self._streamed:
                # Text cannot be taken back. The next attempt is a message of its own.
                yield _reply(self._call, BROKEN_OFF)
            case events.Message(role="assistant"):
                turn = as_turn(event)
                if turn.text and not (self._streamed and event.call == self._call):
                    yield _reply(event.call or event.seq, turn.text)
                for place, call in enumerate(turn.tool_calls):
                    id = self._cells[call.id] = f"cell-{event.seq}-{place}"
                    code = source_of(call)
                    yield _start(id, one_line(code, _TITLE_LENGTH) or call.name, "execute", "pending", {"code": code})
            case events.StatusChanged(status="done") if event.text:
                yield _reply(event.seq, event.text)
            case events.CellStarted():
                yield schema.ToolCallProgress(tool_call_id=self._cells[event.tool_call], status="in_progress")
            case events.ToolResult():
                yield _end(self._cells.pop(event.tool_call), event.outcome == "ok", _text(event))
            case events.McpCalled():
                yield _start(f"mcp-{event.seq}", event.body.name or "MCP", "other", "in_progress", event.body.data)
            case events.McpReturned():
                data = event.body.data
                text = data if isinstance(data, str) else "" if data is None else json.dumps(data, ensure_ascii=False)
                yield _end(f"mcp-{event.call}", event.outcome == "ok", text or _text(event) or event.outcome)

    def _of_child(self, event: Event) -> Iterator[Update]:
        child, run = event.agent, self._runs.get(event.agent)
        match event:
            case events.MessageSent(kind="task"):
                yield self._start_run(event, _text(event))
            case events.MessageSent() if run is None:
                self._said[child] = _text(event)
            case events.StatusChanged() if run is None:
                if event.status in WORKING:
                    yield self._start_run(event, self._said.pop(child, ""))
            case events.StatusChanged(status="running") if run:
                yield schema.ToolCallProgress(tool_call_id=run, status="in_progress")
            case events.StatusChanged() if run and event.status not in WORKING:
                del self._runs[child]
                said = self._said.pop(child, "")
                done = event.status == "done"
                yield _end(run, done, said if done else f"{event.status}: {_text(event)}")
            case events.Message(role="assistant") if run:
                self._said[child] = _text(event)
                if doing := "\n\n".join(_fenced(source_of(call), "python") for call in event.body.tool_calls):
                    yield schema.ToolCallProgress(tool_call_id=run, content=[_content(doing)])

    def _start_run(self, event: Event, task: str) -> Update:
        id = self._runs[event.agent] = f"{event.agent}-{event.seq}"
        path = "/".join(agent.name for agent in self._state.lineage(self._state.agents[event.agent])[1:])
        title = f"{path}: {one_line(task, _TITLE_LENGTH)}" if task.strip() else path
        return _start(id, title, "think", "pending", {"agent": event.agent, "task": _cut(task)})


def usage_update(state: RuleState) -> schema.UsageUpdate | None:
    """The root's context and the whole tree's spend. The protocol has no way to say that the window is unknown."""
    window = context_window(state.root.model or "", state.settings)
    if window is None:
        return None
    spent = state.spent.usage()
    known = spent.complete and spent.cost_usd is not None
    return schema.UsageUpdate(
        used=state.root.context_tokens,
        size=window,
        cost=schema.Cost(amount=float(spent.cost_usd or 0), currency="USD") if known else None,
        cumulative_usage=schema.CumulativeUsage(
            total_tokens=spent.total_tokens,
            input_tokens=spent.total_tokens - spent.output,
            output_tokens=spent.output,
            cached_read_tokens=spent.cache_read,
            cached_write_tokens=spent.cache_write,
        ),
    )


def stopped(seq: int, failure: BaseException) -> Update:
    """For work that no prompt began, and whose failure therefore has no response to go in."""
    return schema.AgentMessageChunk(content=_block(f"[The work has stopped: {failure}]"), message_id=f"stopped-{seq}")


def _reply(call: int, text: str) -> Update:
    return schema.AgentMessageChunk(content=_block(text), message_id=f"reply-{call}")


def _start(id: str, title: str, kind: schema.ToolKind, status: schema.ToolCallStatus, given: Any) -> Update:
    given = map_strings(given, valid_unicode)
    return schema.ToolCallStart(tool_call_id=id, title=valid_unicode(title), kind=kind, status=status, raw_input=given)


def _end(id: str, ok: bool, text: str) -> Update:
    status: schema.ToolCallStatus = "completed" if ok else "failed"
    return schema.ToolCallProgress(
        tool_call_id=id, status=status, content=[_content(_fenced(text))], raw_output=valid_unicode(_cut(text))
    )


def _block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=valid_unicode(text))


def _content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=_block(text))


def _fenced(text: str, language: str = "", *, whole: bool = False) -> str:
    """Clients render Markdown, and output must stay text."""
    text, fence = (text if whole else _cut(text)).rstrip("\n"), "```"
    while fence in text:
        fence *= 2
    return f"{fence}{language}\n{text}\n{fence}"


def _cut(text: str) -> str:
    more = len(text) - _SHOWN_LENGTH
    return text if more <= _SHOWN_LENGTH // 10 else f"{text[:_SHOWN_LENGTH]}\n[{more:,} more characters are in the log]"


def _text(event: Event) -> str:
    return text_of(event) + (erasure_mark(event) if event.text else "")
