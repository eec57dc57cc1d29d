"""One process's view of a `Volume`, with the faults that are planned for it."""

import asyncio
import errno
import itertools
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from random import Random
from typing import TypeVar

from rlmlog.stores.disk import Disk, Stat
from rlmlog.testkit.plans import Crash
from rlmlog.testkit.volume import Directory, File, Volume, cut_point

T = TypeVar("T")


class Killed(BaseException):
    """The simulated process is dead. Whatever its tasks still try has no effect."""


class SimulatedDisk(Disk):
    """A `Disk` in memory. If `rough`, writes may be short or slow, so that commits queue behind one in progress."""

    def __init__(self, volume: Volume, dice: Random, crash: Crash | None = None, *, rough: bool = False) -> None:
        super().__init__()
        self._volume, self._dice, self.crash, self._rough = volume, dice, crash, rough
        self.operations = 0
        """How many calls that change or sync something were made. Faults are planned by this count."""
        self.dead = self.has_failed = False
        self.on_death: Callable[[], object] = lambda: None
        self._descriptors = itertools.count(3)
        self._open: dict[int, File | Directory] = {}
        self._locks: dict[int, int] = {}

    def _operate(self, torn: Callable[[], object] = lambda: None) -> None:
        """Count a disk operation, and crash or fail it if the plan says so. `torn` first applies a part of it."""
        if self.dead:
            raise Killed
        crash, number = self.crash, self.operations
        self.operations += 1
        if crash is None:
            return
        if number == crash.at:
            torn()
            self.dead = True
            self.on_death()
            raise Killed
        if crash.error and number in range(crash.error_at, crash.error_at + crash.error_lasts):
            torn()
            self.has_failed = True
            raise _error(getattr(errno, crash.error))

    def is_quick(self) -> bool:
        return not self._rough or self._dice.random() < 0.4

    def timed(self, job: Callable[[], T]) -> T:
        return job()

    async def run(self, job: Callable[[], T], *, small: bool = False, alone: bool = False) -> T:
        if self.is_quick():
            return job()
        await asyncio.sleep(self._dice.choice((0, 0.01, 0.3)))
        result = job()
        await asyncio.sleep(0)
        return result

    def _find(self, path: str) -> File | Directory:
        node: File | Directory = self._volume.root
        for name in filter(None, path.split("/")):
            if not isinstance(node, Directory):
                raise _error(errno.ENOTDIR)
            if name not in node.entries:
                raise _error(errno.ENOENT)
            node = node.entries[name]
        return node

    def _directory(self, path: str) -> Directory:
        if not isinstance(node := self._find(path), Directory):
            raise _error(errno.ENOTDIR)
        return node

    def _place(self, path: str) -> tuple[dict[str, File | Directory], str]:
        parent, _, name = path.rpartition("/")
        return self._directory(parent).entries, name

    def _file(self, fd: int) -> File:
        if not isinstance(node := self._open[fd], File):
            raise _error(errno.EISDIR)
        return node

    def open(self, path: str, *, write: bool = False) -> int:
        if write:
            entries, name = self._place(path)
            if name not in entries:
                self._operate()
                entries[name] = File(self._volume.new_inode())
        self._open[fd := next(self._descriptors)] = self._find(path)
        return fd

    def close(self, fd: int) -> None:
        self.unlock(fd)
        del self._open[fd]

    def read(self, fd: int, offset: int, size: int) -> bytes:
        return bytes(self._file(fd).data[offset : offset + size])

    def write(self, fd: int, offset: int, data: bytes) -> int:
        file = self._file(fd)
        self._operate(lambda: file.write(offset, data[: cut_point(data, self._dice)]))
        if self._rough and self._dice.random() < 0.1:
            data = data[: cut_point(data, self._dice) or 1]
        file.write(offset, data)
        return len(data)

    def truncate(self, fd: int, size: int) -> None:
        self._operate()
        self._file(fd).truncate(size)

    def sync(self, fd: int) -> None:
        try:
            self._operate()
        except OSError:
            self._file(fd).fail_sync()
            raise
        self._file(fd).sync()

    def sync_directory(self, path: str) -> None:
        self._operate()
        self._directory(path).sync()

    def stat(self, file: str | int) -> Stat:
        node = self._open[file] if isinstance(file, int) else self._find(file)
        return Stat(node.inode, len(node.data), node.version) if isinstance(node, File) else Stat(node.inode, 0, 0)

    def stamps(self, directory: str, folders: list[str], name: str) -> list[str]:
        stamps = dict.fromkeys(folders, "")
        for folder in folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                if (found := self.stat(f"{directory}/{folder}/{name}")).size:
                    stamps[folder] = f"{found.size} {found.modified_ns}"
        return [*stamps.values()]

    def try_lock(self, fd: int) -> bool:
        inode = self._open[fd].inode
        if self._locks.get(fd) != inode and inode in self._locks.values():
            return False
        self._locks[fd] = inode
        return True

    def unlock(self, fd: int) -> None:
        self._locks.pop(fd, None)

    def show_lock(self, fd: int, path: str) -> None:
        return

    async def locked(self, parent: str, names: Collection[str]) -> set[str]:
        entries = self._directory(parent).entries
        return {name for name in names if name in entries and entries[name].inode in self._locks.values()}

    def make_directory(self, path: str) -> None:
        entries, name = self._place(path)
        if name in entries:
            raise _error(errno.EEXIST)
        self._operate()
        entries[name] = Directory(self._volume.new_inode())

    def names(self, path: str) -> list[str]:
        return list(self._directory(path).entries)

    def rename(self, source: str, target: str) -> None:
        node, (entries, name) = self._find(source), self._place(target)
        self.unlink(source)
        entries[name] = node

    def unlink(self, path: str) -> None:
        self._find(path)
        self._operate()
        entries, name = self._place(path)
        del entries[name]

    def remove_directory(self, path: str) -> None:
        if self.names(path):
            raise _error(errno.ENOTEMPTY)
        self.unlink(path)

    def remove_tree(self, path: str) -> None:
        if isinstance(self._find(path), Directory):
            for name in self.names(path):
                self.remove_tree(f"{path}/{name}")
        self.unlink(path)

    def exclude_from_git(self, *paths: str) -> None:
        return


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
