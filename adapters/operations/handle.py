"""The handle on a session that this process runs. `run`, `resume`, `chat`, ACP and workers all work through it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import ClassVar

from msgspec import Struct

from rlmlog.adapters.operations import approving
from rlmlog.adapters.operations.answers import FinalAnswer
from rlmlog.adapters.operations.run_setup import RunSetup, supervising
from rlmlog.adapters.operations.streamed_text import StreamedText
from rlmlog.core.errors import InvalidInput, RunFailed, SessionClosed
from rlmlog.core.events import ROOT, Event, Message, Metered
from rlmlog.core.rules import lifecycle
from rlmlog.core.rules.commands import CANCELLED, CancelCommand, Command, DecideCommand, SendCommand
from rlmlog.projections.state import State
from rlmlog.runtime.agents import steering
from rlmlog.runtime.agents.supervisor import Supervisor
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.threads import until_done


class TextDelta(Struct, frozen=True):
    """A piece of an agent's reply as it streams. It is not durable, and its call may yet fail."""

    type: ClassVar[str] = "text_delta"
    agent: str
    call: int
    """The seq of its `model_called`."""
    text: str


News = list[Event] | TextDelta | None
"""Events that are now durable, a delta, or None when the agents have come to rest."""


def has_work(state: State) -> bool:
    return any(map(lifecycle.needs_turn, state.agents.values()))


class RunHandle:
    """The agents work in the background until they are at rest. Mail, from here or elsewhere, sets them going again."""

    def __init__(self, journal: Journal, supervisor: Supervisor, setup: RunSetup, since: int, once: bool) -> None:
        self.journal, self._supervisor, self._setup, self._since, self._once = journal, supervisor, setup, since, once
        self.listeners: list[Callable[[News], None]] = []
        self.approver = setup.approver
        """Who is asked, if the session needs approvals. Without one, requests wait for `decide`."""
        self._work: asyncio.Task[FinalAnswer] | None = None
        self._streaming: dict[int, list[TextDelta]] = {}
        self._texts: dict[int, StreamedText] = {}
        self._is_closed = False
        supervisor.calls.on_text = self._on_text
        journal.listeners.append(self._on_durable)
        self._server = asyncio.create_task(steering.serve(journal, self._on_staged))

    @property
    def session(self) -> str:
        return self.journal.session

    @property
    def state(self) -> State:
        """As it is now, with commits that are still on their way to the disk."""
        return self.journal.state

    @property
    def working(self) -> bool:
        return self._work is not None and not self._work.done()

    @property
    def failure(self) -> BaseException | None:
        """What `result` would raise, if the agents are at rest."""
        return None if self._work is None or self.working or self._work.cancelled() else self._work.exception()

    async def send(self, message: str, *, to: str = ROOT) -> steering.Receipt:
        """Mail an agent, by its id or name."""
        return await self._commit(SendCommand(message, to))

    async def cancel(self, agent: str = ROOT, *, reason: str = CANCELLED) -> steering.Receipt:
        """Stop the agent and its descendants, or the whole run. Kernels keep their variables if they can."""
        return await self._commit(CancelCommand(agent, reason))

    async def approvals(self) -> list[approving.ApprovalRequest]:
        """The cells and tool calls that wait for a decision, oldest first."""
        waiting = list(self.state.approvals)
        await self.journal.sync()
        return await approving.read_requests(self.journal.store, self.session, self.state, waiting)

    async def decide(self, request: int, allow: bool, *, reason: str = "", by: str | None = None) -> steering.Receipt:
        """Allow or deny the `approval_requested` with that seq."""
        return await self._commit(DecideCommand(request, allow, approving.this_user() if by is None else by, reason))

    def stage(self, command: Command) -> list[Event]:
        """For a door that cannot wait, such as a signal handler. Nothing may rest on it until it is durable."""
        if self._is_closed:
            raise self._closed()
        events = self.journal.stage(command.rule(self.state))
        self._on_staged(command, events)
        return events

    async def events(self, *, after: int | None = None, deltas: bool = True) -> AsyncGenerator[Event | TextDelta, None]:
        """Each event once it is durable, and the replies as they stream, until the agents are at rest.

        It starts where they last began to work, or after the seq `after`.
        """
        after = self._since if after is None else after
        if type(after) is not int or after < 0:
            raise InvalidInput(f"after must be a seq from 0, not {after!r:.40}")
        if self._is_closed:
            raise self._closed()
        queue: asyncio.Queue[News] = asyncio.Queue()
        for delta in (delta for pieces in self._streaming.values() for delta in pieces):
            queue.put_nowait(delta)
        if not self.working:
            queue.put_nowait(None)
        self.listeners.append(queue.put_nowait)
        try:
            if (missed := self.journal.durable - after) > 0:
                async with aclosing(
                    reading.events(self.journal.store, self.session, after=after, limit=missed)
                ) as past:
                    async for event in past:
                        yield event
            while (news := await queue.get()) is not None:
                for item in [news] * deltas if isinstance(news, TextDelta) else [e for e in news if e.seq > after]:
                    yield item
        finally:
            self.listeners.remove(queue.put_nowait)

    async def result(self) -> FinalAnswer:
        """Wait until the agents are at rest. Raises `RunFailed` or `RunPaused`. Cancelling this stops no agent."""
        if self._work is None:
            self.carry_on()
        if (work := self._work) is not None:
            await asyncio.wait([work])
        if work is None or work.cancelled():
            raise self._closed()
        return work.result()

    def carry_on(self) -> None:
        """Set unfinished work going, as after a pause."""
        self._begin(self._since if self._work is None else self.state.seq)

    def _begin(self, since: int) -> None:
        if not self.working and not self._is_closed:
            self._since = since
            self._work = asyncio.create_task(self._work_until_rest())
            self._work.add_done_callback(self._on_rest)

    async def _commit(self, command: Command) -> steering.Receipt:
        events = self.stage(command)
        await self.journal.sync()
        return steering.Receipt(events[0].seq if events else None, True)

    async def _work_until_rest(self) -> FinalAnswer:
        """Nothing is awaited between the last look for work and the end, so no mail is left unread."""
        try:
            while True:
                answer: FinalAnswer | RunFailed
                try:
                    await self._supervise()
                    answer = await FinalAnswer.of(self.journal, self._setup.check)
                except RunFailed as failure:
                    answer = failure
                except Exception:
                    await self._save_variables()
                    raise
                await self._save_variables()
                if not has_work(self.state):
                    if isinstance(answer, RunFailed):
                        raise answer
                    return answer
        finally:
            if self._once:  # Later senders write for themselves, and are told that nothing runs.
                self._server.cancel()

    async def _supervise(self) -> None:
        if self.approver is None or not self.state.settings.approve:
            await self._supervisor.run()
            return
        running = asyncio.create_task(self._supervisor.run())
        asking = asyncio.create_task(approving.ask_about_each(self.journal, self.approver))
        try:
            await asyncio.wait([running, asking], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            asking.cancel()
            await until_done(asyncio.gather(running, asking, return_exceptions=True))
        (asking if running.cancelled() else running).result()

    async def _save_variables(self) -> None:
        """So that they outlast a kill while the handle is idle. Closing saves them anyway."""
        if not self._once and not self.journal.failure:
            await self._supervisor.save_variables()

    def _on_staged(self, command: Command, events: list[Event]) -> None:
        if isinstance(command, SendCommand | DecideCommand):
            self._begin(events[0].seq - 1)

    def _on_text(self, agent: str, call: int, text: str) -> None:
        if call not in self._texts:
            self._texts[call] = StreamedText(self.journal.secrets)
        self._stream(TextDelta(agent, call, self._texts[call].take(text)))

    def _stream(self, delta: TextDelta) -> None:
        if delta.text:
            self._streaming.setdefault(delta.call, []).append(delta)
            self._tell(delta)

    def _on_durable(self, events: list[Event]) -> None:
        for event in events if self._texts else ():
            if isinstance(event, Metered) and event.call in self._texts:
                text = self._texts.pop(event.call)
                self._stream(TextDelta(event.agent, event.call, text.rest() * isinstance(event, Message)))
                self._streaming.pop(event.call, None)
        self._tell(events)

    def _on_rest(self, work: asyncio.Task[FinalAnswer]) -> None:
        if not work.cancelled():
            work.exception()  # It is `result` that raises it, if anyone asks.
        if work is self._work:
            self._tell(None)

    def _tell(self, news: News) -> None:
        for listener in self.listeners:
            listener(news)

    def _closed(self) -> SessionClosed:
        return SessionClosed(f"this run of session {self.session} is closed: carry it on with rlmlog.resume")

    async def _close(self) -> None:
        self._is_closed = True
        tasks = [self._server, *filter(None, [self._work])]
        for task in tasks:
            task.cancel()
        await until_done(asyncio.gather(*tasks, return_exceptions=True))


@contextlib.asynccontextmanager
async def hosting(journal: Journal, setup: RunSetup, since: int, *, once: bool) -> AsyncIterator[RunHandle]:
    """Leaving it stops the agents, with nothing lost. With `once`, the caller will leave as soon as they rest."""
    async with supervising(journal, setup) as supervisor:
        run = RunHandle(journal, supervisor, setup, since, once)
        try:
            yield run
        finally:
            await run._close()
