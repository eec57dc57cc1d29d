"""The workers' job queue: Procrastinate, in the store's schema and over the store's connections.

A job names a session and lasts until the session has nothing more to do. The job's priority doubles as a count of the
workers that died while running it, which also puts a dead worker's job ahead of new ones.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import psycopg
from procrastinate.connector import BaseAsyncConnector
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager
from procrastinate.schema import SchemaManager
from psycopg.rows import dict_row

from rlmlog.stores.postgres import PostgresStore
from rlmlog.stores.postgres.connection import Connection, Connections, Unreachable, keeping_cancellation

TASK = "run_session"
ENQUEUE = "rlmlog_enqueue"
ORDINARY, SUSPECTS = "sessions", "suspects"
# A session may be what kills its workers, so it is isolated in steps. After SUSPECT_DEATHS it shares a worker with no
# other suspect, after LAST_TRIAL_DEATHS its worker takes no further job, and after FATAL_DEATHS it leaves the queue.
SUSPECT_DEATHS, LAST_TRIAL_DEATHS, FATAL_DEATHS = 2, 4, 5

_DEFINITIONS = f"""
CREATE INDEX rlmlog_jobs_by_session ON procrastinate_jobs ((args ->> 'session'));
CREATE FUNCTION {ENQUEUE}(session text) RETURNS bigint[] LANGUAGE sql SET search_path FROM CURRENT AS $$
    DELETE FROM procrastinate_jobs WHERE args ->> 'session' = session AND status = 'todo';
    SELECT procrastinate_defer_jobs_v1(ARRAY[
        ROW('{ORDINARY}', '{TASK}', 0, NULL, NULL, jsonb_build_object('session', session), NULL)
    ]::procrastinate_job_to_defer_v1[]);
$$;
"""
# Requeuing a job raises its `attempts`. Matching on that stops a stalled worker from ending or requeuing a job that
# another has taken over.
_THIS_ATTEMPT = "id = %(id)s AND attempts = %(attempts)s AND status = 'doing'"
_HELD = f"(SELECT id FROM procrastinate_jobs WHERE {_THIS_ATTEMPT} FOR UPDATE) AS held"


async def install(store: PostgresStore) -> None:
    await store.prepare()
    await store.database.install("procrastinate_jobs", SchemaManager.get_schema() + _DEFINITIONS)


def session_of(job: Job) -> str:
    return str(job.task_kwargs["session"])


class Connector(BaseAsyncConnector):
    """Procrastinate's own connector needs `search_path` set on each connection, and fails if the server restarts."""

    def __init__(self, database: Connections) -> None:
        self._database = database

    async def execute_query_async(self, query: str, **arguments: Any) -> None:
        await self.execute_query_all_async(query, **arguments)

    async def execute_query_one_async(self, query: str, **arguments: Any) -> dict[str, Any]:
        return (await self.execute_query_all_async(query, **arguments))[0]

    async def execute_query_all_async(self, query: str, **arguments: Any) -> list[dict[str, Any]]:
        async def work(connection: Connection) -> list[dict[str, Any]]:
            cursor = psycopg.AsyncClientCursor(connection, row_factory=dict_row)
            with keeping_cancellation():
                await cursor.execute(f'SET LOCAL search_path = "{self._database.schema}";\n{query}', arguments)
            cursor.nextset()
            return await cursor.fetchall() if cursor.rownumber is not None else []

        while True:
            try:
                return await self._database.run(work)
            except Unreachable:
                if self._database.closed:
                    raise


class Jobs(JobManager):
    """One worker's view of the queue: it limits what the worker takes, and ends only attempts that it still holds."""

    def __init__(self, database: Connections) -> None:
        super().__init__(Connector(database))
        self.taking = True
        self.worker_id: int | None = None
        self.running: dict[tuple[int | None, int], Job] = {}

    async def fetch_job(self, queues: Iterable[str] | None, worker_id: int) -> Job | None:
        self.worker_id = worker_id
        deaths = max((job.priority for job in self.running.values()), default=0)
        if not self.taking or deaths >= LAST_TRIAL_DEATHS:
            return None
        job = await super().fetch_job([ORDINARY] if deaths >= SUSPECT_DEATHS else [ORDINARY, SUSPECTS], worker_id)
        if job is not None:
            self.running[job.id, job.attempts] = job
        return job

    async def finish_job(self, job: Job, status: Status, delete_job: bool) -> None:
        await self._end(job, "procrastinate_finish_job_v1(id, %(status)s, true)", status=status.value)

    async def retry_job(
        self,
        job: Job,
        retry_at: datetime | None = None,
        priority: int | None = None,
        queue: str | None = None,
        lock: str | None = None,
    ) -> None:
        await self.requeue(job, (retry_at - datetime.now(UTC)).total_seconds() if retry_at else 0)

    async def requeue(self, job: Job, seconds: float = 0, *, died: bool = False) -> bool:
        """False if someone else had already ended this attempt. The delay runs on the server's clock."""
        deaths = job.priority + 1 if died else None
        call = "procrastinate_retry_job_v2(id, now() + make_interval(secs => %(seconds)s), %(deaths)s, %(queue)s, NULL)"
        queue = SUSPECTS if deaths and deaths >= SUSPECT_DEATHS else None
        return await self._end(job, call, seconds=seconds, deaths=deaths, queue=queue)

    async def acquit(self, job: Job) -> None:
        """Reset a running job's count of dead workers, so that it is no longer a suspect."""
        statement = f"UPDATE procrastinate_jobs SET priority = 0, queue_name = '{ORDINARY}' WHERE {_THIS_ATTEMPT}"
        await self.connector.execute_query_async(statement, id=job.id, attempts=job.attempts)
        if (job.id, job.attempts) in self.running:
            self.running[job.id, job.attempts] = job.evolve(priority=0)

    async def mislaid(self) -> list[Job]:
        """Jobs assigned to this worker that it is not running, because the server's reply was lost or is late."""
        taken = await self.list_jobs_async(status="doing", worker_id=self.worker_id) if self.worker_id else ()
        return [job for job in taken if (job.id, job.attempts) not in self.running]

    async def any_left(self) -> bool:
        query = "SELECT 1 FROM procrastinate_jobs WHERE status IN ('todo', 'doing') LIMIT 1"
        return bool(await self.connector.execute_query_all_async(query))

    async def _end(self, job: Job, call: str, **arguments: Any) -> bool:
        try:
            query = f"SELECT {call} FROM {_HELD}"
            return bool(
                await self.connector.execute_query_all_async(query, id=job.id, attempts=job.attempts, **arguments)
            )
        finally:
            self.running.pop((job.id, job.attempts), None)
