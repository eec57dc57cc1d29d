"""The connections to one PostgreSQL database.

Each piece of work is one message to the server and commits by itself, so a client that is paused or cut off holds no
row lock. Nothing is prepared or set on a connection, so a transaction pooler may stand in between.
"""

import asyncio
import contextlib
import inspect
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool

from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.core.masking import MASK
from rlmlog.stores.per_loop import PerLoop
from rlmlog.stores.postgres import url

T = TypeVar("T")
Connection = psycopg.AsyncConnection[Any]
Rows = list[tuple[Any, ...]]

POOL_SIZE = 8
PATIENCE_SECONDS = 60.0
_REMEDIES: dict[type[psycopg.Error], str] = {
    errors.InsufficientPrivilege: "use a role that has this right",
    errors.ReadOnlySqlTransaction: "use the primary server and a role that may write",
}


class Unreachable(StoreError):
    """The server does not answer, or does not let us in."""


class Connections:
    def __init__(self, source: str | AsyncConnectionPool[Any], schema: str | None) -> None:
        self.secrets: set[str] = set()
        self.patience = PATIENCE_SECONDS
        self._pool: AsyncConnectionPool[Any] | None = None
        self._parameters: dict[str, Any] = {}
        if isinstance(source, str):
            self._parameters, in_url, self.secrets = url.parse(source)
            schema = in_url if schema is None else schema
        elif isinstance(source, AsyncConnectionPool):
            self._pool = source
        else:
            raise InvalidInput("a PostgreSQL store takes a URL or a psycopg_pool.AsyncConnectionPool")
        self.schema = url.check_schema(url.DEFAULT_SCHEMA if schema is None else schema)
        # A small pool of our own: psycopg_pool would report a wrong password as a timeout, and be slow to reconnect
        # after a server restart.
        self._idle: list[Connection] = []
        self._places = PerLoop(lambda: asyncio.Semaphore(POOL_SIZE))
        self._reached = self.closed = False

    def namespace(self) -> str:
        conninfo = self._pool.conninfo if self._pool else None
        parameters = conninfo_to_dict(conninfo) if isinstance(conninfo, str) else self._parameters
        address = [str(parameters.get(part, "")) for part in ("host", "port", "dbname")]
        return f"db-{zlib.crc32(repr([*address, self.schema]).encode()):08x}"

    def qualified(self, statement: str) -> str:
        """Replace each `@.` in the statement with the store's schema."""
        return statement.replace("@.", f'"{self.schema}".')

    async def query(self, statement: str, *arguments: Any) -> Rows:
        """Run one statement. It must be safe to repeat, since it is retried if the connection is lost."""
        return await self.run(lambda connection: self.execute(connection, statement, *arguments))

    async def execute(self, connection: Connection, statement: str, *arguments: Any) -> Rows:
        cursor = psycopg.AsyncRawCursor(connection, row_factory=tuple_row)
        with keeping_cancellation():
            await cursor.execute(self.qualified(statement), arguments or None, prepare=False, binary=bool(arguments))
        return await cursor.fetchall() if cursor.rownumber is not None else []

    async def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Do the work on a shared connection, and again on another if that one is lost."""

        async def attempt() -> T:
            async with self._borrowed() as connection:
                try:
                    return await work(connection)
                except psycopg.Error as error:
                    if not connection.broken:
                        raise
                    raise self.unreachable(error) from None

        return await self.patiently(attempt)

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Retry through a server restart, a deadlock or a serialization failure, for up to `patience` seconds.

        A server that was never reached probably has a wrong address or password, so that is reported at once.
        """
        now = asyncio.get_running_loop().time
        deadline, pause = None, 0.001
        while True:
            try:
                return await attempt()
            except (Unreachable, errors.SerializationFailure, errors.DeadlockDetected) as error:
                deadline = deadline or now() + self.patience
                if not self._reached or self.closed or now() > deadline:
                    raise (error if isinstance(error, Unreachable) else self._refused(error)) from None
            except psycopg.Error as error:
                raise self._refused(error) from None
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.5)

    async def connect(self) -> Connection:
        """A connection that is not shared. The caller closes it."""
        kind, conninfo, parameters = psycopg.AsyncConnection, "", self._parameters
        if self._pool is not None:
            kind = self._pool.connection_class
            conninfo, parameters = await _resolved(self._pool.conninfo), await _resolved(self._pool.kwargs) or {}
        parameters = {**parameters, "autocommit": True, "prepare_threshold": None}
        try:
            connection = await kind.connect(conninfo, **parameters)
        except psycopg.OperationalError as error:
            raise self.unreachable(error) from None
        self._note(connection)
        return connection

    async def install(self, table: str, definitions: str) -> None:
        """Run the definitions unless the table exists. Any number of processes may do so at once."""
        present = f"SELECT 1 FROM pg_catalog.pg_tables WHERE schemaname = '{self.schema}' AND tablename = '{table}'"
        if await self.query(present):
            return
        await self.query(f"""
            SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            DO $install$ BEGIN
                PERFORM pg_advisory_xact_lock(hashtext('rlmlog install'), hashtext('{self.schema}'));
                IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = '{self.schema}') THEN
                    CREATE SCHEMA "{self.schema}";
                END IF;
                IF NOT EXISTS ({present}) THEN
                    SET LOCAL search_path = "{self.schema}";
                    EXECUTE $definitions${definitions}$definitions$;
                END IF;
            END $install$""")

    async def close(self) -> None:
        self.closed = True
        await self._drop_idle()

    def unreachable(self, error: psycopg.Error) -> Unreachable:
        return Unreachable(f"cannot reach PostgreSQL ({self._cause(error)}): check the server and the store's URL")

    def _refused(self, error: psycopg.Error) -> StoreError:
        remedy = _REMEDIES.get(type(error), "check the server's log")
        return StoreError(f"PostgreSQL refused a request in schema {self.schema} ({self._cause(error)}): {remedy}")

    def _cause(self, error: psycopg.Error) -> str:
        cause = error.diag.message_primary or str(error).partition("\n")[0]
        for secret in sorted(self.secrets, key=len, reverse=True):
            cause = cause.replace(secret, MASK)
        return " ".join(cause.split())

    def _note(self, connection: Connection) -> None:
        self._reached = True
        if password := connection.pgconn.password:  # It may come from a password file or the caller's pool.
            self.secrets.add(password.decode(errors="replace"))

    def _borrowed(self) -> contextlib.AbstractAsyncContextManager[Connection]:
        return self._own() if self._pool is None else self._callers(self._pool)

    @contextlib.asynccontextmanager
    async def _own(self) -> AsyncIterator[Connection]:
        async with self._places():
            connection = self._idle.pop() if self._idle else await self.connect()
            try:
                yield connection
            finally:
                if connection.pgconn.transaction_status == TransactionStatus.IDLE and not self.closed:
                    self._idle.append(connection)
                else:
                    broken = connection.broken
                    await connection.close()
                    if broken:  # What broke it, such as a restart, has probably broken the idle ones too.
                        await self._drop_idle()

    @contextlib.asynccontextmanager
    async def _callers(self, pool: AsyncConnectionPool[Any]) -> AsyncIterator[Connection]:
        if pool.closed:
            raise StoreError("the pool that this store was given is closed: open it first, and close the store first")
        try:
            connection = await pool.getconn()
        except psycopg.OperationalError as error:
            raise self.unreachable(error) from None
        autocommit = connection.autocommit
        try:
            self._note(connection)
            await connection.set_autocommit(True)
            yield connection
        finally:
            if connection.pgconn.transaction_status == TransactionStatus.IDLE:
                await connection.set_autocommit(autocommit)
            else:
                await connection.close()
            await pool.putconn(connection)

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()


@contextlib.contextmanager
def keeping_cancellation() -> Iterator[None]:
    """Keep a cancellation from turning into a database error, which the caller would retry.

    psycopg raises its own error instead of `CancelledError` if a query fails while it is being cancelled.
    """
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        yield
    except psycopg.Error:
        if task and task.cancelling() > before:
            raise asyncio.CancelledError from None
        raise


async def _resolved(setting: Any) -> Any:
    """A pool's settings may be functions, for passwords that rotate."""
    value = setting() if callable(setting) else setting
    return await value if inspect.isawaitable(value) else value


async def stop(*tasks: asyncio.Task[Any] | None) -> None:
    if running := [task for task in tasks if task is not None and not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running)
