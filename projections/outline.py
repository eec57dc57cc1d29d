"""Where each event stands in a transcript and which others it goes with. It holds no text, and some 40 bytes an event.

It may begin in the middle of a log, and then lacks the links to earlier events.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Literal, NamedTuple

from rlmlog.core import events as kinds
from rlmlog.core.events import Event, ToolOutcome

MarkKind = Literal["cell", "message", "spawn", "compaction", "failed", "cancelled", "gap", "crash", "pause"]
_Seqs = partial(array, "q")
# Bookkeeping, and also what only sets the scene for the conversation.
_MINOR = {kind for kind in kinds.EVENT_TYPES.values() if kind.traits.prominence in ("bookkeeping", "reference")}
_MINOR |= {kinds.SessionStarted, kinds.Configured, kinds.MaxDepthSet, kinds.Passivated, kinds.Hydrated, kinds.Imported}
_MINOR -= {kinds.MessageDelivered, kinds.ContextAttached}


class ToolRun(NamedTuple):
    """Tool call number `position` of message `turn`. Seqs are 0 for what has not happened."""

    turn: int
    position: int
    started: int
    result: int
    outcome: ToolOutcome | None
    children: list[str]


class Marks(NamedTuple):
    seqs: "array[int]"
    others: list[int | str | None]
    """The seq at which a cell began, or the agent at the other end of a spawn or a message."""


class Outline:
    """Takes a session's events in order. `is_minor` names further events that the conversation can do without."""

    def __init__(self, is_minor: Callable[[Event], bool], first: int = 1) -> None:
        self._is_minor, self.first, self.last = is_minor, first, first - 1
        self.rows: defaultdict[str, array[int]] = defaultdict(_Seqs)
        """The events in each agent's transcript. A spawn or a message stands in those of both its agents."""
        self.main_rows: defaultdict[str, array[int]] = defaultdict(_Seqs)
        """The same without the minor ones."""
        self.marks: defaultdict[tuple[str, MarkKind], Marks] = defaultdict(lambda: Marks(_Seqs(), []))
        self.times = _Seqs()
        """Milliseconds since 1970. Order never comes from the clock, so where a clock went back, time stands still."""
        self.cut_off: dict[int, list[int]] = {}
        """By each `recovered`, the events with which it closed the work that was open."""
        self.crash_of: dict[int, int] = {}
        self.quoted_by: defaultdict[int, list[int]] = defaultdict(list)
        self.erased = _Seqs()
        self._agents: list[str] = []
        self._ends, self._tool_of = _Seqs(), _Seqs()
        self._turns, self._starts, self._results = _Seqs(), _Seqs(), _Seqs()
        self._outcomes: list[ToolOutcome | None] = []
        self._children: defaultdict[int, list[str]] = defaultdict(list)
        self._tools: dict[tuple[str, str | None], int] = {}
        self._ids: dict[str, str] = {}
        self._at, self._time, self._crash = "", 0, 0

    def take(self, event: Event) -> None:
        seq = self.last = event.seq
        agent = self._ids.setdefault(event.agent, event.agent)
        if event.at != self._at:
            self._at, self._time = event.at, max(self._time, _milliseconds(event.at))
        self.times.append(self._time)
        self._agents.append(agent)
        self._ends.append(0)
        self._tool_of.append(-1)
        self.rows[agent].append(seq)
        if event.erased:
            self.erased.append(seq)
        if link := _LINKS.get(type(event)):
            link(self, event)
        if not self.is_minor(event):
            self.main_rows[agent].append(seq)
        if not event.more:
            self._crash = 0

    def is_minor(self, event: Event) -> bool:
        if isinstance(event, kinds.StatusChanged):
            return event.status not in ("failed", "cancelled") and event.answer != event.seq
        if isinstance(event, kinds.ModelCalled | kinds.MessageSent):
            return bool(self.end_of(event.seq))
        return type(event) in _MINOR or self._is_minor(event)

    def agent_of(self, seq: int) -> str:
        return self._agents[seq - self.first]

    def time_of(self, seq: int) -> int:
        return self.times[seq - self.first]

    def end_of(self, seq: int) -> int:
        """The event that ended this call or wait, delivered this mail or filled this gap, or else 0."""
        return self._ends[seq - self.first] if self.first <= seq <= self.last else 0

    def tools_of(self, turn: int) -> list[ToolRun]:
        return [*map(self._tool, range(bisect_left(self._turns, turn), bisect_right(self._turns, turn)))]

    def tool_of(self, seq: int) -> ToolRun | None:
        """The call that this start, result, approval or spawn belongs to."""
        number = self._tool_of[seq - self.first]
        return None if number < 0 else self._tool(number)

    def _tool(self, number: int) -> ToolRun:
        turn = self._turns[number]
        position, children = number - bisect_left(self._turns, turn), self._children.get(number, [])
        return ToolRun(turn, position, self._starts[number], self._results[number], self._outcomes[number], children)

    def _mark(self, event: Event, kind: MarkKind, other: int | str | None = None) -> None:
        marks = self.marks[event.agent, kind]
        marks.seqs.append(event.seq)
        marks.others.append(other)

    def _also_for(self, agent: str, event: Event) -> None:
        if agent != event.agent:
            self.rows[agent].append(event.seq)
            self.main_rows[agent].append(event.seq)

    def _end(self, start: int | None, event: Event, *, replaces_it: bool = False) -> None:
        if start and self.first <= start < event.seq:
            self._ends[start - self.first] = event.seq
            rows = self.main_rows[event.agent]
            if replaces_it and (place := bisect_left(rows, start)) < len(rows) and rows[place] == start:
                del rows[place]
        if self._crash:
            self.cut_off[self._crash].append(event.seq)
            self.crash_of[event.seq] = self._crash

    def _belongs(self, agent: str, tool_call: str | None) -> int:
        number = self._tool_of[-1] = self._tools.get((agent, tool_call), -1)
        return number

    def _message(self, event: kinds.Message) -> None:
        if event.call:
            self._end(event.call, event, replaces_it=True)
        for id in event.tool_calls if event.role == "assistant" else ():
            self._tools[event.agent, id] = len(self._turns)  # An id may be used again once its call has a result.
            self._turns.append(event.seq)
            self._starts.append(0)
            self._results.append(0)
            self._outcomes.append(None)

    def _cell_started(self, event: kinds.CellStarted) -> None:
        if (number := self._belongs(event.agent, event.tool_call)) >= 0:
            self._starts[number] = event.seq

    def _result(self, event: kinds.ToolResult) -> None:
        self._end(None, event)
        if (number := self._belongs(event.agent, event.tool_call)) >= 0:
            self._results[number], self._outcomes[number] = event.seq, event.outcome
            self._mark(event, "cell", self._starts[number] or self._turns[number])

    def _spawned(self, event: kinds.Spawned) -> None:
        self._also_for(event.parent, event)
        self._mark(event, "spawn", event.parent)
        turn = event.caused_by or 0
        first, end = bisect_left(self._turns, turn), bisect_right(self._turns, turn)
        if self._belongs(event.parent, event.tool_call) < 0 and event.tool_call is None and end - first == 1:
            self._tool_of[-1] = first
        if (number := self._tool_of[-1]) >= 0:
            self._children[number].append(event.agent)

    def _sent(self, event: kinds.MessageSent) -> None:
        if event.kind != "task":
            self._mark(event, "message", event.sender)
        if event.kind == "message" and event.sender:
            self._also_for(event.sender, event)
        if event.quotes:
            self.quoted_by[event.quotes].append(event.seq)

    def _status_changed(self, event: kinds.StatusChanged) -> None:
        if event.status == "failed" or event.status == "cancelled":
            self._mark(event, event.status)

    def _gap(self, event: kinds.Gap) -> None:
        self._end(event.closes, event) if event.closes else self._mark(event, "gap")

    def _recovered(self, event: kinds.Recovered) -> None:
        self._crash, self.cut_off[event.seq] = event.seq, []
        self._mark(event, "crash")


_LINKS: dict[type[Event], Callable[[Outline, Any], object]] = {
    kinds.Message: Outline._message,
    kinds.CellStarted: Outline._cell_started,
    kinds.ToolResult: Outline._result,
    kinds.LateToolResult: Outline._result,
    kinds.Spawned: Outline._spawned,
    kinds.MessageSent: Outline._sent,
    kinds.StatusChanged: Outline._status_changed,
    kinds.Gap: Outline._gap,
    kinds.Recovered: Outline._recovered,
    kinds.CallEnded: lambda outline, event: outline._end(event.call, event, replaces_it=True),
    kinds.MessageDelivered: lambda outline, event: outline._end(event.sent, event, replaces_it=True),
    kinds.McpReturned: lambda outline, event: outline._end(event.call, event),
    kinds.ApprovalRequested: lambda outline, event: outline._belongs(event.agent, event.tool_call),
    kinds.ApprovalDecided: lambda outline, event: outline._end(event.request, event),
    kinds.Compacted: lambda outline, event: outline._mark(event, "compaction"),
    kinds.Paused: lambda outline, event: outline._mark(event, "pause"),
}


def _milliseconds(at: str) -> int:
    try:
        return round(datetime.fromisoformat(at).timestamp() * 1000)
    except (ValueError, OverflowError):  # No rule checks a time, and another program may have written the log.
        return 0
