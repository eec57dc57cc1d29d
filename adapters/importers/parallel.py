"""Importing many sessions at once, in other processes where the store and the size make that worth it."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from rlmlog.adapters.importers.session_import import SessionImport, import_session
from rlmlog.adapters.importers.shared_calls import SessionLinks
from rlmlog.adapters.importers.steps import Source
from rlmlog.core.errors import StoreError
from rlmlog.core.ports.store import Store
from rlmlog.stores import open_store

Job = tuple[Source, str]

_BYTES_A_WORKER = 16 * 2**20
_BATCH_BYTES = 8 * 2**20
_MAX_WORKERS = 8
# While some sessions wait for the disk, another is read.
_SESSIONS_AT_ONCE = 4
_session_links: SessionLinks


async def import_all(
    store: Store, location: str | None, jobs: list[Job], session_links: SessionLinks, advance: Callable[[int], None]
) -> list[SessionImport]:
    """`location` is where another process can open the store, if it can. `advance` is told of the bytes done."""
    batches = _batches(jobs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(cores, _MAX_WORKERS, len(batches), sum(map(_size, batches)) // _BYTES_A_WORKER)
    outcomes = []
    if location is None or count < 2:
        for batch in batches:
            outcomes += await _import_batch(store, batch, session_links)
            advance(_size(batch))
        return outcomes

    async def in_worker(batch: list[Job]) -> None:
        outcomes.extend(await asyncio.wrap_future(pool.submit(_work, location, batch)))
        advance(_size(batch))

    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _prepare, (session_links,))
    try:
        await asyncio.gather(*map(in_worker, batches))
    except BrokenProcessPool:
        raise StoreError("an import worker was killed, perhaps for lack of memory: import again to carry on") from None
    finally:
        pool.shutdown(cancel_futures=True)
    return outcomes


def _size(batch: list[Job]) -> int:
    return sum(source.size for source, _ in batch)


def _batches(jobs: list[Job]) -> list[list[Job]]:
    """The largest sessions first, so that the workers end together."""
    batches: list[list[Job]] = []
    room = 0
    for job in sorted(jobs, key=lambda job: -job[0].size):
        if job[0].size > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(job)
        room -= job[0].size
    return batches


async def _import_batch(store: Store, batch: list[Job], session_links: SessionLinks) -> list[SessionImport]:
    places = asyncio.Semaphore(_SESSIONS_AT_ONCE)

    async def one(job: Job) -> SessionImport:
        async with places:
            return await import_session(store, *job, session_links)

    return await asyncio.gather(*map(one, batch))


def _prepare(session_links: SessionLinks) -> None:
    global _session_links
    _session_links = session_links
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.set_threshold(100_000)  # Decoded lines hold no cycles.


def _end_with_parent() -> None:
    """A worker that outlived a killed import would keep its sessions locked."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(location: str, batch: list[Job]) -> list[SessionImport]:
    async def work() -> list[SessionImport]:
        async with open_store(location) as store:
            return await _import_batch(store, batch, _session_links)

    return asyncio.run(work())
