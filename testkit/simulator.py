"""Runs a plan: the production runtime and JSONL store on a virtual clock, through each crash and to the end."""

import asyncio
from collections.abc import Sequence
from random import Random
from typing import Any

from rlmlog.core.errors import StoreError
from rlmlog.core.events import Metered, ModelCalled
from rlmlog.runtime.agents import requests
from rlmlog.runtime.audit.verification import verify
from rlmlog.testkit import plans, provider, workloads
from rlmlog.testkit.acknowledgements import frequent_snapshots, read_back, recover_twice
from rlmlog.testkit.disk import Killed, SimulatedDisk
from rlmlog.testkit.invariants import History, Invariant, Outcome, audit, check_all
from rlmlog.testkit.plans import Crash, Plan
from rlmlog.testkit.process import SESSION, Outside, Process, store_on
from rlmlog.testkit.tampering import tamper
from rlmlog.testkit.violations import Violation
from rlmlog.testkit.virtual_time import SeededClock, run_apart

_PATIENCE_SECONDS = 7 * 86_400


def simulate(plan: Plan, invariants: Sequence[Invariant] = ()) -> Outcome:
    """The same plan always gives the same outcome. `invariants` are checked after each crash and at the end."""
    simulation = _Simulation(plan, invariants)
    violation = None
    now = 0.0
    with frequent_snapshots():
        try:
            for number, crash in enumerate((*plan.crashes, None)):
                now = run_apart(simulation.live(number, crash), now)
                now = run_apart(simulation.examine(number, crash), now)
        except Exception as error:
            violation = Violation.of(error)
    return Outcome(simulation.crashes, violation, simulation.history)


def shrink(plan: Plan, invariant: str, invariants: Sequence[Invariant] = ()) -> Plan:
    """A simpler plan that breaks the same invariant."""

    def fails(simpler: Plan) -> bool:
        violation = simulate(simpler, invariants).violation
        return violation is not None and violation.invariant == invariant

    return plans.shrink(plan, fails)


class _Simulation:
    def __init__(self, plan: Plan, invariants: Sequence[Invariant]) -> None:
        self._plan, self._invariants, self._outside = plan, invariants, Outside()
        self.crashes = 0
        self.history: History | None = None

    async def live(self, number: int, crash: Crash | None) -> None:
        process = Process(self._plan, number, crash, self._outside)

        def on_unhandled(loop: object, context: dict[str, Any]) -> None:
            # Count only errors in callbacks. A task's unretrieved error is reported when it is garbage collected, which
            # would make the outcome vary between runs of one plan.
            if "handle" in context and not isinstance(context["exception"], Killed):
                process.end(context["exception"])

        asyncio.get_running_loop().set_exception_handler(on_unhandled)
        main = asyncio.create_task(self._work(process))
        main.add_done_callback(lambda _: process.end(None if main.cancelled() else main.exception()))
        await asyncio.wait([process.ended], timeout=_PATIENCE_SECONDS)
        process.end(Violation("ends", "the session is stuck"))
        if error := process.ended.result():
            raise error
        self.crashes += crash is not None

    async def _work(self, process: Process) -> None:
        workload = workloads.run_agents if self._plan.workload == "run" else workloads.embed
        while True:
            process.disk.has_failed = False
            try:
                await workload(process)
            except StoreError:
                if not process.disk.has_failed:
                    raise
            if process.is_last:
                return

    async def examine(self, number: int, crash: Crash | None) -> None:
        dice, outside = Random(f"aftermath {self._plan.seed} {number}"), self._outside
        if crash is None or crash.power:
            outside.volume.root.lose_power(dice)
        store = store_on(SimulatedDisk(outside.volume.copy(), dice))
        self.history = history = await read_back(store, SESSION, outside.claims)
        if history.events:
            check_all(history, self._invariants)
        if crash is None:
            audit(history.events)
            self._check_bill(history)
            await verify(store, SESSION)
            if calls := [event.seq for event in history.events if isinstance(event, ModelCalled)]:
                await requests.rebuild(store, SESSION, dice.choice(calls), provider.render)
            await tamper(outside.volume, Random(f"tampering {self._plan.seed}"))
        await recover_twice(store, SESSION, history.state, SeededClock(dice))

    def _check_bill(self, history: History) -> None:
        """Each attempt that the provider charged for must be on the log once, with its usage or an unknown one."""
        if unended := [*history.state.calls, *history.state.mcp_calls]:
            raise Violation("accounts", f"the call at event {unended[0]} never ends")
        charges, unknown = dict(self._outside.charges), 0
        for event in history.events:
            if isinstance(event, Metered) and event.call and event.usage:
                unknown += not event.usage.complete
                charged = charges.pop(event.body.raw_usage["attempt"], None) if event.body.raw_usage else None
                if event.usage.total_tokens != (charged.total_tokens if charged else 0):
                    raise Violation("accounts", f"event {event.seq} is not what the provider charged")
        if len(charges) > unknown:
            raise Violation("accounts", f"{len(charges) - unknown} calls that the provider charged for count as free")
