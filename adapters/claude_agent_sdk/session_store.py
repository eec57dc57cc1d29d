"""The SDK's `SessionStore`."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import cast
from weakref import WeakValueDictionary

import claude_agent_sdk as sdk

from rlmlog.adapters.claude_agent_sdk import ids, recording
from rlmlog.adapters.claude_agent_sdk.entries import MAIN, entry_of, to_event
from rlmlog.adapters.claude_agent_sdk.fingerprints import Stamp
from rlmlog.adapters.claude_agent_sdk.mirror import Mirror, summary_data
from rlmlog.adapters.claude_agent_sdk.relatives import Mark, Search, own_marks
from rlmlog.adapters.frameworks.pool import Pool, Pooled, StoreLike
from rlmlog.adapters.importers import shared_calls, values
from rlmlog.adapters.importers.import_index import read_index
from rlmlog.adapters.importers.session_links import SessionLinks
from rlmlog.adapters.importers.steps import CALL_LINK
from rlmlog.core.errors import DamagedLog, InvalidInput, SessionNotFound
from rlmlog.core.events import Custom, Event
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.log.summaries import SUMMARIES

# Reading one event back reads the rest of its commit, and a fork's whole history comes as one batch.
_ENTRIES_A_COMMIT = 100


class SessionStore(Pooled[Mirror], sdk.SessionStore):
    """The SDK's sessions in `store`: a store, which stays open, or a location such as `sqlite:agents.db`."""

    def __init__(self, store: StoreLike) -> None:
        self._pool = Pool(store, Mirror)
        self._search, self._settling = Search(), asyncio.Lock()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._appended: WeakValueDictionary[str, Mirror] = WeakValueDictionary()
        """The views that the pool still has of the sessions that were appended to here."""

    @staticmethod
    def log_id(key: sdk.SessionKey | sdk.SessionListSubkeysKey) -> str:
        """The session that holds the conversation, for `replay` and the command line."""
        if not isinstance(key, dict) or not {"project_key", "session_id"} <= key.keys():
            raise InvalidInput(f"a key must be a dict with a project_key and a session_id, not {key!r:.80}")
        return ids.log_id(key["project_key"], key["session_id"])

    async def append(self, key: sdk.SessionKey, entries: list[sdk.SessionStoreEntry]) -> None:
        session, subpath = self.log_id(key), _subpath(key)
        if events := [to_event(subpath, entry) for entry in entries]:
            await self._in_turn(session, partial(self._append, session, key["session_id"], subpath, events))

    async def load(self, key: sdk.SessionKey) -> list[sdk.SessionStoreEntry] | None:
        entries = await self._pool.read(self.log_id(key), lambda view: view.load(_subpath(key)))
        return cast(list[sdk.SessionStoreEntry] | None, entries)

    async def list_subkeys(self, key: sdk.SessionListSubkeysKey) -> list[str]:
        return await self._pool.read(self.log_id(key), lambda view: [one for one in view.lines if one != MAIN])

    async def delete(self, key: sdk.SessionKey) -> None:
        """Remove the session with its text and its spend. A subpath is only hidden from the SDK."""
        session, subpath = self.log_id(key), _subpath(key)

        async def hide() -> None:
            if await self._pool.read(session, lambda view: subpath in view.lines):
                await self._pool.write(session, lambda view, _: [view.event("deleted", {"subpath": subpath})])

        await self._in_turn(session, partial(self._pool.remove, session) if subpath == MAIN else hide)

    async def list_sessions(self, project_key: str) -> list[sdk.SessionStoreListEntry]:
        listed = await self._pool.on_own_loop(self._list, project_key)
        return [{"session_id": id, "mtime": stamp.mtime} for _, id, stamp in listed]

    async def list_session_summaries(self, project_key: str) -> list[sdk.SessionSummaryEntry]:
        async def summaries() -> list[sdk.SessionSummaryEntry]:
            found: list[sdk.SessionSummaryEntry] = []
            for session, id, stamp in await self._list(project_key):
                with suppress(SessionNotFound, DamagedLog):  # The SDK loads a listed session that has no summary.
                    events = await reading.fetch(self._pool.store, session, stamp.summary_seqs)
                    entries = [entry_of(events[seq]) or {} for seq in stamp.summary_seqs]
                    found.append({"session_id": id, "mtime": stamp.mtime, "data": summary_data(entries, {})})
            return found

        return await self._pool.on_own_loop(summaries)

    async def _in_turn(self, session: str, work: Callable[[], Awaitable[None]]) -> None:
        """An append has several steps, and a session's appends must land in the order of the calls."""

        async def in_turn() -> None:
            async with self._turns.setdefault(session, asyncio.Lock()):
                await work()

        await self._pool.on_own_loop(in_turn)

    async def _append(self, session: str, session_id: str, subpath: str, events: list[Custom]) -> None:
        """A batch that may repeat calls is written with a gap that keeps the session out of the store's totals.

        The relatives are read before, to know that, and again after, as another writer may have been as quick.
        """
        store, found = self._pool.store, set[Mark]()
        written: list[Mirror] = []

        def decide(view: Mirror, journal: Journal) -> Iterable[Event]:
            written.append(view)
            if not view.seq:  # The pool would begin it as an embedded session.
                journal.stage(recording.begin(view, journal, session_id, events))
            unseen = view.unseen(subpath, events)
            for start in range(0, len(unseen), _ENTRIES_A_COMMIT):
                journal.stage(
                    recording.append(view, journal, subpath, unseen[start : start + _ENTRIES_A_COMMIT], found)
                )
            return ()

        if earlier := self._appended.get(session):
            await earlier.relatives.catch_up(store)
        await self._pool.write(session, decide)
        view = self._appended[session] = written[-1]
        if not (found or view.is_unsettled):
            return
        relatives = view.relatives
        if not relatives.are_known and view.first_call:
            relatives.add(values.session_id(session_id))  # Where an import of its files would be.
            candidates = await self._search.candidates(store, session, view.first_call, view.index)
            relatives.forget_strangers()
            await relatives.consider(store, candidates, view.index, found)
            relatives.are_known = True
        await relatives.consider(store, self._search.starting_with(found) - {session}, view.index, found)
        await relatives.catch_up(store)
        if view.is_unsettled or relatives.having(found):
            if others := relatives.having(own_marks(view.index)):
                async with self._settling:
                    await self._settle(session, others, {session, *filter(relatives.is_live, others)})
            await self._record(session, shared_calls.Settlement(), concludes=True)

    async def _settle(self, session: str, others: set[str], live: set[str]) -> None:
        """Bill each call that the session shares with the others once, as an import does."""
        store = self._pool.store
        for other in others:
            if view := self._appended.get(other):
                view.relatives.add(session)
        held = {one: await read_index(store, one) for one in sorted({session, *others})}
        links = SessionLinks(dict.fromkeys(held, CALL_LINK), Counter(), {}, {}, live)
        for one, settlement in shared_calls.plan(held, links).items():
            if one in live:
                await self._record(one, settlement, concludes=False)
            else:
                await shared_calls.record(store, one, held[one], settlement)

    async def _record(self, session: str, settlement: shared_calls.Settlement, *, concludes: bool) -> None:
        def decide(view: Mirror, journal: Journal) -> Iterable[Event]:
            if not view.seq:
                raise SessionNotFound(f"session {session} was removed")
            for events, key, at in recording.settle(view, journal, settlement, concludes=concludes):
                journal.stage(view.applying(events), key=key, at=at)
            return ()

        with suppress(SessionNotFound):
            await self._pool.write(session, decide)

    async def _list(self, project_key: str) -> list[tuple[str, str, Stamp]]:
        """Each of the project's sessions that has a main transcript, with the SDK's id for it."""
        store, suffix, listed = self._pool.store, ids.project_suffix(project_key), []
        for session, cached in (await store.sessions()).items():
            # One session that is damaged, or was just removed, must not hide the others.
            with suppress(SessionNotFound, DamagedLog):
                if session.endswith(suffix) and (stamp := Stamp.of(await self._fingerprint(session, cached))).mtime:
                    listed.append((session, ids.plain_id(session) or await self._stored_id(session), stamp))
        return listed

    async def _fingerprint(self, session: str, cached: bytes | None) -> str | None:
        if summary := SUMMARIES.unpack(cached):
            return summary.fingerprint
        if session in self._appended:
            return await self._pool.read(session, lambda view: view.fingerprint)
        return (await replay(self._pool.store, session)).fingerprint

    async def _stored_id(self, session: str) -> str:
        async with aclosing(reading.events(self._pool.store, session, limit=8)) as events:
            async for event in events:
                if isinstance(event, Custom) and event.kind.endswith(".opened") and event.body.data:
                    return str(event.body.data["session_id"])
        raise SessionNotFound(f"the id that the SDK has for {session} was erased")


def _subpath(key: sdk.SessionKey) -> str:
    subpath = key.get("subpath")
    if subpath is not None and not (isinstance(subpath, str) and subpath):
        raise InvalidInput(f"subpath must be a str that is not empty, or be left out, not {subpath!r:.40}")
    return subpath or MAIN
