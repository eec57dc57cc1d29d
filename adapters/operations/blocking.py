"""The handle on a run, for code that is not async."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from rlmlog.adapters.operations import handle, running
from rlmlog.adapters.operations.answers import FinalAnswer
from rlmlog.adapters.operations.approving import ApprovalRequest
from rlmlog.core.events import ROOT, Event
from rlmlog.core.rules.commands import CANCELLED
from rlmlog.projections.state import State
from rlmlog.runtime.agents.steering import Receipt
from rlmlog.runtime.session.blocking import background_loop, iterate, wait, with_async_stores


class RunHandle:
    """`rlmlog.RunHandle` without `await`. The agents work on the background loop, and any thread may use it."""

    def __init__(self, wrapped: handle.RunHandle) -> None:
        self.wrapped, self.session = wrapped, wrapped.session

    @property
    def state(self) -> State:
        return self.wrapped.state

    @property
    def working(self) -> bool:
        return self.wrapped.working

    def send(self, message: str, *, to: str = ROOT) -> Receipt:
        return wait(lambda: self.wrapped.send(message, to=to), background_loop())

    def cancel(self, agent: str = ROOT, *, reason: str = CANCELLED) -> Receipt:
        return wait(lambda: self.wrapped.cancel(agent, reason=reason), background_loop())

    def approvals(self) -> list[ApprovalRequest]:
        return wait(self.wrapped.approvals, background_loop())

    def decide(self, request: int, allow: bool, *, reason: str = "", by: str | None = None) -> Receipt:
        return wait(lambda: self.wrapped.decide(request, allow, reason=reason, by=by), background_loop())

    def events(self, *, after: int | None = None, deltas: bool = True) -> Iterator[Event | handle.TextDelta]:
        return iterate(self.wrapped.events(after=after, deltas=deltas), background_loop())

    def result(self) -> FinalAnswer:
        return wait(self.wrapped.result, background_loop())

    def carry_on(self) -> None:
        background_loop().call_soon_threadsafe(self.wrapped.carry_on)


@contextlib.contextmanager
@functools.wraps(running.start)
def start(*args: Any, **kwargs: Any) -> Iterator[RunHandle]:
    opening = with_async_stores(running.start, args, kwargs)()
    run = wait(opening.__aenter__, background_loop())
    try:
        yield RunHandle(run)
    finally:
        wait(lambda: opening.__aexit__(None, None, None), background_loop())
