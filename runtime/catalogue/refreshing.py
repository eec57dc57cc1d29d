"""Bringing a catalogue up to date before it answers, so that no answer is stale."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from rlmlog.core.errors import RlmlogError, SessionNotFound
from rlmlog.core.ports.catalogue import (
    Catalogue,
    CatalogueEntry,
    CatalogueUnavailable,
    SessionRow,
    Staleness,
    ToolCallRow,
)
from rlmlog.core.ports.store import Store, check_store
from rlmlog.core.progress import Progress, no_progress
from rlmlog.runtime.catalogue.rows import EarlierRowsChanged, Indexer, summary_entry
from rlmlog.runtime.log.reading import Scan, head_at
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.log.summaries import SUMMARIES, Summary, summarise
from rlmlog.stores.catalogue.sqlite import SqliteCatalogue

T = TypeVar("T")
progress: ContextVar[Progress] = ContextVar("catalogue progress", default=no_progress)
"""Is told how many sessions have been read, and how many are due."""

_BATCH_SESSIONS, _BATCH_ROWS = 2000, 50_000
_ATTEMPTS = 4
_SUMMARIES_A_REPLAY = 50
"""Fetching this many saved summaries takes about as long as replaying a short session."""
_NO_EVENTS = "it has no events: a fork, copy or rm was stopped half-way, or its log was deleted. rm removes the rest"
_in_memory: WeakKeyDictionary[Store, Catalogue] = WeakKeyDictionary()


async def ask_afresh(store: Store, question: Callable[[Catalogue], Awaitable[T]], *, calls: bool = False) -> T:
    """The answer from an up-to-date catalogue. Without `calls`, it may read only sessions, labels and gaps."""
    if (shared := check_store(store).catalogue()) is not None:
        with contextlib.suppress(CatalogueUnavailable):
            answer = await _ask(store, shared, question, calls)
            _in_memory.pop(store, None)
            return answer
    seed = shared.seed() if shared else None
    if store not in _in_memory:
        _in_memory[store] = SqliteCatalogue(None, seed)
    with contextlib.suppress(CatalogueUnavailable):
        return await _ask(store, _in_memory[store], question, calls)
    return await _ask(store, SqliteCatalogue(None), question, calls)  # No other task can get in this one's way.


async def build_catalogue(store: Store, *, rebuild: bool = False) -> str:
    """Bring the store's own catalogue up to date, also if the store is small. Returns where it is."""
    if (shared := check_store(store).catalogue()) is None:
        raise CatalogueUnavailable("this kind of store keeps its catalogue only in memory: copy --all it to SQLite")

    async def location(catalogue: Catalogue) -> str:
        return catalogue.location

    with contextlib.suppress(CatalogueUnavailable):  # A file that proves damaged is deleted.
        if rebuild:
            await forget_all(shared)
        return await _ask(store, shared, location, calls=True, create=True)
    return await _ask(store, shared, location, calls=True, create=True)


async def index_ahead(store: Store, sessions: Collection[str]) -> None:
    """Do these sessions' share of the next refresh, as several processes may at once."""
    with contextlib.suppress(CatalogueUnavailable):
        if (shared := store.catalogue()) is not None:
            stale = await shared.stale(store, calls=True, create=False)
            share = {session: stamp for session in sessions if (stamp := stale.stamps.get(session)) is not None}
            await _Refresh(store, shared, stale._replace(stamps=share), calls=True).run()


async def forget_all(catalogue: Catalogue) -> None:
    await catalogue.forget([session for (session,) in await catalogue.query("SELECT id FROM @.sessions")])


async def _ask(
    store: Store, catalogue: Catalogue, question: Callable[[Catalogue], Awaitable[T]], calls: bool, create: bool = False
) -> T:
    for _ in range(_ATTEMPTS):
        stale = await catalogue.stale(store, calls=calls, create=create)
        if gone := [session for session, stamp in stale.stamps.items() if stamp is None]:
            await catalogue.forget(gone)
        elif await _Refresh(store, catalogue, stale, calls).run():
            if stale.overall:
                await catalogue.note(stale.generation, stale.overall)
            answer = await question(catalogue)
            # An erasure takes a session's rows away, and the answer may then lack them.
            if await catalogue.query("SELECT 1 FROM @.state WHERE generation = $1", stale.generation):
                return answer
    raise CatalogueUnavailable("others keep changing the catalogue: try again")


class _Refresh:
    def __init__(self, store: Store, catalogue: Catalogue, stale: Staleness, calls: bool) -> None:
        self._store, self._catalogue, self._stale, self._calls = store, catalogue, stale, calls
        self._saved: Mapping[str, bytes | None] = {}

    async def run(self) -> bool:
        """False if it must start again."""
        due = sorted(self._stale.stamps)
        if len(due) * _SUMMARIES_A_REPLAY > self._stale.sessions > 0:
            self._saved = await self._store.sessions()
        # Whoever gets ahead of us twice has read the log after we began, so those rows are fresh enough.
        lost = await self._update(await self._update(due))
        rows = await self._known(lost[:_BATCH_SESSIONS]) if lost else {}
        return all(session in rows and not (self._calls and rows[session].behind) for session in lost)

    async def _update(self, sessions: list[str]) -> list[str]:
        """Returns those that someone else wrote first."""
        lost: list[str] = []
        for start in range(0, len(sessions), _BATCH_SESSIONS):
            batch = sessions[start : start + _BATCH_SESSIONS]
            known, entries, size = await self._known(batch), list[CatalogueEntry](), 0
            for done, session in enumerate(batch, start + 1):
                if entry := await self._entry(session, known.get(session)):
                    entries.append(entry)
                    size += len(entry.calls) + len(entry.tool_calls)
                if entries and (size > _BATCH_ROWS or session == batch[-1]):
                    lost += await self._catalogue.write(self._stale.generation, entries)
                    entries, size = [], 0
                if not done % 100:
                    await asyncio.sleep(0)
                progress.get()(done, len(sessions))
        self._saved = {}
        return lost

    async def _known(self, sessions: Sequence[str]) -> dict[str, SessionRow]:
        rows = await self._catalogue.query(f"SELECT * FROM @.sessions WHERE id IN ({marks(sessions)})", *sessions)
        return {row[0]: SessionRow(*row) for row in rows}

    async def _entry(self, session: str, known: SessionRow | None) -> CatalogueEntry | None:
        """None if the session's rows are right as they are."""
        stamp, revision = self._stale.stamps[session] or "", int.from_bytes(os.urandom(7))
        is_unchanged = known is not None and stamp != "" and known.stamp == stamp
        if known and is_unchanged and not (self._calls and known.behind):
            return None
        try:
            lost_end = ""
            saved = known.summary if known and is_unchanged else self._saved.get(session)
            if (summary := SUMMARIES.unpack(saved)) is None:
                state = await replay(self._store, session)
                # What is wrong with a log's end also depends on its caches, so it is judged anew each time.
                summary, stamp = await summarise(self._store, session, state), "" if state.tail else stamp
                lost_end = str(state.tail) if state.tail and state.tail.is_loss else ""
            summary.session = session
            entry = summary_entry(summary, stamp, revision, known)
            entry.sessions[0].damage = lost_end
            if self._calls and entry.sessions[0].behind:
                try:
                    await self._index(entry)
                except EarlierRowsChanged:
                    entry.sessions[0].indexed = 0
                    await self._index(entry)
        except RlmlogError as error:
            reason = _NO_EVENTS if isinstance(error, SessionNotFound) else str(error).partition("\n")[0]
            if isinstance(error, CatalogueUnavailable):
                raise
            if isinstance(error, SessionNotFound) and session not in await self._store.sessions():
                if known:  # It was removed meanwhile.
                    await self._catalogue.forget([session])
                return None
            entry = summary_entry(Summary(session, "damaged", reason), "", revision, known)
        row = entry.sessions[0]
        return None if known and replace(row, revision=known.revision, written=known.written) == known else entry

    async def _index(self, entry: CatalogueEntry) -> None:
        row, waiting = entry.sessions[0], []
        if row.indexed:
            if row.indexed >= row.events or await head_at(self._store, row.id, row.indexed) != row.indexed_head:
                raise EarlierRowsChanged
            query = "SELECT * FROM @.tool_calls WHERE session = $1 AND outcome IS NULL ORDER BY seq, position"
            waiting = [ToolCallRow(*values) for values in await self._catalogue.query(query, row.id)]
        indexer = Indexer(entry, waiting)
        async with aclosing(Scan(self._store, row.id, row.indexed, bodies=False).batches()) as scanned:
            async for events, lines in scanned:
                wanted = row.events - row.indexed  # What was written since the summary waits for the next refresh.
                indexer.take(events[:wanted], lines[:wanted])
                if row.indexed == row.events:
                    break
        if row.indexed < row.events:
            await replay(self._store, row.id, cache=False)  # It says what is wrong, if the log was not just replaced.
            row.stamp = ""
        indexer.finish()


def marks(values: Sequence[object], first: int = 1) -> str:
    return ", ".join(f"${number}" for number in range(first, first + len(values)))
