"""Removing the old row versions that an erasure or a removal leaves in the tables' files."""

import asyncio

from rlmlog.core.errors import StoreError
from rlmlog.stores.postgres.channel import erase_posts
from rlmlog.stores.postgres.connection import Connections

# A rewrite stops every session's writes while it lasts, so a larger table is left for the operator to schedule.
LARGEST_REWRITE = 512 * 2**20
_WAIT_SECONDS = 5
_BEYOND_REACH = (
    "PostgreSQL keeps copies beyond rlmlog's reach: in its write-ahead log (pg_wal) until that is recycled, "
    "and in any WAL archive, replica or backup."
)
_TABLES = ("rlmlog_lines", "rlmlog_snapshots", "rlmlog_sessions")
_STILL_VISIBLE = """
    SELECT 1 FROM pg_catalog.pg_stat_activity
    WHERE (datname = current_database() OR datname IS NULL) AND pid <> pg_backend_pid()
      AND greatest(age(backend_xmin), age(backend_xid)) > age($1::text::xid)"""


async def vacuum(database: Connections, catalogue: list[str]) -> str:
    """Rewrite the tables without their old rows. Returns where copies stay, which a failure adds to."""
    try:
        await erase_posts(database)
        obstacle = None if await _outlast_readers(database) else "an older transaction is still open"
        for table in (*_TABLES, *catalogue):
            [(size,)] = await database.query(f"SELECT pg_total_relation_size('@.{table}')")
            if size > LARGEST_REWRITE:
                obstacle = f"{table} is too large to rewrite while in use"
            else:
                # CLUSTER rewrites a table as VACUUM FULL does, but can run in a transaction, which SET LOCAL needs.
                await database.query(
                    f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s'; CLUSTER @.{table} USING {table}_pkey"
                )
    except StoreError as error:
        obstacle = str(error)
    if not obstacle:
        return _BEYOND_REACH
    tables = database.qualified(", ".join(f"@.{table}" for table in (*_TABLES, *catalogue)))
    return (
        f"Old copies remain in PostgreSQL's table files ({obstacle}). As their owner, run: VACUUM FULL {tables}\n"
        f"{_BEYOND_REACH}"
    )


async def _outlast_readers(database: Connections) -> bool:
    """Wait for older transactions to end, since a rewrite keeps the rows that they can see. False on a timeout."""
    [(now,)] = await database.query("SELECT pg_current_xact_id()::xid::text")
    for _ in range(_WAIT_SECONDS * 20):
        if not await database.query(_STILL_VISIBLE, now):
            return True
        await asyncio.sleep(0.05)
    return False
