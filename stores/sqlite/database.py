"""The connections to one SQLite file.

While anyone writes, the file is in WAL mode with an fsync for each commit. The last writer to leave turns it back
into one plain file, which reads from read-only media.

SQLite before 3.51.3 can lose commits when one connection writes while another checkpoints. Checkpoints happen inside
a commit or a close, so every writer holds one file lock across those.

A change of mode rewrites only the header, which lies within one sector, so it is made without a rollback journal:
after a kill, a journal left on disk would shut out every reader until the next writer came.
"""

import asyncio
import contextlib
import errno
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from rlmlog.core.errors import NewerFormat, StoreError
from rlmlog.stores.disk import QUICK_BYTES, Disk, Stat, failure
from rlmlog.stores.per_loop import PerLoop
from rlmlog.stores.sqlite.bulk_reads import ReadConnection, Rows, fetch_all
from rlmlog.stores.sqlite.process_forks import disconnect_at_forks

T = TypeVar("T")
C = TypeVar("C", bound=sqlite3.Connection)
Job = Callable[[sqlite3.Connection], T]

LAYOUT = 1
_PATIENCE_SECONDS = 30
# Measured: larger pages slow a lone commit, and smaller ones a shared commit.
_PAGE_SIZE = 8192
_PRAGMAS = (
    f"page_size = {_PAGE_SIZE}",
    "wal_autocheckpoint = 250",  # A short WAL is soon reused, and syncing a file that does not grow is quicker.
    "synchronous = EXTRA",
    "fullfsync = ON",
    "secure_delete = ON",
)
_ERRNOS = {sqlite3.SQLITE_FULL: errno.ENOSPC, sqlite3.SQLITE_READONLY: errno.EROFS}
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS rlmlog_layout (version INTEGER PRIMARY KEY);
INSERT OR IGNORE INTO rlmlog_layout VALUES ({LAYOUT});
CREATE TABLE IF NOT EXISTS rlmlog_sessions (key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS rlmlog_lines (position INTEGER PRIMARY KEY, line TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS rlmlog_summaries (key INTEGER PRIMARY KEY, position INTEGER NOT NULL, summary BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS rlmlog_snapshots (key INTEGER PRIMARY KEY, snapshot BLOB NOT NULL);
CREATE VIEW IF NOT EXISTS rlmlog_events AS
    SELECT id AS session, position - (key << 32) AS seq, line
    FROM rlmlog_sessions JOIN rlmlog_lines ON position > key << 32 AND position < (key + 1) << 32;
COMMIT;
"""


class Busy(Exception):
    """Another connection is in the way. Waiting is done on the event loop, never inside SQLite."""


class TooLarge(Exception):
    """A value that a read asked for is over its limit."""


class SqliteDatabase:
    def __init__(self, path: str, files: str, disk: Disk) -> None:
        self.path, self._files, self._disk = path, files, disk
        self._reader: ReadConnection | None = None
        self._connect_reader: Callable[[], ReadConnection]
        """Makes another connection in the way that worked for `_reader`."""
        self._bulk_readers: weakref.WeakSet[ReadConnection] = weakref.WeakSet()
        self._writer: sqlite3.Connection | None = None
        self._lock: int | None = None
        self._turn = PerLoop(asyncio.Lock)
        self._frozen: list[Stat | None] | None = None
        """The files as they were when a reader that takes no locks was opened."""
        self._reading, self._writing = threading.RLock(), threading.Lock()
        disconnect_at_forks(self)

    async def read(self, statement: str, *arguments: object, take: Callable[[sqlite3.Cursor], Rows] = list) -> Rows:
        """A lookup, on the event loop: it takes a twentieth of the time of a hop to a thread and back.

        `take` may stop before the last row. Raises `TooLarge` at a value of more than `QUICK_BYTES`. There are no rows
        if nothing was ever written here.
        """

        async def attempt() -> Rows:
            with self._reading:
                if (reader := self._ready_reader()) is None:
                    return []
                with self._guarding(limited=True), contextlib.closing(reader.cursor()) as cursor:
                    return take(cursor.execute(statement, arguments))

        return await self._patiently("read", attempt)

    async def read_in_bulk(self, statement: str, *arguments: object, limit: int | None = None) -> Rows:
        """The same in aiosqlite's thread, with `limit` as the size of the largest value."""

        def connect() -> ReadConnection:
            with self._reading:
                self._bulk_readers.add(connection := self._connect_reader())
                if limit is not None:
                    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limit)
                return connection

        async def attempt() -> Rows:
            with self._reading:
                if self._ready_reader() is None:
                    return []
            with self._guarding(limited=limit is not None):
                return await fetch_all(connect, statement, arguments)

        return await self._patiently("read", attempt)

    @contextlib.contextmanager
    def _guarding(self, *, limited: bool) -> Iterator[None]:
        """Has a read tried again if a fork closed its connection, or if the files changed under one without locks."""
        frozen = self._frozen
        try:
            yield
        except sqlite3.ProgrammingError:
            raise Busy from None
        except sqlite3.DataError:
            if limited:
                raise TooLarge from None
            raise
        finally:
            if frozen is not None and frozen != self._files_now():
                with self._reading:
                    self._close_reader()
                raise Busy

    def _ready_reader(self) -> ReadConnection | None:
        if self._reader is None and os.path.exists(self.path):
            self._open_reader()
        return self._reader

    def _open_reader(self) -> None:
        try:
            self._try_reader("ro")
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if code == sqlite3.SQLITE_READONLY_ROLLBACK and os.path.getsize(self.path) <= _PAGE_SIZE:
                return  # The first writer was killed while it made the file, whose one page holds nothing yet.
            files = _, wal, index = self._files_now()
            cannot_create = code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY_DIRECTORY)
            if not cannot_create or (wal and index) or os.access(os.path.dirname(self.path), os.W_OK):
                raise
            # A file in WAL mode lacks a side file that we cannot make, so no one is connected. It is read without
            # locks, for as long as nothing changes.
            self._try_reader("ro&vfs=unix-none" if wal else "ro&immutable=1", "locking_mode = EXCLUSIVE")
            self._frozen = files if self._reader else None

    def _try_reader(self, mode: str, *pragmas: str) -> None:
        def connect() -> ReadConnection:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback((connection := self._connect(mode, ReadConnection)).close)
                for pragma in pragmas:
                    connection.execute(f"PRAGMA {pragma}")
                on_failure.pop_all()
                return connection

        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback((reader := connect()).close)
            if self._has_layout(reader):
                reader.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, QUICK_BYTES)
                self._reader, self._connect_reader = reader, connect
                unless_kept.pop_all()

    def _files_now(self) -> list[Stat | None]:
        paths = (self.path, f"{self.path}-wal", f"{self.path}-shm")
        return [self._disk.stat(path) if os.path.exists(path) else None for path in paths]

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = self._frozen = None

    async def write(self, job: Job[T], *, quick: bool = False, transaction: bool = True) -> T:
        locked = partial(self._locked, job, transaction)
        async with self._turn():
            return await self._patiently("write", lambda: self._disk.run(locked, small=quick, alone=True))

    def try_write(self, job: Job[object], *, transaction: bool) -> bool:
        """Write on the event loop, if that is quick and nobody is in the way."""
        if self._turn.latest.locked() or not self._disk.is_quick():
            return False
        try:
            self._disk.timed(lambda: self._locked(job, transaction))
        except (Busy, sqlite3.Error, OSError) as error:
            self._raise_unless_busy("write", error)
            return False
        return True

    def _locked(self, job: Job[T], transaction: bool) -> T:
        with self._writing:
            if self._lock is None:
                self._disk.make_directories(self._files)
                self._lock = self._disk.open(self._files)
            if not self._disk.try_lock(self._lock):
                raise Busy
            try:
                writer = self._writer or self._open_writer()
                if not transaction:
                    return job(writer)
                with writer:
                    writer.execute("BEGIN IMMEDIATE")
                    return job(writer)
            finally:
                self._disk.unlock(self._lock)

    async def close(self) -> None:
        with self._reading:
            self._close_reader()
        if self._writer is not None:
            await self.write(self._close_writer, transaction=False)
        async with self._turn():
            with self._writing:
                self._close_lock()

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        """From any thread. The next read or write connects again."""
        with self._reading, self._writing:
            self._close_reader()
            for reader in list(self._bulk_readers):
                reader.close()
            if self._writer is not None and self._lock is not None:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while not self._disk.try_lock(self._lock) and time.monotonic() < deadline:
                    time.sleep(0.001)
                self._close_writer(self._writer)
            self._close_lock()
            yield

    def _close_lock(self) -> None:
        if self._lock is not None:
            self._disk.close(self._lock)
            self._lock = None

    def _connect(self, mode: str, kind: type[C]) -> C:
        uri = f"{Path(self.path).as_uri()}?mode={mode}"
        connection = kind(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        connection.text_factory = bytes
        return connection

    def _has_layout(self, connection: sqlite3.Connection) -> bool:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'rlmlog_layout'").fetchall():
            return False
        if connection.execute("SELECT 1 FROM rlmlog_layout WHERE version > ?", (LAYOUT,)).fetchall():
            raise NewerFormat(f"{self.path} was written by a later rlmlog: upgrade rlmlog")
        return True

    def _open_writer(self) -> sqlite3.Connection:
        # SQLite gives its side files the mode of the database. Closing a descriptor of a database that is open
        # would drop SQLite's own locks on it, so an existing one is not touched.
        if not os.path.exists(self.path):
            self._disk.close(self._disk.open(self.path, write=True))
        writer = self._connect("rw", sqlite3.Connection)
        try:
            ready = self._has_layout(writer)
            for pragma in _PRAGMAS:
                writer.execute(f"PRAGMA {pragma}").fetchall()
            if _journal_mode(writer) != b"wal":
                if os.path.getsize(self.path):
                    _journal_mode(writer, "MEMORY")
                if _journal_mode(writer, "WAL") != b"wal":
                    _journal_mode(writer, "DELETE")
            if not ready:
                self._disk.sync_entry(os.path.dirname(self.path))
                writer.executescript(_SCHEMA)
            # A killed writer may have left whole commits that are not yet durable, and this one will act on them.
            writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            self._disk.sync_directory(os.path.dirname(self.path))
        except BaseException:
            writer.close()
            raise
        self._writer = writer
        return writer

    def _close_writer(self, writer: sqlite3.Connection) -> None:
        with contextlib.suppress(sqlite3.Error):  # Someone else is still connected.
            # A reader that outlasts us cannot do this, and the file alone would lack the latest commits.
            writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            _journal_mode(writer, "MEMORY")
        self._writer = None
        writer.close()

    def _raise_unless_busy(self, action: str, error: Exception) -> None:
        if isinstance(error, OSError):
            raise failure(action, self.path, error) from error
        if isinstance(error, sqlite3.Error) and getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
            if same := _ERRNOS.get(getattr(error, "sqlite_errorcode", 0)):
                raise failure(action, self.path, OSError(same, str(error))) from error
            raise StoreError(f"cannot {action} {self.path} ({error}): check the file and its disk") from error

    async def _patiently(self, action: str, attempt: Callable[[], Awaitable[T]]) -> T:
        waited, pause = 0.0, 0.0005
        while waited < _PATIENCE_SECONDS:
            try:
                return await attempt()
            except (Busy, sqlite3.Error, OSError) as error:
                self._raise_unless_busy(action, error)
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(pause * 2, 0.004)
        raise StoreError(f"{self.path} stayed locked for {_PATIENCE_SECONDS} s: close the program that holds it")


def _journal_mode(connection: sqlite3.Connection, wanted: str = "") -> bytes:
    """The mode that the connection is in, after it has tried to change to the wanted one."""
    mode: bytes = connection.execute(f"PRAGMA journal_mode{wanted and f' = {wanted}'}").fetchall()[0][0]
    return mode
