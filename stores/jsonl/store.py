"""A directory a session, with its log in `events.jsonl`."""

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Sequence
from itertools import compress
from operator import not_
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from rlmlog.core.errors import SessionLocked
from rlmlog.core.ports.store import Footprint, Found, Stamps, Store, Writer
from rlmlog.core.text import check_session_id, is_session_id
from rlmlog.stores.catalogue import sqlite as catalogue
from rlmlog.stores.channel import DirectoryChannel
from rlmlog.stores.disk import QUICK_SESSIONS, Disk, Stat, failure
from rlmlog.stores.jsonl.line_file import LineFile
from rlmlog.stores.jsonl.writer import JsonlWriter, stamp
from rlmlog.stores.session_directory import AGENT_FILES, LOG, SNAPSHOT, SUMMARY, has_remains
from rlmlog.stores.threads import in_thread
from rlmlog.stores.word_search import lines_in_file

T = TypeVar("T")
_REMEMBERED_LOGS = 10_000
_SAMPLED_ENTRIES = 20


class JsonlStore(Store):
    tears = True

    def __init__(self, path: str | os.PathLike[str], disk: Disk | None = None) -> None:
        self.path = os.path.abspath(path)
        self.disk = disk or Disk()
        self.operator_channel = DirectoryChannel(self.disk, self.path)
        self.writers: dict[Writer, None] = {}
        self._latest_writer: WeakValueDictionary[str, JsonlWriter] = WeakValueDictionary()
        self.last_appender: Writer | None = None
        self._catalogue = catalogue.SqliteCatalogue(f"{self.path}/{catalogue.FILE}")
        self._has_written = False
        self._shares_folder = False
        """The store's folder holds other things than sessions."""
        self._synced: dict[str, Stat] = {}
        """Each log as it was when a reader last found it durable."""

    def directory(self, session: str) -> Path:
        return Path(self.file(session, AGENT_FILES))

    def file(self, session: str, *name: str) -> str:
        return "/".join((self.path, check_session_id(session), *name))

    async def writer(self, session: str) -> Writer:
        try:
            lock = self.disk.lock_directory(self.file(session))
        except OSError as error:
            raise failure("write to", self.file(session), error) from error
        if lock is None:
            raise SessionLocked(session)
        writer = JsonlWriter(self, session, lock)
        await writer.open()
        self.writers[writer], self._latest_writer[session] = None, writer
        if not self._has_written:
            self._has_written, self._shares_folder = True, self._holds_other_things()
            if not self._shares_folder:
                self.disk.exclude_from_git(self.path)
        if self._shares_folder:
            self.disk.exclude_from_git(self.file(session))
        return writer

    def _holds_other_things(self) -> bool:
        try:
            for name in self.disk.names(self.path)[:_SAMPLED_ENTRIES]:
                is_ignored = name.startswith((".DS_Store", catalogue.FILE))
                if not is_ignored and LOG not in (self.disk.names(f"{self.path}/{name}") or [LOG]):
                    return True
        except OSError:
            return True
        return False

    async def live(self, sessions: Collection[str]) -> set[str]:
        return await self.disk.locked(self.path, sessions)

    async def footprint(self) -> Footprint:
        # A session's folder or log may be a link that leads out of the store.
        own = (path for session in self._latest_writer for path in (self.file(session), self.file(session, LOG)))
        return Footprint((self.path, *filter(os.path.islink, own)))

    async def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        path = self.file(session, LOG)
        try:
            with self.disk.opened(path) as fd:
                found = self.disk.stat(fd)
                await self._make_durable(session, fd, found)
                log = LineFile(self.disk, fd, found.size)
                for batch in log.batches(log.find(start)):
                    if lines := list(filter(None, map(bytes.rstrip, batch))):
                        yield lines
                        await asyncio.sleep(0)
        except FileNotFoundError:
            return
        except OSError as error:
            raise failure("read", path, error) from error

    async def _make_durable(self, session: str, fd: int, log: Stat) -> None:
        """A writer may be between its write and its fsync, and nothing is shown before it is durable."""
        writer = self._latest_writer.get(session)
        if not log.size or self._synced.get(session) == log or (writer and writer.has_synced(log)):
            return
        # A summary is saved only after the last fsync.
        if self.summary(session, log) is None:
            try:
                await self.disk.run(lambda: self.disk.sync(fd))
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.EINVAL, errno.ENOTSUP):
                    raise
        self._synced[session] = log
        if len(self._synced) > _REMEMBERED_LOGS:
            del self._synced[next(iter(self._synced))]

    async def sessions(self) -> dict[str, bytes | None]:
        def summaries(names: list[str]) -> dict[str, bytes | None]:
            logs = self.disk.stamps(self.path, ids := [*filter(is_session_id, names)], LOG)
            found = {session: self._summary(session, log) for session, log in zip(ids, logs, strict=True) if log}
            return found | dict.fromkeys(self._without_log(ids, logs))

        return await self._from_listing(summaries)

    async def stamps(self) -> Stamps:
        def stamps(names: list[str]) -> Stamps:
            logs = self.disk.stamps(self.path, ids := [*filter(is_session_id, names)], LOG)
            lines = [f"{session} {log}" for session, log in zip(ids, logs, strict=True) if log]
            size = sum(int(log.partition(" ")[0] or 0) for log in logs[: catalogue.SMALL_SESSIONS])
            return Stamps(lines + [f"{session} " for session in self._without_log(ids, logs)], size)

        return await self._from_listing(stamps)

    async def _from_listing(self, work: Callable[[list[str]], T]) -> T:
        try:
            names = self.disk.names(self.path)
            return work(names) if len(names) <= QUICK_SESSIONS else await in_thread(lambda: work(names), abandon=True)
        except FileNotFoundError:
            return work([])
        except OSError as error:
            raise failure("read", self.path, error) from error

    def _without_log(self, ids: list[str], logs: list[str]) -> Iterator[str]:
        """What a killed fork or a deleted log has left is listed too, or nothing could remove it."""
        for session in compress(ids, map(not_, logs)):
            with contextlib.suppress(OSError):
                if has_remains(self.disk.names(f"{self.path}/{session}")):
                    yield session

    def catalogue(self) -> catalogue.SqliteCatalogue:
        return self._catalogue

    async def purge(self) -> str:
        await self._catalogue.purge()
        return ""

    async def lines_with(self, sessions: Sequence[str], words: Sequence[str]) -> AsyncGenerator[Found, None]:
        for session in sessions:
            path = self.file(session, LOG)
            try:
                for lines in lines_in_file(path, words):
                    yield session, lines
                    await asyncio.sleep(0)
            except FileNotFoundError:
                continue
            except OSError as error:
                yield session, failure("read", path, error)

    def line_at(self, session: str, start: int, end: int) -> bytes | None:
        with contextlib.suppress(OSError), self.disk.opened(self.file(session, LOG)) as fd:
            data = self.disk.read(fd, start - 1, end - start + 1) if start else b"\n" + self.disk.read(fd, 0, end)
            if data.startswith(b"\n") and data.find(b"\n", 1) == len(data) - 1:
                return data[1:].rstrip()
        return None

    def summary(self, session: str, log: Stat) -> bytes | None:
        return self._summary(session, stamp(log).decode())

    def _summary(self, session: str, log: str) -> bytes | None:
        saved_for, _, summary = (self._cache(session, SUMMARY) or b"").partition(b"\n")
        return summary if saved_for == log.encode() else None

    async def last_summary(self, session: str) -> bytes | None:
        return (self._cache(check_session_id(session), SUMMARY) or b"").partition(b"\n")[2] or None

    async def snapshot(self, session: str) -> bytes | None:
        # A writer drops the summary before it appends, so one that no longer fits shows that something else changed
        # the log. Then every event must be checked again.
        with contextlib.suppress(OSError):
            log = self.disk.stat(self.file(session, LOG))
            if self.summary(session, log) or self._cache(session, SUMMARY) is None:
                return self._cache(session, SNAPSHOT)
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
        if self._has_written and not self._shares_folder:  # A repository may have been made meanwhile.
            self.disk.exclude_from_git(self.path)
        self._has_written = False
