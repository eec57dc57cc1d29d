"""Every session in one PostgreSQL schema, a row an event. Any host can read a session, and one at a time writes it."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from anyio import CancelScope
from psycopg_pool import AsyncConnectionPool

from rlmlog.core.errors import Displaced, NewerFormat, SessionLocked, StoreError
from rlmlog.core.ports.store import Footprint, Found, Store, Writer
from rlmlog.core.text import check_session_id
from rlmlog.stores.postgres.catalogue import PostgresCatalogue
from rlmlog.stores.postgres.channel import PostgresChannel
from rlmlog.stores.postgres.connection import Connection, Connections, Rows, Unreachable, stop
from rlmlog.stores.postgres.footprint import footprint
from rlmlog.stores.postgres.lease import LEASE_SECONDS, PING_SECONDS, Lease, random_id
from rlmlog.stores.postgres.notifications import Notifications
from rlmlog.stores.postgres.schema import DEFINITIONS, LAYOUT
from rlmlog.stores.postgres.vacuum import vacuum
from rlmlog.stores.postgres.word_search import lines_with
from rlmlog.stores.spool import Spool, in_parts

# The server takes a moment to notice that a killed writer's connection has closed.
_CLAIM_PAUSES = (0.01, 0.04, 0.15, 0.3)
_RELEASE_SECONDS = 5
_FIRST_BATCH_LINES, _BATCH_LINES, _BATCH_BYTES = 32, 2048, 2**20
_APPEND = "SELECT @.rlmlog_append($1, $2, $3, $4, $5, $6)"
_KEY = "(SELECT key FROM @.rlmlog_sessions WHERE id = $1)"
_LAST = f"SELECT seq FROM @.rlmlog_lines WHERE key = {_KEY} ORDER BY seq DESC LIMIT 1"
# It goes before a summary, which lapses if the last row is edited or deleted by hand. Hashing a long row would cost
# more than a listing should.
_STAMP = """convert_to('at ' || md5(
    concat(seq, ' ', octet_length(line), ' ', CASE WHEN octet_length(line) < 65536 THEN md5(line) END)), 'UTF8')"""
_STAMP_BYTES = 35
_LAST_STAMP = f"SELECT {_STAMP} AS stamp FROM @.rlmlog_lines WHERE key = session.key ORDER BY seq DESC LIMIT 1"
_STAMPS = f"""SELECT id, encode(stamp, 'escape') AS stamp
              FROM @.rlmlog_sessions AS session, LATERAL ({_LAST_STAMP}) AS last"""
# A range of seqs bounds the work whatever the plan. It starts at a row that exists, so a gap cannot end a read.
_BATCH = f"""
    SELECT seq, line, ({_LAST}) AS last FROM (
        SELECT seq, line, sum(octet_length(line)) OVER (ORDER BY seq) - octet_length(line) AS before
        FROM @.rlmlog_lines WHERE key = {_KEY} AND seq >= $2
            AND seq <= least($3, (SELECT min(seq) FROM @.rlmlog_lines WHERE key = {_KEY} AND seq >= $2) + $4 - 1)
    ) AS sized WHERE before < {_BATCH_BYTES} ORDER BY seq"""


class PostgresStore(Store):
    """`source` is a URL, or a pool that stays the caller's to open and close.

    A writer that is paused or cut off for `lease` seconds may be replaced.
    """

    def __init__(
        self, source: str | AsyncConnectionPool[Any], schema: str | None = None, *, lease: float = LEASE_SECONDS
    ) -> None:
        self.database = Connections(source, schema)
        self.schema = self.database.schema
        self.namespace = self.database.namespace()
        self.secrets = tuple(self.database.secrets)
        self._writers: dict[str, PostgresWriter] = {}
        self._lease = Lease(self.database, lease, lambda: bool(self._writers), self._lose_all)
        self._notifications = Notifications(self.database)
        self._catalogue = PostgresCatalogue(self.database, _STAMPS, self._has_layout)
        self.operator_channel = self._channel = PostgresChannel(self.database, self._notifications)
        self._watcher: asyncio.Task[None] | None = None
        self._releases: set[asyncio.Task[None]] = set()
        self._exists = False

    async def prepare(self) -> None:
        """Create the schema and its tables if they are missing. The first writer does so too."""
        if not await self._has_layout():
            await self.database.install("rlmlog_layout", DEFINITIONS)
            await self._has_layout()

    async def writer(self, session: str) -> "PostgresWriter":
        await self.prepare()
        if check_session_id(session) in self._writers:
            raise SessionLocked(session)
        writer = self._writers[session] = PostgresWriter(self, session)
        try:
            await self._claim(writer)
        except BaseException:
            self.release(writer)
            raise
        writer.claimed = True
        self.secrets = tuple(self.database.secrets)
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        return writer

    async def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        check_session_id(session)
        end, count = 2**62, _FIRST_BATCH_LINES
        while start <= end and (rows := await self._read(_BATCH, session, start, end, count)):
            start, end, count = rows[-1][0] + 1, min(end, rows[-1][2]), min(4 * len(rows), _BATCH_LINES)
            yield [row[1] for row in rows]

    async def sessions(self) -> dict[str, bytes | None]:
        query = f"""SELECT id, CASE WHEN substr(summary, 1, {_STAMP_BYTES}) = stamp
                                    THEN substr(summary, {_STAMP_BYTES + 1}) END
                    FROM @.rlmlog_sessions AS session, LATERAL ({_LAST_STAMP}) AS last"""
        return dict(await self._read(query))

    async def snapshot(self, session: str) -> bytes | None:
        rows = await self._read(f"SELECT snapshot FROM @.rlmlog_snapshots WHERE key = {_KEY}", session)
        return rows[0][0] if rows else None

    async def last_summary(self, session: str) -> bytes | None:
        rows = await self._read("SELECT summary FROM @.rlmlog_sessions WHERE id = $1", session)
        saved: bytes = (rows and rows[0][0]) or b""
        return (saved[_STAMP_BYTES:] if saved.startswith(b"at ") else saved) or None  # Release 0.1.0 had no stamp.

    def catalogue(self) -> PostgresCatalogue:
        return self._catalogue

    def lines_with(self, sessions: Sequence[str], words: Sequence[str]) -> AsyncGenerator[Found, None]:
        return lines_with(self.database, sessions, words)

    async def purge(self) -> str:
        return await vacuum(self.database, await self._catalogue.tables_with_text())

    async def footprint(self) -> Footprint:
        return await self.database.run(partial(footprint, self.database))

    async def changed(self, session: str, after: int) -> bool:
        with self._notifications.watch(session) as woken:
            while not (last := await self._read(_LAST, session)) or last[0][0] <= after:
                await self._notifications.wait(session, woken)
        return True

    async def locate(self, session: str, seq: int) -> str:
        return f"table {self.schema}.rlmlog_lines"

    async def live(self, sessions: Collection[str]) -> set[str]:
        # One look at the server's locks for each process, not for each session. A long list is not worth sending.
        few = list(sessions) if len(sessions) <= _BATCH_LINES else None
        query = f"""SELECT array_agg(id) FROM @.rlmlog_sessions
                    WHERE owner IS NOT NULL {"" if few is None else "AND id = ANY($1::text[])"}
                    GROUP BY owner HAVING @.rlmlog_presence(owner, min(claimed_at)) <> 'gone'"""
        rows = await (self._read(query) if few is None else self._read(query, few))
        return {session for (held,) in rows for session in held}.intersection(sessions)

    async def close(self) -> None:
        try:
            for writer in list(self._writers.values()):
                self.release(writer)
            if self._releases:
                await asyncio.wait(self._releases, timeout=_RELEASE_SECONDS)
        finally:
            await self.database.close()
            await stop(self._watcher, *self._releases)
            await self._channel.close()
            await self._notifications.close()
            await self._lease.close()

    def release(self, writer: "PostgresWriter") -> asyncio.Task[None] | None:
        """Give the session up. That goes on in the background, since no one else can have it while we live."""
        if self._writers.get(writer.session) is not writer:
            return None
        del self._writers[writer.session]
        writer.ended = writer.ended or Displaced(writer.session)
        task = asyncio.create_task(self._release(writer))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)
        return task

    async def _release(self, writer: "PostgresWriter") -> None:
        with contextlib.suppress(StoreError):
            await self.database.query("SELECT @.rlmlog_release($1, $2)", writer.session, writer.token)

    async def _has_layout(self) -> bool:
        present = "SELECT 1 FROM pg_catalog.pg_tables WHERE schemaname = $1 AND tablename = 'rlmlog_layout'"
        if not self._exists and await self.database.query(present, self.schema):
            if await self.database.query(f"SELECT 1 FROM @.rlmlog_layout WHERE version > {LAYOUT}"):
                raise NewerFormat(f"schema {self.schema} was written by a later rlmlog: upgrade rlmlog")
            self._exists = True
            self.secrets = tuple(self.database.secrets)
        return self._exists

    async def _read(self, statement: str, *arguments: Any) -> Rows:
        return await self.database.query(statement, *arguments) if await self._has_layout() else []

    async def _claim(self, writer: "PostgresWriter") -> None:
        pauses = iter(_CLAIM_PAUSES)
        while True:
            owner = await self._lease.show()
            # An anyio scope would leave the claim running on the server, where it could land after its release.
            with CancelScope(shield=True):
                [(outcome,)] = await self.database.query(
                    "SELECT @.rlmlog_claim($1, $2, $3)", writer.session, writer.token, owner
                )
            if outcome == "claimed":
                return
            pause = _CLAIM_PAUSES[-1] if outcome == "returning" else next(pauses, None)
            if pause is None:
                raise SessionLocked(writer.session)
            await asyncio.sleep(pause)

    async def _watch(self) -> None:
        """Tell each writer that was replaced, without waiting for its next append."""
        query = """SELECT mine.id FROM unnest($1::text[], $2::bigint[]) AS mine (id, token)
                   WHERE token IS DISTINCT FROM (SELECT token FROM @.rlmlog_sessions WHERE id = mine.id)"""
        while self._writers:
            await asyncio.sleep(PING_SECONDS)
            writers = {session: writer for session, writer in self._writers.items() if writer.claimed}
            with contextlib.suppress(StoreError):
                tokens = [writer.token for writer in writers.values()]
                for (session,) in await self.database.query(query, list(writers), tokens):
                    writers[session].lose(Displaced(session))

    def _lose_all(self, error: StoreError) -> None:
        for writer in list(self._writers.values()):
            writer.lose(error)


class PostgresWriter(Writer):
    def __init__(self, store: PostgresStore, session: str) -> None:
        self._store, self._database, self.session = store, store.database, session
        self.token = random_id()
        self.claimed = False
        self.ended: StoreError | None = None
        self._tell: Callable[[StoreError], None] | None = None

    def on_displaced(self, callback: Callable[[StoreError], None]) -> None:
        self._tell = callback

    def lose(self, error: StoreError) -> None:
        if self.ended is None:
            self.ended = error
            self._store.release(self)
            if self._tell is not None:
                self._tell(error)

    async def append(self, first: int, lines: Sequence[bytes]) -> None:
        if isinstance(lines, Spool):
            await self._run(lambda connection, again: self._append_in_parts(connection, again, first, lines))
        else:
            await self._change(_APPEND, first, *_joined(lines))

    async def _append_in_parts(self, connection: Connection, again: bool, first: int, lines: Spool) -> Rows:
        execute = partial(self._database.execute, connection, _APPEND, self.session, self.token)
        async with connection.transaction():
            start = first
            for part in in_parts(lines):
                if not (await execute(False, start, *_joined(part)))[0][0]:
                    # Only the first part can be refused. If an earlier attempt has landed, the log has the last line.
                    return await execute(True, first + len(lines) - 1, *_joined(lines[-1:])) if again else [(False,)]
                start += len(part)
        return [(True,)]

    async def append_and_call(self, first: int, lines: Sequence[bytes], function: str) -> None:
        """Append, and in the same transaction call a function of the schema with the session's id."""
        statement = f"""SELECT done, CASE WHEN done THEN @.{function}($1) END
                        FROM @.rlmlog_append($1, $2, $3, $4, $5, $6) AS done"""
        await self._change(statement, first, *_joined(lines))

    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        statement = "SELECT @.rlmlog_erase($1, $2, $3, $4, $5, $6, $7)"
        await self._change(statement, seq, line, list(replacements), list(replacements.values()))

    async def remove(self) -> None:
        await self._change("SELECT @.rlmlog_remove($1, $2), $3")

    async def save_snapshot(self, snapshot: bytes) -> None:
        statement = """INSERT INTO @.rlmlog_snapshots
                       SELECT key, $3 FROM @.rlmlog_sessions WHERE id = $1 AND token = $2 FOR SHARE
                       ON CONFLICT (key) DO UPDATE SET snapshot = excluded.snapshot"""
        await self._database.query(statement, self.session, self.token, snapshot)

    async def save_summary(self, summary: bytes) -> None:
        statement = f"""UPDATE @.rlmlog_sessions AS session SET summary = ({_LAST_STAMP}) || $3
                        WHERE id = $1 AND token = $2"""
        await self._database.query(statement, self.session, self.token, summary)

    async def close(self) -> None:
        if releasing := self._store.release(self):
            await asyncio.wait([releasing], timeout=_RELEASE_SECONDS)

    async def _change(self, statement: str, *arguments: Any) -> None:
        """The statement's first arguments are the session, the token, and whether this is a repeat."""
        execute, session, token = self._database.execute, self.session, self.token
        await self._run(lambda connection, again: execute(connection, statement, session, token, again, *arguments))

    async def _run(self, change: Callable[[Connection, bool], Awaitable[Rows]]) -> None:
        if self.ended:
            raise self.ended
        attempts = itertools.count()
        try:
            rows = await self._database.run(lambda connection: change(connection, next(attempts) > 0))
        except Unreachable as error:
            self.lose(error)
            raise
        if not rows[0][0]:
            raise Displaced(self.session)


def _joined(lines: Sequence[bytes]) -> tuple[bytes, str]:
    """The lines as one value, with an array of where to cut it. Sending a list costs psycopg far more."""
    cuts = itertools.accumulate(map(len, lines), initial=0)
    return b"".join(lines), "{" + ",".join(map(str, cuts)) + "}"
