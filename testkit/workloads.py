"""The workloads of a crash test: what a process does with its session, from opening it to closing it."""

import asyncio
import contextlib
from pathlib import Path
from random import Random
from typing import Any

from rlmlog.core.errors import Refused, RunFailed, RunPaused, StoreError
from rlmlog.core.events import ROOT, Body, Rule, SkillsCompiled
from rlmlog.core.rules import endings, lifecycle, messaging
from rlmlog.projections.state import State
from rlmlog.runtime.agents.live_agents import Workspace
from rlmlog.runtime.agents.supervisor import Supervisor
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.session import BaseSession
from rlmlog.testkit.acknowledgements import Acknowledge
from rlmlog.testkit.kernels import SimulatedKernels, SimulatedToolbox
from rlmlog.testkit.operators import Operator
from rlmlog.testkit.process import SESSION, Process
from rlmlog.testkit.provider import SimulatedProvider
from rlmlog.testkit.steps import Step, perform, random_step, takes_key
from rlmlog.testkit.violations import Violation

_MODEL = "simulated/model"
_WORKSPACE = Workspace(Path("/agents"))


async def make_calls(session: BaseSession, dice: Random, acknowledge: Acknowledge) -> None:
    """A few calls at once, as an embedding application makes them."""

    async def call(step: Step, key: str) -> None:
        if await perform(session, step, key) and takes_key(step):
            acknowledge([("call", key)])

    calls = [call(random_step(dice), dice.randbytes(8).hex()) for _ in range(dice.randint(1, 3))]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome is not None:
            raise outcome


async def embed(process: Process) -> None:
    async with BaseSession.open(process.store, SESSION, clock=process.clock) as session:
        process.watch(session.journal)
        for _ in range(process.plan.size):
            await make_calls(session, process.dice, process.acknowledge)


async def run_agents(process: Process) -> None:
    """Finish the work that the session has, or else give its root a new task."""
    await (operator := Operator(process)).retry_alone()
    async with await Journal.open(process.store, SESSION, clock=process.clock) as journal:
        process.watch(journal)
        state, kernels, toolbox = journal.state, SimulatedKernels(process), SimulatedToolbox(process)
        if not state.seq:
            skills = SkillsCompiled(agent=ROOT, body=Body("Be brief."))
            await journal.commit(journal.begin("run", _settings(process.dice)), [skills], _task(state))
        async with (
            Supervisor(journal, SimulatedProvider(process), kernels, _WORKSPACE, toolbox) as supervisor,
            operator.attending(journal),
        ):
            if not any(map(lifecycle.needs_turn, state.agents.values())):
                _require_rest(state)
                if not process.is_last:
                    await journal.commit(_task(state))
            if process.is_last or not process.mishap(0.6):
                await _run_to_the_end(supervisor, operator)
                _require_rest(state)
            else:
                await _run_with_interference(supervisor, operator, process)
        if kernels.live:
            raise Violation("ends", "a kernel is left running after its supervisor has closed")


def _settings(dice: Random) -> dict[str, Any]:
    return {
        "model": _MODEL,
        "models": {_MODEL: {"context_window": 20_000, "input_price": "1.25", "output_price": "10"}},
        "max_depth": dice.choice((1, 2, 3, 3)),
        "max_agents": dice.choice((3, 100)),
        "max_concurrent_calls": dice.choice((1, 2, 8)),
        "max_total_tokens": dice.choice((None, None, 3000, 20_000)),
        "compact_at_tokens": dice.choice((None, 700, 1500)),
        "idle_seconds": dice.choice((0, 1, 600)),
        "max_live_kernels": dice.choice((1, 16)),
        "max_retries": dice.choice((0, 2)),
        "approve": dice.random() < 0.3,
        "stall_seconds": 30,
        "cell_timeout_seconds": dice.choice((4, 60)),
    }


def _task(state: State) -> Rule:
    yield from messaging.send(state, None, state.root, "Do the task.")


def _require_rest(state: State) -> None:
    if state.approvals:
        raise Violation("approvals", f"nothing is left to run, and request {min(state.approvals)} still waits")
    for agent in state.agents.values():
        if agent.working or agent.open_tools:
            raise Violation("ends", f"at event {state.seq} nothing is left to run, and {agent.id} is {agent.status}")
        if agent.inbox:
            raise Violation("mail", f"at event {state.seq} nothing is left to run, and {agent.id} has unread mail")


async def _run_to_the_end(supervisor: Supervisor, operator: Operator) -> None:
    journal = supervisor.journal
    commands = len(journal.state.keys)
    while True:
        try:
            with contextlib.suppress(RunFailed):
                await supervisor.run()
            await operator.finish()
            if commands == (commands := len(journal.state.keys)):  # Or one may have come after the run's end.
                return
        except RunPaused as pause:
            if pause.cause == "budget":
                await journal.commit(journal.begin("run", {"max_total_tokens": None}))


async def _run_with_interference(supervisor: Supervisor, operator: Operator, process: Process) -> None:
    """The operator messages, cancels and deletes agents, and at times interrupts the whole run."""
    dice, journal = process.dice, supervisor.journal
    running = asyncio.create_task(_run_to_the_end(supervisor, operator))
    try:
        for _ in range(4):
            await asyncio.wait([running], timeout=dice.choice((0, 0.01, 0.2, 1, 5, 5)))
            if running.done():
                break
            state = journal.state
            agent = dice.choice([agent for agent in state.agents.values() if agent.parent] or [state.root])
            match dice.choice(("send", "cancel", "delete")):
                case "send":
                    operator.send(dice.choice((agent, agent, state.root)).id)
                case "cancel":
                    operator.cancel(dice.choice((agent, agent, state.root)).id)
                case "delete":
                    with contextlib.suppress(Refused, StoreError):
                        journal.stage(endings.delete(state, agent))
            if process.mishap(0.1):
                running.cancel()
        await asyncio.wait([running])
    finally:
        running.cancel()
    if not running.cancelled():
        running.result()
