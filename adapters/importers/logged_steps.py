"""What the log says of each step of a source, beside what the source says now."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from itertools import zip_longest
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers import steps
from rlmlog.adapters.importers.discovery import REVISION
from rlmlog.adapters.importers.erasures import Erasures, is_left_of
from rlmlog.adapters.importers.import_index import MISSING, ImportIndex, add_to_index, gap_key
from rlmlog.adapters.importers.spooled_text import TextSpool
from rlmlog.core.events import (
    NO_BODY,
    Compacted,
    Configured,
    Custom,
    Event,
    Imported,
    Message,
    MessageSent,
    Redacted,
    SessionStarted,
    Titled,
    ToolResult,
)
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit.redaction import leaves
from rlmlog.runtime.log.reading import Scan

WHOLE_OUTPUT = "\n\n[The whole output, from its side file]\n"
"""Parts a result, as the model saw it, from its `whole_output`."""


class Differences(Struct):
    """The seqs of events whose steps the source now words otherwise, or no longer has."""

    edited: list[int] = []
    removed: list[int] = []


class LoggedSteps:
    def __init__(self, size: int = 0) -> None:
        self._spool = TextSpool(size)
        self.index, self.erasures = ImportIndex(), Erasures()
        self.events: dict[str, list[Event]] = {}
        """By a step's key. A reply that grew has several, and so has a result that was amended."""
        self.settings: list[SessionStarted | Configured] = []
        self.imports: list[Imported] = []
        self.title: Titled | None = None
        self.has_erasures = False
        self._last_replies: dict[str, str] = {}
        self._maybe_partial: set[str] = set()
        """The replies that were their agents' last at some import, and so may have been half written."""
        self._stand_ins: set[int] = set()
        """The steps of children whose transcripts were missing: copies of their lines, or their parents' word."""

    @classmethod
    async def read(cls, store: Store, session: str, size: int = 0) -> "LoggedSteps":
        """`size` is that of the source."""
        logged = cls(size)
        async with aclosing(Scan(store, session).batches()) as scanned:
            async for events, _ in scanned:
                for event in events:
                    logged._add(event)
        return logged

    def _add(self, event: Event) -> None:
        add_to_index(self.index, event)
        if isinstance(event, Message | ToolResult | Custom | Compacted | MessageSent) and event.key:
            event.body, event.hash = self._spool.body(event.body), ""
            reply = self.index.by_seq.get(event.seq)
            self.events.setdefault(key := reply.key if reply else event.key.partition(" ")[0], []).append(event)
            if isinstance(event, Message) and event.role == "assistant":
                self._last_replies[event.agent] = key
            if gap_key(event.agent, MISSING) in self.index.gaps:
                self._stand_ins.add(event.seq)
        elif isinstance(event, SessionStarted | Configured):
            self.settings.append(event)
        elif isinstance(event, Imported):
            self.imports.append(event)
            self._maybe_partial.update(self._last_replies.values())
        elif isinstance(event, Titled):
            self.title = event
        elif isinstance(event, Redacted):
            self.has_erasures = True

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier revision of the importers wrote it."""
        return not (self.imports and self.imports[-1].fingerprint.startswith(REVISION))

    def has_text_of(self, step: steps.SourceStep) -> bool:
        return not any(map(_is_erased_whole, self.events.get(step.key, ())))

    def learn_erasures(self, agents: list[steps.SourceAgent]) -> None:
        for step in (step for agent in agents for step in agent.steps) if self.has_erasures else ():
            events = self.events.get(step.key, ())
            if any(map(_is_erased_whole, events)):
                for text in _texts_of_step(step):
                    self.erasures.learn_whole(text)
            elif any(event.erased for event in events):
                for remains, original in self._pairs(step, events):
                    self.erasures.learn(remains, original)

    def compare(self, agents: list[steps.SourceAgent]) -> Differences:
        """Notes are left out: a program that rewrites its file keeps its bookkeeping up to date."""
        found = Differences()
        unmatched = {key: events for key, events in self.events.items() if not isinstance(events[0], Custom)}
        for agent in agents:
            for step in agent.steps:
                events = unmatched.pop(step.key, None)
                if events and not (agent.missing or events[0].seq in self._stand_ins) and self._differs(step, events):
                    found.edited.append(events[0].seq)
        # Whether a reply's id needs a suffix in its key depends on the replies that follow.
        calls = {step.call for agent in agents for step in agent.steps if isinstance(step, steps.ReplyStep)}
        for key, (event, *_) in unmatched.items():
            is_renamed = key in self.index.replies and key + steps.WEAK in calls
            if not (is_renamed or event.seq in self._stand_ins):
                found.removed.append(event.seq)
        found.edited.sort()
        return found

    def _differs(self, step: steps.SourceStep, events: Sequence[Event]) -> bool:
        if any(map(_is_erased_whole, events)):
            return False
        if isinstance(step, steps.ResultStep) and not step.failed and getattr(events[-1], "outcome", "") == "error":
            return True
        if isinstance(step, steps.ReplyStep) and self._has_lower_counts(step):
            return True
        pairs = self._pairs(step, events)
        if step.key in self._maybe_partial:
            pairs = ((was, now) for was, now in pairs if not now.startswith(was))
        return not all(is_left_of(was, now) for was, now in pairs)

    def _has_lower_counts(self, reply: steps.ReplyStep) -> bool:
        known = None if self.is_outdated else self.index.replies.get(reply.key)
        was, now = known.own.usage if known else None, reply.usage
        return bool(was and now and was.complete and now.complete and now.total_tokens < was.total_tokens)

    def _pairs(self, step: steps.SourceStep, events: Sequence[Event]) -> Iterator[tuple[str, str]]:
        """Each text on the log, with the source's in its place. Of a reply, only the parts that the log has."""
        if isinstance(step, steps.ResultStep):
            seen, _, whole = events[-1].text.partition(WHOLE_OUTPUT)
            yield seen, step.content.text
            yield from [(whole, step.whole_output)] if whole and step.whole_output else ()
            return
        start = 0
        for event in events:
            if isinstance(step, steps.ReplyStep):
                end = int([*(event.key or "").split(" "), "0"][1])
                texts, start = _texts_of(steps.joined(step.parts[start:end])), end
            else:
                texts = _texts_of_step(step)
            yield from zip_longest(_texts_of_event(event), texts, fillvalue="")


def _is_erased_whole(event: Event) -> bool:
    return event.erased and event.body == NO_BODY


def _texts_of(content: steps.Content) -> list[str]:
    return [content.text, content.thinking, *(text for call in content.calls for text in (call.name, call.arguments))]


def _texts_of_event(event: Event) -> list[str]:
    body = event.body
    if isinstance(event, Custom):
        return _texts_in(body.data)
    thinking = body.data.get("thinking", "") if isinstance(body.data, dict) else ""
    return _texts_of(steps.Content(body.text, thinking, body.tool_calls))


def _texts_of_step(step: steps.SourceStep) -> list[str]:
    match step:
        case steps.MessageStep() | steps.ResultStep():
            return _texts_of(step.content)
        case steps.ReplyStep():
            return _texts_of(steps.joined(step.parts))
        case steps.MailStep():
            return [step.text]
        case steps.CompactionStep():
            return [step.summary]
        case steps.NoteStep():
            return _texts_in(step.data)
    return []


def _texts_in(data: Any) -> list[str]:
    return [*map(str, leaves(data))][::-1]
