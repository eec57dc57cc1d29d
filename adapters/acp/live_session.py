"""A session that a client has open: its journal and kernels, its turns, and the updates on their way out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from acp import schema

from rlmlog.adapters.acp import contract
from rlmlog.adapters.acp.updates import Update, UpdateStream, usage_update
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import running
from rlmlog.adapters.operations.removing import remove
from rlmlog.adapters.operations.run_setup import RunSetup, supervising
from rlmlog.core.errors import NotAllowed, RunFailed, RunPaused, StoreError
from rlmlog.core.events import ROOT, Event, Metered
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import endings
from rlmlog.runtime.agents.supervisor import Supervisor
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal

Send = Callable[[str, Update], Awaitable[None]]

_FAILURES: dict[str | None, tuple[schema.StopReason, str]] = {
    "withheld": ("refusal", "refusal"),
    "cut_off": ("max_tokens", "token_budget"),
}
"""For the causes of failure that the protocol has a stop reason for: that reason, and the contract's name for it."""


class Stop(NamedTuple):
    """Why a turn ended: in the protocol's terms, by its exact cause, and in words."""

    reason: schema.StopReason
    cause: str
    words: str = ""


_CANCELLED = Stop("cancelled", "cancelled")


class LiveSession:
    def __init__(self, journal: Journal, supervisor: Supervisor, send: Send) -> None:
        self._journal, self._supervisor, self._send = journal, supervisor, send
        self._updates = UpdateStream(journal.state)
        # Durable events and streamed text, in the order in which they came.
        self._outbox: asyncio.Queue[list[Event] | str] = asyncio.Queue()
        self._turn: asyncio.Task[Stop] | None = None
        self._cancels = self._cancels_before_turn = 0
        self._last: Stop | None = None
        self._told_usage: schema.UsageUpdate | None = None
        self._closing = False

    @property
    def id(self) -> str:
        return self._journal.session

    @property
    def busy(self) -> bool:
        return self._turn is not None and not self._turn.done()

    @contextlib.asynccontextmanager
    async def attached(self, *, replay: bool) -> AsyncIterator[None]:
        """Read the history, telling it if asked to, and then tell what happens. Leaving it stops all agents."""
        journal = self._journal
        await journal.sync()
        past = journal.durable
        journal.listeners.append(self._outbox.put_nowait)
        self._supervisor.calls.on_text = self._on_text
        async for event in reading.events(journal.store, self.id, limit=past):
            for update in self._updates.tell(event):
                if replay:
                    await self._send(self.id, update)
        if replay:
            await self._tell_usage()
        pump = asyncio.create_task(self._pump())
        try:
            yield
        finally:
            self._closing = True
            tasks = [pump, *filter(None, [self._turn])]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def prompt(self, text: str, abandoned: Callable[[], None]) -> Stop:
        """Run until the whole tree is at rest. `abandoned` is called if the caller stops waiting."""
        running.check_task(text)
        cancels = self._cancels
        while self._turn is not None and not self._turn.done():
            if cancels == self._cancels_before_turn:
                raise NotAllowed(f"session {self.id} is at work on a prompt: wait for its end, or cancel it")
            await asyncio.wait([self._turn])
        if self._cancels != cancels or self._closing:
            return _CANCELLED
        # Staged before anything is awaited, so that a cancel right behind the prompt finds it.
        self._journal.stage(running.mail(self._journal, ROOT, text))
        self._cancels_before_turn = cancels
        self._turn = turn = asyncio.create_task(self._take_turn())
        turn.add_done_callback(lambda _: turn.cancelled() or turn.exception())
        try:
            return await asyncio.shield(turn)
        except asyncio.CancelledError:
            abandoned()
            raise

    def cancel(self) -> None:
        """Stop the whole tree for good. Between prompts there is nothing to cancel."""
        if self.busy and not self._closing:
            self._cancels += 1
            state = self._journal.state
            with contextlib.suppress(StoreError):
                self._journal.stage(endings.cancel(state, state.root, "cancelled by the client"))

    async def finish(self) -> None:
        """Cancel the turn, wait for its end, and take no other."""
        self.cancel()
        self._closing = True
        if self._turn is not None:
            await asyncio.wait([self._turn])

    def meta(self) -> dict[str, Any]:
        state, last = self._journal.state, self._last
        return {
            "rlmlog": {"total": state.spent.usage().as_json(), "reason": (last and last.words) or None},
            contract.SNAPSHOT: contract.snapshot(self.id, state, last.cause if last else None),
        }

    async def _take_turn(self) -> Stop:
        failure: Exception | None = None
        try:
            await self._supervisor.run()
        except Exception as error:
            failure = error
        await self._supervisor.save_variables()
        await self._outbox.join()
        self._last = None
        self._last = _CANCELLED if self._cancels != self._cancels_before_turn else _stop(failure)
        return self._last

    def _on_text(self, agent: str, text: str) -> None:
        if agent == ROOT:
            self._outbox.put_nowait(text)

    async def _pump(self) -> None:
        while True:
            news = await self._outbox.get()
            try:
                await self._tell(news)
            except (ConnectionError, StoreError):
                pass  # The client has gone, or the turn is about to report the store's failure.
            except Exception as error:
                # The turn waits for the outbox, so this must outlive any one update.
                asyncio.get_running_loop().call_exception_handler({"message": "update lost", "exception": error})
            finally:
                self._outbox.task_done()

    async def _tell(self, news: list[Event] | str) -> None:
        stream = self._updates
        updates = stream.piece(news) if isinstance(news, str) else (u for event in news for u in stream.tell(event))
        for update in list(updates):
            if not isinstance(update, schema.UserMessageChunk):  # The client shows its own prompt.
                await self._send(self.id, update)
        if not isinstance(news, str) and any(isinstance(event, Metered) for event in news):
            await self._tell_usage()

    async def _tell_usage(self) -> None:
        update = usage_update(self._journal.state)
        if update is not None and update != self._told_usage:
            self._told_usage = update
            await self._journal.sync()
            await self._send(self.id, update)


def _stop(failure: Exception | None) -> Stop:
    """Raises a failure for which the protocol has no stop reason."""
    if failure is None:
        return Stop("end_turn", "done")
    if isinstance(failure, RunPaused) and failure.limit:
        return Stop("max_tokens", failure.limit, failure.reason)
    if isinstance(failure, RunFailed) and failure.cause in _FAILURES:
        return Stop(*_FAILURES[failure.cause], failure.reason)
    raise failure


@contextlib.asynccontextmanager
async def created(store: Store, session: str, config: Config, send: Send) -> AsyncIterator[LiveSession]:
    """A new session. If it cannot start, nothing of it remains."""
    setup = RunSetup(config, None)
    setup.connect()
    unstarted = False
    try:
        async with await Journal.open(store, session) as journal:
            if journal.state.seq:
                raise NotAllowed(f"session {session} exists: open it with session/load, or pick another session_id")
            unstarted = True
            await journal.commit(setup.record(journal))
            async with _running(journal, setup, send, replay=False) as live:
                unstarted = False
                yield live
    finally:
        if unstarted:
            with contextlib.suppress(StoreError):
                await remove(store, session)


@contextlib.asynccontextmanager
async def loaded(store: Store, session: str, config: Config, send: Send, *, replay: bool) -> AsyncIterator[LiveSession]:
    async with await running.open_run(store, session) as journal:
        setup = RunSetup(config, journal.state)
        setup.connect()
        await journal.commit(setup.record(journal))
        async with _running(journal, setup, send, replay=replay) as live:
            yield live


@contextlib.asynccontextmanager
async def _running(journal: Journal, setup: RunSetup, send: Send, *, replay: bool) -> AsyncIterator[LiveSession]:
    async with supervising(journal, setup) as supervisor:
        live = LiveSession(journal, supervisor, send)
        async with live.attached(replay=replay):
            yield live
