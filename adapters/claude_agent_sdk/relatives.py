"""Finds the sessions that have some of a conversation's calls too: its source, its forks, and imports of its files.

The store is searched once, at a conversation's first call. From then on only what those few logs gain is read.
"""

from collections import defaultdict
from contextlib import aclosing, suppress

from rlmlog.adapters.importers.import_index import (
    COPY,
    FROM_COPY,
    MISSING,
    ImportedReply,
    ImportIndex,
    add_to_index,
    gap_key,
)
from rlmlog.adapters.importers.reconciling import prompt_counts
from rlmlog.adapters.importers.session_links import LIVE, SessionLinks
from rlmlog.adapters.importers.steps import CALL_LINK, WEAK, ReplyStep, Source, SourceAgent, Transcript
from rlmlog.core import missing
from rlmlog.core.errors import DamagedLog, SessionNotFound
from rlmlog.core.events import ROOT, Event, Gap, Imported, Message, Metered, SessionStarted, UsageCorrected
from rlmlog.core.format.lines import split
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import NOTHING
from rlmlog.runtime.catalogue.listing import sessions
from rlmlog.runtime.log.reading import Scan, head_at

Mark = tuple[str, tuple[int, ...]]
"""A call's id and prompt counts, or the id of an agent or a tool call. Settling needs one in common."""


def call_id(reply: ImportedReply) -> str:
    return reply.call.removesuffix(WEAK)


def marks(index: ImportIndex, event: Event) -> list[Mark]:
    """Those of an event that the index has taken in. A gap has the mark of what would fill it."""
    if isinstance(event, Gap) and event.reason == missing.AGENT:
        name = (event.key or "").removeprefix(gap_key(event.agent, ""))
        return [] if (name, event.agent) == (MISSING, ROOT) else [(event.agent if name == MISSING else name, ())]
    if isinstance(event, UsageCorrected) and event.key not in (COPY, FROM_COPY):
        return _of_reply(index.by_seq.get(event.of))
    if isinstance(event, Metered):
        calls = event.tool_calls if isinstance(event, Message) else ()
        return [*_of_reply(index.by_seq.get(event.seq)), *((call, ()) for call in calls)]
    return []


def _of_reply(reply: ImportedReply | None) -> list[Mark]:
    if reply is None or reply.own.usage in (None, NOTHING):
        return []
    return [(call_id(reply), prompt_counts(reply.own.usage)), *([(reply.agent, ())] if reply.agent != ROOT else [])]


class _Relative:
    def __init__(self) -> None:
        self.seq, self.head, self.index = 0, "", ImportIndex()
        self.marks: set[Mark] = set()
        self.is_imported = self.is_live = False

    async def follow(self, store: Store, session: str) -> None:
        async with aclosing(Scan(store, session, self.seq, bodies=False).batches()) as scanned:
            async for events, lines in scanned:
                for event in events:
                    add_to_index(self.index, event)
                    if isinstance(event, SessionStarted):
                        self.is_imported = event.mode == "imported"
                    elif isinstance(event, Imported):
                        self.is_live = event.fingerprint.startswith(LIVE)
                    elif self.is_imported:
                        self.marks.update(marks(self.index, event))
                self.seq, self.head = events[-1].seq, split(lines[-1])[1].decode()


class Relatives:
    def __init__(self) -> None:
        self.are_known = False
        self._followed: dict[str, _Relative] = {}
        self._strangers: dict[str, list[Mark]] = {}
        """Candidates that had nothing in common, with the marks of their first calls. Relays reuse a call's id."""

    def add(self, session: str) -> None:
        self._followed.setdefault(session, _Relative())

    def is_live(self, session: str) -> bool:
        return self._followed[session].is_live

    def may_have(self, found: set[Mark]) -> bool:
        return not self.are_known or bool(self.having(found))

    def having(self, found: set[Mark]) -> set[str]:
        return {session for session, relative in self._followed.items() if not found.isdisjoint(relative.marks)}

    async def catch_up(self, store: Store) -> None:
        for session in list(self._followed):
            self._followed[session] = await _caught_up(store, session, self._followed[session])

    async def consider(self, store: Store, candidates: set[str], index: ImportIndex, found: set[Mark]) -> None:
        """Follow those of them that have one of the index's calls or agents. `found` are its newest marks."""
        own: set[Mark] | None = None
        for session in sorted(candidates - self._followed.keys()):
            if (first := self._strangers.get(session)) and found.isdisjoint(first):
                continue
            own = own_marks(index) if own is None else own
            relative = await _caught_up(store, session, _Relative())
            if own.isdisjoint(relative.marks):
                paid = (_of_reply(reply) for reply in relative.index.replies.values() if reply.agent == ROOT)
                self._strangers[session] = next(filter(None, paid), [])
            else:
                self._followed[session] = relative

    def forget_strangers(self) -> None:
        self._strangers.clear()


def own_marks(index: ImportIndex) -> set[Mark]:
    found = {mark for reply in index.replies.values() for mark in _of_reply(reply)}
    return found.union(*(marks(index, gap) for gap in index.gaps.values()))


async def _caught_up(store: Store, session: str, relative: _Relative) -> _Relative:
    if relative.seq and await head_at(store, session, relative.seq) != relative.head:  # It was removed.
        relative = _Relative()
    # A damaged session is left out of the store's totals, so it pays for nothing.
    with suppress(DamagedLog, SessionNotFound):
        await relative.follow(store, session)
        return relative
    return _Relative()


class Search:
    """Looks through the store as an import does, and remembers each session's first call."""

    def __init__(self) -> None:
        self._by_first_call: dict[str, set[str]] = {}

    async def candidates(self, store: Store, session: str, first: ImportedReply, index: ImportIndex) -> set[str]:
        links = SessionLinks.of(await sessions(store), [])
        by_first_call = defaultdict(set)
        for other, link in links.links.items():
            by_first_call[link.removeprefix(CALL_LINK)].add(other)
        self._by_first_call = by_first_call
        replies = [ReplyStep(one.key, one.at, [], call=one.call) for one in index.replies.values()]
        source = Source(session, [], first_call=(call_id(first), first.at))
        ties = links.ties(source, Transcript([SourceAgent(steps=[*replies])]))
        family = next(links.families({session: ties}))
        return {other for other in family if other != session and links.links[other].startswith(CALL_LINK)}

    def starting_with(self, found: set[Mark]) -> set[str]:
        """A copy may start in the middle of its original, and may have reached the store before it."""
        return set().union(*(self._by_first_call.get(id, ()) for id, counts in found if counts))
