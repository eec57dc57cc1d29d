"""Every session in one SQLite file, a row an event. Appends to different sessions share one fsync."""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from rlmlog.core.errors import Displaced, SessionLocked, StoreError
from rlmlog.core.ports.store import Footprint, Stamps, Store, Writer
from rlmlog.core.text import check_session_id, is_session_id
from rlmlog.stores import session_directory
from rlmlog.stores.catalogue import sqlite as catalogue
from rlmlog.stores.channel import DirectoryChannel
from rlmlog.stores.disk import QUICK_BYTES, QUICK_SESSIONS, Disk, failure
from rlmlog.stores.sqlite import queries
from rlmlog.stores.sqlite.backlog import Backlog
from rlmlog.stores.sqlite.bulk_reads import Rows
from rlmlog.stores.sqlite.connections import StillLocked
from rlmlog.stores.sqlite.line_ranges import lines_between
from rlmlog.stores.sqlite.queries import SPAN
from rlmlog.stores.sqlite.reading import DatabaseReader
from rlmlog.stores.sqlite.writer import SqliteWriter
from rlmlog.stores.sqlite.writing import DatabaseWriter

_FINE_TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 3 * 10**9
_SIDE_FILES = ("-wal", "-shm", "-journal", ".files")


class _Append(NamedTuple):
    writer: SqliteWriter
    first: int
    lines: Sequence[bytes]
    done: asyncio.Future[None]
    ended: list[asyncio.Event]


class SqliteStore(Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._as_given = os.path.realpath(path), os.path.abspath(path)
        self.disk = Disk()
        self.reader = DatabaseReader(self.path, self.disk)
        self.database = DatabaseWriter(self.path, f"{self.path}.files", self.disk)
        self.backlog = Backlog(self.disk, f"{self.path}.files/.backlog")
        self.operator_channel = DirectoryChannel(self.disk, f"{self.path}.files")
        self._paths = (self.path, *(self.path + ending for ending in _SIDE_FILES))
        self.writers: dict[Writer, None] = {}
        self.last_appender: Writer | None = None
        self.summaries: list[tuple[int, int, int, bytes]] = []
        self._catalogue = catalogue.SqliteCatalogue(f"{self.path}.files/{catalogue.FILE}")
        self._waiting: list[_Append] = []
        self._flusher: asyncio.Task[None] | None = None

    def session_directory(self, session: str) -> str:
        return f"{self.path}.files/{check_session_id(session)}"

    def directory(self, session: str) -> Path:
        return Path(self.session_directory(session), session_directory.AGENT_FILES)

    async def live(self, sessions: Collection[str]) -> set[str]:
        return await self.disk.locked(f"{self.path}.files", sessions)

    async def footprint(self) -> Footprint:
        # SQLite would play back a journal that a cell had made, and only what exists can be hidden.
        with contextlib.suppress(OSError):
            self.disk.close(self.disk.open(f"{self.path}-journal", write=True))
        return Footprint((*self._paths, self._as_given))

    async def writer(self, session: str) -> Writer:
        self.database.look_for_change()
        directory, is_first = self.session_directory(session), not self.database.has_written
        with contextlib.suppress(StillLocked):
            await self.database.write(lambda _: None, quick=True, transaction=False, brief=True)
        if is_first:
            self.disk.exclude_from_git(*self._paths)
        try:
            if (lock := self.disk.lock_directory(directory)) is None:
                raise SessionLocked(session)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.disk.close, lock)
                is_odd = (names := self.disk.names(directory)) and not session_directory.has_remains(names)
                if is_odd and not await self.reader.read(queries.SPAN_OF, session):
                    raise session_directory.not_ours(directory)
                session_directory.upgrade(self.disk, directory, names)
                writer = SqliteWriter(self, session, lock)
                on_failure.pop_all()
        except OSError as error:
            raise failure("write to", directory, error) from error
        self.writers[writer] = None
        return writer

    async def append(self, writer: SqliteWriter, first: int, lines: Sequence[bytes]) -> None:
        self._waiting.append(_Append(writer, first, lines, done := asyncio.get_running_loop().create_future(), []))
        if self._flusher is None:
            self._flusher = asyncio.create_task(self._flush())
            self._flusher.add_done_callback(self._drop_unwritten)
        await done

    async def settled(self) -> None:
        """Wait until the appends that are queued now have ended, also those whose callers were cancelled."""
        if self._waiting:
            self._waiting[-1].ended.append(ended := asyncio.Event())
            await ended.wait()

    async def _flush(self) -> None:
        while self._waiting:
            group = list(self._waiting)
            outcomes: Sequence[Exception | None]
            try:
                sizes = accumulate(len(line) for append in group for line in append.lines)
                quick = all(size <= QUICK_BYTES for size in sizes)
                outcomes = await self.database.write(partial(self._insert_group, group), quick=quick, brief=True)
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
            for ended in append.ended:
                ended.set()
            if append.done.cancelled():
                continue
            if outcome is None:
                append.done.set_result(None)
            else:
                append.done.set_exception(outcome)
        del self._waiting[: len(outcomes)]

    def _insert_group(self, group: list[_Append], connection: sqlite3.Connection) -> list[Displaced | None]:
        outcomes: list[Displaced | None] = []
        for writer, first, lines, *_ in group:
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
            changes, *row = self.summaries.pop(0)
            if changes == len(self.database.changes):  # Or else it is of a file that is gone.
                connection.execute(queries.SAVE_SUMMARY, row)

    async def _save_summaries(self) -> None:
        self.database.look_for_change()
        if self.summaries and self.database.has_written:
            with contextlib.suppress(StoreError):  # They are caches, so a full disk stops no listing and no close.
                await self.database.write(self.write_summaries, brief=True)

    async def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        while True:
            # The backlog is listed first: lines leave it only after they are rows.
            waiting = self._waiting_in_backlog(session)
            for key, last in await self.reader.read(queries.SPAN_OF, session):
                found = lines_between(self.reader, key * SPAN + min(start, SPAN), key * SPAN + last)
                async with contextlib.aclosing(found):
                    async for lines in found:
                        yield lines
                start = max(start, last + 1)
            try:
                for first, lines in self.backlog.appends(session, waiting, start) if waiting else ():
                    start = first + len(lines)
                    yield lines
                    await asyncio.sleep(0)
                return
            except FileNotFoundError:
                continue
            except OSError as error:
                raise failure("read", self.backlog.path, error) from error

    def _waiting_in_backlog(self, session: str) -> list[int]:
        try:
            return self.backlog.firsts(check_session_id(session))
        except OSError as error:
            raise failure("read", self.backlog.path, error) from error

    def _sessions_in_backlog(self) -> list[str]:
        try:
            return list(filter(self.backlog.firsts, filter(is_session_id, self.backlog.sessions())))
        except OSError as error:
            raise failure("read", self.backlog.path, error) from error

    async def sessions(self) -> dict[str, bytes | None]:
        await self._save_summaries()
        waiting = dict.fromkeys(self._sessions_in_backlog())
        rows = await self._for_each_session(queries.SUMMARIES)
        return {session.decode(): summary for session, summary in rows} | waiting

    async def stamps(self) -> Stamps:
        waiting = self._sessions_in_backlog()
        rows = await self._for_each_session(queries.STAMPS)
        lines = rows[0][0].decode(errors="replace").split("\n") if rows and rows[0][0] else []
        if waiting:
            lines = [line for line in lines if line.partition(" ")[0] not in waiting] + [f"{one} " for one in waiting]
        return Stamps(lines, sum(os.path.getsize(path) for path in self._paths[:2] if os.path.exists(path)))

    def overall_stamp(self) -> str:
        """Two writes within one tick of the file system's clock get the same time, so a recent one proves nothing."""
        try:
            files = [os.stat(path) for path in self._paths[:2] if os.path.exists(path)]
        except OSError:
            return ""
        tick = _FINE_TICK_NS if all(file.st_ctime_ns % 10**9 for file in files) else _COARSE_TICK_NS
        if self._sessions_in_backlog() or any(time.time_ns() - file.st_ctime_ns < tick for file in files):
            return ""
        return " ".join(f"{file.st_ino} {file.st_size} {file.st_ctime_ns}" for file in files)

    async def _for_each_session(self, statement: str) -> Rows:
        many = await self.reader.read("SELECT 1 FROM rlmlog_sessions LIMIT 1 OFFSET ?", QUICK_SESSIONS)
        return await (self.reader.read_in_bulk if many else self.reader.read_any_size)(statement)

    def catalogue(self) -> catalogue.SqliteCatalogue:
        return self._catalogue

    @contextlib.asynccontextmanager
    async def erasing_in_bulk(self) -> AsyncIterator[None]:
        self.database.bulk_erasures += 1
        try:
            yield
        finally:
            self.database.bulk_erasures -= 1
            if os.path.exists(self.path):
                await self.database.wipe_old_bytes()

    async def purge(self) -> str:
        await self._catalogue.purge()
        return ""

    async def snapshot(self, session: str) -> bytes | None:
        rows = await self.reader.read_any_size(queries.SNAPSHOT, session)
        return rows[0][0] if rows else None

    async def last_summary(self, session: str) -> bytes | None:
        rows = await self.reader.read_any_size(queries.LAST_SUMMARY, session)
        return rows[0][0] if rows else None

    async def locate(self, session: str, seq: int) -> str:
        return f"{self.path}, view rlmlog_events"

    async def close(self) -> None:
        for writer in list(self.writers):
            await writer.close()
        try:
            await self._save_summaries()
            if self.database.has_written:
                await self._tidy()
        finally:
            self.reader.close()
            await self.database.close()

    async def _tidy(self) -> None:
        """Move in what sessions that have ended left in the backlog, perhaps because we held the lock."""
        for session in self._sessions_in_backlog():
            with contextlib.suppress(StoreError):
                await (await self.writer(session)).close()
        self.disk.exclude_from_git(*self._paths)  # A repository may have been made meanwhile.
