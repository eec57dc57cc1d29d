"""A verified log that an export can read in any order, while memory holds only a few numbers for each event.

Its lines are copied to a `Spool`, so nothing that happens to the session afterwards can change the export.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing, suppress
from functools import partial

from msgspec.structs import replace

from rlmlog.core.errors import DamagedLog, StoreError
from rlmlog.core.events import Event, Message, MessageSent, Spawned, ToolCall
from rlmlog.core.format.lines import remains_digest, split
from rlmlog.core.format.scanner import decode_alone
from rlmlog.core.ports.store import Store
from rlmlog.projections.links import Links, ToolRun
from rlmlog.projections.state import State
from rlmlog.projections.transcript import as_turn
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.reading import Scan
from rlmlog.stores.spool import Spool

_ATTEMPTS = 3
_Kinds = tuple[type[Event], ...]
_numbers = partial(array, "I")


class IndexedLog:
    """Takes the events that `state` was folded from."""

    def __init__(self, session: str, state: State, lines: Spool) -> None:
        self.session, self.state, self._lines = session, state, lines
        self.by_agent: defaultdict[str, array[int]] = defaultdict(_numbers)
        self.times: dict[str, tuple[str, str]] = {}
        """Each agent's earliest and latest. A clock may have been set back."""
        self.spawners: dict[str, ToolRun] = {}
        """By child, the tool call that spawned it."""
        self._kinds: list[type[Event]] = []
        self._links = Links()

    def take(self, event: Event, line: bytes) -> None:
        agent, at = event.agent, event.at
        self._lines.append(line)
        self._kinds.append(type(event))
        self._links.take(event)
        self.by_agent[agent].append(event.seq)
        first, last = self.times.get(agent, (at, at))
        self.times[agent] = min(first, at), max(last, at)
        if isinstance(event, Spawned) and (spawner := self._links.tool_of(event.seq)):
            self.spawners[agent] = spawner

    def event(self, seq: int) -> Event:
        event = decode_alone(line := self._lines[seq - 1])
        assert event is not None, "every line was decoded before it was taken"
        event.hash = split(line)[1].decode()
        return event

    def events_of(self, agent: str, kinds: _Kinds = (Event,), *, without: _Kinds = ()) -> Iterator[Event]:
        for seq in self.by_agent[agent]:
            if issubclass(kind := self._kinds[seq - 1], kinds) and not issubclass(kind, without):
                yield self.event(seq)

    def tool_runs(self, event: Event) -> list[tuple[ToolCall, ToolRun]]:
        if not (isinstance(event, Message) and event.tool_calls):
            return []
        calls = zip(as_turn(event).tool_calls, self._links.tools_of(event.seq), strict=False)
        return [(replace(call, id=run.id), run) for call, run in calls]

    def source(self, event: Event) -> Event:
        """The event that holds this one's text. A notice has the text that it quotes."""
        return self.event(event.quotes) if isinstance(event, MessageSent) and event.quotes else event

    def was_delivered(self, mail: MessageSent) -> bool:
        return bool(self._links.end_of(mail.seq))

    def inherited(self, event: Event) -> bool:
        return event.seq < self.state.forked_at


async def read_indexed(store: Store, session: str) -> IndexedLog:
    """The session as it was at one moment. Raises `DamagedLog` unless all of it verifies."""
    for _ in range(_ATTEMPTS):
        if log := await _as_verified(store, session):
            return log
    raise StoreError(f"session {session} did not read back as it verified: run rlmlog verify {session}")


async def _as_verified(store: Store, session: str) -> IndexedLog | None:
    """None if the log was erased in or replaced meanwhile. An erasure changes no hash, so what it left is compared."""
    verified = await verify(store, session)
    state, remains = verified.state, verified.remains
    log = IndexedLog(session, state, Spool(store))
    with suppress(DamagedLog):  # The next attempt judges it.
        async with aclosing(Scan(store, session).batches()) as scanned:
            async for events, lines in scanned:
                for event, line in zip(events, lines, strict=True):
                    if remains.get(event.seq) != (remains_digest(line) if event.erased else None):
                        return None
                    log.take(event, line)
                    if event.seq == state.seq:
                        return log if event.hash == state.head else None
    return None
