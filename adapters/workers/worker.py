"""A process that runs queued sessions, and puts those of dead workers back on the queue."""

import asyncio
import contextlib

from procrastinate import App, JobContext
from procrastinate.jobs import Job

from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.queue.jobs import TASK, Jobs, install, session_of
from rlmlog.adapters.workers.attempts import Report, UntilSettled, attempt
from rlmlog.core.errors import StoreError
from rlmlog.stores.postgres import PostgresStore
from rlmlog.stores.postgres.connection import Unreachable, stop

HEARTBEAT_SECONDS, STALLED_SECONDS, SWEEP_SECONDS, POLL_SECONDS = 1.0, 4.0, 1.0, 0.5
# Hosts come and go, so deaths that are this far apart are not held against a session.
ACQUITTAL_SECONDS = 600.0
_HAND_BACK_SECONDS = 30
# Procrastinate deletes the rows of silent workers, and one that was only paused could then take no job.
_FORGET_WORKERS_SECONDS = 30 * 86400


class Worker:
    def __init__(
        self, store: PostgresStore, config: Config, report: Report, *, concurrency: int, drain_seconds: float
    ) -> None:
        self._store, self._config, self._report = store, config, report
        self._concurrency, self._drain_seconds = concurrency, drain_seconds
        self._jobs = Jobs(store.database)
        self._draining, self._hurried = asyncio.Event(), asyncio.Event()

    def drain(self) -> None:
        """Take nothing new, and let running sessions finish. A second call hands them back at once."""
        self._jobs.taking = False
        (self._hurried if self._draining.is_set() else self._draining).set()

    async def run(self, *, until_empty: bool = False) -> None:
        await install(self._store)
        app = App(connector=self._jobs.connector)
        app.job_manager = self._jobs
        app.task(name=TASK, pass_context=True, retry=UntilSettled())(self._run_job)
        engine = asyncio.create_task(
            app.run_worker_async(
                concurrency=self._concurrency,
                install_signal_handlers=False,
                listen_notify=False,  # A requeued job is not announced, and a pooler passes on no announcement.
                fetch_job_polling_interval=POLL_SECONDS,
                update_heartbeat_interval=HEARTBEAT_SECONDS,
                stalled_worker_timeout=_FORGET_WORKERS_SECONDS,
                shutdown_graceful_timeout=0,
            )
        )
        self._report(f"Ready for {self._concurrency} sessions at a time from schema {self._store.schema}.")
        # Procrastinate stops its heartbeat when it begins to shut down, so draining comes before that.
        helpers = [asyncio.create_task(self._sweep(until_empty)), asyncio.create_task(self._drained())]
        try:
            ended, _ = await asyncio.wait([engine, *helpers], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(*helpers)
            engine.cancel()
            if (await asyncio.wait([engine], timeout=_HAND_BACK_SECONDS))[1]:
                await self._store.close()  # The server is away. Other workers will find the sessions.
                await asyncio.wait([engine])
        for task in (*ended, engine):
            if not task.cancelled():
                task.result()
        if engine in ended:
            raise StoreError("the queue stopped working: check the server's log, then start the worker again")

    async def _run_job(self, context: JobContext, session: str) -> None:
        acquittal = asyncio.create_task(self._acquit_later(context.job))
        try:
            await attempt(self._store, context.job, self._config, self._report)
        finally:
            acquittal.cancel()

    async def _acquit_later(self, job: Job) -> None:
        if job.priority:
            await asyncio.sleep(ACQUITTAL_SECONDS)
            await self._jobs.acquit(job)

    async def _drained(self) -> None:
        await self._draining.wait()
        self._report(f"Draining: sessions that do not finish in {self._drain_seconds:g} s go back on the queue.")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._drain_seconds):
                while self._jobs.running and not self._hurried.is_set():
                    await asyncio.sleep(0.05)

    async def _sweep(self, until_empty: bool) -> None:
        """A job must look abandoned twice in a row, since after an outage every heartbeat is late."""
        seen: set[tuple[int | None, int]] = set()
        while not until_empty or await self._jobs.any_left():
            try:
                abandoned = await self._abandoned()
            except Unreachable:
                abandoned = []
            for job in abandoned:
                died = job.worker_id != self._jobs.worker_id
                if (job.id, job.attempts) in seen and await self._jobs.requeue(job, died=died) and died:
                    self._report(f"{session_of(job)}: its worker is gone, so it is back in the queue")
            seen = {(job.id, job.attempts) for job in abandoned}
            await asyncio.sleep(SWEEP_SECONDS)

    async def _abandoned(self) -> list[Job]:
        """A late heartbeat is not enough: the store knows whether the session's writer lives."""
        stalled = await self._jobs.get_stalled_jobs(seconds_since_heartbeat=STALLED_SECONDS)
        others = [job for job in stalled if job.worker_id != self._jobs.worker_id]
        held = await self._store.live([*map(session_of, others)]) if others else set()
        return [job for job in others if session_of(job) not in held] + await self._jobs.mislaid()
