"""One simulated process, and what outlasts its death: the disk, the provider's bill and what it acknowledged."""

import asyncio
from collections.abc import Iterable
from random import Random

from rlmlog.core.events import CellStarted, Event, ModelCalled, StatusChanged
from rlmlog.core.rules.commands import Command
from rlmlog.core.usage import Usage
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.channel import DirectoryChannel
from rlmlog.stores.jsonl.store import JsonlStore
from rlmlog.testkit.acknowledgements import Claim, watch
from rlmlog.testkit.disk import Killed, SimulatedDisk
from rlmlog.testkit.plans import Crash, Plan
from rlmlog.testkit.violations import Violation
from rlmlog.testkit.virtual_time import SeededClock
from rlmlog.testkit.volume import Volume

SESSION = "simulated"


def store_on(disk: SimulatedDisk) -> JsonlStore:
    store = JsonlStore("/data/rlmlog/sessions", disk)
    store.operator_channel = DirectoryChannel(disk, store.path, rings=False)
    return store


class Outside:
    def __init__(self) -> None:
        self.volume = Volume()
        self.claims: set[Claim] = set()
        self.charges: dict[str, Usage] = {}
        """The provider's bill, by the id of each attempt that it charged for."""
        self.cells_run: set[str] = set()
        self.commands: dict[str, Command] = {}
        """The operator's that have not been acknowledged or refused, by key."""


class Process:
    """One life of the program, from its start to a crash or an exit.

    Its random numbers are seeded by the plan and its own number alone, so that the leftover tasks of a dead process
    cannot affect the next.
    """

    def __init__(self, plan: Plan, number: int, crash: Crash | None, outside: Outside) -> None:
        self.plan, self.outside, self.is_last = plan, outside, crash is None
        self.dice = Random(f"process {plan.seed} {number}")
        self.clock = SeededClock(self.dice)
        self.disk = SimulatedDisk(outside.volume, self.dice, crash, rough=plan.rough_disk)
        self.store = store_on(self.disk)
        self.ended: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        """Gets None when the process dies or exits, or else what went wrong in it."""
        self.disk.on_death = self.end
        self._calls_due: list[tuple[str, str]] = []
        self._cells_due: set[str] = set()

    def end(self, error: BaseException | None = None) -> None:
        self.disk.dead = True
        if not self.ended.done():
            self.ended.set_result(error)

    def require_alive(self) -> None:
        if self.disk.dead:
            raise Killed

    def mishap(self, chance: float) -> bool:
        return self.plan.mishaps and self.dice.random() < chance

    async def take_time(self) -> None:
        await asyncio.sleep(self.dice.choice((0, 0, 0.01, 0.2, 1, 5)))

    def acknowledge(self, claims: Iterable[Claim]) -> None:
        if not self.disk.dead:
            self.outside.claims.update(claims)

    def watch(self, journal: Journal) -> None:
        watch(journal, self.acknowledge)
        journal.listeners.append(self._note_what_is_due)

    def _note_what_is_due(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, ModelCalled):
                self._calls_due.append((event.body.data["sha256"], event.agent))
            elif isinstance(event, CellStarted):
                self._cells_due.add(event.tool_call)
            elif isinstance(event, StatusChanged) and event.status in ("failed", "cancelled"):
                self._calls_due = [due for due in self._calls_due if due[1] != event.agent]

    def begin_call(self, digest: str) -> None:
        """A request may reach the provider only if it is on record, for an agent that has not been stopped since."""
        due = next((due for due in self._calls_due if due[0] == digest), None)
        if due is None:
            self.end(Violation("cancel", "a request is sent that is not on record, or whose agent was stopped"))
        else:
            self._calls_due.remove(due)
        self.require_alive()

    def begin_cell(self, cell: str) -> None:
        if cell in self.outside.cells_run:
            self.end(Violation("cells", f"cell {cell} runs again"))
        elif cell not in self._cells_due:
            self.end(Violation("durable", f"cell {cell} runs before its start is on record"))
        self.require_alive()
        self.outside.cells_run.add(cell)
