"""When a model call may start: in its turn, with a place free, under the budgets, and not during a pause."""

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import Callable
from typing import TypeVar

from rlmlog.core.errors import RunPaused
from rlmlog.core.events import ROOT, Body, PauseCause, Paused
from rlmlog.core.rules import budgets
from rlmlog.core.state import Agent
from rlmlog.runtime.agents.call_bills import CallBills
from rlmlog.runtime.agents.concurrency import Concurrency
from rlmlog.runtime.log.journal import Journal

T = TypeVar("T")


class CallGate:
    def __init__(self, journal: Journal, bills: CallBills) -> None:
        self._journal, self._state, self._bills = journal, journal.state, bills
        self.concurrency = Concurrency(journal.state.settings.max_concurrent_calls)
        self.paused: RunPaused | None = None
        self._queue: list[tuple[bool, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._pausing = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def unpause(self) -> None:
        self.paused = None
        self._pausing.clear()

    def pause(self, cause: PauseCause, reason: str) -> RunPaused:
        """Calls in flight finish; no other starts."""
        if self.paused is None:
            limit = budgets.reached_limit(self._state) if cause == "budget" else None
            self.paused = RunPaused(self._journal.session, cause, self._journal.secrets.masked_output(reason), limit)
            self._journal.stage([Paused(agent=ROOT, cause=cause, body=Body(reason))])
            self._pausing.set()
            self.next_in_line()
        return RunPaused(self.paused.session, self.paused.cause, self.paused.reason, self.paused.limit)

    async def rest(self, seconds: float) -> None:
        """A pause cuts it short."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._pausing.wait()

    async def enter(self, agent: Agent, start: Callable[[], T]) -> T:
        """Wait for a place, and have `start` take it by staging the call, or raise."""
        arrival = next(self._arrivals)
        queued = bool(self._queue)
        try:
            while queued or self._is_shut():
                place = asyncio.get_running_loop().create_future()
                # Agents that have begun go first: they finish and free their kernels before others start theirs.
                heapq.heappush(self._queue, (not agent.last_cell, arrival, place))
                if queued:
                    self.next_in_line()
                await place
                queued = False
            return start()
        finally:
            self.next_in_line()

    def require_open(self) -> None:
        if (reason := budgets.exhausted(self._state) or "") or self.paused:
            raise self.pause("budget", reason)

    def next_in_line(self) -> None:
        while self._queue and not self._is_shut():
            place = heapq.heappop(self._queue)[2]
            if not place.done():
                place.set_result(None)
                return

    def _is_shut(self) -> bool:
        return not self.paused and budgets.must_wait(self._state, self._bills.overrun, self.concurrency.places)
