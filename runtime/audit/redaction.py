"""Erasing text from a log for good, while its hashes and its totals stand."""

import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import (
    NO_BODY,
    ROOT,
    Body,
    Configured,
    Event,
    Imported,
    Message,
    MessageSent,
    ModelCalled,
    PromptSet,
    Recovered,
    Redacted,
    SessionStarted,
    Titled,
)
from rlmlog.core.format import lines
from rlmlog.core.ports.data_shapes import DataShape
from rlmlog.core.ports.store import Store
from rlmlog.core.spellings import Spellings
from rlmlog.projections.fold import BrokenRule, fold
from rlmlog.projections.state import State
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.agents.requests import Recipe
from rlmlog.runtime.catalogue.rows import without_text
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Scan, fetch, not_found
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.log.summaries import forgetting
from rlmlog.stores.spool import SpooledLines

SHORTEST_TEXT = 4
# An erased event's text is sought elsewhere too, unless it is so short that others may hold it by chance.
SHORTEST_REPEAT = 16
# Any large image holds a shorter run of base64 by chance.
_SHORTEST_BASE64 = 7
_NAMING_FACTS = (
    "agent",
    "key",
    "model",
    "models",
    "tool_call",
    "tool_calls",
    "id",
    "kind",
    "purpose",
    "source",
    "step",
)


class Redaction(Struct):
    """What an erasure changed, or would change, and where the text stays. Numbers are the seqs of events."""

    events: list[int] = []
    """Those that held the text."""
    requests: list[int] = []
    """The model calls that were built from those. They lose their hashes, which could confirm a guess."""
    agents: set[str] = set()
    """The agents of `events`."""
    in_facts: list[int] = []
    """It stays in an id, a model's name or a key of these, which cannot be erased."""
    in_data: list[int] = []
    """It stays in these as a number or in base64, which only erasing the whole event removes."""
    in_files: list[Path] = []
    """It stays in these files, which the agents wrote."""
    in_sources: list[Path] = []
    """It stays in these files, which the session was imported from. rlmlog never changes those."""
    sources: list[str] = []
    """All files that it was imported from."""
    is_rewritten: bool = False
    """The log was changed, so the store has old copies to purge."""
    relatives: list[str] = []
    """The forks and copies in the same store, which need an erasure of their own."""
    beyond_reach: str = ""
    """Where the store's server keeps old copies that rlmlog cannot remove."""


async def erase(
    store: Store,
    session: str,
    *,
    texts: Collection[str],
    seqs: Collection[int],
    shapes: Sequence[DataShape],
    dry_run: bool,
    purge: Callable[[list[str], Redaction], Awaitable[None]],
) -> Redaction:
    """Erase `texts` wherever they stand, and the whole bodies of events `seqs`.

    `purge` removes copies of the texts that lie outside the store. It runs under the lock, before the log changes.
    In a dry run it must only look. The caller purges the store.
    """
    if texts or not seqs:
        check_texts(texts)
    if dry_run:  # A writer would move an unfinished tail aside, and so change the log.
        eraser = await _rehearse(store, session, await replay(store, session, cache=False), texts, seqs, shapes)
        await purge(eraser.texts, eraser.found)
        return eraser.found
    journal = await Journal.open(store, session, cache=False)
    # Only the writer is closed: the journal would save caches that still hold the text.
    async with journal.writer:
        if not (state := journal.state).seq:
            raise not_found(session)
        eraser = await _rehearse(store, session, state, texts, seqs, shapes)
        await purge(eraser.texts, eraser.found)
        await store.operator_channel.erase(session)  # A sender that was killed may have left its text there.
        if eraser.replacements or eraser.may_have_left_traces:
            await replace_lines(journal, eraser.replacements)
            eraser.found.is_rewritten = True
    found = eraser.found
    del journal, state, eraser  # The next writer folds a state of its own.
    await (await Journal.open(store, session)).close()
    return found


async def erase_all_text(store: Store, session: str, prepare: Callable[[], Awaitable[None]]) -> None:
    """Erase all that spend can do without. `prepare` runs first, under the lock."""
    journal, replacements = await Journal.open(store, session, cache=False), SpooledLines(store)
    async with journal.writer:
        await prepare()
        async with aclosing(Scan(store, session, bodies=False).batches()) as scanned:
            async for events, stored in scanned:
                for event, line in zip(events, stored, strict=True):
                    if (left := without_text(event, line)) is not None:
                        replacements[event.seq] = lines.erase(line, left, journal.clock.salt)
        await replace_lines(journal, replacements)
    del journal, replacements
    await (await Journal.open(store, session)).close()


def check_texts(texts: Collection[str]) -> None:
    if not texts or any(len(text.strip()) < SHORTEST_TEXT for text in texts):
        raise InvalidInput(f"name what to erase: a text of at least {SHORTEST_TEXT} characters, or an event's seq")


def sources_named_in(event: Event) -> list[str]:
    data = event.body.data if isinstance(event, Imported) and isinstance(event.body.data, dict) else {}
    return [one["path"] for one in (data, *data.get("files", ())) if "path" in one]


async def replace_lines(journal: Journal, replacements: Mapping[int, bytes]) -> None:
    """Put erased lines in the place of these events, and record that. The journal is of no more use afterwards."""
    state, remains = journal.state, {seq: lines.remains_digest(line) for seq, line in replacements.items()}
    record = Redacted(seq=state.seq + 1, at=journal.clock.now(), agent=ROOT, remains=remains)
    line, _ = lines.seal_event(state.head.encode(), record, journal.clock.salt, synced=state.seq)
    async with forgetting(journal.store, journal.session):
        await journal.writer.erase(replacements, record.seq, line)


async def _rehearse(
    store: Store, session: str, state: State, texts: Collection[str], seqs: Collection[int], shapes: Sequence[DataShape]
) -> "_Eraser":
    """Work out every change, and make none."""
    for seq in seqs:
        if not 1 <= seq <= state.seq:
            raise InvalidInput(f"session {session} has no event {seq}: its last is {state.seq}")
    named = (await fetch(store, session, seqs)).values()
    quoted = [event.quotes for event in named if isinstance(event, MessageSent) and event.quotes]
    wholes = [*named, *(await fetch(store, session, quoted)).values()]
    if any(isinstance(event, SessionStarted | Configured) for event in wholes):
        raise InvalidInput("that event holds the session's settings: erase a text in it instead")
    sought = [*texts, *(event.text for event in wholes if len(event.text) >= SHORTEST_REPEAT)]
    eraser = _Eraser(sought, {*seqs, *quoted}, [_OwnData(), *shapes], SYSTEM_CLOCK.salt, SpooledLines(store))
    async with aclosing(Scan(store, session).batches()) as scanned:
        async for events, stored in scanned:
            for event, line in zip(events, stored, strict=True):
                eraser.take(event, line)
    return eraser


def in_base64(text: str) -> Iterator[str]:
    """How the text reads inside longer base64, which takes bytes in threes: once for each place in a three.

    The characters at either end also depend on the neighbouring bytes, and are left off.
    """
    raw = text.encode(errors="surrogatepass")
    for offset in range(3):
        core = b64encode(bytes(offset) + raw)[(offset * 4 + 2) // 3 : (offset + len(raw)) * 4 // 3]
        if len(core) >= _SHORTEST_BASE64:
            yield core.decode()


def leaves(data: Any) -> Iterator[Any]:
    """The values in nested data, the last first, without None."""
    pending = [data]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif value is not None:
            yield value


class _OwnData(DataShape):
    def structure(self, event: Event, data: Any) -> object:
        """The words that rlmlog itself needs to carry the session on."""
        if not isinstance(data, dict):
            return None
        if isinstance(event, PromptSet):
            return [*data], data.get("name"), data.get("parameters")
        if isinstance(event, SessionStarted | Configured):
            return [*data], [[*spec] for spec in data.get("models", {}).values()]
        if isinstance(event, ModelCalled):
            return [*data], [role for role, _ in data.get("turns", ())], data.get("omit")
        return None


def _needed(event: Event) -> InvalidInput:
    return InvalidInput(f"event {event.seq} needs that text to be read at all: give a longer text")


class _Eraser:
    """Folds the log as it will be, which shows that it still folds and which requests held the text."""

    def __init__(
        self,
        texts: list[str],
        wholes: set[int],
        shapes: list[DataShape],
        salt: Callable[[], str],
        replacements: SpooledLines,
    ) -> None:
        self.found, self._wholes, self._shapes, self._salt = Redaction(), wholes, shapes, salt
        self.replacements = replacements
        self.may_have_left_traces = False
        self.texts, self._mask = texts, partial(Spellings(texts, cut=True).replace, REDACTED)
        self._encoded = [core for text in texts for core in in_base64(text)]
        self._numbers = {text for text in texts if re.fullmatch(r"-?[\d.]+", text)}
        self._state = State()
        self._changed: set[int] = set()
        self._unchanged: dict[int, int] = {}
        """How much of each changed text's beginning stays."""
        self._requests: set[int] = set()
        self._models_changed = False

    def take(self, event: Event, line: bytes) -> None:
        if any(self._mask(fact) != fact for fact in leaves([getattr(event, name, None) for name in _NAMING_FACTS])):
            self.found.in_facts.append(event.seq)
        self.found.sources += sources_named_in(event)
        # An interrupted redaction, or torn bytes that were moved aside, can hold text that the log does not.
        if isinstance(event, Redacted) or (isinstance(event, Recovered) and event.torn_bytes):
            self.may_have_left_traces = True
        is_whole = event.seq in self._wholes or (isinstance(event, Titled) and event.part_of in self._wholes)
        body = NO_BODY if is_whole else lines.map_body(event.body, self._mask)
        held = body != event.body
        if held and body is not NO_BODY and self._structure(event, body) != self._structure(event, event.body):
            raise _needed(event)
        if event.traits.data_is_foreign and self._hides_it(body.data):
            self.found.in_data.append(event.seq)
        if held:
            self.found.events.append(event.seq)
            self._unchanged[event.seq] = len(commonprefix([body.text, event.text]))  # noqa: RUF071
            self.found.agents.add(event.agent)
            if isinstance(event, SessionStarted | Configured):
                self._models_changed |= body.data.get("models") != event.body.data.get("models")
        if isinstance(event, Message) and (held or event.call in self._requests):
            for shape in self._shapes:
                body = msgspec.structs.replace(body, data=shape.without_digests(event, body.data))
            held = body != event.body
        if held or (isinstance(event, MessageSent) and event.quotes in self._changed):
            self._changed.add(event.seq)
        if isinstance(event, ModelCalled) and (held or self._was_built_from_erased(event)):
            self._changed.add(event.seq)  # A retry refers to it.
            self.found.requests.append(event.seq)
            self._requests.add(event.seq)
            body, held = Body(data={**body.data, "sha256": ""}) if body.data else NO_BODY, True
        if isinstance(event, Imported) and self.found.events and isinstance((body.data or {}).get("files"), list):
            # The digest of a source file could confirm a guess too.
            files = [{**file, "sha256": ""} for file in body.data["files"]]
            body = msgspec.structs.replace(body, data={**body.data, "files": files})
            held = body != event.body
        if held:
            self.replacements[event.seq] = lines.erase(line, body, self._salt)
            event.body = body
        try:
            fold(self._state, [event])
        except BrokenRule:
            raise _needed(event) from None

    def _structure(self, event: Event, body: Body) -> list[object]:
        return [shape.structure(event, body.data) for shape in self._shapes]

    def _hides_it(self, data: Any) -> bool:
        return any(map(self._is_in, leaves(data)))

    def _is_in(self, leaf: Any) -> bool:
        if isinstance(leaf, bytes):
            return any(text.encode(errors="surrogatepass") in leaf for text in self.texts)
        return any(core in leaf for core in self._encoded) if isinstance(leaf, str) else str(leaf) in self._numbers

    def _was_built_from_erased(self, call: ModelCalled) -> bool:
        # A call that an embedding framework made has no recipe and no hash.
        if call.erased or call.body.data is None or not self._changed:
            return False
        agent, recipe = self._state.agents[call.agent], msgspec.convert(call.body.data, Recipe)
        parts = [recipe.turns_in, None if recipe.raw else self._state.skills]
        parts += [one.source for one in recipe.slices if one.end > self._unchanged.get(one.source, 0)]
        if recipe.context is not None:
            parts += [agent.prompt, *agent.context[: recipe.context]]
        return self._models_changed or not self._changed.isdisjoint(parts)
