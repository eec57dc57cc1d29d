"""Pydantic AI's own suite for durable execution engines."""

from itertools import count

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import rlmlog
from rlmlog.adapters.pydantic_ai import Durability, durable


class Engine:
    name = "rlmlog"

    def __init__(self, store):
        self.store, self.ids, self.tasks = store, count(), {}

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        return await self._run(f"run-{next(self.ids)}", agent, prompt)

    async def recover(self, run, *, after=None):
        """In a fork, which is the log as a crash would have left it."""
        ends = [event.seq for event in await self._steps(run.id) if event.outcome == "ok"]
        name = f"run-{next(self.ids)}"
        await rlmlog.fork(self.store, run.id, name, at=None if after is None else [1, *ends][after])
        return await self._run(name, *self.tasks[run.id])

    async def _steps(self, name):
        return [event async for event in rlmlog.events(self.store, name) if event.type == "step_ended"]

    async def _run(self, name, agent, prompt):
        self.tasks[name] = agent, prompt
        async with rlmlog.Session.open(self.store, name) as session:
            try:
                with durable(session, "task", retry=True):
                    output = (await agent.run(prompt)).output
            except Exception as error:
                output = error
        await rlmlog.verify(self.store, name)
        last = {event.step.replace(f"{agent.name}__", ""): event.outcome for event in await self._steps(name)}
        units, failed = ([step for step, outcome in last.items() if outcome == wanted] for wanted in ("ok", "error"))
        return EngineRun(name, output, units=units, failed=failed)


class TestDurability(DurableEngineSuite):
    @pytest.fixture
    async def engine(self, tmp_path_factory):
        async with rlmlog.open_store(f"sqlite:{tmp_path_factory.mktemp('store')}/agents.db") as store:
            yield Engine(store)
