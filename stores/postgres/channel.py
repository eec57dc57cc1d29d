"""The operator's channel in PostgreSQL: a post is a row, and one query looks for those of all of a host's sessions."""

import asyncio
import contextlib

from rlmlog.core.errors import StoreError
from rlmlog.core.ports.channel import Channel
from rlmlog.stores.postgres.connection import Connections, stop
from rlmlog.stores.postgres.notifications import Notifications

# Unlogged, so that a post's text reaches no write-ahead log, replica or physical backup.
_DEFINITIONS = """
CREATE UNLOGGED TABLE @.rlmlog_posts (
    session text COLLATE "C", name text COLLATE "C", data bytea NOT NULL, PRIMARY KEY (session, name)
);
ALTER TABLE @.rlmlog_posts ALTER data SET STATISTICS 0;
"""
# It is no session's id. With a topic for each session, every append would count as followed, and notify.
_TOPIC = "new posts"


class PostgresChannel(Channel):
    def __init__(self, database: Connections, notifications: Notifications) -> None:
        self._database, self._notifications = database, notifications
        self._is_installed = False
        self._hosts: dict[str, asyncio.Event] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def post(self, session: str, name: str, data: bytes) -> None:
        statement = f"""WITH added AS (INSERT INTO @.rlmlog_posts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING)
                        SELECT pg_notify('rlmlog', '{_TOPIC}')"""
        await self._install()
        await self._database.query(statement, session, name, data)

    async def posts(self, session: str) -> dict[str, bytes]:
        await self._install()
        return dict(await self._database.query("SELECT name, data FROM @.rlmlog_posts WHERE session = $1", session))

    async def has(self, session: str, name: str) -> bool:
        query = "SELECT 1 FROM @.rlmlog_posts WHERE session = $1 AND name = $2"
        return bool(await self._database.query(query, session, name))

    async def drop(self, session: str, name: str) -> None:
        await self._database.query("DELETE FROM @.rlmlog_posts WHERE session = $1 AND name = $2", session, name)

    async def erase(self, session: str) -> None:
        with contextlib.suppress(StoreError):  # The purge that follows an erasure tries again, and reports it.
            await erase_posts(self._database)

    async def wait(self, session: str) -> bool:
        woken = self._hosts[session] = asyncio.Event()
        try:
            if not await self.posts(session):
                if self._watcher is None or self._watcher.done():
                    self._watcher = asyncio.create_task(self._watch())
                await woken.wait()
        finally:
            if self._hosts.get(session) is woken:
                del self._hosts[session]
        return True

    async def close(self) -> None:
        await stop(self._watcher)

    async def _install(self) -> None:
        if not self._is_installed:
            await self._database.install("rlmlog_posts", _DEFINITIONS)
            self._is_installed = True

    async def _watch(self) -> None:
        with self._notifications.watch(_TOPIC) as notified:
            while self._hosts:
                with contextlib.suppress(StoreError):
                    for (session,) in await self._database.query("SELECT DISTINCT session FROM @.rlmlog_posts"):
                        if session in self._hosts:
                            self._hosts[session].set()
                await self._notifications.wait(_TOPIC, notified)


async def erase_posts(database: Connections) -> None:
    """Those of every session, as only TRUNCATE leaves no dead rows. Senders that still wait post theirs again."""
    if await database.query("SELECT 1 WHERE pg_relation_size(to_regclass('@.rlmlog_posts')) > 0"):
        await database.query("DELETE FROM @.rlmlog_posts")
        await database.query("SET LOCAL lock_timeout = '5s'; TRUNCATE @.rlmlog_posts")
