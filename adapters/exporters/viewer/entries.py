"""Each agent's transcript, worded for the page. The page only lays these entries out."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from rlmlog.adapters.exporters.json_text import as_json
from rlmlog.adapters.frameworks.data_shapes import is_bookkeeping
from rlmlog.adapters.presentation.amounts import dollars, tokens
from rlmlog.adapters.presentation.event_words import content, describe, thinking_of
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core import events
from rlmlog.core.images import images_in
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.usage import Usage
from rlmlog.projections.timeline import Timeline, ToolRun, microseconds
from rlmlog.projections.transcript import text_of

Part = tuple[str, str, str]
"""A style (prose, code, folded or image), a heading and the text, which for an image is its data URL."""

_MAIL_TITLES = {
    "task": "Task",
    "message": "Message",
    "completed": "Result",
    "completed_without_reply": "Result",
    "failed": "Failure notice",
    "cancelled": "Cancellation notice",
    "undeliverable": "Undeliverable notice",
}
_DATA_HEADINGS = {
    "session_started": "Settings",
    "configured": "Settings",
    "prompt_set": "Tool",
    "compacted": "Children",
}
_SHOWN_ELSEWHERE = (events.UsageAttributed, events.CellStarted, events.HttpRequested, events.HttpReplied)


class Entry(Struct, omit_defaults=True):
    """`other` is an agent that the title goes on to name, and `compacted` the event that took it out of the context."""

    seq: int
    kind: str
    title: str
    parts: list[Part] = []
    note: str = ""
    other: str | None = None
    failed: bool = False
    compacted: int = 0
    erased: bool = False


def transcripts(timeline: Timeline) -> dict[str, list[Entry]]:
    written: defaultdict[str, list[Entry]] = defaultdict(list)
    contexts: defaultdict[str, list[Entry]] = defaultdict(list)
    for event in timeline.events:
        if entry := _entry(timeline, event):
            entry.erased |= event.erased
            written[event.agent].append(entry)
            context = contexts[event.agent]
            if isinstance(event, events.Compacted):
                for replaced in context[: event.replaces]:
                    replaced.compacted = event.seq
                context[: event.replaces] = [entry]
            elif isinstance(event, events.Message | events.ToolResult | events.MessageDelivered):
                context.append(entry)
        if isinstance(event, events.Spawned):
            written[event.parent].append(Entry(event.seq, "note", "Spawned", other=event.agent))
        elif isinstance(event, events.MessageSent) and event.kind == "message" and event.sender:
            parts = _text("prose", timeline.text(event))
            written[event.sender].append(Entry(event.seq, "note", "Sent a message to", parts, other=event.agent))
    return written


def _entry(timeline: Timeline, event: events.Event) -> Entry | None:
    seq, text, data = event.seq, text_of(event), _data(event)
    match event:
        case events.Message(role="assistant"):
            calls = [part for cell in timeline.cells.get(seq, ()) for part in _cell(cell)]
            return Entry(seq, "assistant", "Assistant", _text("prose", text) + calls + data, _bill(timeline, event))
        case events.Message():
            return Entry(seq, event.role, event.role.capitalize(), _text("prose", text) + data, _bill(timeline, event))
        case events.ToolResult():
            cell, failed = timeline.cell_of[seq], event.outcome != "ok"
            began = cell.started if event.outcome != "unknown" else None
            took = f"{(microseconds(event) - microseconds(began)) / 1e6:,.2f} s" if began else ""
            note = _joined(cell.call.name, f"outcome {event.outcome}" if failed else "", took)
            return Entry(seq, "tool", "Output", _text("code", text) + data, note, failed=failed)
        case events.MessageDelivered():
            return _mail(timeline, seq, timeline.event(event.sent), f"sent at #{event.sent}")
        case events.MessageSent():
            return None if seq in timeline.delivered else _mail(timeline, seq, event, "not read")
        case events.CallEnded():
            title, failed = f"Model call: {safe(event.purpose)}", event.outcome != "ok"
            note = _joined(event.outcome if failed else "", _bill(timeline, event))
            asked = _text("code", content(timeline.event(event.call)), "prompt") if event.call else []
            return Entry(seq, "call", title, asked + _text("prose", text), note, failed=failed)
        case events.Compacted():
            note = f"replaces {event.replaces:,} entries · the context is now {event.context_tokens:,} tokens"
            return Entry(seq, "compaction", "Compaction", _text("prose", text) + data, note)
        case events.Spawned():
            return Entry(seq, "note", "Spawned by", other=event.parent)
        case events.ModelCalled() if seq not in timeline.state.calls:
            return None
        case events.ModelCalled():
            return Entry(seq, "call", _title(timeline, event), _text("code", content(event), "prompt"), "has not ended")
        case events.StatusChanged(status="running") if event.origin is None:
            return None
        case events.StatusChanged():
            return Entry(seq, "note", _title(timeline, event), _text("prose", text), failed=event.status == "failed")
        case events.ApprovalDecided():
            return Entry(seq, "note", _title(timeline, event), _text("prose", text), failed=event.outcome == "denied")
        case events.PromptSet() | events.SkillsCompiled() | events.ContextAttached():
            return Entry(seq, "note", _title(timeline, event), _text("folded", text, "Text") + data)
    if isinstance(event, _SHOWN_ELSEWHERE) or is_bookkeeping(event):
        return None
    alarming = isinstance(event, events.Recovered | events.Paused | events.Gap)
    return Entry(seq, "note", _title(timeline, event), _text("prose", text) + data, failed=alarming)


def _title(timeline: Timeline, event: events.Event) -> str:
    words = safe(describe(event, timeline.state))
    return words[:1].upper() + words[1:]


def _mail(timeline: Timeline, seq: int, mail: events.Event, note: str) -> Entry:
    assert isinstance(mail, events.MessageSent)
    title = f"{_MAIL_TITLES[mail.kind]} from {'' if mail.sender else 'the '}{mail.relation}"
    erased = timeline.event(mail.quotes or mail.seq).erased
    parts = _text("prose", timeline.text(mail))
    return Entry(seq, "user", title, parts, note, mail.sender, failed=mail.kind == "failed", erased=erased)


def _cell(cell: ToolRun) -> Iterator[Part]:
    """A string argument is shown as its own text, not as escaped JSON."""
    name, arguments = safe(cell.call.name), parse_arguments(cell.call.arguments)
    if not arguments:
        yield "code", name, safe(cell.call.arguments)
    elif len(arguments) == 1 and isinstance(only := next(iter(arguments.values())), str):
        yield "code", _joined(name, *arguments), safe(only)
    else:
        values = (
            (key, value if isinstance(value, str) else as_json(value).decode()) for key, value in arguments.items()
        )
        yield "code", name, safe("\n".join(f"{key}: {value}" for key, value in values))


def _text(style: str, text: str, heading: str = "") -> list[Part]:
    return [(style, heading, safe(text.rstrip()))] if text.strip() else []


def _data(event: events.Event) -> list[Part]:
    data = event.body.data
    parts = []
    if thinking := thinking_of(event):
        parts = _text("folded", thinking, "Thinking")
        if isinstance(data, dict):
            data = {key: value for key, value in data.items() if key != "thinking"} or None
    if isinstance(event, events.ToolResult) and (images := images_in(data)) and len(data) == 1:
        return [("image", f"image {number}", image.url) for number, image in enumerate(images, 1)]
    if data is None or isinstance(event, events.StatusChanged):
        return parts
    text = data if isinstance(data, str) else msgspec.json.format(as_json(data)).decode()
    return parts + _text("folded", text, _DATA_HEADINGS.get(event.type, "Data"))


def _bill(timeline: Timeline, call: events.Metered) -> str:
    usage = timeline.usage(call)
    if usage is None:
        return ""
    corrected = "corrected" if call.seq in timeline.state.corrections else ""
    caused = timeline.state.message(call.seq).usage if call.seq in timeline.state.attributions else None
    with_children = f"{dollars(caused)} with the work that it delegated" if caused and caused.cost_usd else ""
    return _joined(call.model or "", _spent(usage), corrected, with_children)


def _spent(usage: Usage) -> str:
    if usage.cost_usd is None:
        return _joined(tokens(usage), "price unknown" if usage.total_tokens else "")
    return _joined(tokens(usage), dollars(usage))


def _joined(*phrases: str) -> str:
    return safe(" · ".join(filter(None, phrases)))
