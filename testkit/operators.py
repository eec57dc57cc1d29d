"""The simulated operator. Its commands go the way of `rlmlog send`, and it repeats each until it is acknowledged."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rlmlog.core.errors import Refused, StoreError
from rlmlog.core.events import ApprovalRequested, Event
from rlmlog.core.rules.commands import CancelCommand, Command, DecideCommand, SendCommand
from rlmlog.runtime.agents import steering
from rlmlog.runtime.log.journal import Journal
from rlmlog.testkit.process import SESSION, Process


class Operator:
    def __init__(self, process: Process) -> None:
        self._process, self._dice = process, process.dice
        self._tasks: list[asyncio.Task[None]] = []

    async def retry_alone(self) -> None:
        """What the last crash left unacknowledged. Some of it is sent now, while no host holds the session."""
        for key in list(self._process.outside.commands):
            if self._dice.random() < 0.5:
                await self._deliver(key)

    @contextlib.asynccontextmanager
    async def attending(self, journal: Journal) -> AsyncIterator[None]:
        """Retry the rest, and decide each request. On leaving, what is on its way is left for the next process."""

        def listener(events: list[Event]) -> None:
            for event in events:
                if isinstance(event, ApprovalRequested):
                    self._decide(event.seq)

        self._journal = journal
        journal.listeners.append(listener)
        for key in list(self._process.outside.commands):
            self._start(key)
        for request in journal.state.approvals:
            self._decide(request)
        try:
            yield
        finally:
            journal.listeners.remove(listener)
            for task in self._tasks:
                task.cancel()

    async def finish(self) -> None:
        """Wait until no command is on its way."""
        while self._tasks and not self._journal.failure:
            await asyncio.wait(self._tasks[:1], timeout=1)

    def send(self, agent: str) -> None:
        self._issue(SendCommand(f"One more thing, {self._process.clock.random_hex(8)}.", agent))

    def cancel(self, agent: str) -> None:
        self._issue(CancelCommand(agent))

    def _decide(self, request: int) -> None:
        command = DecideCommand(request, not self._process.mishap(0.25), "operator")
        self._issue(command, self._dice.choice((0, 0, 0.5, 6)))

    def _issue(self, command: Command, delay: float = 0) -> None:
        self._process.outside.commands[key := self._process.clock.random_hex(8)] = command
        self._start(key, delay)

    def _start(self, key: str, delay: float = 0) -> None:
        async def insist() -> None:
            await asyncio.sleep(delay)
            while key in self._process.outside.commands and not self._journal.failure:
                with contextlib.suppress(StoreError):
                    await self._deliver(key)
                await asyncio.sleep(0.1)

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not self._tasks:
                server.cancel()
            if not task.cancelled() and task.exception():
                self._process.end(task.exception())

        # The host listens only while something is on its way, or a session that is stuck would poll for ever.
        if not self._tasks:
            self._server = asyncio.create_task(steering.serve(self._journal, lambda *_: None))
        server = self._server
        self._tasks.append(task := asyncio.create_task(insist()))
        task.add_done_callback(ended)

    async def _deliver(self, key: str) -> None:
        process, commands = self._process, self._process.outside.commands
        with contextlib.suppress(Refused):
            if (await steering.deliver(process.store, SESSION, commands[key], key=key, clock=process.clock)).seq:
                process.acknowledge([("call", key)])
        process.require_alive()
        del commands[key]
