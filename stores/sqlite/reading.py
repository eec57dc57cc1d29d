"""Reading one SQLite file, also on a disk that is full or read-only."""

import contextlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator

from rlmlog.stores.disk import QUICK_BYTES, Disk, Stat
from rlmlog.stores.process_forks import disconnect_at_forks
from rlmlog.stores.sqlite import connections
from rlmlog.stores.sqlite.bulk_reads import ReadConnection, Rows, fetch_all
from rlmlog.stores.sqlite.connections import NO_SPACE, PAGE_SIZE, Busy, code_of, connect, has_layout, patiently


class TooLarge(Exception):
    """A value that a read asked for is over its limit."""


class DatabaseReader:
    def __init__(self, path: str, disk: Disk) -> None:
        self.path, self._disk = path, disk
        self._connection: ReadConnection | None = None
        self._inode = 0
        self._connect_again: Callable[[], ReadConnection]
        """Makes another connection in the way that worked for the first."""
        self._in_bulk: weakref.WeakSet[ReadConnection] = weakref.WeakSet()
        self._frozen: list[Stat | None] | None = None
        """The files as they were when a connection that takes no locks was opened."""
        self._in_use = threading.RLock()
        disconnect_at_forks(self)

    async def read(self, statement: str, *arguments: object, take: Callable[[sqlite3.Cursor], Rows] = list) -> Rows:
        """A lookup, on the event loop: it takes a twentieth of the time of a hop to a thread and back.

        `take` may stop before the last row. Raises `TooLarge` at a value of more than `QUICK_BYTES`. There are no rows
        if nothing was ever written here.
        """

        async def attempt() -> Rows:
            with self._in_use:
                if (connection := self._ready()) is None:
                    return []
                with self._guarding(limited=True), contextlib.closing(connection.cursor()) as cursor:
                    return take(cursor.execute(statement, arguments))

        return await patiently("read", self.path, attempt, connections.PATIENCE_SECONDS)

    async def read_in_bulk(self, statement: str, *arguments: object, limit: int | None = None) -> Rows:
        """The same in aiosqlite's thread, with `limit` as the size of the largest value."""

        def another() -> ReadConnection:
            with self._in_use:
                self._in_bulk.add(connection := self._connect_again())
                if limit is not None:
                    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limit)
                return connection

        async def attempt() -> Rows:
            with self._in_use:
                if self._ready() is None:
                    return []
            with self._guarding(limited=limit is not None):
                return await fetch_all(another, statement, arguments)

        return await patiently("read", self.path, attempt, connections.PATIENCE_SECONDS)

    async def read_any_size(self, statement: str, *arguments: object) -> Rows:
        try:
            return await self.read(statement, *arguments)
        except TooLarge:
            return await self.read_in_bulk(statement, *arguments)

    def close(self) -> None:
        """The next read connects again."""
        with self._in_use:
            if self._connection is not None:
                self._connection.close()
            self._connection = self._frozen = None

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        with self._in_use:
            self.close()
            for connection in list(self._in_bulk):
                connection.close()
            yield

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
                self.close()
                raise Busy

    def _ready(self) -> ReadConnection | None:
        """A connection to the file that is at the path now."""
        try:
            inode = os.stat(self.path).st_ino
        except (FileNotFoundError, NotADirectoryError):
            inode = 0
        if inode != self._inode:
            self.close()
        if self._connection is None and inode:
            self._inode = inode
            self._open()
        return self._connection

    def _open(self) -> None:
        try:
            self._try("ro")
        except sqlite3.Error as error:
            code = code_of(error)
            if code == sqlite3.SQLITE_READONLY_ROLLBACK and os.path.getsize(self.path) <= PAGE_SIZE:
                return  # The first writer was killed while it made the file, whose one page holds nothing yet.
            files = _, wal, index = self._files_now()
            missing = code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY_DIRECTORY) and not (wal and index)
            if code not in NO_SPACE and not (missing and not _can_create_in(os.path.dirname(self.path))):
                raise
            # A file in WAL mode lacks a side file that we cannot make, so no one is connected. It is read without
            # locks, for as long as nothing changes.
            self._try("ro&vfs=unix-none" if wal and wal.size else "ro&immutable=1", "locking_mode = EXCLUSIVE")
            self._frozen = files if self._connection else None

    def _try(self, mode: str, *pragmas: str) -> None:
        def make() -> ReadConnection:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback((connection := connect(self.path, mode, ReadConnection)).close)
                for pragma in pragmas:
                    connection.execute(f"PRAGMA {pragma}")
                on_failure.pop_all()
                return connection

        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback((connection := make()).close)
            if has_layout(self.path, connection):
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, QUICK_BYTES)
                self._connection, self._connect_again = connection, make
                unless_kept.pop_all()

    def _files_now(self) -> list[Stat | None]:
        paths = (self.path, f"{self.path}-wal", f"{self.path}-shm")
        return [self._disk.stat(path) if os.path.exists(path) else None for path in paths]


def _can_create_in(directory: str) -> bool:
    room = os.statvfs(directory)
    return os.access(directory, os.W_OK) and room.f_bavail > 0 and (room.f_favail > 0 or not room.f_files)
