"""Folds the records of a Gemini CLI chat into its messages.

Gemini CLI rewrites a message under its id, rewinds, and replaces its whole history. It shows only what is left. Here
each message keeps its first place and words, and gains the usage and the tool results that come later.
"""

from typing import Any

import msgspec
from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.gemini_cli_home import MESSAGE_TYPES
from rlmlog.adapters.importers.steps import CompactionStep, Content, NoteStep, SourceAgent, SourceFile, SourceStep
from rlmlog.adapters.importers.values import Moment, is_after_copying, label, moment
from rlmlog.core import missing
from rlmlog.core.text import plain
from rlmlog.core.usage import Charge, Usage
from rlmlog.core.vendor_usage import google_usage

# Gemini CLI puts these words in the model's mouth after each summary.
_AFTER_SUMMARY = "Got it. Thanks for the additional context!"
_COUNTS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
    "total": "totalTokenCount",
}


class ChatCall(Struct, rename="camel"):
    id: str
    name: str
    args: Any = None
    result: Any = None
    status: str = ""
    timestamp: Moment = None
    agent_id: str | None = None


class _Thought(Struct):
    subject: str = ""
    description: str = ""


class _Record(Struct, rename="camel"):
    id: str
    type: str
    timestamp: Moment = None
    content: Any = None
    display_content: Any = None
    thoughts: list[_Thought] | None = None
    tokens: dict[str, Any] | None = None
    model: str | None = None
    tool_calls: list[ChatCall] | None = None


class ChatMessage(Struct):
    id: str
    type: str
    at: str
    place: str
    content: Content
    typed: str
    """The user's words, before the files that they name were pasted in."""
    model: str | None = None
    charge: Charge | None = None
    calls: dict[str, ChatCall] = {}


def parts(value: Any) -> tuple[Content, list[dict[str, Any]]]:
    """Gemini's text or parts, and apart from them its tool results. Calls are left out, as `toolCalls` has them."""
    texts: list[str] = []
    thoughts: list[str] = []
    blocks, results = [], []
    for part in value if isinstance(value, list) else [value] if value else []:
        if not isinstance(part, dict):
            texts.append(str(part))
        elif isinstance(part.get("text"), str):
            (thoughts if part.get("thought") else texts).append(part["text"])
        elif isinstance(part.get("functionResponse"), dict):
            results.append(part["functionResponse"])
        elif "functionCall" not in part:
            blocks.append(plain(part))
    return Content("\n".join(texts), "\n".join(thoughts), (), tuple(blocks)), results


class ChatHistory:
    """All that one agent's files have ever held, in order."""

    def __init__(self, agent: SourceAgent) -> None:
        self.agent = agent
        self.entries: dict[str, ChatMessage | SourceStep] = {}
        self.metadata: dict[str, Any] = {}
        self._calls: dict[str, ChatCall] = {}
        self._summaries: set[str] = set()
        self._place = self._last = self._compacted_at = ""
        self._context, self._is_new_file = 0, False

    def read(self, file: SourceFile) -> None:
        self._place, self._is_new_file = file.path, file.details.is_document
        if file.details.is_document:
            self._take(source_files.read_document(file.path, source_files.OBJECT))
            return

        def take(record: dict[str, Any], number: int, _: bytes) -> None:
            self._place = f"{file.path}:{number}"
            self._take(record)

        source_files.read_lines(file.path, source_files.OBJECT, self.agent, take)

    def key(self, id: str) -> str:
        return label(f"{self.agent.id}/{id}")

    def _take(self, record: dict[str, Any]) -> None:
        if "$rewindTo" in record:
            self._note(f"rewind/{record['$rewindTo']}", "rewind", record)
        elif "$patch" in record:
            patch = record["$patch"]
            self._rewrite([*(patch.get("updates") or ()), *([patch] if "id" in patch else ())])
            self._compacted_at = ""
            if source_files.has_usage(msgspec.json.encode(patch)):
                self._unknown("patch", patch)
        elif "id" in record:
            self._message(record)
        elif "$set" in record or "sessionId" in record:
            self._set(dict(record.get("$set", record)))
        else:
            self._unknown(str(record.get("type") or next(iter(record), "empty")), record)

    def _set(self, fields: dict[str, Any]) -> None:
        messages = fields.pop("messages", None) or ()
        self.agent.started_at = self.agent.started_at or moment(fields.get("startTime"))
        self.metadata |= fields
        if source_files.has_usage(msgspec.json.encode(fields)):
            self._unknown("metadata", fields)
        self._rewrite(
            [one for one in messages if isinstance(one, dict) and self.key(str(one.get("id"))) in self.entries]
        )
        for number, message in enumerate(messages, 1):
            try:
                self._message(message)
            except source_files.UNREADABLE as error:
                problem = f"{self._place}: message {number} cannot be read: {source_files.cause(error)}"
                self.agent.gap(f"message/{number}", missing.UNREADABLE, problem)
        self._compacted_at = ""

    def _rewrite(self, updates: list[dict[str, Any]]) -> None:
        """A sub-agent's summary takes the id of its first message."""
        texts = [parts(update.get("content"))[0].text for update in updates]
        for update, text, following in zip(updates, texts, [*texts[1:], ""], strict=False):
            was = self.entries.get(self.key(update["id"]))
            is_summary = (following == _AFTER_SUMMARY or "<state_snapshot>" in text) and text not in self._summaries
            if is_summary and isinstance(was, ChatMessage) and was.type == "user" and text != was.content.text:
                self._compact(self.agent.key("compaction"), "", text)

    def _compact(self, key: str, at: str, summary: str) -> None:
        self._summaries.add(summary)
        self.entries[key] = CompactionStep(key, at, summary)
        problem = f"{self._place}: the calls that made this compaction have no usage on record"
        self.agent.gap(key, missing.COMPACTION, problem)

    def _message(self, raw: dict[str, Any]) -> None:
        record = msgspec.convert(raw, _Record, strict=False)
        key, at, (content, results) = self.key(record.id), moment(record.timestamp), parts(record.content)
        known = self.entries.get(key)
        self._is_new_file &= known is None
        # A call's usage goes to the last reply that has none, even if that is a copy.
        if known is None or (record.tokens and isinstance(known, NoteStep)):
            self._add(key, at, record, content, raw)
        for result in results:
            if (call := self._calls.get(str(result.get("id")))) and not call.result:
                call.result, call.timestamp = [{"functionResponse": result}], at
        if not isinstance(message := self.entries[key], ChatMessage):
            return
        message.model = message.model or record.model
        if record.tokens:
            charge = google_usage({_COUNTS.get(name, name): count for name, count in record.tokens.items()})
            if record.tokens.get("output") is None:
                charge = charge._replace(usage=charge.usage.lacking(missing.NO_USAGE))
            if message.charge is None:
                self._follow_context(key, charge.usage)
            if message.charge is None or charge.usage.total_tokens >= message.charge.usage.total_tokens:
                message.charge = charge
        for call in record.tool_calls or ():
            call.timestamp = moment(call.timestamp)
            # A finished call's output may be masked later, to save context.
            if not ((was := message.calls.get(call.id)) and was.result and was.status in ("success", "error")):
                message.calls[call.id] = self._calls[call.id] = call

    def _follow_context(self, key: str, usage: Usage) -> None:
        """Older versions go on in a new document after a compaction. Only the smaller prompt shows it."""
        context = usage.total_tokens - usage.output
        if self._is_new_file and context < self._context:
            problem = f"{self._place}: this file follows a compaction, whose call has no usage on record"
            self.agent.gap(key, missing.COMPACTION, problem)
        self._context, self._is_new_file = context, False

    def _add(self, key: str, at: str, record: _Record, content: Content, raw: dict[str, Any]) -> None:
        is_made_up, last = not (record.tokens or record.model), self.entries.get(self._last)
        if record.type not in MESSAGE_TYPES or (record.tokens and record.type != "gemini"):
            self._unknown(record.type, raw, record.id)
        elif record.type == "user" and content.text.lstrip().startswith("<state_snapshot>"):
            self._compact(key, at, content.text)
        elif is_made_up and content.text == _AFTER_SUMMARY:
            if isinstance(last, ChatMessage) and last.type == "user":
                self._compact(self._last, last.at, last.content.text)
            self._compacted_at = at
            self._note(record.id, "kept", raw)
        elif is_made_up and self._compacted_at and not is_after_copying(self._compacted_at, at):
            self._note(record.id, "kept", raw)  # What a compaction keeps is written again under new ids.
        else:
            thoughts = (": ".join(filter(None, (one.subject, one.description))) for one in record.thoughts or ())
            content.thinking = "\n".join(thoughts) or content.thinking
            typed = parts(record.display_content)[0].text or content.text
            self.entries[key] = ChatMessage(record.id, record.type, at, self._place, content, typed)
        self._last = key

    def _note(self, id: str, kind: str, data: Any) -> None:
        self.entries.setdefault(self.key(id), NoteStep(self.key(id), "", label(kind), plain(data)))

    def _unknown(self, kind: str, record: dict[str, Any], id: str = "") -> None:
        self._note(id := id or self.agent.key(label(kind)), kind, record)
        source_files.report_usage(self.agent, self.key(id), kind, msgspec.json.encode(record), self._place)
