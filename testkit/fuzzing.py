"""Runs crash tests for a range of seeds, simulated or with real kills, on one core or several."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from rlmlog.testkit.invariants import Invariant
from rlmlog.testkit.kills import Opener, check_usable, kill_writers
from rlmlog.testkit.plans import plan_for
from rlmlog.testkit.simulator import simulate
from rlmlog.testkit.violations import Violation

_QUEUED_FOR_EACH_JOB = 4


class Run(NamedTuple):
    seed: int
    crashes: int
    violation: Violation | None


def fuzz(
    seeds: range, *, opener: Opener | None = None, invariants: Sequence[Invariant] = (), jobs: int = 1
) -> Iterator[Run]:
    """One run for each seed, in order: real kills on the store that `opener` opens, or else simulated crashes."""
    if opener:
        check_usable(opener)
    run = partial(_run, opener, invariants)
    if jobs == 1:
        yield from map(run, seeds)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, _become_worker)
    try:
        queued: list[Future[Run]] = []
        for seed in seeds:
            queued.append(pool.submit(run, seed))
            if len(queued) >= jobs * _QUEUED_FOR_EACH_JOB:
                yield queued.pop(0).result()
        yield from (future.result() for future in queued)
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker() -> None:
    """Make a pool worker ignore Ctrl-C, so that it can finish its run and clean up, but exit if its parent dies."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run(opener: Opener | None, invariants: Sequence[Invariant], seed: int) -> Run:
    outcome = kill_writers(opener, seed, invariants) if opener else simulate(plan_for(seed), invariants)
    return Run(seed, outcome.crashes, outcome.violation)
