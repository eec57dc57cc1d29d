"""Picking out the lines that hold a word, in any case, without looking at each line."""

import os
from collections.abc import Iterator, Sequence

import stringzilla

_PIECE = 2**20


def holds(line: bytes, word: str) -> bool:
    return bool(stringzilla.utf8_uncased_search(line, word.encode()) >= 0)


def lines_holding(data: bytes, words: Sequence[str], end: int | None = None) -> list[bytes]:
    """Of the lines in `data`, up to `end`."""
    spans, end = set(), len(data) if end is None else end
    for text in words:
        # Escapes and JSON's own marks have one spelling, and an exact search is several times faster.
        word, find = text.encode(), stringzilla.find if text[0] in '\\"{,' else stringzilla.utf8_uncased_search
        found = find(data, word, 0, end)
        while found >= 0:
            stop = data.find(b"\n", found, end) % (end + 1)
            spans.add((data.rfind(b"\n", 0, found) + 1, stop))
            found = find(data, word, stop, end) if stop < end else -1
    return [data[start:stop].rstrip() for start, stop in sorted(spans)]


def lines_in_file(path: str, words: Sequence[str]) -> Iterator[list[bytes]]:
    """What each piece of the file holds, also if that is nothing."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        offset, length, size = 0, _PIECE, os.fstat(fd).st_size
        while offset < size and (data := os.pread(fd, min(length, size - offset), offset)):
            if end := len(data) if len(data) < length else data.rfind(b"\n") + 1:
                yield lines_holding(data, words, end)
            offset, length = offset + end, _PIECE if end else 2 * length
    finally:
        os.close(fd)
