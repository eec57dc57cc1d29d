"""Blocking work in anyio's threads, and waiting for work that must not be left half done.

anyio is imported on first use, as a command that reads one session needs no thread.
"""

import asyncio
import concurrent.futures
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from anyio import CapacityLimiter
    from anyio.lowlevel import RunVar

T = TypeVar("T")
owns_the_loop = ContextVar("owns the loop", default=False)
"""No other task waits for the event loop, so work that changes nothing needs no thread."""
_THREADS = 32
_JOBS_A_THREAD = 8


class _Job(Generic[T]):
    """Work that either begins, and then ends, or is withdrawn."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def __call__(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            try:
                self.outcome.set_result(self._work())
            except BaseException as error:
                self.outcome.set_exception(error)

    async def withdraw_or_finish(self) -> None:
        if not self.outcome.cancel():
            await until_done(asyncio.wrap_future(self.outcome))


async def in_thread(work: Callable[[], T], *, abandon: bool = False) -> T:
    """If the caller is cancelled, the work has ended or never begun by the time that it knows.

    The event loop stays free meanwhile. With `abandon`, for work that changes nothing, the caller does not wait.
    """
    if abandon and owns_the_loop.get():
        return work()
    from anyio import to_thread

    job = _Job(work)
    try:
        await to_thread.run_sync(job, abandon_on_cancel=True, limiter=_limiter())
    except RuntimeError:
        # No thread can start while the interpreter exits, but exit handlers and other threads may still write.
        job()
    except asyncio.CancelledError:
        if not abandon:
            await job.withdraw_or_finish()
        raise
    return job.outcome.result()


class SharedThreads:
    """`in_thread` for work as quick as the hop itself. Calls in one turn of the loop share a hop, a few to a thread."""

    def __init__(self) -> None:
        self._gathering: tuple[list[_Job[Any]], asyncio.Event] | None = None

    async def run(self, work: Callable[[], T]) -> T:
        job = _Job(work)
        if self._gathering is None or len(self._gathering[0]) == _JOBS_A_THREAD:
            await self._lead(job)
            return job.outcome.result()
        jobs, ended = self._gathering
        jobs.append(job)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            await job.withdraw_or_finish()
            raise
        # If it has not run, the first caller was cancelled before the hop.
        return await in_thread(work) if job.outcome.cancel() else job.outcome.result()

    async def _lead(self, first: _Job[Any]) -> None:
        jobs, ended = group = self._gathering = [first], asyncio.Event()

        def run_all() -> None:
            for job in jobs:
                job()

        try:
            try:
                await asyncio.sleep(0)
            finally:
                if self._gathering is group:
                    self._gathering = None
            await in_thread(run_all)
        finally:
            ended.set()


async def until_done(future: asyncio.Future[Any]) -> None:
    """Wait for its end, whatever that is. If the caller is cancelled meanwhile, that is raised only afterwards."""
    from anyio import CancelScope

    cancellation = None
    with CancelScope(shield=True):  # This holds off anyio's scopes, but not `Task.cancel`.
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
    if not future.cancelled():
        future.exception()  # Marks it as seen, or asyncio would log it.
    if cancellation is not None:
        raise cancellation


def _limiter() -> "CapacityLimiter":
    """Not anyio's default one: a web server's own threads could fill that while they all wait for a commit."""
    from anyio import CapacityLimiter

    if (limiter := _limiters().get(None)) is None:
        _limiters().set(limiter := CapacityLimiter(_THREADS))
    return limiter


@functools.cache
def _limiters() -> "RunVar[CapacityLimiter]":
    from anyio.lowlevel import RunVar

    return RunVar("rlmlog threads")
