"""Each event as an entry of a transcript, worded for the page. The page only lays these entries out."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from rlmlog.adapters.exporters.viewer.parts import Link, Part, arguments_of, data_parts, text_parts
from rlmlog.adapters.frameworks.data_shapes import is_bookkeeping
from rlmlog.adapters.presentation.amounts import dollars, tokens
from rlmlog.adapters.presentation.event_words import content, happening
from rlmlog.adapters.presentation.findings import call_in_short
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core import events
from rlmlog.core.events import Event
from rlmlog.core.tool_use import tool_use
from rlmlog.core.usage import Usage
from rlmlog.projections.links import ToolRun
from rlmlog.projections.outline import Outline
from rlmlog.projections.state import State
from rlmlog.projections.transcript import as_turn, text_of
from rlmlog.projections.tree_history import TreeHistory

_MAIL_TITLES = {
    "task": "Task",
    "message": "Message",
    "completed": "Result",
    "completed_without_reply": "Result",
    "failed": "Failure notice",
    "cancelled": "Cancellation notice",
    "undeliverable": "Undeliverable notice",
}
_OUTCOMES = {"ok": "returned", "error": "failed", "timeout": "timed out", "unknown": "outcome unknown"}
_MOST_LINKS = 50


class Entry(Struct, omit_defaults=True):
    seq: int
    at: str
    kind: str
    title: str
    parts: list[Part] = []
    note: str = ""
    links: list[Link] = []
    other: str | None = None
    """An agent that the title goes on to name."""
    name: str = ""
    """A name that this event records, as it stands in the title. Search finds it."""
    failed: bool = False
    compacted: int = 0
    """The event that took it out of the context."""
    erased: bool = False
    minor: bool = False
    repeats: bool = False
    """Other entries say what its parts do, so search and the exported file leave those out."""
    request: int = 0
    """The `model_called` whose request can be rebuilt."""

    def searched(self) -> Iterator[str]:
        yield self.name
        for part in () if self.repeats else self.parts:
            yield from () if part.style == "image" else (part.tool, part.text)


def needs(outline: Outline, event: Event) -> list[int]:
    """The other events whose text goes into this one's entry."""
    if isinstance(event, events.ToolResult | events.ApprovalRequested):
        return [tool.turn] if (tool := outline.tool_of(event.seq)) else []
    if isinstance(event, events.MessageDelivered):
        return [event.sent]
    if isinstance(event, events.Metered | events.McpReturned):
        return [event.call] if event.call else []
    if isinstance(event, events.ModelCalled):
        return [event.seq + 1] * (event.more and event.body.data is None)
    return [event.quotes] if isinstance(event, events.MessageSent) and event.quotes else []


class Wording:
    """`events` has those that are asked for, and all that they `need`."""

    def __init__(self, state: State, outline: Outline, history: TreeHistory, events: Mapping[int, Event]) -> None:
        self._state, self._outline, self._history, self._events = state, outline, history, events

    def entry(self, agent: str, seq: int) -> Entry:
        event = self._events[seq]
        if agent == event.agent:
            entry = self._own(event)
            entry.minor = self._outline.is_minor(event)
            entry.repeats |= is_bookkeeping(event) or isinstance(event, events.HttpRequested | events.HttpReplied)
            entry.compacted = self._history.compacted_by(
                event.sent if isinstance(event, events.MessageDelivered) else seq
            )
        elif isinstance(event, events.Spawned):
            entry = Entry(seq, event.at, "note", "Spawned", other=event.agent, name=safe(event.body.name))
            entry.links = self._to_call(seq)
        else:
            entry = Entry(seq, event.at, "note", "Sent a message to", text_parts("prose", text_of(event)))
            entry.other = event.agent
        entry.erased |= event.erased
        if crash := self._outline.crash_of.get(seq):
            entry.links.append(Link(f"cut off by the crash at #{crash}", crash, bad=True))
        return entry

    def _own(self, event: Event) -> Entry:
        seq, text, end = event.seq, text_of(event), self._outline.end_of(event.seq)
        entry = Entry(seq, event.at, "note", self._title(event), text_parts("prose", text) + data_parts(event))
        match event:
            case events.Message():
                entry.kind, entry.title = event.role, event.role.capitalize()
                entry.note, entry.request = self._bill(event), self._request(event.call)
                entry.parts = [*text_parts("prose", text), *self._calls(event), *data_parts(event)]
            case events.ToolResult():
                self._result(entry, event)
            case events.MessageDelivered():
                self._mail(entry, self._events[event.sent])
                entry.links = [Link(f"sent at #{event.sent}", event.sent)]
            case events.MessageSent():
                self._mail(entry, event)
                entry.note, entry.repeats = "" if end else "not read", bool(end)
                entry.links = [Link(f"read at #{end}", end)] if end else []
            case events.CallEnded():
                entry.kind, entry.title, entry.name = "call", f"Model call: {safe(event.purpose)}", safe(event.purpose)
                entry.failed, entry.request = event.outcome != "ok", self._request(event.call)
                entry.note = _joined(event.outcome * entry.failed, self._bill(event))
                if event.call:
                    entry.parts[:0] = text_parts("code", content(self._events[event.call]), "Prompt")
            case events.ModelCalled():
                entry.parts, entry.request = text_parts("code", content(event), "Prompt"), self._request(seq)
                entry.note, entry.repeats = "" if end else "has not ended", bool(end)
                entry.links = [Link(f"ended at #{end}", end)] if end else []
            case events.Compacted():
                entry.kind, entry.title = "compaction", "Compaction"
                entry.note = f"replaces {event.replaces:,} entries · the context is now {event.context_tokens:,} tokens"
            case events.Spawned():
                entry.title, entry.other, entry.links = "Spawned by", event.parent, self._to_call(seq)
            case events.PromptSet() | events.SkillsCompiled() | events.ContextAttached():
                entry.parts = text_parts("folded", text, "Text") + data_parts(event)
            case events.Recovered():
                self._crash(entry, event)
            case events.Gap():
                entry.kind = "note" if end or event.closes else "gap"
                entry.links = [Link(f"#{other}", other) for other in (end, event.closes) if other]
            case events.StatusChanged():
                entry.failed = event.status in ("failed", "cancelled")
            case events.Paused():
                entry.failed = True
            case events.McpCalled() | events.ApprovalRequested():
                entry.name = safe(event.body.name)
                entry.links = [*self._to_call(seq), *([Link(f"answered at #{end}", end)] if end else [])]
            case events.McpReturned():
                entry.title = f"Result of {safe(self._events[event.call].body.name)}: {_outcome(event.outcome)}"
                entry.failed, entry.links = event.outcome != "ok", [Link(f"called at #{event.call}", event.call)]
            case events.ApprovalDecided():
                entry.name, entry.failed = safe(event.body.name), event.outcome == "denied"
                entry.links = [Link(f"asked at #{event.request}", event.request)]
            case events.StepEnded():
                entry.name, entry.failed = safe(event.step), event.outcome != "ok"
            case events.Custom():
                entry.name = safe(event.kind)
            case events.Redacted():
                entry.links = [Link(f"#{erased}", erased) for erased in sorted(event.remains)[:_MOST_LINKS]]
            case events.UsageAttributed() | events.UsageCorrected() | events.ReplyReused():
                entry.links = [Link(f"the call at #{event.of}", event.of)]
        return entry

    def _request(self, seq: int | None) -> int:
        """That `model_called`, if the log has its recipe or its body. Of a caller's own call it may have neither."""
        if not seq:
            return 0
        call = self._events[seq]
        return seq * (
            call.body.data is not None or call.erased or type(self._events.get(seq + 1)) is events.HttpRequested
        )

    def _title(self, event: Event) -> str:
        words = safe(happening(event, self._state))
        return words[:1].upper() + words[1:]

    def _calls(self, turn: events.Message) -> Iterator[Part]:
        calls, tools = as_turn(turn).tool_calls, self._outline.tools_of(turn.seq)
        for place, call in enumerate(calls):
            part = Part("code", arguments_of(call), _place(place, len(calls)), safe(call.name) or "tool")
            if place < len(tools) and (tool := tools[place]).outcome:
                part.links = [
                    Link(f"{_outcome(tool.outcome)} at #{tool.result}", tool.result, bad=tool.outcome != "ok")
                ]
            elif self._outline.last >= self._state.seq:
                part.heading = _joined(part.heading, "no result")
            part.links += _children(tools[place]) if place < len(tools) else []
            yield part

    def _result(self, entry: Entry, result: events.ToolResult) -> None:
        entry.kind, entry.failed = "tool", result.outcome != "ok"
        entry.title = "Late result" if isinstance(result, events.LateToolResult) else "Result"
        entry.parts = text_parts("code", text_of(result)) + data_parts(result)
        tool, took = self._outline.tool_of(result.seq), ""
        if tool and (call := self._call(tool)):
            entry.title += f" of {safe(call.name)}"
            entry.links = [*self._to_call(result.seq), *_children(tool)]
        if tool and tool.started and result.outcome != "unknown":
            took = f"{(self._outline.time_of(result.seq) - self._outline.time_of(tool.started)) / 1000:,.2f} s"
        entry.title += f": {_outcome(result.outcome)}" * entry.failed
        entry.note = _joined(f"stopped by the sandbox ({result.denied})" if result.denied else "", took)

    def _call(self, tool: ToolRun) -> events.ToolCall | None:
        calls = as_turn(self._events[tool.turn]).tool_calls if tool.turn in self._events else ()
        return calls[tool.position] if tool.position < len(calls) else None

    def _to_call(self, seq: int) -> list[Link]:
        if not (tool := self._outline.tool_of(seq)):
            return []
        label = f"{_place(tool.position, len(self._outline.tools_of(tool.turn))) or 'call'} at #{tool.turn}"
        if not isinstance(self._events[seq], events.Spawned) and (call := self._call(tool)):
            use = tool_use(call)
            label += f": {call_in_short('; '.join(use.commands or use.writes or use.reads) or arguments_of(call))}"
        return [Link(label, tool.turn, call=tool.position)]

    def _mail(self, entry: Entry, mail: Event) -> None:
        assert isinstance(mail, events.MessageSent)
        source = self._events[mail.quotes] if mail.quotes else mail
        entry.kind, entry.title = (
            "user",
            f"{_MAIL_TITLES[mail.kind]} from {'' if mail.sender else 'the '}{mail.relation}",
        )
        entry.parts, entry.other = text_parts("prose", text_of(source)), mail.sender
        entry.failed, entry.erased = mail.kind == "failed", source.erased

    def _crash(self, entry: Entry, event: events.Recovered) -> None:
        entry.kind, entry.title = "crash", "Crash"
        torn = f"an unfinished commit of {event.torn_bytes:,} bytes was moved to {event.moved_to}" * bool(
            event.moved_to
        )
        entry.note = _joined(f"the writer stopped after #{event.seq - 1}, and the next one recovered the session", torn)
        for seq in self._outline.cut_off.get(event.seq, [])[:_MOST_LINKS]:
            agent = self._state.agents[self._outline.agent_of(seq)]
            what = "tool call" if self._outline.tool_of(seq) else "call"
            entry.links.append(Link(f"cut off a {what} of {safe(agent.name)} (#{seq})", seq))

    def _bill(self, call: events.Metered) -> str:
        state = self._state
        if (usage := state.usage_of(call)) is None:
            return ""
        caused = state.message(call.seq).usage if call.seq in state.attributions else None
        with_children = f"{dollars(caused)} with the work that it delegated" if caused and caused.cost_usd else ""
        return _joined(call.model or "", _spent(usage), "corrected" * (call.seq in state.corrections), with_children)


def _children(tool: ToolRun) -> list[Link]:
    return [Link("", agent=child) for child in tool.children[:_MOST_LINKS]]


def _place(position: int, calls: int) -> str:
    return f"call {position + 1} of {calls}" if calls > 1 else ""


def _outcome(outcome: str) -> str:
    return _OUTCOMES.get(outcome, outcome)


def _spent(usage: Usage) -> str:
    if usage.cost_usd is None:
        return _joined(tokens(usage), "price unknown" if usage.total_tokens else "")
    return _joined(tokens(usage), dollars(usage))


def _joined(*phrases: str) -> str:
    return safe(" · ".join(filter(None, phrases)))
