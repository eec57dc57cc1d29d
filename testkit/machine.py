"""A Hypothesis state machine: a `Session` on a simulated disk, with crashes, against the naive model."""

import contextlib
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, Protocol

from rlmlog.core.errors import DamagedLog, StoreError
from rlmlog.core.events import Event, Message
from rlmlog.core.ports.provider import Turn
from rlmlog.runtime.log import reading
from rlmlog.runtime.session.session import BaseSession
from rlmlog.testkit import strategies
from rlmlog.testkit.acknowledgements import Claim, read_back, watch
from rlmlog.testkit.amounts import Amount
from rlmlog.testkit.disk import Killed, SimulatedDisk
from rlmlog.testkit.invariants import History, Invariant, audit, check_all
from rlmlog.testkit.model import Model, NaiveEntry
from rlmlog.testkit.plans import Crash
from rlmlog.testkit.process import SESSION, store_on
from rlmlog.testkit.steps import Step, perform
from rlmlog.testkit.violations import Violation
from rlmlog.testkit.virtual_time import SeededClock, VirtualLoop
from rlmlog.testkit.volume import Volume

# isort: split
# Imported after `strategies`, whose error says which extra to install if Hypothesis is missing.
from hypothesis import stateful
from hypothesis import strategies as st


class EventConsumer(Protocol):
    """A user's fold. Its attributes are its state."""

    def apply(self, event: Event) -> None: ...


class SessionMachine(stateful.RuleBasedStateMachine):
    """Subclass it, and give pytest its `TestCase`.

    After each step, `checks` get the history. Each of `projections` is fed events as they are announced, catches up
    after each crash, and must equal a new one that is fed the stored log.
    """

    checks: Sequence[Invariant] = ()
    projections: Sequence[Callable[[], EventConsumer]] = ()

    def __init__(self) -> None:
        super().__init__()
        self.model = Model()
        self.loop = VirtualLoop()
        self.live = [make() for make in self.projections]
        self._volume, self._dice = Volume(), Random(0)
        self._claims: set[Claim] = set()
        self._projected = 0
        self.loop.run_until_complete(self._open())

    async def _open(self) -> int:
        """Open the session as a new process would, and return the log's last seq before recovery."""
        self._disk = SimulatedDisk(self._volume, self._dice, rough=True)
        store = store_on(self._disk)
        found = len((await self._read_back()).events)
        self.session = await BaseSession.open(store, SESSION, clock=SeededClock(self._dice))
        self._project([event async for event in reading.events(store, SESSION, after=self._projected)])
        watch(self.session.journal, self._claims.update)
        self.session.journal.listeners.append(self._project)
        return found

    async def _read_back(self) -> History:
        try:
            return await read_back(store_on(SimulatedDisk(self._volume.copy(), self._dice)), SESSION, self._claims)
        except DamagedLog as damage:
            raise Violation.of(damage) from damage

    def _project(self, events: list[Event]) -> None:
        for event in events:
            self._projected = event.seq
            for projection in self.live:
                projection.apply(event)

    @stateful.rule(steps=st.lists(strategies.steps(), min_size=1, max_size=4))
    def take(self, steps: list[Step]) -> None:
        for step in steps:
            accepted = self.loop.run_until_complete(perform(self.session, step))
            _compare(f"whether {step.action} is accepted", accepted, self.model.apply(step))

    @stateful.rule(step=strategies.steps(), operation=st.integers(0, 2), power=st.booleans(), luck=st.integers(0, 999))
    def crash_during(self, step: Step, operation: int, power: bool, luck: int) -> None:
        """Afterwards the step has happened wholly or not at all."""
        before = self.session.journal.durable
        self._dice.seed(luck)
        self._disk.crash = Crash(self._disk.operations + operation)
        returned = False
        with contextlib.suppress(Killed, StoreError):
            returned = self.loop.run_until_complete(perform(self.session, step))
        self._disk.dead = True
        self.loop.bury()
        if power:
            self._volume.root.lose_power(self._dice)
        if self.loop.run_until_complete(self._open()) > before or returned:
            _compare(f"whether {step.action} is accepted", True, self.model.apply(step))
        self.model.recover()

    @stateful.invariant()
    def agrees_with_the_model(self) -> None:
        self.history = history = self.loop.run_until_complete(self._read_back())
        if history.state != self.session.journal.state:
            raise Violation("snapshots", "the writer's state is not the fold of its log")
        self.loop.run_until_complete(self._compare_agents(history))
        check_all(history, self.checks)
        for make, live in zip(self.projections, self.live, strict=True):
            replayed = make()
            for event in history.events:
                replayed.apply(event)
            if vars(replayed) != vars(live):
                raise Violation(type(live).__name__, f"live it is {vars(live)}, and replayed {vars(replayed)}")

    async def _compare_agents(self, history: History) -> None:
        state, nodes = history.state, [history.state.tree]
        for node in nodes:
            nodes += node.children
        _compare("the number of agents", len(nodes), len(self.model.agents))
        by_id = {node.id: node for node in nodes}
        turns = [event for event in history.events if isinstance(event, Message) and event.role == "assistant"]
        for id, agent in zip(state.agents, self.model.agents, strict=True):
            node, listed = by_id[id], [child.name for child in agent.children if child.status != "deleted"]
            _compare(f"the status of {id}", (node.status, node.residency), (agent.status, agent.residency))
            _compare(f"the spend of {id}", (Amount.of(node.own), Amount.of(node.total)), (agent.own, agent.total))
            _compare(f"the registry of {id}", [row.name for row in state.registry(id)], listed)
            bills = [Amount.of(state.message(turn.seq).usage) for turn in turns if turn.agent == id]
            _compare(f"the bills of the messages of {id}", bills, [turn.bill for turn in agent.turns])
            _compare_turns(f"the inbox of {id}", await self.session.inbox(id), agent.inbox)
            _compare_turns(f"the context of {id}", await self.session.context(id), agent.context)

    def teardown(self) -> None:
        with contextlib.closing(self.loop):
            self.loop.bury()
            audit(self.loop.run_until_complete(self._read_back()).events)


def _compare(what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise Violation("model", f"{what} is {found!a}, not {expected!a}")


def _compare_turns(what: str, turns: list[Turn], entries: list[NaiveEntry]) -> None:
    _compare(what, [turn.role for turn in turns], [entry.role for entry in entries])
    for turn, entry in zip(turns, entries, strict=True):
        if not (entry.label and entry.label in turn.text and turn.text.endswith(entry.text)):
            _compare(f"a text in {what}", turn.text, entry.label + entry.text)
