"""Reading a range of lines in pieces of bounded size. No read stays open between two, to hold up a checkpoint."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import AsyncGenerator
from functools import partial

from rlmlog.stores.disk import QUICK_BYTES
from rlmlog.stores.sqlite.bulk_reads import Rows
from rlmlog.stores.sqlite.reading import DatabaseReader, TooLarge

_FIRST_BYTES, _BULK_BYTES, _BATCH_LINES = 4096, 2 * 2**20, 1024
# From the page cache a piece comes in a tenth of this time, and fetching it in a thread would slow a replay by a tenth.
_SLOW_SECONDS = 0.003
_ROWS = "SELECT position, CAST(line AS BLOB) AS line FROM rlmlog_lines WHERE position BETWEEN ? AND ? ORDER BY position"
# aiosqlite cannot stop at a size. As one value, the lines are bounded by SQLite's limit on the size of a value.
_JOINED = f"SELECT max(position), CAST(group_concat(line, char(10)) AS BLOB) FROM ({_ROWS} LIMIT ?)"


async def lines_between(database: DatabaseReader, first: int, last: int) -> AsyncGenerator[list[bytes], None]:
    """Small pieces on the event loop while they come quickly. For a slow disk or long lines, large ones in bulk."""
    size, count, slow_pieces = _FIRST_BYTES, 1, 0
    while first <= last:
        lines: list[bytes] = []
        if slow_pieces < 2:
            began = time.perf_counter()
            with contextlib.suppress(TooLarge):
                rows = await database.read(_ROWS, first, last, take=partial(_up_to, size))
                first, lines = (rows[-1][0] if rows else last) + 1, [row[1] for row in rows]
            slow_pieces = slow_pieces + 1 if time.perf_counter() - began > _SLOW_SECONDS else 0
            # Pieces start small, for callers that want one event.
            size, count = min(4 * size, QUICK_BYTES), len(lines) or count
        if not lines and first <= last:
            first, lines, count = await _in_bulk(database, first, last, count)
        for index in range(0, len(lines), _BATCH_LINES):
            yield lines[index : index + _BATCH_LINES]
            await asyncio.sleep(0)


def _up_to(size: int, cursor: sqlite3.Cursor) -> Rows:
    rows = []
    for row in cursor:
        rows.append(row)
        size -= len(row[1])
        if size <= 0:
            break
    return rows


async def _in_bulk(database: DatabaseReader, first: int, last: int, count: int) -> tuple[int, list[bytes], int]:
    """The next position; up to `count` lines, or fewer if they are long; and how many such lines to ask for next."""
    try:
        rows = await database.read_in_bulk(_JOINED, first, last, count, limit=4 * _BULK_BYTES if count > 1 else None)
    except TooLarge:
        return first, [], max(count // 8, 1)
    if not rows or rows[0][0] is None:
        return last + 1, [], count  # The session was removed meanwhile.
    reached, joined = rows[0][0], rows[0][1] or b""
    lines = joined.split(b"\n")
    return reached + 1, lines, max(len(lines) * _BULK_BYTES // (len(joined) + 1), 1)
