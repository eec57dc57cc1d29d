"""Large reads, through aiosqlite, so that the event loop does not wait for them."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlmlog.stores.threads import until_done

Rows = list[tuple[Any, ...]]


class _Fetched(NamedTuple):
    rows: Rows

    def fetchall(self) -> Rows:
        return self.rows


class ReadConnection(sqlite3.Connection):
    """Runs each statement to its end under a lock, so that a thread which is about to fork can close it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._in_use = threading.Lock()

    def execute(self, statement: str, arguments: Any = (), /) -> Any:
        with self._in_use:
            return _Fetched(super().execute(statement, arguments).fetchall())

    def close(self) -> None:
        with self._in_use:
            super().close()


async def fetch_all(connect: Callable[[], ReadConnection], statement: str, arguments: Sequence[object]) -> Rows:
    """One statement on a connection of its own, so that no thread or read lock is left behind, even by a cancel."""
    import aiosqlite

    async def fetch() -> Rows:
        connection = aiosqlite.Connection(connect, iter_chunk_size=1)
        # A loop that is stopped half-way would leave the thread waiting, and the program could never exit.
        getattr(connection, "_thread", connection).daemon = True  # type: ignore[union-attr]
        async with connection:
            return [*await connection.execute_fetchall(statement, arguments)]  # type: ignore[list-item]

    fetching = asyncio.ensure_future(fetch())
    try:
        return await asyncio.shield(fetching)
    except asyncio.CancelledError:
        await until_done(fetching)
        raise
