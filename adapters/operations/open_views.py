"""Keeping the views of sessions current while people look at them."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rlmlog.adapters.exporters.viewer.findings import findings
from rlmlog.adapters.operations.explaining import explain_up_to
from rlmlog.adapters.operations.viewing import SessionView
from rlmlog.core.errors import DamagedLog, RlmlogError
from rlmlog.core.ports.store import Closing, Store
from rlmlog.core.text import check_session_id
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.priority import Priority, at_priority
from rlmlog.stores.threads import in_thread

T = TypeVar("T")
_PATIENCE_SECONDS = 0.1
"""How long an answer waits for work that it can also do without."""
_LEAST_REST_SECONDS, _REST_FOR_WORK = 2, 20
_MOST_VIEWS, _MOST_EVENTS = 32, 2_000_000


class OpenView:
    """It works only when it is asked something. Once the log is no longer the one that it read, it is replaced."""

    def __init__(self, store: Store, session: str) -> None:
        self.view, self._epoch = SessionView(store, session), os.urandom(8).hex()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._began = time.monotonic()
        self._reading = self._start(self._first_pass)
        self._looking_ahead: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._explaining: tuple[int, asyncio.Task[dict[str, object]]] | None = None
        self._check_due, self._is_vouched_for = float("inf"), False

    def _start(self, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        async def in_its_turn() -> T:
            with at_priority(Priority.LONG):
                return await work()

        self._tasks.add(task := asyncio.create_task(in_its_turn()))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if task.cancelled() or task.exception():
            self.view.is_abandoned |= task in (self._reading, self._checking)

    async def _first_pass(self) -> None:
        await self.view.advance()
        # An erasure during the pass looks like damage, so that takes a second look.
        self._check_due = 0 if self.view.damage else _rested(self._began)
        self._is_vouched_for = not self.view.damage

    async def _check(self) -> None:
        """Nothing that follows the log's end would notice an edit further up."""
        began, found, known = time.monotonic(), None, self.view.damage
        try:
            await verify(self.view.store, self.view.session)
        except DamagedLog as damage:
            found = damage
        self.view.is_abandoned |= str(found) != str(known)
        self._check_due, self._is_vouched_for = _rested(began), True

    async def ready(self) -> None:
        """Wait until there is something to show."""
        if self.view.is_read or (self._looking_ahead and self._looking_ahead.done()):
            return
        await asyncio.wait([self._reading], timeout=_PATIENCE_SECONDS)
        if not self._reading.done():
            self._looking_ahead = self._looking_ahead or self._start(self.view.look_ahead)
            await asyncio.wait([self._reading, self._looking_ahead], return_when=asyncio.FIRST_COMPLETED)
        if self._reading.done() and not self._reading.cancelled():
            self._reading.result()

    async def catch_up(self, *, recheck: bool) -> None:
        """With `recheck`, there is no verdict until the whole log has been verified again."""
        if not (self.view.is_read and self._reading.done()):
            return
        awaited = []
        if not self.view.damage:
            self._reading = self._start(self.view.advance)
            awaited.append(self._reading)
        if recheck and time.monotonic() - self._began > 2 * _PATIENCE_SECONDS:
            self._check_due, self._is_vouched_for = 0, False
        if time.monotonic() > self._check_due and (self._checking is None or self._checking.done()):
            self._checking = self._start(self._check)
        if self._checking and not self._is_vouched_for and (recheck or self.view.damage):
            awaited.append(self._checking)
        if awaited:
            await asyncio.wait(awaited, timeout=_PATIENCE_SECONDS)

    async def heading(self, known: str) -> dict[str, object]:
        """Only the `version` and the `epoch` if the version is the `known` one."""
        view = self.view
        live = bool(await view.store.live([view.session]))
        standing = {"epoch": self._epoch, "live": live, "checking": not self._is_vouched_for}
        version = " ".join(map(str, (*standing.values(), view.state.seq, view.outline.last)))
        return {"version": version, **standing, **({} if version == known else await view.heading())}

    async def findings(self) -> dict[str, object]:
        view = self.view

        async def work(last: int) -> dict[str, object]:
            found = await explain_up_to(view.store, view.session, last, view.damage)
            return await in_thread(lambda: findings(found), abandon=True)

        if self._explaining is None or (self._explaining[1].done() and self._explaining[0] != view.state.seq):
            self._explaining = view.state.seq, self._start(partial(work, view.state.seq))
        await asyncio.wait([task := self._explaining[1]])
        if task.cancelled():
            raise RlmlogError(f"session {view.session} changed while it was being read: ask again")
        if task.exception():
            self._explaining = None
        return task.result()

    def abandon(self) -> set[asyncio.Task[Any]]:
        self.view.is_abandoned = True
        return {task for task in self._tasks if task.cancel()}


def _rested(began: float) -> float:
    """When work that began then, and has just ended, is next due."""
    return (now := time.monotonic()) + max(_LEAST_REST_SECONDS, _REST_FOR_WORK * (now - began))


class OpenViews(Closing):
    """Those that were last asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._views: dict[str, OpenView] = {}

    async def get(self, session: str, *, catch_up: bool = False, recheck: bool = False) -> OpenView:
        if (known := self._views.get(check_session_id(session))) is not None:
            is_outdated = await known.view.is_outdated()
            if catch_up and not is_outdated and not known.view.is_abandoned:
                await known.catch_up(recheck=recheck)
            if (is_outdated or known.view.is_abandoned) and self._views.get(session) is known:
                self._views.pop(session).abandon()
        opened = self._views.pop(session) if session in self._views else OpenView(self._store, session)
        self._views[session] = opened
        while len(self._views) > 1 and self._holds_too_much():
            self._views.pop(next(iter(self._views))).abandon()
        await opened.ready()
        return opened

    def _holds_too_much(self) -> bool:
        others = [*self._views.values()][:-1]
        return len(others) >= _MOST_VIEWS or sum(one.view.outline.last for one in others) > _MOST_EVENTS

    async def close(self) -> None:
        tasks = [task for opened in self._views.values() for task in opened.abandon()]
        self._views.clear()
        with suppress(ValueError):  # There may be none.
            await asyncio.wait(tasks)
