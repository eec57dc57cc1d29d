"""Changing one JSONL log, under the lock on its directory."""

import asyncio
import contextlib
import os
import zlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

from rlmlog.core.errors import Displaced, InvalidInput
from rlmlog.core.format.lines import seq_of
from rlmlog.core.format.scanner import durable_mark, starts_as_a_log
from rlmlog.core.ports.store import DONE, Writer
from rlmlog.stores import session_directory
from rlmlog.stores.disk import QUICK_BYTES, Stat, failure
from rlmlog.stores.jsonl.line_file import LineFile
from rlmlog.stores.per_loop import PerLoop
from rlmlog.stores.session_directory import BESIDE_LOG, LOG, REWRITE, SNAPSHOT, SUMMARY, TORN
from rlmlog.stores.spool import in_parts

if TYPE_CHECKING:
    from rlmlog.stores.jsonl.store import JsonlStore

T = TypeVar("T")
_SNIFFED_BYTES = 64 * 1024


def stamp(log: Stat) -> bytes:
    """The first line of a summary. It no longer fits once the log has changed."""
    return b"%d %d" % (log.size, log.modified_ns)


class JsonlWriter(Writer):
    def __init__(self, store: "JsonlStore", session: str, lock: int) -> None:
        self._store, self._disk, self._session = store, store.disk, session
        self._directory, self._path = store.file(session), store.file(session, LOG)
        self._fds = [lock]
        self._jobs = PerLoop(asyncio.Lock)
        self._entries_synced = False

    async def open(self) -> None:
        try:
            if names := self._disk.names(self._directory):
                if LOG not in names and not session_directory.has_remains(names):
                    raise session_directory.not_ours(self._directory)
                session_directory.upgrade(self._disk, self._directory, names)
            self._open_log()
            if self._size:
                await self._disk.run(self._sync_inherited, small=self._is_clean(), alone=True)
        except BaseException as error:
            self._release()
            if isinstance(error, OSError):
                raise failure("write to", self._directory, error) from error
            raise

    def _require_no_link(self) -> None:
        if os.path.islink(self._path):
            raise InvalidInput(f"{self._path} is a link, and its text would stay where that leads: put the file here")

    def has_synced(self, log: Stat) -> bool:
        return bool(self._fds) and log.inode == self._inode and log.size == self._size == self._end

    def _open_log(self) -> None:
        self._fd = self._disk.open(self._path, write=True)
        self._fds.append(self._fd)
        self._inode, self._size, _ = self._disk.stat(self._fd)
        self._write_at(self._size)
        self._has_summary = self._size > 0

    def _is_clean(self) -> bool:
        """Whether the last writer closed the log, which it ends by saving a summary."""
        return self._store.summary(self._session, self._disk.stat(self._fd)) is not None

    def _sync_inherited(self) -> None:
        """A killed writer may have left whole commits that are not yet durable, and this one will act on them."""
        if not self._is_clean():
            self._rewrite_last_group()
        self._sync()

    def _rewrite_last_group(self) -> None:
        """When an fsync fails, Linux marks the unwritten pages as clean. Only writing them again gets them to disk."""
        log = LineFile(self._disk, self._fd, self._size)
        offset = max(log.end_of(log.last_durable_mark()) - 1, 0)  # The group may have begun with a missing newline.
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

    async def _run(self, job: Callable[[], T], *, small: bool = False, alone: bool = False) -> T:
        async with self._jobs():
            if not self._fds:
                raise Displaced(self._session)
            try:
                return await self._disk.run(job, small=small, alone=alone)
            except OSError as error:
                raise failure("write", self._path, error) from error

    def _require_unchanged(self) -> Stat:
        try:
            log = self._disk.stat(self._path)
        except (FileNotFoundError, NotADirectoryError):
            raise Displaced(self._session, f"{self._path} was deleted or moved") from None
        if log.inode != self._inode:
            raise Displaced(self._session, f"{self._path} was replaced")
        if log.size != self._size:
            raise Displaced(self._session, f"another program changed {self._path}")
        return log

    def append(self, first: int, lines: Sequence[bytes]) -> Awaitable[None]:
        if first == 1 and lines and durable_mark(lines[-1]):
            # Lines copied from another log say that earlier ones are durable, so they must all land in one step.
            return self._run(lambda: self._replace_log(in_parts(lines)))
        # Sessions that take turns sync in threads, side by side.
        alone, self._store.last_appender = self._store.last_appender in (None, self), self
        small = sum(map(len, lines)) <= QUICK_BYTES
        if not (small and alone and self._fds and self._disk.is_quick()):
            return self._run(lambda: self._append(lines), small=small, alone=alone)
        try:
            self._disk.timed(lambda: self._append(lines))
        except OSError as error:
            raise failure("write", self._path, error) from error
        return DONE

    def _append(self, lines: Sequence[bytes]) -> None:
        self._require_unchanged()
        if self._has_summary:
            with contextlib.suppress(FileNotFoundError):
                self._disk.unlink(f"{self._directory}/{SUMMARY}")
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
        name = f"{TORN}after-{after}-{zlib.crc32(torn):08x}"
        self._disk.write_file(f"{self._directory}/{name}", torn, durable=True)
        self._disk.sync_directory(self._directory)
        self._write_at(offset)
        return name, len(torn)

    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        await self._run(lambda: self._erase(replacements, line))

    def _erase(self, replacements: Mapping[int, bytes], last: bytes) -> None:
        self._require_unchanged()
        self._require_no_link()
        # First, so that a crash leaves no copy of the text that a repeated request would not find.
        self._drop_copies()
        log = LineFile(self._disk, self._fd, self._size)
        kept = (filter(None, map(bytes.rstrip, batch)) for batch in log.batches(log.find(1)))
        erased = ([replacements.get(seq_of(line) or 0, line) for line in lines] for lines in kept)
        self._replace_log(chain(erased, [[last]]))

    def _drop_copies(self) -> None:
        for name in filter(BESIDE_LOG.fullmatch, self._disk.names(self._directory)):
            self._disk.unlink(f"{self._directory}/{name}")
        self._disk.sync_directory(self._directory)

    def _replace_log(self, batches: Iterable[Sequence[bytes]]) -> None:
        self._require_unchanged()
        disk, rewrite, size = self._disk, f"{self._directory}/{REWRITE}", 0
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
        self._require_unchanged()
        disk.rename(rewrite, self._path)
        disk.sync_directory(self._directory)
        disk.close(self._fds.pop())
        self._open_log()
        self._sync()

    async def remove(self) -> None:
        await self._run(self._remove)

    def _remove(self) -> None:
        """The log goes last, so that a killed removal leaves a session. What a user has put beside it stays."""
        self._require_unchanged()
        self._require_no_link()
        start = self._disk.read(self._fd, 0, _SNIFFED_BYTES)  # Other programs name their logs the same.
        is_our_log = starts_as_a_log(start) or durable_mark(start) is not None
        if not is_our_log and not session_directory.has_remains(self._disk.names(self._directory)):
            raise session_directory.not_ours(self._directory)
        session_directory.remove_agent_files(self._disk, self._directory)
        self._drop_copies()
        self._disk.unlink(self._path)
        self._disk.sync_directory(self._directory)
        (self._disk.unlink if os.path.islink(self._directory) else self._disk.remove_if_empty)(self._directory)
        self._disk.sync_directory(self._store.path)

    async def save_snapshot(self, snapshot: bytes) -> None:
        await self._run(lambda: self._save_snapshot(snapshot))

    def _save_snapshot(self, snapshot: bytes) -> None:
        self._require_unchanged()
        path = f"{self._directory}/{SNAPSHOT}"
        self._disk.write_file(f"{path}.new", snapshot)
        self._disk.rename(f"{path}.new", path)

    async def save_summary(self, summary: bytes) -> None:
        path, self._has_summary = f"{self._directory}/{SUMMARY}", True
        await self._run(
            lambda: self._disk.write_file(path, stamp(self._require_unchanged()) + b"\n" + summary),
            small=True,
            alone=True,
        )

    async def close(self) -> None:
        async with self._jobs():
            self._release()
            self._store.writers.pop(self, None)

    def _release(self) -> None:
        while self._fds:
            self._disk.close(self._fds.pop())
