"""Every session in one SQLite file, a row an event. Appends to different sessions share one fsync."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rlmlog.core.errors import Displaced, SessionLocked, StoreError
from rlmlog.core.ports.store import DONE, Store, Writer
from rlmlog.core.text import check_session_id
from rlmlog.stores.disk import QUICK_BYTES, QUICK_SESSIONS, Disk, failure
from rlmlog.stores.sqlite.bulk_reads import Rows
from rlmlog.stores.sqlite.database import Busy, SqliteDatabase, TooLarge
from rlmlog.stores.sqlite.line_ranges import lines_between
from rlmlog.stores.threads import until_done

# A row's position is its session's key times SPAN, plus its seq: one B-tree, with each session's rows together.
SPAN = 1 << 32

_LAST = "SELECT max(position) FROM rlmlog_lines WHERE position > {0} << 32 AND position < ({0} + 1) << 32"
_SPAN_OF = f"SELECT key, ifnull(({_LAST.format('key')}), 0) % {SPAN} FROM rlmlog_sessions WHERE id = ?"
"""A session's key and its last seq."""
_SUMMARIES = f"""SELECT id, CAST(summary AS BLOB) FROM rlmlog_sessions AS s LEFT JOIN rlmlog_summaries AS cached
                 ON cached.key = s.key AND cached.position = ({_LAST.format("s.key")})"""
_SNAPSHOT = "SELECT CAST(snapshot AS BLOB) FROM rlmlog_snapshots JOIN rlmlog_sessions USING (key) WHERE id = ?"
_ADD_SESSION = "INSERT INTO rlmlog_sessions (id) VALUES (?)"
_INSERT = "INSERT INTO rlmlog_lines VALUES (?, CAST(? AS TEXT))"


class _Append(NamedTuple):
    writer: "_SqliteWriter"
    first: int
    lines: Sequence[bytes]
    done: asyncio.Future[None]


class SqliteStore(Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(path)
        self.disk = Disk()
        self.database = SqliteDatabase(self.path, f"{self.path}.files", self.disk)
        self.writers: dict[Writer, None] = {}
        self.last_appender: Writer | None = None
        self.summaries: list[tuple[int, int, bytes]] = []
        self._waiting: list[_Append] = []
        self._flusher: asyncio.Task[None] | None = None

    def directory(self, session: str) -> Path:
        return Path(f"{self.path}.files/{check_session_id(session)}")

    async def writer(self, session: str) -> Writer:
        await self.database.write(lambda _: None, quick=True, transaction=False)
        try:
            lock = self.disk.lock_directory(str(self.directory(session)))
        except OSError as error:
            raise failure("write to", str(self.directory(session)), error) from error
        if lock is None:
            raise SessionLocked(session)
        writer = _SqliteWriter(self, session, lock)
        self.writers[writer] = None
        return writer

    async def append(self, writer: "_SqliteWriter", first: int, lines: Sequence[bytes]) -> None:
        self._waiting.append(_Append(writer, first, lines, done := asyncio.get_running_loop().create_future()))
        if self._flusher is None:
            self._flusher = asyncio.create_task(self._flush())
            self._flusher.add_done_callback(self._drop_unwritten)
        await done

    async def _flush(self) -> None:
        while self._waiting:
            group = list(self._waiting)
            outcomes: Sequence[Exception | None]
            try:
                quick = sum(len(line) for append in group for line in append.lines) <= QUICK_BYTES
                outcomes = await self.database.write(partial(self._insert_group, group), quick=quick)
            except Exception as error:
                outcomes = [error] * len(group)
            self._answer(outcomes)
        self._flusher = None

    def _drop_unwritten(self, flusher: asyncio.Task[None]) -> None:
        """A program that cancels all its tasks cancels this one too, perhaps before its first step."""
        if self._flusher is flusher:
            self._flusher = None
            cancelled = StoreError(f"a write to {self.path} was cancelled: open the session again")
            self._answer([cancelled] * len(self._waiting))

    def _answer(self, outcomes: Sequence[Exception | None]) -> None:
        """Tell the appends that have waited longest how they ended."""
        for append, outcome in zip(self._waiting, outcomes, strict=False):
            if append.done.cancelled():
                continue
            if outcome is None:
                append.done.set_result(None)
            else:
                append.done.set_exception(outcome)
        del self._waiting[: len(outcomes)]

    def _insert_group(self, group: list[_Append], connection: sqlite3.Connection) -> list[Displaced | None]:
        outcomes: list[Displaced | None] = []
        for writer, first, lines, _ in group:
            try:
                writer.insert(connection, first, lines)
                outcomes.append(None)
            except Displaced as refusal:
                outcomes.append(refusal)
        self.write_summaries(connection)
        return outcomes

    def write_summaries(self, connection: sqlite3.Connection) -> None:
        """Summaries ride on the next transaction, so closing a session costs no fsync of its own."""
        while self.summaries:
            connection.execute("REPLACE INTO rlmlog_summaries VALUES (?, ?, ?)", self.summaries.pop(0))

    async def _save_summaries(self) -> None:
        if self.summaries:
            with contextlib.suppress(StoreError):  # They are caches, so a full disk stops no listing and no close.
                await self.database.write(self.write_summaries)

    async def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        for key, last in await self.database.read(_SPAN_OF, session):
            async with contextlib.aclosing(
                lines_between(self.database, key * SPAN + min(start, SPAN), key * SPAN + last)
            ) as found:
                async for lines in found:
                    yield lines

    async def sessions(self) -> dict[str, bytes | None]:
        await self._save_summaries()
        many = await self.database.read("SELECT 1 FROM rlmlog_sessions LIMIT 1 OFFSET ?", QUICK_SESSIONS)
        rows = await (self.database.read_in_bulk(_SUMMARIES) if many else self._read_any_size(_SUMMARIES))
        return {session.decode(): summary for session, summary in rows}

    async def snapshot(self, session: str) -> bytes | None:
        rows = await self._read_any_size(_SNAPSHOT, session)
        return rows[0][0] if rows else None

    async def _read_any_size(self, statement: str, *arguments: object) -> Rows:
        try:
            return await self.database.read(statement, *arguments)
        except TooLarge:
            return await self.database.read_in_bulk(statement, *arguments)

    async def locate(self, session: str, seq: int) -> str:
        return f"{self.path}, view rlmlog_events"

    async def close(self) -> None:
        for writer in list(self.writers):
            await writer.close()
        try:
            await self._save_summaries()
        finally:
            await self.database.close()


def _span_of(session: str, connection: sqlite3.Connection) -> tuple[int, int] | None:
    return next(iter(connection.execute(_SPAN_OF, (session,)).fetchall()), None)


class _SqliteWriter(Writer):
    def __init__(self, store: SqliteStore, session: str, lock: int) -> None:
        self._store, self._session = store, session
        self._lock: int | None = lock
        self._directory = str(store.directory(session))
        self._inode = store.disk.stat(lock).inode
        self._unsettled = False
        self._key = self._next = 0

    def _require_lock(self) -> None:
        """If the locked directory was removed, another writer can lock a new one."""
        try:
            inode = self._store.disk.stat(self._directory).inode
        except FileNotFoundError:
            inode = None
        if self._lock is None or inode != self._inode:
            raise Displaced(self._session)

    def insert(self, connection: sqlite3.Connection, first: int, lines: Sequence[bytes]) -> int:
        self._require_lock()
        if first != self._next:
            key, last = _span_of(self._session, connection) or (None, 0)
            if first != last + 1:
                raise Displaced(self._session)
            self._key = key or connection.execute(_ADD_SESSION, (self._session,)).lastrowid or 0
        changes = connection.total_changes
        try:
            connection.executemany(_INSERT, enumerate(lines, self._key * SPAN + first))
        except sqlite3.IntegrityError as error:
            # Another writer has taken the first seq, so nothing was written.
            if error.sqlite_errorcode == sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY and connection.total_changes == changes:
                raise Displaced(self._session) from None
            raise
        return self._key

    def append(self, first: int, lines: Sequence[bytes]) -> Awaitable[None]:
        alone, self._store.last_appender = self._store.last_appender is self, self
        # A lone statement is its own transaction.
        if alone and first == self._next and sum(map(len, lines)) <= QUICK_BYTES:
            insert = partial(self.insert, first=first, lines=lines)
            if self._store.database.try_write(insert, transaction=len(lines) > 1):
                self._next = first + len(lines)
                return DONE
        return self._append(first, lines)

    async def _append(self, first: int, lines: Sequence[bytes]) -> None:
        # A cancelled append may still be in a shared transaction, which must end before the lock is given up.
        self._unsettled = True
        await self._store.append(self, first, lines)
        self._unsettled, self._next = False, first + len(lines)

    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        def replace(connection: sqlite3.Connection) -> None:
            key = self.insert(connection, seq, [line])
            self._store.write_summaries(connection)  # So that none that holds the text is written later.
            rows = ((replacement, key * SPAN + replaced) for replaced, replacement in replacements.items())
            connection.executemany("UPDATE rlmlog_lines SET line = CAST(? AS TEXT) WHERE position = ?", rows)
            _drop_caches(connection, key)

        await self._store.database.write(replace)
        # Splitting a page can leave stale copies of rows in its unused part; only a rebuild removes those.
        await self._store.database.write(lambda connection: connection.execute("VACUUM"), transaction=False)
        await self._store.database.write(_empty_wal, transaction=False)

    async def remove(self) -> None:
        def delete(connection: sqlite3.Connection) -> None:
            self._require_lock()
            self._store.write_summaries(connection)
            if span := _span_of(self._session, connection):
                bounds = (span[0] * SPAN, span[0] * SPAN + span[1])
                connection.execute("DELETE FROM rlmlog_lines WHERE position BETWEEN ? AND ?", bounds)
                connection.execute("DELETE FROM rlmlog_sessions WHERE key = ?", span[:1])
                _drop_caches(connection, span[0])

        await self._store.database.write(delete)
        try:
            await self._store.disk.run(lambda: self._store.disk.remove_tree(self._directory))
        except OSError as error:
            raise failure("remove", self._directory, error) from error

    async def save_snapshot(self, snapshot: bytes) -> None:
        query = "REPLACE INTO rlmlog_snapshots SELECT key, ? FROM rlmlog_sessions WHERE id = ?"
        await self._store.database.write(lambda connection: connection.execute(query, (snapshot, self._session)))

    async def save_summary(self, summary: bytes) -> None:
        self._require_lock()
        for key, last in await self._store.database.read(_SPAN_OF, self._session):
            self._store.summaries.append((key, key * SPAN + last, summary))

    async def close(self) -> None:
        try:
            if self._unsettled and self._lock is not None:
                release = self._store.database.write(lambda _: self._release(), transaction=False)
                await until_done(asyncio.ensure_future(release))
        finally:
            self._release()
            self._store.writers.pop(self, None)

    def _release(self) -> None:
        if self._lock is not None:
            self._store.disk.close(self._lock)
            self._lock = None


def _drop_caches(connection: sqlite3.Connection, key: int) -> None:
    connection.execute("DELETE FROM rlmlog_snapshots WHERE key = ?", (key,))
    connection.execute("DELETE FROM rlmlog_summaries WHERE key = ?", (key,))


def _empty_wal(connection: sqlite3.Connection) -> None:
    if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
        raise Busy
