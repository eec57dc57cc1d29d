"""Room for more data than should be in memory, for as long as one command needs it."""

import math
import os
import tempfile
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import overload

from rlmlog.core.ports.store import Store

IN_MEMORY_BYTES = 8 * 2**20
_PART_BYTES = 4 * 2**20


class Spool(Sequence[bytes]):
    """A list that only grows. Once it is large, it moves to a temporary file, which has no name and ends with it.

    Where that file cannot be made or written, the rest stays in memory. The text of a `store` that is in memory never
    leaves it.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._limit = math.inf if store is not None and store.in_memory else IN_MEMORY_BYTES
        self._bounds = array("Q", [0])
        self._latest = bytearray()
        self._file: int | None = None
        self._written = 0

    def append(self, record: bytes) -> int:
        """Returns its index."""
        self._latest += record
        self._bounds.append(self._written + len(self._latest))
        if len(self._latest) > self._limit:
            self._write()
        return len(self._bounds) - 2

    def _write(self) -> None:
        try:
            if self._file is None:
                with tempfile.TemporaryFile(dir=_folder()) as file:
                    self._file = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._file)
            with open(self._file, "wb", closefd=False) as file:
                file.write(self._latest)
        except OSError:
            self._limit = math.inf
        else:
            self._written, self._latest = self._bounds[-1], bytearray()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        if index < 0:
            index = range(len(self))[index]
        start, end, written = self._bounds[index], self._bounds[index + 1], self._written
        if self._file is None or start >= written:
            return bytes(self._latest[start - written : end - written])
        return os.pread(self._file, end - start, start)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))


class SpooledLines(Mapping[int, bytes]):
    """Lines by seq, in a `Spool`. They must be set in order."""

    def __init__(self, store: Store) -> None:
        self._seqs, self._lines = array("Q"), Spool(store)

    def __setitem__(self, seq: int, line: bytes) -> None:
        self._seqs.append(seq)
        self._lines.append(line)

    def __getitem__(self, seq: int) -> bytes:
        if (index := bisect_left(self._seqs, seq)) == len(self._seqs) or self._seqs[index] != seq:
            raise KeyError(seq)
        return self._lines[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._seqs)

    def __len__(self) -> int:
        return len(self._seqs)


def _folder() -> str | None:
    """/tmp is often in memory itself."""
    return None if os.environ.get("TMPDIR") or not os.access("/var/tmp", os.W_OK) else "/var/tmp"


def in_parts(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    """A few megabytes at a time."""
    part: list[bytes] = []
    size = 0
    for record in records:
        part.append(record)
        if (size := size + len(record)) >= _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
