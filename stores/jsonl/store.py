"""A directory a session, with its log in `events.jsonl`."""

import asyncio
import contextlib
import errno
import os
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

from rlmlog.core.errors import Displaced, SessionLocked
from rlmlog.core.format.lines import seq_of
from rlmlog.core.format.scanner import durable_mark
from rlmlog.core.ports.store import DONE, Store, Writer
from rlmlog.core.text import check_session_id, is_session_id
from rlmlog.stores.disk import Disk, Stat, failure
from rlmlog.stores.jsonl.line_file import LineFile
from rlmlog.stores.per_loop import PerLoop

T = TypeVar("T")

LOG = "events.jsonl"
_SNAPSHOT = "snapshot.cache"
_SUMMARY = "summary.cache"
_REWRITE = "events.rewrite"
_TORN = "torn-"
OWN_FILES = (LOG, _SNAPSHOT, _SUMMARY, _REWRITE, _TORN)
"""How the names of the store's files start. Everything else in a session's directory is the agents'."""


class JsonlStore(Store):
    tears = True

    def __init__(self, path: str | os.PathLike[str], disk: Disk | None = None) -> None:
        self.path = os.path.abspath(path)
        self.disk = disk or Disk()
        self.writers: dict[Writer, None] = {}
        self.last_appender: Writer | None = None
        self._last_synced: Stat | None = None

    def directory(self, session: str) -> Path:
        return Path(self.file(session))

    def file(self, session: str, *name: str) -> str:
        return "/".join((self.path, check_session_id(session), *name))

    async def writer(self, session: str) -> Writer:
        try:
            lock = self.disk.lock_directory(self.file(session))
            if lock is None:
                raise SessionLocked(session)
            writer = _JsonlWriter(self, session, lock)
        except OSError as error:
            raise failure("write to", self.file(session), error) from error
        self.writers[writer] = None
        return writer

    async def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        path = self.file(session, LOG)
        try:
            with self.disk.opened(path) as fd:
                found = self.disk.stat(fd)
                if found != self._last_synced:  # An idle follower would flush the drive at each look.
                    self._make_durable(fd)
                    self._last_synced = found
                log = LineFile(self.disk, fd, found.size)
                for batch in log.batches(log.find(start)):
                    if lines := list(filter(None, map(bytes.rstrip, batch))):
                        yield lines
                        await asyncio.sleep(0)
        except FileNotFoundError:
            return
        except OSError as error:
            raise failure("read", path, error) from error

    def _make_durable(self, fd: int) -> None:
        """A writer may be between its write and its fsync, and nothing is shown before it is durable."""
        try:
            self.disk.sync(fd)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EINVAL, errno.ENOTSUP):
                raise

    async def sessions(self) -> dict[str, bytes | None]:
        found: dict[str, bytes | None] = {}
        try:
            for session in filter(is_session_id, self.disk.names(self.path)):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    log = self.disk.stat(f"{self.path}/{session}/{LOG}")
                    if log.size:
                        found[session] = self.summary(session, log)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise failure("read", self.path, error) from error
        return found

    def summary(self, session: str, log: Stat) -> bytes | None:
        stamp, _, summary = (self._cache(session, _SUMMARY) or b"").partition(b"\n")
        return summary if stamp == _stamp(log) else None

    async def snapshot(self, session: str) -> bytes | None:
        # A writer drops the summary before it appends, so one that no longer fits shows that something else changed
        # the log. Then every event must be checked again.
        with contextlib.suppress(OSError):
            log = self.disk.stat(self.file(session, LOG))
            if self.summary(session, log) or self._cache(session, _SUMMARY) is None:
                return self._cache(session, _SNAPSHOT)
        return None

    def _cache(self, session: str, name: str) -> bytes | None:
        try:
            return self.disk.read_file(f"{self.path}/{session}/{name}")
        except OSError:
            return None

    async def locate(self, session: str, seq: int) -> str:
        path = self.file(session, LOG)
        with contextlib.suppress(OSError), self.disk.opened(path) as fd:
            return f"{path}, byte {LineFile(self.disk, fd, self.disk.stat(fd).size).end_of(seq - 1)}"
        return path

    async def close(self) -> None:
        for writer in list(self.writers):
            await writer.close()


def _stamp(log: Stat) -> bytes:
    return b"%d %d" % (log.size, log.modified_ns)


class _JsonlWriter(Writer):
    def __init__(self, store: JsonlStore, session: str, lock: int) -> None:
        self._store, self._disk, self._session = store, store.disk, session
        self._directory, self._path = store.file(session), store.file(session, LOG)
        self._fds = [lock]
        self._jobs = PerLoop(asyncio.Lock)
        self._entries_synced = False
        try:
            self._open_log()
        except OSError:
            self._release()
            raise

    def _open_log(self) -> None:
        self._fd = self._disk.open(self._path, write=True)
        self._fds.append(self._fd)
        self._inode, self._size, _ = log = self._disk.stat(self._fd)
        self._write_at(self._size)
        self._has_summary = self._size > 0
        if self._size:
            # A killed writer may have left whole commits that are not yet durable, and this one will act on them.
            if self._store.summary(self._session, log) is None:
                self._rewrite_last_group()
            self._sync()

    def _rewrite_last_group(self) -> None:
        """After a failed fsync the cache may hold bytes that count as clean, which no later fsync would write."""
        log = LineFile(self._disk, self._fd, self._size)
        offset = max(log.end_of(log.last_durable_mark()) - 1, 0)  # The newline before it may be its own.
        for batch in log.batches(offset):
            self._disk.write_all(self._fd, offset, data := b"".join(batch))
            offset += len(data)

    def _write_at(self, offset: int) -> None:
        self._end = offset
        self._separator = b"\n" if offset and self._disk.read(self._fd, offset - 1, 1) != b"\n" else b""

    def _sync(self) -> None:
        self._disk.sync(self._fd)
        if not self._entries_synced:
            for path in (self._path, self._directory, self._store.path):
                self._disk.sync_entry(path)
            self._entries_synced = True

    async def _run(self, job: Callable[[], T], *, alone: bool = False) -> T:
        async with self._jobs():
            if not self._fds:
                raise Displaced(self._session)
            try:
                return await self._disk.run(job, alone=alone)
            except OSError as error:
                raise failure("write", self._path, error) from error

    def _require_unchanged(self) -> Stat:
        try:
            log = self._disk.stat(self._path)
        except FileNotFoundError:
            raise Displaced(self._session) from None
        if log.inode != self._inode or log.size != self._size:
            raise Displaced(self._session)
        return log

    def append(self, first: int, lines: Sequence[bytes]) -> Awaitable[None]:
        if first == 1 and lines and durable_mark(lines[-1]):
            # Lines copied from another log say that earlier ones are durable, so they must all land in one step.
            return self._run(lambda: self._replace_log([lines]))
        # Sessions that take turns sync in threads, side by side.
        alone, self._store.last_appender = self._store.last_appender in (None, self), self
        if not (alone and self._fds and self._disk.is_quick()):
            return self._run(lambda: self._append(lines), alone=alone)
        try:
            self._disk.timed(lambda: self._append(lines))
        except OSError as error:
            raise failure("write", self._path, error) from error
        return DONE

    def _append(self, lines: Sequence[bytes]) -> None:
        self._require_unchanged()
        if self._has_summary:
            with contextlib.suppress(FileNotFoundError):
                self._disk.unlink(f"{self._directory}/{_SUMMARY}")
            self._has_summary = False
        data = self._separator + b"\n".join([*lines, b""])
        end = self._end + len(data)
        try:
            self._disk.write_all(self._fd, self._end, data)
            if end < self._size:
                self._disk.truncate(self._fd, end)
            self._sync()
        except OSError:
            # The commit is reported as failed, so readers should not find it.
            with contextlib.suppress(OSError):
                self._disk.truncate(self._fd, max(self._end, self._size))
            raise
        self._end = self._size = end
        self._separator = b""

    async def set_aside(self, after: int) -> tuple[str, int]:
        return await self._run(lambda: self._set_aside(after))

    def _set_aside(self, after: int) -> tuple[str, int]:
        # The bytes stay until the event that records the move overwrites them, so no crash can hide that it happened.
        offset = LineFile(self._disk, self._fd, self._size).end_of(after)
        torn = self._disk.read(self._fd, offset, self._size - offset)
        name = f"{_TORN}after-{after}-{zlib.crc32(torn):08x}"
        self._disk.write_file(f"{self._directory}/{name}", torn, durable=True)
        self._disk.sync_directory(self._directory)
        self._write_at(offset)
        return name, len(torn)

    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        await self._run(lambda: self._erase(replacements, line))

    def _erase(self, replacements: Mapping[int, bytes], last: bytes) -> None:
        self._require_unchanged()
        disk = self._disk
        # First, so that a crash leaves no copy of the text that a repeated request would not find.
        for name in disk.names(self._directory):
            if name.startswith((_SNAPSHOT, _SUMMARY, _TORN)):
                disk.unlink(f"{self._directory}/{name}")
        log = LineFile(disk, self._fd, self._size)
        kept = (filter(None, map(bytes.rstrip, batch)) for batch in log.batches(log.find(1)))
        erased = ([replacements.get(seq_of(line) or 0, line) for line in lines] for lines in kept)
        self._replace_log(chain(erased, [[last]]))

    def _replace_log(self, batches: Iterable[Sequence[bytes]]) -> None:
        self._require_unchanged()
        disk, rewrite, size = self._disk, f"{self._directory}/{_REWRITE}", 0
        try:
            with disk.opened(rewrite, write=True) as fd:
                disk.truncate(fd, 0)
                for lines in batches:
                    data = b"\n".join([*lines, b""])
                    disk.write_all(fd, size, data)
                    size += len(data)
                disk.sync(fd)
        except OSError:
            with contextlib.suppress(OSError):  # On a full disk, the half-made copy is in the way.
                disk.unlink(rewrite)
            raise
        disk.rename(rewrite, self._path)
        disk.sync_directory(self._directory)
        disk.close(self._fds.pop())
        self._open_log()

    async def remove(self) -> None:
        await self._run(self._remove)

    def _remove(self) -> None:
        self._disk.remove_tree(self._directory)
        self._disk.sync_directory(self._store.path)

    async def save_snapshot(self, snapshot: bytes) -> None:
        await self._run(lambda: self._save_snapshot(snapshot))

    def _save_snapshot(self, snapshot: bytes) -> None:
        path = f"{self._directory}/{_SNAPSHOT}"
        self._disk.write_file(f"{path}.new", snapshot)
        self._disk.rename(f"{path}.new", path)

    async def save_summary(self, summary: bytes) -> None:
        path, self._has_summary = f"{self._directory}/{_SUMMARY}", True
        await self._run(
            lambda: self._disk.write_file(path, _stamp(self._require_unchanged()) + b"\n" + summary), alone=True
        )

    async def close(self) -> None:
        async with self._jobs():
            self._release()
            self._store.writers.pop(self, None)

    def _release(self) -> None:
        while self._fds:
            self._disk.close(self._fds.pop())
