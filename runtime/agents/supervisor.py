"""Runs every agent that has work, in answer to durable events, until none has."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Self

from rlmlog.core.errors import RunFailed, RunPaused, StoreError
from rlmlog.core.events import ROOT, CallEnded, Event, MessageSent, Resumed, StatusChanged, Tombstone
from rlmlog.core.ports.kernels import Kernels, Toolbox
from rlmlog.core.ports.provider import Provider
from rlmlog.core.ports.store import Closing
from rlmlog.core.rules import lifecycle, recovery
from rlmlog.core.state import Agent
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.agents.agent_loop import AgentLoop
from rlmlog.runtime.agents.answer_check import AnswerCheck
from rlmlog.runtime.agents.cell_calls import CellCalls
from rlmlog.runtime.agents.cell_runner import CellRunner
from rlmlog.runtime.agents.host_calls import HostCalls
from rlmlog.runtime.agents.live_agents import LiveAgents, Workspace
from rlmlog.runtime.agents.model_calls import ModelCalls, RunEnded
from rlmlog.runtime.log.journal import Journal


class Supervisor(Closing):
    """Use it in `async with`, inside its journal. Give agents work by committing mail, then await `run`.

    `tool_lines` describe the toolbox's functions in the prompt. `check` is for the root's final answers.
    """

    def __init__(
        self,
        journal: Journal,
        provider: Provider,
        kernels: Kernels,
        workspace: Workspace,
        toolbox: Toolbox | None = None,
        tool_lines: Sequence[str] = (),
        check: AnswerCheck | None = None,
    ) -> None:
        self._check = check
        self.journal, self._state, self._tool_lines = journal, journal.state, tool_lines
        self.calls = ModelCalls(journal, provider)
        self._cell_calls = CellCalls(journal, self.calls)
        self._live: LiveAgents = LiveAgents(
            journal,
            kernels,
            workspace,
            toolbox.tools if toolbox else (),
            lambda agent: HostCalls(journal, self._cell_calls, self._live, toolbox, agent),
        )
        self._tasks: dict[str, tuple[int, asyncio.Task[None]]] = {}
        self._sweeper: asyncio.Task[None] | None = None
        self._running = False
        self._fault: BaseException | None = None
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self.journal.commit(recovery.recover(self._state), self._live.arrive())
        self._live.prepare(self._live.directory(self._state.root))
        self.journal.listeners.append(self._on_durable)
        self._sweeper = asyncio.create_task(self._live.sweep())
        self._sweeper.add_done_callback(self._note_fault)
        return self

    async def run(self) -> str:
        """Work until no agent has anything to do, and return the root's latest answer.

        Raises `RunPaused` or `RunFailed`. Cancelling it stops every agent, and the next `run` carries them on.
        """
        self.calls.gate.unpause()
        if self._state.paused:
            await self.journal.commit([Resumed(agent=ROOT)])
        self._running, self._cell_calls.is_stopping = True, False
        try:
            for agent in self._state.agents.values():
                self._consider(agent)
            while True:
                self._changed.clear()
                await self.journal.sync()
                if self._fault:
                    raise self._fault
                # A call that a cell left behind is paid for, so its usage is waited for.
                if self._tasks or self._state.calls:
                    await self._changed.wait()
                elif self.journal.durable == self._state.seq:
                    break
        finally:
            await self._stop_agents()
        if self.calls.gate.paused:
            if self._state.agents_at_work:
                raise self.calls.gate.paused
            await self.journal.commit([Resumed(agent=ROOT)])  # The calls in flight were the last that were needed.
        return await outcome(self.journal)

    async def save_variables(self) -> None:
        """Between runs: save the kernels' variables, so that they outlast a kill of this process."""
        await self._live.save_idle()
        await self.journal.sync()

    async def close(self) -> None:
        if self._sweeper is None:
            return
        sweeper, self._sweeper = self._sweeper, None
        self.journal.listeners.remove(self._on_durable)
        with contextlib.suppress(StoreError):
            await self._live.close(sweeper)

    def _on_durable(self, events: list[Event]) -> None:
        if not events:
            self._fault = self._fault or self.journal.failure
            self._changed.set()
        for event in events:
            if isinstance(event, StatusChanged) and event.status in ("failed", "cancelled"):
                run, task = self._tasks.get(event.agent, (event.seq, None))
                if task is not None and run < event.seq:
                    task.cancel()
            elif isinstance(event, MessageSent):
                self._live.note_mail(self._state.agents[event.agent])
                self._consider(self._state.agents[event.agent])
            elif isinstance(event, Tombstone):
                self._live.look_again()
            elif isinstance(event, CallEnded):
                self._changed.set()

    def _consider(self, agent: Agent) -> None:
        if self._running and not self.calls.gate.paused and agent.id not in self._tasks and lifecycle.needs_turn(agent):
            task = asyncio.create_task(self._work(agent))
            self._tasks[agent.id] = (agent.run, task)
            task.add_done_callback(lambda _: self._reap(agent, task))

    async def _work(self, agent: Agent) -> None:
        with self._live.holding(agent) as live, contextlib.suppress(RunEnded, RunPaused):
            check = None if agent.parent else self._check
            cells = CellRunner(self.journal, self._cell_calls, self._live, agent, live, check)
            await AgentLoop(self.journal, self.calls, self._live, cells, agent, live, self._tool_lines).run()

    def _reap(self, agent: Agent, task: asyncio.Task[None]) -> None:
        del self._tasks[agent.id]
        self._note_fault(task)
        if not self._fault:
            self._consider(agent)

    def _note_fault(self, task: asyncio.Task[None]) -> None:
        fault = None if task.cancelled() else task.exception()
        self._fault = self._fault or (fault and (self.journal.failure or fault))
        self._changed.set()

    async def _stop_agents(self) -> None:
        self._running, self._cell_calls.is_stopping = False, True
        tasks = [task for _, task in self._tasks.values()]
        for task in tasks:
            task.cancel()
        await self._cell_calls.stop()
        if tasks:
            await asyncio.wait(tasks)
            # Cells that were cut short get their results now, so that every tool call in the log has one.
            with contextlib.suppress(StoreError):
                self.journal.stage(recovery.close_cells(self._state))


async def outcome(journal: Journal) -> str:
    """The root's latest answer. Raises `RunFailed` if that is an error."""
    root = journal.state.root
    answer = await journal.fetch(root.answer) if root.answer else None
    text = text_of(answer) if answer else ""
    if root.status in ("failed", "cancelled"):
        raise RunFailed(journal.session, text, answer.cause if isinstance(answer, StatusChanged) else None)
    return text
