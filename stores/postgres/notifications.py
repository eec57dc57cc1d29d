"""Wakes the readers that follow a session when it grows, with one LISTEN connection for them all.

NOTIFY slows commits, so writers send it only for a session on which a follower holds a shared advisory lock. Even a
read-only role may take one. A notification is only a hint: followers also poll.
"""

import asyncio
import contextlib
from collections.abc import Iterator

import psycopg

from rlmlog.core.errors import StoreError
from rlmlog.stores.postgres.connection import Connection, Connections, stop
from rlmlog.stores.postgres.schema import FOLLOW_BUCKETS

_LOOK_SECONDS = 5.0
_LOOK_SECONDS_UNAIDED = 0.25
_INTEREST = f"SELECT pg_advisory_lock_shared(hashtext('rlmlog follow'), hashtext($1) & {FOLLOW_BUCKETS - 1})"


class Notifications:
    def __init__(self, database: Connections) -> None:
        self._database = database
        self._followers: dict[str, set[asyncio.Event]] = {}
        self._announced: set[str] = set()
        self._newcomer = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._can_listen = True

    @contextlib.contextmanager
    def watch(self, session: str) -> Iterator[asyncio.Event]:
        self._followers.setdefault(session, set()).add(woken := asyncio.Event())
        if session not in self._announced:
            self._newcomer.set()
        if self._can_listen and (self._task is None or self._task.done()):
            self._newcomer = asyncio.Event()  # The last one may belong to an event loop that has ended.
            self._task = asyncio.create_task(self._listen())
        try:
            yield woken
        finally:
            self._followers[session].discard(woken)
            if not self._followers[session]:
                del self._followers[session]

    async def wait(self, session: str, woken: asyncio.Event) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS if session in self._announced else _LOOK_SECONDS_UNAIDED):
                await woken.wait()
        woken.clear()

    async def close(self) -> None:
        await stop(self._task)

    def _wake(self, session: str) -> None:
        for woken in self._followers.get(session, ()):
            woken.set()

    async def _listen(self) -> None:
        while self._followers and self._can_listen:
            try:
                async with await self._database.connect() as connection:
                    await self._serve(connection)
            except (StoreError, psycopg.Error):
                await asyncio.sleep(1)

    async def _serve(self, connection: Connection) -> None:
        execute = self._database.execute
        # Neither a pooler nor a standby delivers notifications, so followers must poll there. A pooler is recognised by
        # the process id that it reports on connecting, which is not the backend's.
        [(pid, standby)] = await execute(connection, "SELECT pg_backend_pid(), pg_is_in_recovery()")
        if standby or pid != connection.info.backend_pid:
            self._can_listen = False
            return
        await execute(connection, "LISTEN rlmlog")
        try:
            # Locks are never released one by one. When too many are for sessions that no one follows any more, leave
            # the loop, so that reconnecting drops them.
            while len(self._announced) <= 2 * len(self._followers) + 64:
                self._newcomer.clear()
                for session in self._followers.keys() - self._announced:
                    await execute(connection, _INTEREST, session)
                    self._announced.add(session)
                    self._wake(session)
                if not await self._relay_until_newcomer(connection) and not self._followers:
                    return
        finally:
            self._announced.clear()
            for session in self._followers:
                self._wake(session)

    async def _relay_until_newcomer(self, connection: Connection) -> bool:
        """Pass notifications on until a new session is followed (True), or for 30 seconds (False)."""

        async def relay() -> None:
            async for notification in connection.notifies():
                self._wake(notification.payload)

        relaying, waiting = asyncio.create_task(relay()), asyncio.create_task(self._newcomer.wait())
        try:
            await asyncio.wait((relaying, waiting), timeout=30, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(relaying, waiting)
        if not relaying.cancelled():
            relaying.result()
        return self._newcomer.is_set()
