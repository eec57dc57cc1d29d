"""Importing many sessions at once, in other processes where the store and the size make that worth it."""

import asyncio
import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from rlmlog.adapters.importers.session_import import ImportPlan, SessionImport, import_session
from rlmlog.adapters.importers.steps import Source
from rlmlog.adapters.task_groups import concurrently
from rlmlog.core.errors import StoreError
from rlmlog.core.ports.store import Store
from rlmlog.stores.threads import until_done

Job = tuple[Source, str]
"""A source, and the fingerprint of its files."""
LENGTH_BYTES = 8

_BYTES_A_WORKER = 16 * 2**20
_BATCH_BYTES = 8 * 2**20
_MAX_WORKERS = 8
# While some sessions wait for the disk, another is read.
_SESSIONS_AT_ONCE = 4


async def import_all(
    store: Store, jobs: list[Job], plan: ImportPlan, advance: Callable[[int], None]
) -> list[SessionImport]:
    """`advance` is told of the bytes done."""
    batches = _batches(jobs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(cores, _MAX_WORKERS, len(batches), sum(map(_size, batches)) // _BYTES_A_WORKER)
    if store.import_worker_location is not None and count > 1:
        shares = await concurrently(
            *[partial(_in_worker, store.import_worker_location, plan, iter(batches), advance)] * count
        )
        return [outcome for share in shares for outcome in share]
    outcomes = []
    for batch in batches:
        outcomes += await import_batch(store, batch, plan)
        advance(_size(batch))
    return outcomes


async def import_batch(store: Store, batch: list[Job], plan: ImportPlan) -> list[SessionImport]:
    jobs, outcomes = iter(batch), []

    async def take_jobs() -> None:
        for job in jobs:
            outcomes.append(await import_session(store, *job, plan))
            await asyncio.sleep(0)

    await concurrently(*[take_jobs] * _SESSIONS_AT_ONCE)
    return outcomes


async def _in_worker(
    location: str, plan: ImportPlan, batches: Iterator[list[Job]], advance: Callable[[int], None]
) -> list[SessionImport]:
    """Hands batches to one process, until none is left.

    Not `multiprocessing`, which would run the caller's main script again in each process.
    """
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "rlmlog.adapters.importers.worker"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C is for this process, which then ends the worker.
    )
    assert worker.stdin is not None and worker.stdout is not None
    outcomes: list[SessionImport] = []
    try:
        worker.stdin.write(pickle.dumps((location, plan)))
        for batch in chain(batches, [[]]):  # After an empty one, it indexes all that it has imported.
            worker.stdin.write(pickle.dumps(batch))
            length = int.from_bytes(await worker.stdout.readexactly(LENGTH_BYTES))
            outcomes += pickle.loads(await worker.stdout.readexactly(length))
            advance(_size(batch))
    except asyncio.IncompleteReadError:
        raise StoreError("an import worker ended, perhaps for lack of memory: import again to carry on") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            worker.kill()
        await until_done(asyncio.ensure_future(worker.wait()))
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
