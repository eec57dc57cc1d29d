"""The bytes of an SQLite file, read and written beside SQLite. https://sqlite.org/fileformat2.html has the layout."""

import contextlib
import os
import struct
import threading
from collections.abc import Iterable
from typing import NamedTuple

from rlmlog.stores.disk import Disk

_MAGIC = b"SQLite format 3\0"
_WAL_VERSION = 2
_INTERIOR_PAGES, _LEAF_PAGES = (2, 5), (10, 13)

_unclosed: set[int] = set()
_closing = threading.Lock()


class Header(NamedTuple):
    in_wal_mode: bool
    changes: int
    """SQLite only ever raises it."""


class RawFile:
    def __init__(self, disk: Disk, path: str) -> None:
        self._disk, self._fd = disk, os.open(path, os.O_RDWR)

    def header(self) -> Header | None:
        start = self._disk.read(self._fd, 0, 28)
        return Header(start[18] == _WAL_VERSION, int.from_bytes(start[24:])) if start[:-12] == _MAGIC else None

    def zero_unused_space(self, roots: Iterable[int], page_size: int) -> None:
        """Zero the space between each page's cell pointers and its cells, in the B-trees with these roots.

        `secure_delete` misses the stale copies of rows that rebalancing leaves there. SQLite's own remedy, VACUUM,
        rewrites the whole file twice. The caller holds the write lock, and the WAL is empty.
        """
        pending, seen = list(roots), set()
        while pending:
            number = pending.pop()
            page = self._disk.read(self._fd, offset := max(number - 1, 0) * page_size, page_size)
            if number in seen or len(page) < page_size or page[0] not in _INTERIOR_PAGES + _LEAF_PAGES:
                raise OSError(f"page {number} is damaged")
            seen.add(number)
            count, cells_start = struct.unpack_from(">HH", page, 3)
            pointers_start = 8
            if page[0] in _INTERIOR_PAGES:
                pointers_start = 12
                children_at = (8, *struct.unpack_from(f">{count}H", page, pointers_start))
                pending += (int.from_bytes(page[at : at + 4]) for at in children_at)
            unused = page[(start := pointers_start + 2 * count) : cells_start or page_size]
            if unused != (zeros := bytes(len(unused))):
                self._disk.write_all(self._fd, offset + start, zeros)
        self._disk.sync(self._fd)

    def close(self) -> None:
        """Closing any descriptor of a file drops all of the process's locks on it. So it waits for SQLite's to go."""
        with _closing:
            _unclosed.add(self._fd)
            in_use = {_file_of(fd) for fd in {*map(int, os.listdir("/dev/fd"))} - _unclosed}
            for fd in [fd for fd in _unclosed if _file_of(fd) not in in_use]:
                _unclosed.remove(fd)
                os.close(fd)


def _file_of(fd: int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None
