"""Writing one SQLite file.

While anyone writes, the file is in WAL mode with an fsync for each commit. The last writer to leave turns it back
into one plain file, which reads from read-only media, unless another program keeps its tables there in WAL mode.

SQLite before 3.51.3 can lose commits when one connection writes while another checkpoints. Checkpoints happen inside
a commit or a close, so every writer holds one file lock across those.

A change of mode rewrites only the header, which lies within one sector, so it is made without a rollback journal:
after a kill, a journal left on disk would shut out every reader until the next writer came.
"""

import asyncio
import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from rlmlog.core.errors import StoreError
from rlmlog.stores.disk import Disk
from rlmlog.stores.per_loop import PerLoop
from rlmlog.stores.process_forks import disconnect_at_forks
from rlmlog.stores.sqlite import connections
from rlmlog.stores.sqlite.connections import (
    LAPSE_SUMMARIES,
    PAGE_SIZE,
    SCHEMA,
    Busy,
    StillLocked,
    connect,
    has_layout,
    patiently,
    raise_unless_busy,
)
from rlmlog.stores.sqlite.open_files import OpenFiles, join_writers

T = TypeVar("T")
Job = Callable[[sqlite3.Connection], T]

_BRIEF_SECONDS = 0.25
_PRAGMAS = (
    f"page_size = {PAGE_SIZE}",
    "wal_autocheckpoint = 250",  # A short WAL is soon reused, and syncing a file that does not grow is quicker.
    "synchronous = EXTRA",
    "fullfsync = ON",
    "secure_delete = ON",
)
_OUR_TREES = r"SELECT rootpage FROM sqlite_master WHERE tbl_name LIKE 'rlmlog\_%' ESCAPE '\' AND rootpage"
_OTHER_TABLES = "SELECT 1 FROM sqlite_master WHERE NOT (tbl_name GLOB 'rlmlog_*' OR tbl_name GLOB 'sqlite_*')"


class FilesChanged(StoreError):
    """The job was not run, because the files are no longer those that were open."""


class DatabaseWriter:
    def __init__(self, path: str, lock_directory: str, disk: Disk) -> None:
        self.path, self._lock_directory, self._disk = path, lock_directory, disk
        self.changes: list[str] = []
        """What has been done to the files behind our back. Each entry ends every session that was open then."""
        self.has_written = False
        self.bulk_erasures = 0
        """While there are any, old bytes are left to the end of the last."""
        self._connection: sqlite3.Connection | None = None
        self._anchor: sqlite3.Connection | None = None
        """A read-only connection. While it is open, no close can checkpoint or delete the side files."""
        self._files: OpenFiles | None = None
        self._lock: int | None = None
        self._registration: int | None = None
        self._turn = PerLoop(asyncio.Lock)
        self._held_up = self._set_wal_mode = False
        self._in_use = threading.Lock()
        disconnect_at_forks(self)

    async def write(self, job: Job[T], *, quick: bool = False, transaction: bool = True, brief: bool = False) -> T:
        """Raises `StillLocked` after a long wait, or a `brief` one for work that has another way."""
        seconds = (0 if self._held_up else _BRIEF_SECONDS) if brief else connections.PATIENCE_SECONDS
        locked = partial(self._locked, job, transaction)

        async def attempt() -> T:
            if (turn := self._turn()).locked():
                try:
                    await asyncio.wait_for(turn.acquire(), max(seconds, 0.001))
                except TimeoutError:
                    raise Busy from None
            else:
                await turn.acquire()
            try:
                return await self._disk.run(locked, small=quick, alone=True)
            finally:
                turn.release()

        try:
            result = await patiently("write", self.path, attempt, seconds)
        except StillLocked:
            self._held_up = True
            raise
        self._held_up = False
        return result

    def try_write(self, job: Job[object], *, transaction: bool) -> bool:
        """Write on the event loop, if that is quick and nobody is in the way."""
        if self._turn.latest.locked() or not self._disk.is_quick():
            return False
        try:
            self._disk.timed(lambda: self._locked(job, transaction))
        except (Busy, FilesChanged, sqlite3.Error, OSError) as error:
            raise_unless_busy("write", self.path, error)
            return False
        return True

    async def wipe_old_bytes(self) -> None:
        """After a commit that deleted text: leave none of it in the WAL or in the unused parts of pages."""
        if self.bulk_erasures:
            return
        try:
            await self.write(self._wipe_old_bytes, transaction=False)
        except StoreError as error:
            raise StoreError(f"{error}. Old copies of the text are still in its files, so run this again") from error

    def _wipe_old_bytes(self, connection: sqlite3.Connection) -> None:
        # This also makes every other connection drop its cached pages, which it could otherwise write back.
        if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
            raise Busy
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if os.path.exists(wal := f"{self.path}-wal") and os.path.getsize(wal):
                raise Busy  # Another program has just committed.
            [(page_size,)] = connection.execute("PRAGMA page_size")
            assert self._files is not None
            self._files.raw.zero_unused_space([root for (root,) in connection.execute(_OUR_TREES)], page_size)
        connection.execute("PRAGMA shrink_memory")

    def look_for_change(self) -> None:
        """From any thread. It needs no lock on the file. If our own job is under way, that has just looked."""
        if self._in_use.acquire(blocking=False):
            try:
                self._let_go_if_changed()
            finally:
                self._in_use.release()

    def _let_go_if_changed(self) -> str | None:
        if self._files is None or not (change := self._files.change()):
            return None
        self.changes.append(change)
        if self._connection is not None:
            self._files.let_go(self._connection)
        self._disconnect()
        self._forget_files()
        return change

    def _locked(self, job: Job[T], transaction: bool) -> T:
        with self._in_use:
            if change := self._let_go_if_changed():  # Going on would make a new store in its place.
                raise FilesChanged(f"{change}: open the session again")
            if self._lock is None:
                self._disk.make_directories(self._lock_directory)
                self._lock = self._disk.open(self._lock_directory)
            if not self._disk.try_lock(lock := self._lock):
                raise Busy
            try:
                connection = self._connection or self._connect()
                if not transaction:
                    return job(connection)
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    return job(connection)
            finally:
                self._disk.unlock(lock)

    async def close(self) -> None:
        try:
            self.look_for_change()
            if self.has_written:
                with contextlib.suppress(StillLocked):  # Whoever holds the lock will do it.
                    await self.write(self._leave_one_file, transaction=False, brief=True)
        finally:
            async with self._turn():
                with self._in_use:
                    self._disconnect()
                    self._forget_files()

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        """From any thread. The next write connects again."""
        with self._in_use:
            process = os.getpid()
            self._disconnect()
            yield
            if os.getpid() != process:
                self._forget_files()
            elif self._files is not None:
                with contextlib.suppress(sqlite3.Error):
                    self._set_anchor()

    def _disconnect(self) -> None:
        """It makes no checkpoint, so it needs no lock."""
        for connection in filter(None, (self._connection, self._anchor)):
            connection.close()
        if self._lock is not None:
            self._disk.close(self._lock)
        self._connection = self._anchor = self._lock = None

    def _forget_files(self) -> None:
        if self._files is not None:
            self._files.raw.close()
        if self._registration is not None:
            os.close(self._registration)
        self._files = self._registration = None
        self.has_written = self._set_wal_mode = False

    def _set_anchor(self) -> None:
        self._anchor = self._anchor or connect(self.path, "ro", sqlite3.Connection)
        self._anchor.execute("PRAGMA schema_version").fetchall()

    def _connect(self) -> sqlite3.Connection:
        # SQLite gives its side files the mode of the database. Closing a descriptor of a database that is open
        # would drop SQLite's own locks on it, so an existing one is not touched.
        if not os.path.exists(self.path):
            self._disk.close(self._disk.open(self.path, write=True))
        if self._registration is None:
            self._registration = join_writers(self.path, f"{self._lock_directory}/.writers")
        connection = connect(self.path, "rw", sqlite3.Connection)
        try:
            ready = has_layout(self.path, connection)
            if connection.execute("PRAGMA encoding").fetchall() != [(b"UTF-8",)]:
                raise StoreError(f"{self.path} keeps its text as UTF-16, which would garble a log: name another file")
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}").fetchall()
            if _journal_mode(connection) != b"wal":
                self._set_wal_mode = True
                if os.path.getsize(self.path):
                    _journal_mode(connection, "MEMORY")
                if _journal_mode(connection, "WAL") != b"wal":
                    _journal_mode(connection, "DELETE")
            if not ready:
                self._disk.sync_entry(os.path.dirname(self.path))
                connection.executescript(SCHEMA)
            if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'rlmlog_line_changed'").fetchall():
                connection.execute(LAPSE_SUMMARIES)
            # A killed writer may have left whole commits that are not yet durable, and this one will act on them.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            self._disk.sync_directory(os.path.dirname(self.path))
            self._set_anchor()
            self._files = self._files or OpenFiles(self.path, self._disk)
        except BaseException:
            connection.close()
            raise
        self._connection, self.has_written = connection, True
        return connection

    def _leave_one_file(self, connection: sqlite3.Connection) -> None:
        if self._anchor is not None:
            self._anchor.close()
        with contextlib.suppress(sqlite3.Error):  # Someone else is still connected.
            # A reader that outlasts us cannot do this, and the file alone would lack the latest commits.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            if self._set_wal_mode or not connection.execute(_OTHER_TABLES).fetchall():
                _journal_mode(connection, "MEMORY")
        connection.close()
        self._connection = self._anchor = None
        self._forget_files()
        # The empty journal that `SqliteStore.footprint` makes. While there is a WAL, another host may need it.
        with contextlib.suppress(OSError):
            if not os.path.exists(f"{self.path}-wal") and not os.path.getsize(f"{self.path}-journal"):
                self._disk.unlink(f"{self.path}-journal")


def _journal_mode(connection: sqlite3.Connection, wanted: str = "") -> bytes:
    """The mode that the connection is in, after it has tried to change to the wanted one."""
    mode: bytes = connection.execute(f"PRAGMA journal_mode{wanted and f' = {wanted}'}").fetchall()[0][0]
    return mode
