"""One worker's attempt at one session, and what becomes of its job."""

import contextlib
from collections.abc import Callable

from procrastinate import BaseRetryStrategy, RetryDecision
from procrastinate.jobs import Job

from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import running
from rlmlog.adapters.operations.handle import has_work
from rlmlog.adapters.operations.run_setup import mask_secrets
from rlmlog.adapters.queue.jobs import FATAL_DEATHS, session_of
from rlmlog.core import errors
from rlmlog.core.events import ROOT, Body, Paused
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import recovery

Report = Callable[[str], None]

# Seconds until a paused session is tried again. One that has spent its budget waits for a person.
_AFTER_PAUSE = {"outage": 30, "quota": 600, "key": 600}
_AFTER_LOCK, _AFTER_ERROR = 2, 30
_FOR_GOOD = (errors.RunFailed, errors.SessionNotFound, errors.DamagedLog)


class Later(Exception):
    def __init__(self, seconds: int) -> None:
        self.seconds = seconds


class UntilSettled(BaseRetryStrategy):
    """A job ends only by returning. One that is cancelled by a shutdown goes straight back on the queue."""

    def get_retry_decision(self, *, exception: BaseException, job: Job) -> RetryDecision:
        seconds = exception.seconds if isinstance(exception, Later) else _AFTER_ERROR
        return RetryDecision(retry_in={"seconds": seconds if isinstance(exception, Exception) else 0})


async def attempt(store: Store, job: Job, config: Config, report: Report) -> None:
    """Returns when the job is over, and raises `Later` if it is not."""
    session = session_of(job)
    try:
        await _carry_on(store, session, job.priority, config, report)
    except _FOR_GOOD as error:
        report(str(error))
    except errors.RunPaused as pause:
        if pause.cause not in _AFTER_PAUSE:
            report(f"{pause}\nQueue it again with: rlmlog submit --session {session}")
            return
        report(f"{pause}\nIt will be tried again in {_AFTER_PAUSE[pause.cause]} s.")
        raise Later(_AFTER_PAUSE[pause.cause]) from None
    except errors.SessionLocked:
        raise Later(_AFTER_LOCK) from None
    except (errors.Displaced, errors.SessionClosed) as error:
        report(f"{session}: stopped here: {error}")
        raise Later(_AFTER_LOCK) from None
    except (errors.RlmlogError, OSError) as error:
        # A missing key or a full disk is this worker's trouble, and must not empty the queue.
        report(f"{session}: back in the queue for {_AFTER_ERROR} s: {error}")
        raise Later(_AFTER_ERROR) from None


async def _carry_on(store: Store, session: str, deaths: int, config: Config, report: Report) -> None:
    if deaths >= FATAL_DEATHS:
        await _set_aside(store, session, config, f"its worker died or hung {deaths} times while running it")

    def announce(_: object) -> contextlib.AbstractContextManager[None]:
        report(f"{session}: {'taking over' if deaths else 'starting'}")
        return contextlib.nullcontext()

    try:
        await running.resume(session, store=store, config=config, frontend=running.Frontend(announce))
    except (errors.RlmlogError, OSError):
        raise
    except Exception as error:
        # Outside a worker this would have ended the process, and would do so each time.
        await _set_aside(store, session, config, f"it raised {type(error).__name__} in its worker: {error}")
    report(f"{session}: done")


async def _set_aside(store: Store, session: str, config: Config, why: str) -> None:
    """Raises `RunPaused`, unless the session turns out to have finished."""
    async with await running.open_run(store, session) as journal:
        state = journal.state
        if not has_work(state):
            return
        mask_secrets(journal, config)
        reason = journal.secrets.masked_output(f"set aside, because {why}")
        if state.paused != "set_aside":
            await journal.commit(recovery.recover(state), [Paused(agent=ROOT, cause="set_aside", body=Body(reason))])
    raise errors.RunPaused(session, "set_aside", reason)
