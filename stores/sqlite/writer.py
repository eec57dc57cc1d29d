"""Changing one session of an SQLite store, under the lock on its directory."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from rlmlog.core.errors import Displaced, StoreError
from rlmlog.core.ports.store import DONE, Writer
from rlmlog.stores import session_directory
from rlmlog.stores.disk import QUICK_BYTES, failure
from rlmlog.stores.sqlite import queries
from rlmlog.stores.sqlite.connections import StillLocked
from rlmlog.stores.sqlite.queries import SPAN
from rlmlog.stores.sqlite.writing import FilesChanged
from rlmlog.stores.threads import until_done

if TYPE_CHECKING:
    from rlmlog.stores.sqlite.store import SqliteStore

_OUT_OF_STEP = (sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY, sqlite3.SQLITE_MISMATCH)


class SqliteWriter(Writer):
    def __init__(self, store: "SqliteStore", session: str, lock: int) -> None:
        self._store, self._database, self._session = store, store.database, session
        self._lock: int | None = lock
        self._directory = store.session_directory(session)
        self._inode = store.disk.stat(lock).inode
        self._known_changes = len(store.database.changes)
        self._has_backlog = os.path.exists(f"{store.backlog.path}/{session}")
        self._latest_waiting: str | None = None
        self._unsettled = False
        self._key = self._next = 0

    def _require_lock(self) -> None:
        """If the locked directory was removed, another writer can lock a new one."""
        if self._lock is None:
            raise Displaced(self._session)
        if len(self._database.changes) > self._known_changes:
            raise Displaced(self._session, self._database.changes[self._known_changes])
        try:
            inode = self._store.disk.stat(self._directory).inode
        except (FileNotFoundError, NotADirectoryError):
            raise Displaced(self._session, f"{self._directory} was deleted or moved") from None
        if inode != self._inode:
            raise Displaced(self._session, f"{self._directory} was replaced")
        if self._latest_waiting and not os.path.exists(self._latest_waiting):
            raise Displaced(self._session, f"{self._latest_waiting} was deleted or moved")

    def _require_store(self) -> None:
        """Before a write that would otherwise make a new file where the store was."""
        self._database.look_for_change()
        self._require_lock()

    def _span(self, connection: sqlite3.Connection) -> tuple[int, int]:
        """The session's key, or 0 if it has no row, and its last seq."""
        return next(iter(connection.execute(queries.SPAN_OF, (self._session,)).fetchall()), (0, 0))

    def insert(self, connection: sqlite3.Connection, first: int, lines: Sequence[bytes]) -> None:
        self._require_lock()
        if self._has_backlog:
            self._move_backlog_in(connection)
        self._insert(connection, first, lines)

    def _move_backlog_in(self, connection: sqlite3.Connection) -> None:
        backlog, session = self._store.backlog, self._session
        self._next = 0
        if waiting := backlog.firsts(session):
            for first, lines in backlog.appends(session, waiting, self._span(connection)[1] + 1):
                self._insert(connection, first, lines)

    def _insert(self, connection: sqlite3.Connection, first: int, lines: Sequence[bytes]) -> None:
        if first != self._next:
            key, last = self._span(connection)
            if first != last + 1:
                raise Displaced(self._session)
            self._key = key or connection.execute(queries.ADD_SESSION, (self._session,)).lastrowid or 0
        changes, statement = connection.total_changes, queries.INSERT_NEXT if first == self._next else queries.INSERT
        try:
            connection.executemany(statement, enumerate(lines, self._key * SPAN + first))
        except sqlite3.IntegrityError as error:
            # The first seq is taken, or the one before it is not, so nothing was written.
            if error.sqlite_errorcode in _OUT_OF_STEP and connection.total_changes == changes:
                raise Displaced(self._session, f"another program changed {self._store.path}") from None
            raise

    def append(self, first: int, lines: Sequence[bytes]) -> Awaitable[None]:
        alone, self._store.last_appender = self._store.last_appender is self, self
        # A lone statement is its own transaction.
        if alone and first == self._next and self._database.has_written and sum(map(len, lines)) <= QUICK_BYTES:
            insert = partial(self.insert, first=first, lines=lines)
            if self._database.try_write(insert, transaction=len(lines) > 1):
                self._next = first + len(lines)
                return DONE
        return self._append(first, lines)

    async def _append(self, first: int, lines: Sequence[bytes]) -> None:
        self._require_lock()
        # A cancelled append may still be in a shared transaction, which must end before the lock is given up.
        self._unsettled = True
        try:
            await self._store.append(self, first, lines)
        except FilesChanged:
            self._require_lock()
            raise
        except StillLocked:
            self._unsettled, self._has_backlog, self._next = False, True, 0
            self._require_store()
            await self._on_disk(lambda: self._store.backlog.add(self._session, first, lines))
            self._latest_waiting = f"{self._store.backlog.path}/{self._session}/{first}"
        else:
            self._unsettled = False
            await self._drop_backlog()
            self._next = first + len(lines)

    async def _drop_backlog(self) -> None:
        if self._has_backlog:
            self._latest_waiting = None
            await self._on_disk(lambda: self._store.backlog.drop(self._session))
            self._has_backlog = False

    async def _on_disk(self, job: Callable[[], None]) -> None:
        try:
            await self._store.disk.run(job)
        except OSError as error:
            raise failure("write to", f"{self._store.path}.files", error) from error

    async def _settle_backlog(self, *, brief: bool = False) -> None:
        if self._has_backlog:
            self._require_store()
            await self._database.write(self._move_backlog_in, brief=brief)
            await self._drop_backlog()

    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        def replace(connection: sqlite3.Connection) -> None:
            self.insert(connection, seq, [line])
            rows = ((replacement, self._key * SPAN + replaced) for replaced, replacement in replacements.items())
            connection.executemany(queries.REPLACE, rows)
            _drop_caches(connection, self._key)

        await self._store.operator_channel.erase(self._session)
        await self._settle_backlog()
        await self._database.write(replace)
        await self._database.wipe_old_bytes()

    async def remove(self) -> None:
        """The session's row goes last, so that a killed removal leaves it listed."""

        def delete_lines(connection: sqlite3.Connection) -> int:
            self._require_lock()
            key, last = self._span(connection)
            bounds = (key * SPAN, key * SPAN + last)
            connection.execute("DELETE FROM rlmlog_lines WHERE position BETWEEN ? AND ?", bounds)
            _drop_caches(connection, key)
            return key

        disk, forget = self._store.disk, "DELETE FROM rlmlog_sessions WHERE key = ?"
        self._require_store()
        await self._on_disk(lambda: session_directory.remove_agent_files(disk, self._directory))
        await self._drop_backlog()
        if key := await self._database.write(delete_lines):
            await self._database.wipe_old_bytes()
            await self._database.write(lambda connection: connection.execute(forget, (key,)))
        await self._on_disk(lambda: disk.remove_tree(self._directory))

    async def save_snapshot(self, snapshot: bytes) -> None:
        def save(connection: sqlite3.Connection) -> None:
            self._require_lock()
            connection.execute(queries.SAVE_SNAPSHOT, (snapshot, self._session))

        await self._database.write(save, brief=True)

    async def save_summary(self, summary: bytes) -> None:
        self._require_lock()
        await self._settle_backlog(brief=True)
        for key, last in await self._store.reader.read(queries.SPAN_OF, self._session):
            self._store.summaries.append((self._known_changes, key, key * SPAN + last, summary))

    async def close(self) -> None:
        try:
            if self._unsettled and self._lock is not None:
                await until_done(asyncio.ensure_future(self._store.settled()))
            with contextlib.suppress(StoreError):
                await self._settle_backlog(brief=True)
        finally:
            if self._lock is not None:
                self._store.disk.close(self._lock)
                self._lock = None
            self._store.writers.pop(self, None)


def _drop_caches(connection: sqlite3.Connection, key: int) -> None:
    connection.execute("DELETE FROM rlmlog_snapshots WHERE key = ?", (key,))
    connection.execute("DELETE FROM rlmlog_summaries WHERE key = ?", (key,))
