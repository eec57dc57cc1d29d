"""A store that lasts as long as the object."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence

from rlmlog.core.errors import Displaced, SessionLocked
from rlmlog.core.ports.store import Store, Writer

_BATCH_LINES = 1000


class MemoryStore(Store):
    in_memory = True

    def __init__(self) -> None:
        self.logs: dict[str, list[bytes]] = {}
        self.snapshots: dict[str, bytes] = {}
        self.summaries: dict[str, bytes] = {}
        self.writers: dict[str, Writer] = {}

    async def writer(self, session: str) -> Writer:
        if session in self.writers:
            raise SessionLocked(session)
        self.writers[session] = self.new_writer(session)
        return self.writers[session]

    def new_writer(self, session: str) -> Writer:
        return MemoryWriter(self, session)

    async def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        log = self.logs.get(session, [])
        end = len(log)
        for index in range(start - 1, end, _BATCH_LINES):
            yield log[index : min(index + _BATCH_LINES, end)]
            await asyncio.sleep(0)

    async def sessions(self) -> dict[str, bytes | None]:
        return {session: self.summaries.get(session) for session in self.logs}

    async def live(self, sessions: Collection[str]) -> set[str]:
        return self.writers.keys() & sessions

    async def snapshot(self, session: str) -> bytes | None:
        return self.snapshots.get(session)

    async def close(self) -> None:
        self.writers.clear()


class MemoryWriter(Writer):
    def __init__(self, store: MemoryStore, session: str) -> None:
        self._store, self._session = store, session

    def _require_lock(self) -> None:
        if self._store.writers.get(self._session) is not self:
            raise Displaced(self._session)

    async def append(self, first: int, lines: Sequence[bytes]) -> None:
        self._require_lock()
        store, session = self._store, self._session
        if first != len(store.logs.get(session, ())) + 1:
            raise Displaced(session)
        store.logs.setdefault(session, []).extend(lines)
        store.summaries.pop(session, None)

    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        await self.append(seq, [line])
        for replaced, replacement in replacements.items():
            self._store.logs[self._session][replaced - 1] = replacement
        self._store.snapshots.pop(self._session, None)

    async def remove(self) -> None:
        self._require_lock()
        for table in (self._store.logs, self._store.snapshots, self._store.summaries):
            table.pop(self._session, None)

    async def save_snapshot(self, snapshot: bytes) -> None:
        self._require_lock()
        self._store.snapshots[self._session] = snapshot

    async def save_summary(self, summary: bytes) -> None:
        self._require_lock()
        self._store.summaries[self._session] = summary

    async def close(self) -> None:
        if self._store.writers.get(self._session) is self:
            del self._store.writers[self._session]


def open_location(_: str) -> MemoryStore:
    return MemoryStore()
