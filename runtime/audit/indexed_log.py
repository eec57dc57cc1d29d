"""A verified log that an export can read in any order, while memory holds only a few numbers for each event.

Its lines are copied to a `Spool`, so nothing that happens to the session afterwards can change the export.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.core.errors import DamagedLog, StoreError
from rlmlog.core.events import (
    CellStarted,
    Event,
    LateToolResult,
    Message,
    MessageDelivered,
    MessageSent,
    Metered,
    Spawned,
    ToolCall,
    ToolResult,
)
from rlmlog.core.format.lines import remains_digest, split
from rlmlog.core.format.scanner import decode_alone
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import NOTHING, Usage
from rlmlog.projections.state import State
from rlmlog.projections.transcript import as_turn
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.reading import Scan
from rlmlog.stores.spool import Spool
from rlmlog.stores.threads import in_thread

_ATTEMPTS = 3
_Kinds = tuple[type[Event], ...]
_numbers = partial(array, "I")


class ToolCallRun(Struct, gc=False):
    """A tool call, with the seqs of its start and its result, or 0. Only a cell that rlmlog ran has a start."""

    call: ToolCall
    started: int
    result: int


class CallPlace(NamedTuple):
    """A tool call's message and id."""

    turn: int
    id: str


class IndexedLog:
    """Takes the events that `state` was folded from. Tool calls are numbered in the log's order."""

    def __init__(self, session: str, state: State, lines: Spool) -> None:
        self.session, self.state, self._lines = session, state, lines
        self.by_agent: defaultdict[str, array[int]] = defaultdict(_numbers)
        self.times: dict[str, tuple[str, str]] = {}
        """Each agent's earliest and latest. A clock may have been set back."""
        self.spawners: dict[str, CallPlace] = {}
        """By child, the tool call that spawned it."""
        self._kinds: list[type[Event]] = []
        self._delivered = bytearray(state.seq + 1)
        self._calls_before = _numbers()
        self._starts, self._results = _numbers(), _numbers()
        self._open: dict[tuple[str, str], int] = {}
        self._unlinked: list[tuple[int, tuple[str, str]]] = []
        """Events that name a call which already had its result. To keep every id for those would take far more."""

    def take(self, event: Event, line: bytes) -> None:
        agent, at = event.agent, event.at
        self._lines.append(line)
        self._kinds.append(type(event))
        self._calls_before.append(len(self._results))
        self.by_agent[agent].append(event.seq)
        first, last = self.times.get(agent, (at, at))
        self.times[agent] = min(first, at), max(last, at)
        if isinstance(event, Message):
            for id in event.tool_calls if event.role == "assistant" else ():
                self._open[agent, id] = len(self._results)
                self._starts.append(0)
                self._results.append(0)
        elif isinstance(event, CellStarted):
            self._starts[self._open[agent, event.tool_call]] = event.seq
        elif isinstance(event, LateToolResult):
            self._unlinked.append((event.seq, (agent, event.tool_call)))
        elif isinstance(event, ToolResult):
            self._results[self._open.pop((agent, event.tool_call))] = event.seq
        elif isinstance(event, Spawned):
            self._spawned(event)
        elif isinstance(event, MessageDelivered):
            self._delivered[event.sent] = True

    def _spawned(self, event: Spawned) -> None:
        cause = event.caused_by or 0
        ids = self._call_ids(cause) if 0 < cause < event.seq else ()
        if len(named := [id for id in ids if event.tool_call in (None, id)]) == 1:
            self.spawners[event.agent] = CallPlace(cause, named[0])
        elif event.tool_call is not None:
            self._unlinked.append((event.seq, (event.parent, event.tool_call)))

    def _call_ids(self, seq: int) -> tuple[str, ...]:
        has_calls = self._calls_before[seq] > self._calls_before[seq - 1]
        return turn.tool_calls if has_calls and isinstance(turn := self.event(seq), Message) else ()

    def finish(self) -> None:
        """An id may be used again once its call has a result, so an event means the latest call before it."""
        self._calls_before.append(len(self._results))
        uses: dict[tuple[str, str], list[tuple[int, int]]] = {name: [] for _, name in self._unlinked}
        for agent in {agent for agent, _ in uses}:
            for turn in self.by_agent[agent]:
                for number, id in enumerate(self._call_ids(turn), self._calls_before[turn - 1]):
                    if (agent, id) in uses:
                        uses[agent, id].append((turn, number))
        for seq, name in self._unlinked:
            if earlier := bisect_left(uses[name], (seq, 0)):
                turn, number = uses[name][earlier - 1]
                if self._kinds[seq - 1] is Spawned:
                    self.spawners[self.event(seq).agent] = CallPlace(turn, name[1])
                else:
                    self._results[number] = max(self._results[number], seq)
        self._open, self._unlinked = {}, []

    def event(self, seq: int) -> Event:
        event = decode_alone(line := self._lines[seq - 1])
        assert event is not None, "every line was decoded before it was taken"
        event.hash = split(line)[1].decode()
        return event

    def events_of(self, agent: str, kinds: _Kinds = (Event,), *, without: _Kinds = ()) -> Iterator[Event]:
        for seq in self.by_agent[agent]:
            if issubclass(kind := self._kinds[seq - 1], kinds) and not issubclass(kind, without):
                yield self.event(seq)

    def tool_runs(self, event: Event) -> list[ToolCallRun]:
        if not (isinstance(event, Message) and event.role == "assistant" and event.tool_calls):
            return []
        calls = zip(event.tool_calls, as_turn(event).tool_calls, strict=False)
        return [
            ToolCallRun(replace(call, id=id), self._starts[number], self._results[number])
            for number, (id, call) in enumerate(calls, self._calls_before[event.seq - 1])
        ]

    def source(self, event: Event) -> Event:
        """The event that holds this one's text. A notice has the text that it quotes."""
        return self.event(event.quotes) if isinstance(event, MessageSent) and event.quotes else event

    def was_delivered(self, mail: MessageSent) -> bool:
        return bool(self._delivered[mail.seq])

    def usage(self, event: Event) -> Usage | None:
        """What a model call cost, as last corrected. None for any other event."""
        if not isinstance(event, Metered):
            return None
        # In an import, a reply without usage is copied context or the rest of an earlier reply.
        is_call = not isinstance(event, Message) or (event.role == "assistant" and self.state.mode != "imported")
        return self.state.corrections.get(event.seq, event.usage or (NOTHING if is_call else None))

    def inherited(self, event: Event) -> bool:
        return event.seq < self.state.forked_at


async def read_indexed(store: Store, session: str) -> IndexedLog:
    """The session as it was at one moment. Raises `DamagedLog` unless all of it verifies."""
    for _ in range(_ATTEMPTS):
        if log := await _as_verified(store, session):
            await in_thread(log.finish, abandon=True)
            return log
    raise StoreError(f"session {session} did not read back as it verified: run rlmlog verify {session}")


async def _as_verified(store: Store, session: str) -> IndexedLog | None:
    """None if the log was erased in or replaced meanwhile. An erasure changes no hash, so what it left is compared."""
    verified = await verify(store, session)
    state, remains = verified.state, verified.remains
    log = IndexedLog(session, state, Spool(store))
    with suppress(DamagedLog, LookupError):  # Another log need not keep the rules. The next attempt judges it.
        async with aclosing(Scan(store, session).batches()) as scanned:
            async for events, lines in scanned:
                for event, line in zip(events, lines, strict=True):
                    if remains.get(event.seq) != (remains_digest(line) if event.erased else None):
                        return None
                    log.take(event, line)
                    if event.seq == state.seq:
                        return log if event.hash == state.head else None
    return None
