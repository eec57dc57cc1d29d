"""Handing a session from one writer to the next.

A writer that closes in good order leaves each agent that has open tool calls `waiting`, and the next one puts it back
to work. So an agent that is found running with open tool calls lost its writer, and only its calls are recovered.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, TypeVar

from rlmlog.core.errors import SessionLocked
from rlmlog.core.events import Rule, StatusChanged
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import recovery
from rlmlog.core.settings import Settings, changed
from rlmlog.core.state import RuleState
from rlmlog.core.text import check_labels, check_wait
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.clock import Clock
from rlmlog.runtime.log.journal import Journal

T = TypeVar("T")
S = TypeVar("S", bound=AbstractAsyncContextManager[Any, None])
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.005


class Opening(Awaitable[S]):
    """What `Session.open` returns: use it in `async with`, or await it and close the session yourself."""

    def __init__(self, opener: Callable[[], Coroutine[Any, Any, S]]) -> None:
        self._opener = opener

    def __await__(self) -> Generator[Any, None, S]:
        return self._opener().__await__()

    async def __aenter__(self) -> S:
        self._session = await self._opener()
        return self._session

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._session.__aexit__(kind, error, traceback)


async def open_journal(
    store: Store,
    session: str,
    labels: Mapping[str, str] | None,
    wait: float,
    create: bool,
    recover: bool,
    clock: Clock,
    settings: dict[str, Any],
) -> Journal:
    changed(Settings(), settings)
    labels = check_labels(labels)
    check_wait(wait)
    if not create:
        await reading.require_session(store, session)
    journal = await when_unlocked(lambda: Journal.open(store, session, clock=clock), wait)
    try:
        state = journal.state
        if not (create or state.seq):  # It was removed meanwhile.
            raise reading.not_found(session)
        given = settings | ({"labels": state.settings.labels | labels} if labels else {})
        await journal.commit(journal.begin("embedded", given), recovery.recover(state) if recover else (), _wake(state))
    except BaseException:
        await journal.close()
        raise
    return journal


async def when_unlocked(take_lock: Callable[[], Awaitable[T]], seconds: float) -> T:
    clock = asyncio.get_running_loop().time
    deadline, pause = clock() + seconds, _FIRST_PAUSE
    while True:
        try:
            return await take_lock()
        except SessionLocked:
            if clock() >= deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def open_tools(state: RuleState) -> set[tuple[str, int]]:
    """Each as its id and the message that made it."""
    return {(id, tool.turn) for agent in state.agents.values() for id, tool in agent.open_tools.items()}


def suspend(state: RuleState, only: set[tuple[str, int]] | None) -> Rule:
    """With `only`, an agent that has any other open call is left for recovery."""
    for agent in state.agents.values() if state.mode == "embedded" else ():
        calls = {(id, tool.turn) for id, tool in agent.open_tools.items()}
        if calls and agent.status == "running" and (only is None or calls <= only):
            yield StatusChanged(agent=agent.id, status="waiting")


def _wake(state: RuleState) -> Rule:
    for agent in state.agents.values() if state.mode == "embedded" else ():
        if agent.open_tools and agent.status == "waiting":
            yield StatusChanged(agent=agent.id, status="running")
