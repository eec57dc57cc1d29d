"""Which run the current task works for. Tasks and threads inherit that from whatever starts them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from rlmlog.adapters.openai_agents.calls import PaidCall
from rlmlog.adapters.openai_agents.recorder import Recorder


class SdkRun:
    """One use of the runner, whether it is recorded or not."""

    def __init__(self, parent: "SdkRun | None", config: Any = None) -> None:
        self.parent, self.config = parent, config
        self.since = time.monotonic_ns()
        self.recorder: Recorder | None = None
        self.agent: Any = None
        """The SDK's agent whose turn it is."""
        self.private = self.has_called = self.has_ended = False


class Scope(NamedTuple):
    run: SdkRun
    tool_call: str | None = None
    call: PaidCall | None = None
    compacting: bool = False


_scope: ContextVar[Scope | None] = ContextVar("rlmlog_run", default=None)


def current() -> Scope | None:
    """A task that outlives its run works for the run around that, or for none."""
    scope = _scope.get()
    while scope is not None and scope.run.has_ended:
        scope = Scope(scope.run.parent) if scope.run.parent else None
    return scope


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    # Not `reset`, which refuses when an abandoned coroutine is closed in another context.
    outer = _scope.get()
    _scope.set(scope)
    try:
        yield
    finally:
        if _scope.get() is scope:
            _scope.set(outer)
