"""Records what a process was told is durable, and checks after a crash that the store still has it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from msgspec.structs import replace

from rlmlog.core.events import Event, MessageSent
from rlmlog.core.format.lines import GENESIS
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import recovery
from rlmlog.projections.fold import fold
from rlmlog.projections.state import State
from rlmlog.runtime.log import snapshots
from rlmlog.runtime.log.clock import SYSTEM_CLOCK, Clock
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Scan
from rlmlog.runtime.log.replay import load
from rlmlog.testkit.invariants import History
from rlmlog.testkit.violations import Violation

_SNAPSHOT_EVENTS = 25

Claim: TypeAlias = tuple[object, ...]
"""Something that a process was told is on the log: a kind (event, hash, call or message), then what identifies it."""
Acknowledge: TypeAlias = Callable[[Iterable[Claim]], None]


@contextlib.contextmanager
def frequent_snapshots() -> Iterator[None]:
    usual, snapshots.SNAPSHOT_EVENTS = snapshots.SNAPSHOT_EVENTS, _SNAPSHOT_EVENTS
    try:
        yield
    finally:
        snapshots.SNAPSHOT_EVENTS = usual


def watch(journal: Journal, acknowledge: Acknowledge) -> None:
    """Claim as durable the log that the journal found on opening, and each event that it announces from now on."""
    if journal.durable == journal.state.seq > 0:
        acknowledge([("hash", journal.state.seq, journal.state.head)])
    journal.listeners.insert(0, lambda events: acknowledge(map(_shown, events)))


def _shown(event: Event) -> Claim:
    return ("event", event.seq, event.type, event.at, event.agent, event.text)


def _borne_out(events: list[Event]) -> Iterator[Claim]:
    for event in events:
        yield _shown(event)
        yield ("hash", event.seq, event.hash)
        if event.key:
            yield ("call", event.key)
        if isinstance(event, MessageSent):
            yield ("message", event.id, event.agent if event.kind == "task" else event.text)


async def read_back(store: Store, session: str, claims: set[Claim]) -> History:
    """The session as a reader finds it, once that is checked against the claims."""
    scan = Scan(store, session)
    events = [event async for batch, _ in scan.batches() for event in batch]
    if lost := claims.difference(_borne_out(events)):
        raise Violation("durable", f"the log ends at event {len(events)} and lacks {min(map(ascii, lost)):.200}")
    if events and events[-1].more:
        raise Violation("atomic", f"readers are given event {len(events)} without the rest of its commit")
    state = State(head=events[-1].hash if events else GENESIS.decode(), tail=scan.tail)
    fold(state, events)
    return History(events, state)


async def recover_twice(store: Store, session: str, folded: State, clock: Clock = SYSTEM_CLOCK) -> None:
    """Check that a second recovery adds nothing, and that loading from a snapshot gives the same state as `folded`.

    `folded` is the fold of the whole log.
    """

    async def recover(expected: State | None) -> int:
        journal = await Journal.open(store, session, clock=clock)
        # Close only the writer, not the journal, so that no cache is saved, as if the process had died again.
        async with journal.writer:
            if expected:
                _require_same(expected, journal.state)
            await journal.commit(recovery.recover(journal.state))
            return journal.state.seq

    if folded.tail:
        loaded, _ = await load(store, session)
        if loaded.tail is None or loaded.tail.missing:
            raise Violation("losses", f"after event {folded.seq}, a crash is taken for: {loaded.tail or 'no fault'}")
        _require_same(replace(folded, tail=loaded.tail), loaded)
    first = await recover(None if folded.tail else folded)
    if first > folded.seq and (second := await recover(None)) != first:
        raise Violation("idempotent", f"the first recovery ends at event {first} and the second at {second}")


def _require_same(folded: State, cached: State) -> None:
    if cached != folded:
        fields = [name for name in folded.__struct_fields__ if getattr(folded, name) != getattr(cached, name)]
        raise Violation("snapshots", f"at event {folded.seq} they differ in {', '.join(fields)}")
