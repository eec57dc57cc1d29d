"""Erasing text from a log for good, while its hashes and its totals stand."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import (
    NO_BODY,
    ROOT,
    Body,
    Configured,
    Custom,
    Event,
    McpCalled,
    McpReturned,
    Message,
    MessageSent,
    ModelCalled,
    PromptSet,
    Recovered,
    Redacted,
    SessionStarted,
    ToolResult,
)
from rlmlog.core.format import lines
from rlmlog.core.ports.store import Store
from rlmlog.projections.fold import BrokenRule, fold
from rlmlog.projections.state import State
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.agents.requests import Recipe
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Scan, fetch, not_found

SHORTEST_TEXT = 4
# An erased event's text is sought elsewhere too, unless it is so short that others may hold it by chance.
_SHORTEST_REPEAT = 16
# Any large image holds a shorter run of base64 by chance.
_SHORTEST_BASE64 = 7
_FRAMEWORKS = ("langgraph.", "openai-agents.")
_NAMING_FACTS = ("agent", "key", "model", "models", "tool_call", "tool_calls", "id", "kind", "purpose", "source")


class Redaction(Struct):
    """`events` held the text. `requests` were built from those, and lose their hashes, which could confirm a guess.

    `in_facts` are events that have the text in an id, a model's name or a key, where it cannot be erased.
    `in_data` are events that have it as a number or in base64, where only erasing the whole event removes it.
    """

    texts: list[str]
    events: list[int] = []
    requests: list[int] = []
    agents: set[str] = set()
    in_facts: list[int] = []
    in_data: list[int] = []


async def redact(
    store: Store,
    session: str,
    *,
    texts: Collection[str] = (),
    seqs: Collection[int] = (),
    dry_run: bool = False,
    purge: Callable[[Redaction], None] = lambda _: None,
) -> Redaction:
    """Erase `texts` wherever they stand, and the whole bodies of events `seqs`.

    `purge` removes copies outside the store. It runs under the session's lock, before the log changes.
    """
    if any(len(text.strip()) < SHORTEST_TEXT for text in texts) or not (texts or seqs):
        raise InvalidInput(f"name what to erase: a text of at least {SHORTEST_TEXT} characters, or an event's seq")
    journal = await Journal.open(store, session, cache=False)
    # Only the writer is closed: the journal would save caches that still hold the text.
    async with journal.writer as writer:
        state = journal.state
        if not state.seq:
            raise not_found(session)
        for seq in seqs:
            if not 1 <= seq <= state.seq:
                raise InvalidInput(f"session {session} has no event {seq}: its last is {state.seq}")
        named = (await fetch(store, session, seqs)).values()
        quoted = [event.quotes for event in named if isinstance(event, MessageSent) and event.quotes]
        wholes = [*named, *(await fetch(store, session, quoted)).values()]
        if any(isinstance(event, SessionStarted | Configured) for event in wholes):
            raise InvalidInput("that event holds the session's settings: erase a text in it instead")
        repeats = [event.text for event in wholes if len(event.text) >= _SHORTEST_REPEAT]
        eraser = _Eraser(Redaction([*texts, *repeats]), {*seqs, *quoted}, journal.clock.salt)
        async with aclosing(Scan(store, session).batches()) as scanned:
            async for events, stored in scanned:
                for event, line in zip(events, stored, strict=True):
                    eraser.take(event, line)
        if dry_run:
            return eraser.found
        purge(eraser.found)
        if eraser.replacements or eraser.may_have_left_traces:
            remains = {seq: lines.remains_digest(line) for seq, line in eraser.replacements.items()}
            record = Redacted(seq=state.seq + 1, at=journal.clock.now(), agent=ROOT, remains=remains)
            line, _ = lines.seal_event(state.head.encode(), record, journal.clock.salt, synced=state.seq)
            await writer.erase(eraser.replacements, record.seq, line)
    await (await Journal.open(store, session)).close()
    return eraser.found


def spellings(text: str) -> set[str]:
    """The text as it also stands inside code, printed values and JSON arguments, two levels deep."""
    found = {text}
    for _ in range(2):
        for form in list(found):
            found |= {json.dumps(form)[1:-1], json.dumps(form, ensure_ascii=False)[1:-1], repr(form)[1:-1]}
    return found


def _in_base64(text: str) -> Iterator[str]:
    """The characters that depend on the text alone, for each of the three offsets at which it may stand."""
    raw = text.encode(errors="surrogatepass")
    for offset in range(3):
        core = b64encode(bytes(offset) + raw)[(offset * 4 + 2) // 3 : (offset + len(raw)) * 4 // 3]
        if len(core) >= _SHORTEST_BASE64:
            yield core.decode()


def _leaves(data: Any) -> Iterator[Any]:
    pending = [data]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif value is not None:
            yield value


def _structure(event: Event, body: Body) -> object:
    """The part of a body that is rlmlog's own wording, and that it needs to carry the session on."""
    if not isinstance(data := body.data, dict):
        return None
    if isinstance(event, PromptSet):
        return [*data], data.get("name"), data.get("parameters")
    if isinstance(event, SessionStarted | Configured | ModelCalled):
        return [*data], [role for role, _ in data.get("turns", ())]
    if isinstance(event, Custom) and event.kind.startswith(_FRAMEWORKS):
        return [*data], [node[: 2 if node[0] == "message" else 1] for node in data.get("nodes", ())]
    return None


def _needed(event: Event) -> InvalidInput:
    return InvalidInput(f"event {event.seq} needs that text to be read at all: give a longer text")


def _without_digests(data: Any) -> Any:
    """Signed thinking is kept with digests of itself and of the conversation before it, which could confirm a guess."""
    if not isinstance(data, dict) or not isinstance(data.get("anthropic"), dict):
        return data
    return {**data, "anthropic": {key: value for key, value in data["anthropic"].items() if key == "blocks"}}


class _Eraser:
    """Folds the log as it will be, which shows that it still folds and which requests held the text."""

    def __init__(self, found: Redaction, wholes: set[int], salt: Callable[[], str]) -> None:
        self.found, self._wholes, self._salt = found, wholes, salt
        self.replacements: dict[int, bytes] = {}
        self.may_have_left_traces = False
        forms = sorted({form for text in found.texts for form in spellings(text)}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, forms)) or "(?!)")
        self._encoded = [core for text in found.texts for core in _in_base64(text)]
        self._numbers = {text for text in found.texts if re.fullmatch(r"-?[\d.]+", text)}
        self._state = State()
        self._changed: set[int] = set()
        self._requests: set[int] = set()
        self._models_changed = False

    def take(self, event: Event, line: bytes) -> None:
        if any(map(self._pattern.search, _leaves([getattr(event, name, None) for name in _NAMING_FACTS]))):
            self.found.in_facts.append(event.seq)
        # An interrupted redaction, or torn bytes that were moved aside, can hold text that the log does not.
        if isinstance(event, Redacted) or (isinstance(event, Recovered) and event.torn_bytes):
            self.may_have_left_traces = True
        body = NO_BODY if event.seq in self._wholes else lines.map_body(event.body, self._mask)
        held = body != event.body
        if held and body is not NO_BODY and _structure(event, body) != _structure(event, event.body):
            raise _needed(event)
        if isinstance(event, Custom | McpCalled | McpReturned | Message | ToolResult) and self._hides_it(body.data):
            self.found.in_data.append(event.seq)
        if held:
            self.found.events.append(event.seq)
            self.found.agents.add(event.agent)
            if isinstance(event, SessionStarted | Configured):
                self._models_changed |= body.data.get("models") != event.body.data.get("models")
        if isinstance(event, Message) and (held or event.call in self._requests):
            body = msgspec.structs.replace(body, data=_without_digests(body.data))
            held = body != event.body
        if held or (isinstance(event, MessageSent) and event.quotes in self._changed):
            self._changed.add(event.seq)
        if isinstance(event, ModelCalled) and (held or self._was_built_from_erased(event)):
            self.found.requests.append(event.seq)
            self._requests.add(event.seq)
            body, held = Body(data={**body.data, "sha256": ""}) if body.data else NO_BODY, True
        if held:
            self.replacements[event.seq] = lines.erase(line, body, self._salt)
            event.body = body
        try:
            fold(self._state, [event])
        except BrokenRule:
            raise _needed(event) from None

    def _hides_it(self, data: Any) -> bool:
        return any(
            any(core in leaf for core in self._encoded) if isinstance(leaf, str) else str(leaf) in self._numbers
            for leaf in _leaves(data)
        )

    def _mask(self, text: str) -> str:
        return self._pattern.sub(REDACTED, text)

    def _was_built_from_erased(self, call: ModelCalled) -> bool:
        # A call that an embedding framework made has no recipe and no hash.
        if call.erased or call.body.data is None or not self._changed:
            return False
        agent, recipe = self._state.agents[call.agent], msgspec.convert(call.body.data, Recipe)
        parts = [recipe.turns_in, None if recipe.raw else self._state.skills]
        if recipe.context is not None:
            parts += [agent.prompt, *agent.context[: recipe.context]]
        return self._models_changed or not self._changed.isdisjoint(parts)
