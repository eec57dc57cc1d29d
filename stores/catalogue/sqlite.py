"""The catalogue in an SQLite file beside the logs, or in memory.

The file has a rollback journal and no connection outlives its statement. So it is one plain file that `cp` can copy and
anyone can delete, and a process that is stopped holds others up only until they turn to a catalogue in memory.
"""

import contextlib
import itertools
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from msgspec.structs import astuple

from rlmlog.core.errors import StoreError
from rlmlog.core.ports.catalogue import Catalogue, CatalogueEntry, CatalogueUnavailable, Rows, Staleness
from rlmlog.core.ports.store import Store
from rlmlog.stores import git
from rlmlog.stores.catalogue.shared_lock import SharedLock
from rlmlog.stores.catalogue.tables import INDEXES, TABLES, VERSION
from rlmlog.stores.process_forks import disconnect_at_forks
from rlmlog.stores.threads import in_thread, owns_the_loop

T = TypeVar("T")
FILE = ".catalogue.db"
# A store below both sizes is read whole in a moment, so it gets no file unless one is asked for.
SMALL_SESSIONS, SMALL_BYTES = 256, 4 * 2**20
_WAIT_SECONDS = 2
_LOOP_SECONDS, _LOOP_ROWS, _LOOP_SESSIONS = 0.004, 300, 2000
_TYPES = {str: "TEXT", int: "INTEGER", float: "REAL", bytes: "BLOB"}
_GIVES_WAY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_INTERRUPT)
_UNUSABLE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_STAMPS = "SELECT group_concat(id || ' ' || stamp, char(10)) FROM sessions"
_ALWAYS_DUE = "SELECT id, stamp FROM sessions WHERE stamp = ''"
_BEHIND = " UNION ALL SELECT id, stamp FROM sessions WHERE behind = 1"
_INDEXES = INDEXES | {
    # All that a listing chooses or sorts by, so that it reads no other rows than those of its page.
    "by_update": """sessions (updated_at, id, status, complete, events, agents, tokens, cost_usd, started_at,
                              first_active, last_active, models, labelled, folded)""",
    "by_label": "labels (key, value, latest)",
    "by_time": "spend (epoch, agent, model, input, output, cache_read, cache_write, nanodollars, rest, missing)",
}
_DEFINITIONS = (
    "CREATE TABLE state (generation INTEGER, changes INTEGER, overall TEXT)",
    "INSERT INTO state VALUES (random(), 0, '')",
    *(
        f"CREATE TABLE {table.name} ({table.columns(_TYPES)}, PRIMARY KEY ({', '.join(table.key)}))"
        + " WITHOUT ROWID" * (table.name != "sessions")
        for table in TABLES
    ),
    *(f"CREATE INDEX {name} ON {definition}" for name, definition in _INDEXES.items()),
    f"PRAGMA user_version = {VERSION}",
)


class SqliteCatalogue(Catalogue):
    """Without a `path` it is in memory, and starts as a copy of the file `seed` if that can be read."""

    join_lines = "group_concat({}, char(10))"
    position = "instr"

    def __init__(self, path: str | None, seed: str | None = None) -> None:
        self._path, self._seed, self.location = path, seed, path or "memory"
        self._memory: sqlite3.Connection | None = None
        self._in_use = SharedLock()
        disconnect_at_forks(self)

    def seed(self) -> str | None:
        return self._path if self._path and os.path.exists(self._path) else None

    async def stale(self, store: Store, *, calls: bool, create: bool) -> Staleness:
        if self._path and not os.path.exists(self._path):
            stamps, size = await store.stamps()
            if not stamps or (not create and len(stamps) <= SMALL_SESSIONS and size <= SMALL_BYTES):
                raise CatalogueUnavailable("this store has no sessions" if not stamps else "this store is small")
            await in_thread(self._create)
        [(generation, noted)] = await self.query("SELECT generation, overall FROM state")
        due: dict[str, str | None] = dict(await self.query(_ALWAYS_DUE + _BEHIND * calls))
        if (overall := store.overall_stamp()) == noted != "":
            return Staleness(generation, due, 0)
        stamps, _ = await store.stamps()
        is_large = len(stamps) > _LOOP_SESSIONS
        if is_large and (overall := overall or sha256("\n".join(stamps).encode()).hexdigest()) == noted:
            return Staleness(generation, due, len(stamps))
        [(rows,)] = await self.query(_STAMPS)
        compare = partial(_changed, stamps, rows.split("\n") if rows else [], due)
        changed = await in_thread(compare, abandon=True) if is_large else compare()
        if None in changed.values():  # A session that seems gone may only be newer than the stamps.
            there = {line.partition(" ")[0] for line in (await store.stamps()).lines}
            changed = {one: stamp for one, stamp in changed.items() if stamp is not None or one not in there}
        return Staleness(generation, changed, len(stamps), overall * is_large)

    async def note(self, generation: int, overall: str) -> None:
        statement, values = "UPDATE state SET overall = ? WHERE generation = ?", (overall, generation)
        with contextlib.suppress(CatalogueUnavailable):  # It only saves time.
            await in_thread(lambda: self._run(lambda connection: connection.execute(statement, values), "IMMEDIATE"))

    async def query(self, statement: str, *arguments: object) -> Rows:
        statement = statement.replace("@.", "").replace("$", "?")
        return await self._read(lambda connection: connection.execute(statement, arguments).fetchall())

    async def write(self, generation: int, entries: Sequence[CatalogueEntry]) -> list[str]:
        def write_all(connection: sqlite3.Connection) -> list[str]:
            [(current, changes)] = connection.execute("SELECT generation, changes FROM state")
            changes = max(changes + 1, time.time_ns() // 1000)  # No count repeats, even in a file that was restored.
            lost, won = [], []
            for entry in entries:
                session, entry.sessions[0].written = entry.sessions[0].id, changes
                (revision,) = connection.execute(
                    "SELECT (SELECT revision FROM sessions WHERE id = ?)", (session,)
                ).fetchone()
                won.append(entry) if current == generation and revision == entry.was else lost.append(session)
            if won:
                connection.execute("UPDATE state SET changes = ?", (changes,))
            for table in TABLES:
                old = (entry for entry in won if entry.was is not None and (table.is_replaced or entry.from_start))
                delete = f"DELETE FROM {table.name} WHERE {table.key[0]} = ?"
                connection.executemany(delete, ((entry.sessions[0].id,) for entry in old))
                rows = itertools.chain.from_iterable(getattr(entry, table.name) for entry in won)
                marks = ", ".join("?" * len(table.row.__struct_fields__))
                connection.executemany(f"REPLACE INTO {table.name} VALUES ({marks})", map(astuple, rows))
            return lost

        rows = sum(3 + len(entry.calls) + len(entry.tool_calls) + len(entry.agents) for entry in entries)
        if self._path is None and (rows <= _LOOP_ROWS or owns_the_loop.get()) and not self._in_use.locked():
            return self._run(write_all, "IMMEDIATE")
        return await in_thread(lambda: self._run(write_all, "IMMEDIATE"))

    async def forget(self, sessions: Sequence[str]) -> None:
        def delete(connection: sqlite3.Connection) -> None:
            for table in TABLES:
                connection.executemany(f"DELETE FROM {table.name} WHERE {table.key[0]} = ?", zip(sessions))
            connection.execute("UPDATE state SET generation = random(), overall = ''")

        await self._erase(delete, "IMMEDIATE")

    async def purge(self) -> None:
        """Even with `secure_delete`, pages keep stale copies of rows that were moved."""
        await self._erase(lambda connection: connection.execute("VACUUM"), None)

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        with self._in_use.alone():
            yield

    async def _erase(self, work: Callable[[sqlite3.Connection], object], begin: str | None) -> None:
        """A file that cannot be changed is deleted instead."""
        if self._path is None:
            await self._read(work) if begin else None
        elif os.path.exists(self._path):
            try:
                await in_thread(lambda: self._run(work, begin))
            except CatalogueUnavailable:
                self._delete()

    async def _read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """On the event loop if it proves quick, as most lookups are."""
        if not (owns_the_loop.get() or self._in_use.locked() or (self._seed and self._memory is None)):
            with contextlib.suppress(TimeoutError):
                return self._run(work, "DEFERRED", deadline=time.perf_counter() + _LOOP_SECONDS)
        return await in_thread(lambda: self._run(work, "DEFERRED"), abandon=True)

    def _run(self, work: Callable[[sqlite3.Connection], T], begin: str | None, deadline: float | None = None) -> T:
        turn = self._in_use.shared if self._path and begin == "DEFERRED" else self._in_use.alone
        try:
            with turn(), self._connected(0 if deadline else _WAIT_SECONDS) as connection, connection:
                if begin:
                    connection.execute(f"BEGIN {begin}")
                if connection.execute("PRAGMA user_version").fetchall() != [(VERSION,)]:
                    raise _OtherVersion
                connection.set_progress_handler((lambda: time.perf_counter() > deadline) if deadline else None, 2000)
                try:
                    return work(connection)
                finally:
                    connection.set_progress_handler(None, 0)
        except (sqlite3.Error, _OtherVersion, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if deadline and code in _GIVES_WAY:
                raise TimeoutError from None
            if code in _UNUSABLE or isinstance(error, _OtherVersion):
                with contextlib.suppress(StoreError):
                    self._delete()
            raise CatalogueUnavailable(f"cannot use the catalogue in {self.location}: {error}") from None

    @contextlib.contextmanager
    def _connected(self, wait: float) -> Iterator[sqlite3.Connection]:
        if self._path is None:
            self._memory = self._memory or self._in_memory()
            yield self._memory
        else:
            with contextlib.closing(_connect(self._path, wait)) as connection:
                connection.execute("PRAGMA secure_delete = ON")
                connection.execute("PRAGMA temp_store = MEMORY")  # No text goes to a temporary folder.
                connection.execute("PRAGMA cache_size = -65536")  # KiB. A write that spills locks readers out.
                yield connection

    def _in_memory(self) -> sqlite3.Connection:
        if self._seed:
            copy = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            with contextlib.suppress(sqlite3.Error), contextlib.closing(_connect(self._seed, 0)) as source:
                source.execute("BEGIN")  # Or the backup would wait for a lock without end.
                if source.execute("PRAGMA user_version").fetchall() == [(VERSION,)]:
                    source.backup(copy)
                    if copy.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]:
                        copy.execute("UPDATE state SET generation = random()")  # From here on it is another one.
                        return copy
            copy.close()
        return _with_tables(sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False))

    def _create(self) -> None:
        """It appears whole, so no one takes a new file for a damaged one."""
        assert self._path
        draft = f"{self._path}.{os.urandom(4).hex()}"
        try:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            Path(draft).touch(0o600)
            with contextlib.closing(_with_tables(sqlite3.connect(":memory:", isolation_level=None))) as empty:
                Path(draft).write_bytes(empty.serialize())
            with contextlib.suppress(FileExistsError):
                os.link(draft, self._path)
            git.exclude([self._path])
        except OSError as error:
            raise CatalogueUnavailable(f"cannot create {self._path}: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _delete(self) -> None:
        self._memory = self._seed = None
        for path in (f"{self._path}-journal", self._path) if self._path else ():
            try:
                Path(path).unlink(missing_ok=True)
            except OSError as error:
                raise StoreError(f"{path} may still hold erased text ({error.strerror}): delete it") from None


class _OtherVersion(Exception):
    def __str__(self) -> str:
        return "another release wrote it"


def _changed(stamps: list[str], known: list[str], due: Iterable[str]) -> dict[str, str | None]:
    (differing := {*stamps}).symmetric_difference_update(known)
    changed: dict[str, str | None] = dict.fromkeys([*due, *(line.partition(" ")[0] for line in differing)])
    pairs = (line.split(" ", 1) for line in stamps) if changed else ()
    return changed | {session: stamp for session, stamp in pairs if session in changed}


def _connect(path: str, wait: float) -> sqlite3.Connection:
    return sqlite3.connect(f"{Path(path).as_uri()}?mode=rw", timeout=wait, isolation_level=None, uri=True)


def _with_tables(connection: sqlite3.Connection) -> sqlite3.Connection:
    for statement in _DEFINITIONS:
        connection.execute(statement)
    return connection
