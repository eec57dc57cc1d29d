"""Which directories are locked, found out without taking their locks.

The only test of a `flock` is to take it, which could turn a real writer away. So on Linux each holder also marks one
byte of the parent directory, chosen by the child's name, with a shared record lock. That excludes nobody, writes
nothing, dies with its process and shows across containers. Asking for all marks costs nothing for the unlocked.
"""

import contextlib
import fcntl
import os
import struct
import sys
import threading
from collections.abc import Collection
from hashlib import blake2b

_END = 2**62
_FEW = 64

_parents: dict[tuple[int, int], tuple[int, set[int]]] = {}
"""By device and inode: the one descriptor that has this process's marks there, and the locks that they stand for."""
_marks: dict[int, tuple[tuple[int, int], int]] = {}
"""By a lock's descriptor: its parent and its byte."""
_changing = threading.Lock()
_last_asked: tuple[Collection[str], dict[int, str]] = frozenset(), {}


def _drop_inherited_marks() -> None:
    """A forked child would keep them alive after its parent died."""
    global _changing
    _changing = threading.Lock()
    _marks.clear()
    while _parents:
        with contextlib.suppress(OSError):
            os.close(_parents.popitem()[1][0])


os.register_at_fork(after_in_child=_drop_inherited_marks)


def _byte(name: str) -> int:
    """An even one, as neighbouring locks would merge."""
    return int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=8).digest()) >> 3 << 1


def _by_byte(names: Collection[str]) -> dict[int, str]:
    """A follower asks about one frozen set again and again. Even to compare two large sets would be slow."""
    global _last_asked
    asked, found = _last_asked
    if asked is not names:
        found = {_byte(name): name for name in names}
        if isinstance(names, frozenset):
            _last_asked = names, found
    return found


if sys.platform == "linux":
    _LOCK = struct.Struct("hhqqi4x")

    def _set(fd: int, kind: int, byte: int) -> None:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _LOCK.pack(kind, os.SEEK_SET, byte, 1, 0))

    def _any_within(fd: int, start: int, end: int) -> tuple[int, int] | None:
        asked = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, first, length, _ = _LOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, asked))
        return None if kind == fcntl.F_UNLCK else (first, first + length if length else _END)

    def mark(lock: int, path: str) -> None:
        """Show that the descriptor `lock` holds the directory. A file system without record locks shows nothing."""
        parent, name = os.path.split(path)
        with _changing, contextlib.suppress(OSError):
            status = os.stat(parent)
            if (place := (status.st_dev, status.st_ino)) not in _parents:
                _parents[place] = os.open(parent, os.O_RDONLY), set()
            _parents[place][1].add(lock)
            _marks[lock] = place, (byte := _byte(name))
            _set(_parents[place][0], fcntl.F_RDLCK, byte)

    def unmark(lock: int) -> None:
        with _changing:
            if lock not in _marks:
                return
            place, byte = _marks.pop(lock)
            fd, locks = _parents[place]
            locks.remove(lock)
            with contextlib.suppress(OSError):
                _set(fd, fcntl.F_UNLCK, byte)
            if not locks:
                os.close(_parents.pop(place)[0])

    def locked(parent: str, names: Collection[str]) -> set[str]:
        fd = os.open(parent, os.O_RDONLY)
        try:
            if len(names) <= _FEW:
                return {name for name in names if _any_within(fd, byte := _byte(name), byte + 1)}
            marked, ranges = set(), [(0, _END)]
            for start, end in ranges:
                if start < end and (found := _any_within(fd, start, end)):
                    marked.add(found[0])
                    ranges += [(start, found[0]), (found[1], end)]
            by_byte = _by_byte(names) if marked else {}
            return {by_byte[byte] for byte in marked if byte in by_byte}
        finally:
            os.close(fd)

else:
    # On macOS and the BSDs a flock is itself a record lock, which can be asked about.
    _LOCK = struct.Struct("qqihh8x")

    def mark(lock: int, path: str) -> None:
        return

    def unmark(lock: int) -> None:
        return

    def locked(parent: str, names: Collection[str]) -> set[str]:
        found, asked = set(), _LOCK.pack(0, 0, 0, fcntl.F_WRLCK, os.SEEK_SET)
        for name in names:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, fd := os.open(f"{parent}/{name}", os.O_RDONLY))
                if _LOCK.unpack(fcntl.fcntl(fd, fcntl.F_GETLK, asked))[3] != fcntl.F_UNLCK:
                    found.add(name)
        return found
