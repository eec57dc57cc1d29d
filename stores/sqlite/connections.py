"""What the reading and the writing side of one SQLite file share: connecting, the layout, and waiting one's turn."""

import asyncio
import errno
import sqlite3
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from rlmlog.core.errors import NewerFormat, StoreError
from rlmlog.stores.disk import failure

T = TypeVar("T")
C = TypeVar("C", bound=sqlite3.Connection)

LAYOUT = 1
PATIENCE_SECONDS = 30.0
# Measured: larger pages slow a lone commit, and smaller ones a shared commit.
PAGE_SIZE = 8192
NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_ERRNOS = {**dict.fromkeys(NO_SPACE, errno.ENOSPC), sqlite3.SQLITE_READONLY: errno.EROFS}

SCHEMA = f"""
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
# So that a listing does not vouch for a log that someone has edited. Release 0.1.0 works with it and without it.
LAPSE_SUMMARIES = """
CREATE TRIGGER IF NOT EXISTS rlmlog_line_changed AFTER UPDATE ON rlmlog_lines
BEGIN UPDATE rlmlog_summaries SET position = 0 WHERE key = old.position >> 32; END"""


class Busy(Exception):
    """Another connection is in the way. Waiting is done on the event loop, never inside SQLite."""


class StillLocked(StoreError):
    """It stayed in the way for as long as we could wait."""

    def __init__(self, path: str, seconds: float) -> None:
        super().__init__(f"{path} stayed locked for {seconds:g} s: continue or close the program that holds it")


def connect(path: str, mode: str, kind: type[C]) -> C:
    uri = f"{Path(path).as_uri()}?mode={mode}"
    connection = kind(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
    connection.text_factory = bytes
    return connection


def has_layout(path: str, connection: sqlite3.Connection) -> bool:
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'rlmlog_layout'").fetchall():
        return False
    if connection.execute("SELECT 1 FROM rlmlog_layout WHERE version > ?", (LAYOUT,)).fetchall():
        raise NewerFormat(f"{path} was written by a later rlmlog: upgrade rlmlog")
    return True


def code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def raise_unless_busy(action: str, path: str, error: Exception) -> None:
    if isinstance(error, OSError):
        raise failure(action, path, error) from error
    if isinstance(error, sqlite3.Error) and code_of(error) & 0xFF != sqlite3.SQLITE_BUSY:
        if same := _ERRNOS.get(code_of(error)):
            raise failure(action, path, OSError(same, "the disk is full" if same == errno.ENOSPC else str(error)))
        raise StoreError(f"cannot {action} {path} ({error}): check the file and its disk") from error


async def patiently(action: str, path: str, attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while True:
        try:
            return await attempt()
        except (Busy, sqlite3.Error, OSError) as error:
            raise_unless_busy(action, path, error)
        if time.monotonic() >= deadline:
            raise StillLocked(path, seconds)
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.004)
