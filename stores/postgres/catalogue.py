"""The catalogue in the store's own schema. Each change to it is one statement, so a paused client holds no lock."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from rlmlog.core.errors import StoreError
from rlmlog.core.ports.catalogue import Catalogue, CatalogueEntry, CatalogueUnavailable, Rows, Staleness
from rlmlog.core.ports.store import Store
from rlmlog.stores.catalogue.tables import INDEXES, TABLES, VERSION, CatalogueTable
from rlmlog.stores.postgres.connection import Connections, Unreachable

PREFIX = "rlmlog_catalogue_"
_TYPES = {str: 'text COLLATE "C"', int: "bigint", float: "double precision", bytes: "bytea"}
_RANDOM = "(random() * 2 ^ 52)::bigint"
_WITH_TEXT = {
    "sessions": ("title", "summary", "folded", "labelled"),
    "labels": ("key", "value"),
    "agents": ("name",),
    "tool_calls": ("name",),
}
_INDEXES = INDEXES | {
    "by_update": "sessions (updated_at, id)",
    "by_label": "labels USING hash (value)",
    "by_time": "spend (epoch)",
}
_COMPUTED = {"summary": "decode(encode(summary, 'escape'), 'base64')", "written": "(SELECT changes FROM @.state)"}
_MARK = f"{PREFIX}version_{VERSION}"
_ALL = {_MARK, f"{PREFIX}state", *(PREFIX + table.name for table in TABLES)}


def _store_rows(table: CatalogueTable) -> str:
    """The statements that write one table's rows of the entries in `won`."""
    fields = table.row.__struct_fields__
    values = ", ".join(_COMPUTED.get(name, name) for name in fields)
    changes = ", ".join(f"{name} = excluded.{name}" for name in fields if name not in table.key)
    return f"""
        DELETE FROM @.{table.name} WHERE {table.key[0]} = ANY({"won" if table.is_replaced else "restarted"});
        INSERT INTO @.{table.name}
            SELECT {values}
            FROM json_populate_recordset(NULL::@.{table.name}, convert_from(new_{table.name}, 'UTF8')::json)
            WHERE {table.key[0]} = ANY(won) ON CONFLICT ({", ".join(table.key)}) DO UPDATE SET {changes};"""


def _definitions() -> str:
    tables = (
        f"CREATE TABLE @.{one.name} ({one.columns(_TYPES)}, PRIMARY KEY ({', '.join(one.key)}));" for one in TABLES
    )
    # The planner's samples would keep text that was later erased.
    unsampled = (
        f"ALTER TABLE @.{table} ALTER {column} SET STATISTICS 0;"
        for table, columns in _WITH_TEXT.items()
        for column in columns
    )
    return f"""
        CREATE TABLE @.state (generation bigint, changes bigint);
        INSERT INTO @.state VALUES ({_RANDOM}, 0);
        {" ".join(tables)} {" ".join(unsampled)}
        {" ".join(f"CREATE INDEX {PREFIX}{name} ON @.{definition};" for name, definition in _INDEXES.items())}
        CREATE OR REPLACE FUNCTION @.write_{VERSION}(
            seen bigint, ids text[], revisions bigint[], restarted text[],
            {", ".join(f"new_{table.name} bytea" for table in TABLES)}, OUT won text[]
        ) LANGUAGE plpgsql AS $$ BEGIN
            PERFORM FROM @.state WHERE generation = seen FOR UPDATE;
            won := ARRAY(SELECT given.id FROM unnest(ids, revisions) AS given (id, was) WHERE FOUND
                         AND was IS NOT DISTINCT FROM (SELECT revision FROM @.sessions WHERE id = given.id));
            restarted := ARRAY(SELECT unnest(restarted) INTERSECT SELECT unnest(won));
            UPDATE @.state SET changes = changes + 1 WHERE cardinality(won) > 0;
            {"".join(map(_store_rows, TABLES))}
        END $$;
        CREATE OR REPLACE FUNCTION @.forget(ids text[]) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            UPDATE @.state SET generation = {_RANDOM};
            {" ".join(f"DELETE FROM @.{table.name} WHERE {table.key[0]} = ANY(ids);" for table in TABLES)}
        END $$;
        CREATE TABLE @.version_{VERSION} ();"""


class PostgresCatalogue(Catalogue):
    """`stamps` is the query for each session's id and stamp."""

    join_lines = "string_agg({}, chr(10))"
    position = "strpos"

    def __init__(self, database: Connections, stamps: str, has_layout: Callable[[], Awaitable[bool]]) -> None:
        self._has_layout = has_layout
        self._database, self._stamps = database, database.qualified(stamps)
        self.location = f"{database.schema}.{PREFIX}*"

    async def stale(self, store: Store, *, calls: bool, create: bool) -> Staleness:
        if not await self._has_layout():
            raise CatalogueUnavailable("this store has no sessions")
        if not (present := await self._tables()) >= _ALL:
            if remains := [name for name in present if name.startswith(PREFIX)]:
                await self._drop(remains)
            with _unless_refused():
                await self._database.install(_MARK, _definitions().replace("@.", f"@.{PREFIX}"))
        [(generation,)] = await self.query("SELECT generation FROM @.state")
        rows = await self.query(f"""
            WITH log AS ({self._stamps})
            SELECT coalesce(log.id, known.id), log.stamp, (SELECT count(*) FROM log)
            FROM log FULL JOIN @.sessions AS known ON log.id = known.id
            WHERE log.stamp IS DISTINCT FROM known.stamp {"OR behind = 1" * calls}""")
        return Staleness(generation, {session: stamp for session, stamp, _ in rows}, rows[0][2] if rows else 0)

    async def query(self, statement: str, *arguments: object) -> Rows:
        with _unless_refused():
            return await self._database.query(statement.replace("@.", f"@.{PREFIX}"), *arguments)

    async def write(self, generation: int, entries: Sequence[CatalogueEntry]) -> list[str]:
        ids = [entry.sessions[0].id for entry in entries]
        restarted = [entry.sessions[0].id for entry in entries if entry.from_start]
        rows = [msgspec.json.encode([row for entry in entries for row in getattr(entry, one.name)]) for one in TABLES]
        marks = ", ".join(f"${number}" for number in range(5, 5 + len(rows)))
        statement = f"SELECT @.write_{VERSION}($1::bigint, $2::text[], $3::bigint[], $4::text[], {marks})"
        [(won,)] = await self.query(statement, generation, ids, [entry.was for entry in entries], restarted, *rows)
        return [*{*ids} - {*won}]

    async def forget(self, sessions: Sequence[str]) -> None:
        if (present := await self._tables()) >= _ALL:
            await self.query("SELECT @.forget($1::text[])", list(sessions))
        elif remains := [name for name in present if name.startswith(PREFIX)]:
            await self._drop(remains)

    async def tables_with_text(self) -> list[str]:
        return sorted({PREFIX + table for table in _WITH_TEXT} & await self._tables())

    async def _tables(self) -> set[str]:
        present = "SELECT tablename::text FROM pg_catalog.pg_tables WHERE schemaname = $1 AND tablename LIKE 'rlmlog%'"
        return {name for (name,) in await self._database.query(present, self._database.schema)}

    async def _drop(self, tables: list[str]) -> None:
        """Those of another release, or what is left once some have been dropped."""
        await self.query("DROP TABLE IF EXISTS " + ", ".join(f"@.{name.removeprefix(PREFIX)}" for name in tables))


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Unreachable:
        raise
    except (StoreError, UnicodeError) as error:
        raise CatalogueUnavailable(str(error)) from None
