"""The lease that tells the server that this process is alive. All of its writers share one, on one connection.

The lease is an advisory lock in an open transaction. The server drops it at once when the process dies, and after a
timeout when the process is paused or cut off and its pings stop. Unlike a session-level lock, it works through a
transaction pooler. The transaction has no MVCC snapshot and no id, so it does not hold back VACUUM.
"""

import asyncio
import secrets
from collections.abc import Callable

import psycopg

from rlmlog.core.errors import StoreError
from rlmlog.stores.postgres.connection import Connection, Connections, stop

LEASE_SECONDS = 15.0
PING_SECONDS = 1.0


def random_id() -> int:
    return secrets.randbits(63)


class Lease:
    def __init__(
        self, database: Connections, lease: float, wanted: Callable[[], bool], on_lost: Callable[[StoreError], None]
    ) -> None:
        self._database, self._lease, self._wanted, self._on_lost = database, lease, wanted, on_lost
        self._task: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()
        self._outcome: int | StoreError = 0

    async def show(self) -> int:
        """Take the lease if it is not held, and return its lock's id. It is renewed while `wanted()` is true."""
        if self._task is None or self._task.done():
            self._settled = asyncio.Event()  # The last one may belong to an event loop that has ended.
            self._task = asyncio.create_task(self._keep(random_id()))
        await self._settled.wait()
        if isinstance(self._outcome, StoreError):
            raise self._outcome
        return self._outcome

    async def close(self) -> None:
        await stop(self._task)

    async def _keep(self, owner: int) -> None:
        ending = StoreError("the store was closed: open it again")
        try:
            while self._wanted():
                connection = await self._database.patiently(lambda: self._lock(owner))
                self._outcome = owner
                self._settled.set()
                try:
                    while self._wanted():
                        await self._database.execute(connection, "SELECT 1")
                        await asyncio.sleep(min(PING_SECONDS, self._lease / 4))
                except psycopg.Error:
                    pass
                finally:
                    self._settled.clear()
                    await connection.close()
        except StoreError as error:
            ending = error
            self._on_lost(error)
        finally:
            self._outcome = ending
            self._settled.set()

    async def _lock(self, owner: int) -> Connection:
        connection = await self._database.connect()
        try:
            # A shared lock, because after a reconnect the server may still hold it for our previous connection.
            await self._database.execute(
                connection,
                f"""BEGIN ISOLATION LEVEL READ COMMITTED;
                SET LOCAL idle_in_transaction_session_timeout = {round(self._lease * 1000)};
                SET LOCAL application_name = 'rlmlog presence';
                SELECT set_config(name, '0', true) FROM pg_catalog.pg_settings WHERE name = 'transaction_timeout';
                SELECT pg_advisory_xact_lock_shared({owner})""",
            )
        except BaseException as error:
            lost = connection.broken
            await connection.close()
            if lost and isinstance(error, psycopg.Error):
                raise self._database.unreachable(error) from None
            raise
        return connection
