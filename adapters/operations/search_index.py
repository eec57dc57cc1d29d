"""The text of a followed store, in memory and without case. It only says which events a search need read.

Hits still come from the logs. A session that is damaged, has grown or does not fit is scanned as without the index.
"""

import asyncio
import contextlib
from array import array
from bisect import bisect_right
from collections.abc import AsyncGenerator, Container, Iterator
from operator import attrgetter

from msgspec import Struct
from stringzilla import Str

from rlmlog.adapters.presentation.passages import passages
from rlmlog.core.errors import RlmlogError
from rlmlog.core.events import Event, Redacted
from rlmlog.core.format.lines import split
from rlmlog.core.ports.catalogue import Catalogue
from rlmlog.core.ports.store import Store
from rlmlog.core.spellings import readings
from rlmlog.runtime.catalogue.follower import Edition, Follower, edition_of
from rlmlog.runtime.catalogue.listing import NO_LEDGER
from rlmlog.runtime.log.priority import Priority, at_priority, give_way
from rlmlog.runtime.log.reading import Scan, head_at

Places = Iterator[tuple[int, int, int]]
"""Events: the seq of each, and the bytes of the log at which its line should start and end."""
MOST_BYTES = 512 * 2**20
_OVERHEAD_BYTES, _SHORT_BYTES = 500, 8192
_SESSIONS_A_STEP, _EVENTS_A_STEP = 2000, 32
_ONLY_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() or byte == ord("_") else 32 for byte in range(256))
# The order is of an expression, or the database would walk the whole index of that column for a few rows.
_CHANGED = f"""SELECT id, updated_at, events, CASE WHEN damage = '' AND behind = 0 THEN indexed_head ELSE '' END
               FROM @.sessions WHERE written > $1 AND {NO_LEDGER} ORDER BY updated_at || '', id"""
indexes: dict[Follower | None, "SearchIndex"] = {}


def fold(text: str) -> bytes:
    """Whatever `re` takes for the same letter becomes the same bytes."""
    if text.isascii():
        return text.encode().lower()
    return text.replace("İ", "i").replace("ı", "i").casefold().encode(errors="surrogatepass")  # noqa: RUF001


class _Text(Struct, gc=False):
    """A session's events up to the hash `head`. The text of event `seq` ends at `ends[seq]`."""

    head: str
    folded: bytes
    ends: "array[int]"
    line_ends: "array[int]"
    """The same for its line in the log."""
    vocabulary: bytes
    """Its words, once each. They are a small part of the text, and rule out most sessions."""

    @property
    def size(self) -> int:
        return len(self.folded) + len(self.vocabulary) + 12 * len(self.ends) + _OVERHEAD_BYTES

    def events_with(self, clauses: list[list[bytes]]) -> Places:
        """Those that have a phrase of each clause."""
        text, ends = Str(self.folded), self.ends
        places = {phrase: text.find(phrase) for phrase in clauses[0]}
        while places := {phrase: place for phrase, place in places.items() if place >= 0}:
            seq = bisect_right(ends, min(places.values()))
            start, end = ends[seq - 1], ends[seq]
            if all(any(text.find(phrase, start, end) >= 0 for phrase in clause) for clause in clauses[1:]):
                yield seq, self.line_ends[seq - 1], self.line_ends[seq]
            places = {phrase: place if place >= end else text.find(phrase, end) for phrase, place in places.items()}


class _AnyWord:
    def __contains__(self, word: object) -> bool:
        return True


_ANY_WORD = _AnyWord()


class _Entry(Struct, gc=False):
    session: str
    order: str = ""
    events: int = 0
    head: str = ""
    """Empty if it cannot be indexed."""
    text: _Text | None = None
    words: Container[bytes] = _ANY_WORD
    """The text's vocabulary, if that reaches the head."""

    def may_have(self, phrases: list[bytes]) -> bool:
        if self.words is _ANY_WORD or self.text is None or len(text := self.text.folded) > _SHORT_BYTES:
            return True
        return any(map(text.__contains__, phrases))

    def settle(self) -> None:
        self.words = Str(self.text.vocabulary) if self.text and self.text.head == self.head else _ANY_WORD


class SearchIndex:
    def __init__(self, store: Store, follower: Follower) -> None:
        self._store, self._follower = store, follower
        self._edition, self._updating = Edition(0, 0), asyncio.Lock()
        self._entries: dict[str, _Entry] = {}
        self._newest_first: list[_Entry] = []
        self.size = 0
        """In bytes."""

    @property
    def unread(self) -> int:
        """How many sessions a search has to scan."""
        return sum(entry.words is _ANY_WORD for entry in self._newest_first)

    async def candidates(
        self, catalogue: Catalogue, phrases: list[list[str]], among: Container[str] | None
    ) -> AsyncGenerator[tuple[str, int, Places | None], None]:
        """Newest first: a session, its length, and the events that may have a phrase of each list, or None for all."""
        await self._update(catalogue)
        clauses, entries = [[*map(fold, clause)] for clause in phrases], self._newest_first
        words = [word for one in clauses if len(one) == 1 for word in one[0].translate(_ONLY_WORDS).split()]
        words = sorted({*words}, key=len, reverse=True)[:8]
        start, step = 0, 16
        while some := entries[start : start + step]:
            start, step = start + step, min(2 * step, _SESSIONS_A_STEP)
            if among is not None:
                some = [entry for entry in some if entry.session in among]
            for word in words:
                some = [entry for entry in some if word in entry.words]
            if clauses:  # To yield a short session would take longer than to look into it.
                some = [entry for entry in some if entry.may_have(clauses[0])]
            for entry in some:
                text = entry.text if clauses and entry.words is not _ANY_WORD else None
                yield entry.session, entry.events, text.events_with(clauses) if text else None
            await asyncio.sleep(0)

    async def keep_up(self) -> None:
        """Runs until it is cancelled."""
        follower = self._follower
        while True:
            version = follower.version
            with at_priority(Priority.SPARE):
                with contextlib.suppress(RlmlogError, OSError):
                    await give_way()
                    await follower.ask(self._update)
                for entry in [entry for entry in self._newest_first if entry.words is _ANY_WORD and entry.head]:
                    await self._read(entry)
                    if follower.version != version:
                        break
            await follower.changed(version, None)

    async def _update(self, catalogue: Catalogue) -> None:
        async with self._updating:
            if (edition := await edition_of(catalogue)) == self._edition:
                return
            is_anew = edition.generation != self._edition.generation
            rows = await catalogue.query(_CHANGED, -1 if is_anew else self._edition.changes)
            old, entries = self._entries, {} if is_anew else self._entries
            for count, (session, updated_at, events, head) in enumerate(rows, 1):
                entry = old.get(session) or _Entry(session)
                entries.pop(session, None)  # They stay nearly in order, which makes sorting quick.
                entries[session] = entry
                entry.order, entry.events, entry.head = f"{updated_at}\0{session}", events, head
                if entry.text and entry.text.head != head and (is_anew or not head):  # It may have been erased.
                    self._keep(entry, None)
                entry.settle()
                if not count % _SESSIONS_A_STEP:
                    await asyncio.sleep(0)
            for session in old.keys() - entries.keys() if is_anew else ():
                old[session].head = ""
                self._keep(old[session], None)
            self._edition, self._entries = edition, entries
            self._newest_first = sorted(entries.values(), key=attrgetter("order"))[::-1]

    def _keep(self, entry: _Entry, text: _Text | None) -> None:
        self.size += (text.size if text else 0) - (entry.text.size if entry.text else 0)
        entry.text = text
        entry.settle()

    async def _read(self, entry: _Entry) -> None:
        generation, text = self._edition.generation, None
        with contextlib.suppress(RlmlogError, OSError):
            earlier = entry.text
            if earlier and await head_at(self._store, entry.session, len(earlier.ends) - 1) == earlier.head:
                text = await self._extended(entry, earlier)
            text = text or await self._extended(entry, _Text("", b"", array("I", [0]), array("Q", [0]), b""))
        if generation == self._edition.generation:
            self._keep(entry, text if entry.head else None)
            if text is None:
                entry.head = ""  # It is not tried again until it changes, or an erasure may have made room.

    async def _extended(self, entry: _Entry, text: _Text) -> _Text | None:
        """None if it does not fit, or if what it had has since been erased."""
        room = MOST_BYTES - self.size + (entry.text.size if entry.text else 0)
        pieces, words, head, last = [text.folded], set[bytes](), text.head, entry.events
        ends, line_ends = text.ends[:], text.line_ends[:]
        if room < text.size:
            return None
        await asyncio.sleep(0)
        await give_way()
        async with contextlib.aclosing(Scan(self._store, entry.session, len(ends) - 1, bodies=True).batches()) as scan:
            async for events, lines in scan:
                for event, line in zip(events, lines, strict=True):
                    if event.seq > last:
                        break
                    pieces.append(piece := _searchable(event))
                    if (text.head and isinstance(event, Redacted)) or ends[-1] + len(piece) > room:
                        return None
                    ends.append(ends[-1] + len(piece))
                    line_ends.append(line_ends[-1] + len(line) + 1)
                    words.update(piece.translate(_ONLY_WORDS).split())
                    head = split(line)[1].decode()
                    if not event.seq % _EVENTS_A_STEP:
                        await asyncio.sleep(0)
                if len(ends) > last:
                    break
        text = _Text(head, b"".join(pieces), ends, line_ends, b" ".join([text.vocabulary, *words]))
        return text if text.size <= room else None


def _searchable(event: Event) -> bytes:
    """Each line, once, of each way in which a search reads the event."""
    texts = {passage.text for views in passages(event) for passage in views}
    lines = {line for text in texts for spelling in readings(text) for line in fold(spelling).splitlines()}
    return b"\n".join([*lines, b""])
