"""Carrying one value to the threads that a node hands work to, which Python starts with an empty context.

Without it, a model call in a plain `ThreadPoolExecutor` could not be told from one outside any graph. So `submit` and
`Thread.start` are wrapped, as tracing libraries do. They change nothing unless `current` gives a value.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# Their threads go on to work for other callers.
_POOLS = ("concurrent.futures", "anyio")
_STARTED_BY = "_rlmlog_started_by"


class HelperThreads(Generic[T]):
    def __init__(self) -> None:
        self._job = threading.local()

    def of_job(self) -> T | None:
        """The value when the job that this thread is running was submitted."""
        return getattr(self._job, "value", None)

    def of_thread(self) -> T | None:
        """The value when this thread was started."""
        return getattr(threading.current_thread(), _STARTED_BY, None)

    def install(self, current: Callable[[], T | None]) -> None:
        plain_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
        plain_start = threading.Thread.start

        @functools.wraps(plain_submit)
        def submit(pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
            if (value := current()) is not None:
                job = functools.partial(self._run, value, job)
            return plain_submit(pool, job, *args, **kwargs)

        @functools.wraps(plain_start)
        def start(thread: threading.Thread) -> None:
            owner = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
            if not owner.startswith(_POOLS) and (value := current()) is not None:
                setattr(thread, _STARTED_BY, value)
            plain_start(thread)

        ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]
        threading.Thread.start = start  # type: ignore[method-assign, assignment]

    def _run(self, value: T, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._job.value = value
        try:
            return job(*args, **kwargs)
        finally:
            self._job.value = None
