"""Noticing that the files which a writer has open are no longer the store's.

SQLite does not: it goes on committing to a deleted file, and applies a WAL to whatever file takes the name.
"""

import contextlib
import fcntl
import os
import sqlite3
import time

from rlmlog.core.errors import StoreError
from rlmlog.stores.disk import Disk
from rlmlog.stores.sqlite.raw_file import RawFile

_CLOCK_TICK_NS = 20_000_000


def join_writers(path: str, register: str) -> int:
    """A descriptor that counts this process among the file's writers. Call it under the write lock, before connecting.

    The register names the file that the live writers have open. If another has taken its name, their WAL is still
    beside it, and connecting would apply that.
    """
    fd, inode = os.open(register, os.O_RDWR | os.O_CREAT, 0o600), b"%-20d" % os.stat(path).st_ino
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(fd, inode, 0)
        fcntl.flock(fd, fcntl.LOCK_SH)
        if os.pread(fd, len(inode), 0) != inode:
            raise StoreError(f"{path} was replaced while another process writes to it: let that one end, and try again")
    except BaseException:
        os.close(fd)
        raise
    return fd


class OpenFiles:
    """The database and its side files as they are now, once a writer has connected."""

    def __init__(self, path: str, disk: Disk) -> None:
        self._path, self._wal, self._disk = path, f"{path}-wal", disk
        self._directory, self._entries_changed = os.path.dirname(path), 0
        self.raw = RawFile(disk, path)
        self._seen, self._header = disk.stat(path), self.raw.header()
        self._side_files = {name: _inode(name) for name in (self._wal, f"{path}-shm")}

    def change(self) -> str | None:
        """What has been done to them, if anything."""
        try:
            now = self._disk.stat(self._path)
        except (FileNotFoundError, NotADirectoryError):
            return f"{self._path} was deleted or moved"
        if now.inode != self._seen.inode:
            return f"{self._path} was replaced"
        if now != self._seen:  # Usually by a checkpoint.
            if self._overwritten():
                return f"{self._path} was overwritten"
            self._seen, self._header = now, self.raw.header()
        # Looking at the WAL makes Linux record the time of its next write, and syncing that slows a commit by a tenth.
        if (entries_changed := os.stat(self._directory).st_ctime_ns) != self._entries_changed:
            for name, inode in self._side_files.items():
                if (found := _inode(name)) != inode:
                    return f"{name} was {'replaced' if found else 'deleted or moved'}"
            if time.time_ns() - entries_changed > _CLOCK_TICK_NS:  # Or the next change could get the same time.
                self._entries_changed = entries_changed
        return None

    def _overwritten(self) -> bool:
        was, now = self._header, self.raw.header()
        return was is not None and (now is None or now.in_wal_mode != was.in_wal_mode or now.changes < was.changes)

    def let_go(self, connection: sqlite3.Connection) -> None:
        """After a change: keep our WAL from ever being applied to another file, and its commits in ours."""
        with contextlib.suppress(sqlite3.Error, OSError):
            if not self._overwritten():
                # A WAL that someone has put back belongs to the file as it is.
                if _inode(self._path) != self._seen.inode or _inode(self._wal) in (None, self._side_files[self._wal]):
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            elif not ((header := self.raw.header()) and header.in_wal_mode):  # It came without a WAL of its own.
                for name, inode in self._side_files.items():
                    if _inode(name) == inode:
                        self._disk.unlink(name)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
